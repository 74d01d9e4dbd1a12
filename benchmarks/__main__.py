"""The benchmark command line."""

import argparse
import json
import os
import sys
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.

import jax

from benchmarks import pool, report, timing
from benchmarks.runner import Record
from benchmarks.suites import SUITES, chosen


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("run", help="time suites on this GPU, and write the results")
    measure.add_argument("suites", nargs="+", choices=SUITES, metavar="suite", help="%(choices)s")
    measure.add_argument("--ops", nargs="+", metavar="OP", help="ops or models (default: all)")
    measure.add_argument(
        "--out",
        type=Path,
        required=True,
        help="a JSON file for one suite, or a folder that gets SUITE/results.json for each",
    )
    measure.add_argument("--baseline", type=Path, help="a checkout of another commit, to time too")
    measure.add_argument("--rows", default="", metavar="REGEX", help="only the rows that match")
    measure.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes that compile"
    )
    show = commands.add_parser("report", help="print the table and the missed targets of a run")
    show.add_argument("suite", choices=SUITES)
    show.add_argument("results", type=Path, nargs="?", help="default: the recorded ones")
    commands.add_parser("docs", help="regenerate the tables and plots from the recorded results")
    options = parser.parse_args()

    if options.command == "run":
        return _run(options, measure)
    if options.command == "report":
        file = options.results or report.results_file(options.suite)
        if not file.is_file():
            parser.error(f"there are no results in {file}; `run` writes them")
        _show(options.suite, json.loads(file.read_text()))
        return 0
    from benchmarks import plots

    report.PAGE.write_text(report.updated_page(SUITES))
    plots.bandwidth(report.recorded("rowwise"))
    plots.models(report.recorded("models"))
    return 0


def _run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    known = sorted({workload.subject for suite in options.suites for workload in SUITES[suite]})
    if unknown := set(options.ops or ()) - set(known):
        parser.error(f"unknown op {min(unknown)!r}; choose from {', '.join(known)}")
    if len(options.suites) > 1 and not options.out.is_dir():
        parser.error("for several suites, --out must be a folder that exists")
    if options.baseline and not (options.baseline / "pallas_ops").is_dir():
        parser.error(f"{options.baseline} is no checkout: it has no pallas_ops folder")
    if jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU")
    load = partial(chosen, options.suites, options.ops or known, options.rows)
    if not (workloads := load()):
        parser.error(f"no row matches {options.rows!r}")
    homes = [next(name for name in options.suites if x in SUITES[name]) for x in workloads]
    files = {
        suite: report.results_file(suite, options.out) if options.out.is_dir() else options.out
        for suite in homes
    }
    try:
        kept = {x: report.rows_to_keep(file, SUITES[x], workloads) for x, file in files.items()}
    except ValueError as error:
        parser.error(f"--out: {error}")
    for file in files.values():  # A path that cannot be written fails now, not after the run.
        file.parent.mkdir(exist_ok=True)
        file.open("a").close()

    records: dict[int, Record] = {}

    def save(suite: str, ceiling: int | None) -> report.Results:
        own = [records[i] for i in sorted(records) if homes[i] == suite]
        results = report.results_of(own, ceiling)
        files[suite].write_text(report.to_json(report.merged(results, kept[suite], SUITES[suite])))
        return results

    for number, record in pool.run(load, max(options.jobs, 1), options.baseline):
        records[number] = record
        save(homes[number], kept[homes[number]]["copy_gb_per_s"])
    ceiling = timing.copy_ceiling()  # It comes last, since this process then holds its memory.
    for suite in files:
        _show(suite, save(suite, ceiling))
    return int(any("failed" in record for record in records.values()))


def _show(suite: str, results: report.Results) -> None:
    print(report.table(results))
    print("\n".join(report.misses(results, SUITES[suite])) or "Every target is met.", end="\n\n")


if __name__ == "__main__":
    sys.exit(main())
