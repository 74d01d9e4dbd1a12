"""Tables and a plot from the results of a run."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks import page
from benchmarks.contest import OURS
from benchmarks.page import Results

PLOT = page.PAGE.with_name("bandwidth.svg")

_CONTENDERS = (OURS, "XLA", "torch.compile", "Liger")
_LEVEL = 1.02  # Within 2% of a peer counts as level with it.


def tables(results: Results) -> str:
    return (
        f"{page.heading(results)}\n\n"
        f"### {results['large'][0]['rows']:,} rows\n\n"
        "Microseconds, and our bandwidth as a share of the ceiling. The fastest is in bold. "
        '"Copy" moves as many bytes as the op.\n\n'
        f"{_large_table(results)}\n\n"
        "### A few rows, in a device loop\n\n"
        "Microseconds for the default choice, and its speed-up over XLA. "
        "Where the default is XLA, the kernel's time is in brackets.\n\n"
        f"{_small_table(results)}\n\n"
        f"{page.missed_targets(_misses(results))}"
    )


def _speedup(record: Results) -> float:
    return record["us"]["xla"] / record["us"][record["default"]]


def _large_table(results: Results) -> str:
    def row(record: Results) -> list[str]:
        best = min(record["us"].values())
        times = (record["us"].get(name) for name in _CONTENDERS)
        cells = [
            "" if us is None else f"**{us:.1f}**" if us == best else f"{us:.1f}" for us in times
        ]
        return [
            record["case"],
            f"{page.copy_share(results, record):.1%}",
            *cells,
            f"{record['copy_us']:.1f}",
        ]

    return page.table(["op", "of ceiling", *_CONTENDERS, "copy"], map(row, results["large"]))


def _small_table(results: Results) -> str:
    def cell(record: Results) -> str:
        note = f"[{record['us']['pallas']:.2f}]" if record["default"] == "xla" else ""
        return f"{record['us'][record['default']]:.2f}, {_speedup(record):.2f}x {note}".strip()

    def launches(records: Sequence[Results], name: str | None = None) -> str:
        counts = {record["launches"][name or record["default"]] for record in records}
        return " or ".join(map(str, sorted(counts)))

    by_case: dict[str, list[Results]] = {}
    for record in results["small"]:
        by_case.setdefault(record["case"], []).append(record)
    counts = [f"rows: {record['rows']}" for record in next(iter(by_case.values()))]
    rows = (
        [case, *map(cell, records), launches(records), launches(records, "xla")]
        for case, records in by_case.items()
    )
    return page.table(["op", *counts, "our launches", "XLA's"], rows)


def _misses(results: Results) -> Iterable[str]:
    for record in results["large"]:
        share, target = page.copy_share(results, record), record["target_copy_share"]
        if share < target:
            yield f"{record['case']}: {share:.1%} of the copy ceiling, against {target:.0%}."
        for name, us in record["us"].items():
            if (ratio := record["us"][OURS] / us) > _LEVEL:
                yield f"{record['case']}: {ratio - 1:.1%} slower than {name}, against 2%."
    for record in results["small"]:
        where, target = f"{record['case']}, {record['rows']} row(s)", record["target_speedup"]
        if _speedup(record) < target:
            yield f"{where}: {_speedup(record):.2f}x XLA, against {target:.2f}x."
        if (launches := record["launches"][record["default"]]) != 1:
            yield f"{where}: {launches} launches, against one."


def plot(results: Results) -> None:
    records = results["large"][::-1]
    with page.figure(PLOT, height=0.27 * len(records) + 1.2) as figure:
        axes = figure.subplots()
        for name, marker in zip(_CONTENDERS, "osD^", strict=True):
            points = [
                (100 * page.copy_share(results, r, name), i)
                for i, r in enumerate(records)
                if name in r["us"]
            ]
            if points:
                style: dict[str, Any] = (
                    {"s": 55, "zorder": 3} if name == OURS else {"s": 25, "alpha": 0.8}
                )
                axes.scatter(
                    [x for x, _ in points],
                    [y for _, y in points],
                    marker=marker,
                    label=name,
                    **style,
                )
        axes.axvline(100, color="grey", linewidth=1)
        axes.set_yticks(range(len(records)), [record["case"] for record in records])
        axes.set(xlim=(0, 110), ylim=(-0.7, len(records) - 0.3))
        axes.set_xlabel(
            f"% of the copy ceiling ({results['device']}, {records[0]['rows']:,} rows, bf16)"
        )
        axes.grid(alpha=0.25)
        figure.legend(loc="outside upper right", ncols=len(_CONTENDERS), frameon=False)
