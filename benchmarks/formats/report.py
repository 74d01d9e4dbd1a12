"""A table from the results of a run."""

from benchmarks import page
from benchmarks.page import Results


def tables(results: Results) -> str:
    rows, misses = [], []
    for record in results["calls"]:
        share, target = page.copy_share(results, record), record["target_copy_share"]
        times = (f"{us:.1f}" for us in record["us"].values())
        rows.append([record["case"], f"{share:.1%}", f"{target:.0%}" if target else "", *times])
        if target and share < target:
            misses.append(f"{record['case']}: {share:.1%} of the ceiling, against {target:.0%}.")
    header = ["op", "of ceiling", "target", "pallas-ops, µs", "reference, µs"]
    return f"{page.heading(results)}\n\n{page.table(header, rows)}\n\n{page.missed_targets(misses)}"
