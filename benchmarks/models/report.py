"""The table and the plot of the whole models."""

from benchmarks import contest, page
from benchmarks.contest import OURS
from benchmarks.models.workloads import PLAIN
from benchmarks.page import Results

PLOT = page.PAGE.with_name("models.svg")


def speedup(record: Results, clock: str = "us") -> float:
    return record[clock][PLAIN] / record[clock][OURS]


def tables(results: Results) -> str:
    def row(record: Results) -> list[str]:
        target = "".join(f"{ratio:g}x" for ratio in record["targets"].values())
        milliseconds = (f"{record['us'][name] / 1e3:.2f}" for name in (OURS, PLAIN))
        queued, awaited = (f"{speedup(record, clock):.2f}x" for clock in ("us", "awaited_us"))
        return [record["case"], *milliseconds, queued, target, awaited, str(record["launches"])]

    header = "model", OURS, PLAIN, "speed-up", "target", "speed-up if awaited", "our launches"
    return (
        f"{page.heading(results)}\n\nMilliseconds for a step.\n\n"
        f"{page.table(header, map(row, results['calls']))}\n\n"
        f"{page.missed_targets(contest.misses(results))}"
    )


def plot(results: Results) -> None:
    records = results["calls"][::-1]
    with page.figure(PLOT, height=0.35 * len(records) + 0.7) as figure:
        axes = figure.subplots()
        bars = axes.barh([record["case"] for record in records], list(map(speedup, records)))
        axes.bar_label(bars, fmt="{:.2f}x", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.margins(x=0.1)
        axes.set_xlabel(f"speed-up over the fastest plain JAX in bf16 ({results['device']})")
