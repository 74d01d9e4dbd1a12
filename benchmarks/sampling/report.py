"""A table from the results of a run."""

from collections.abc import Iterable

from benchmarks import page
from benchmarks.page import Results
from benchmarks.sampling.run import OURS, PEER
from benchmarks.sampling.xla import TWO_LEVEL


def tables(results: Results) -> str:
    header = ["op", "batch", OURS, "XLA", "target", f"{TWO_LEVEL} XLA", PEER, "reference"]
    return (
        f"{page.heading(results)}\n\nMicroseconds, and in brackets our speed-up.\n\n"
        f"{page.table(header, map(_row, results['calls']))}\n\n"
        f"{page.missed_targets(_misses(results))}"
    )


def _xla(record: Results) -> float:
    """The time of the fastest of the usual forms, which the targets are set against."""
    others = OURS, TWO_LEVEL, PEER
    return min(us for name, us in record["us"].items() if not name.startswith(others))


def _row(record: Results) -> list[str]:
    times, target = record["us"], record["target_speedup"]

    def against(us: float | None) -> str:
        return "" if us is None else f"{us:.1f} ({us / times[OURS]:.1f}x)"

    return [
        record["case"],
        str(record["batch"]),
        f"{times[OURS]:.1f}",
        against(_xla(record)),
        f"{target:g}x" if target else "",
        against(times.get(TWO_LEVEL)),
        against(min((us for name, us in times.items() if name.startswith(PEER)), default=None)),
        f"{times['reference']:.1f}",
    ]


def _misses(results: Results) -> Iterable[str]:
    for record in results["calls"]:
        speedup, target = _xla(record) / record["us"][OURS], record["target_speedup"]
        if target and speedup < target:
            where = f"{record['case']}, batch {record['batch']}"
            yield f"{where}: {speedup:.2f}x XLA, against {target:g}x."
