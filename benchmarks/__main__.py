"""The benchmark command line."""

import argparse
import json
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.

import jax

from benchmarks import report
from benchmarks.run import run
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("run", help="time the ops on this GPU, and write the results")
    ops = sorted({workload.case.op.__name__ for workload in WORKLOADS})
    measure.add_argument("--ops", nargs="+", choices=ops, default=ops, metavar="OP")
    measure.add_argument("--out", type=Path, required=True, help="a JSON file")
    show = commands.add_parser("report", help="print the tables for a file of results")
    show.add_argument("results", type=Path, nargs="?", default=report.RESULTS)
    commands.add_parser(
        "docs", help=f"regenerate the tables and the plot from {report.RESULTS.name}"
    )
    options = parser.parse_args()

    if options.command == "run":
        if jax.default_backend() != "gpu":
            parser.error("JAX sees no GPU")
        with options.out.open("a"):  # A path that cannot be written fails now, not after the run.
            pass
        results = run([w for w in WORKLOADS if w.case.op.__name__ in options.ops])
        options.out.write_text(report.to_json(results))
        print(report.tables(results))
    elif options.command == "report":
        print(report.tables(json.loads(options.results.read_text())))
    else:
        report.update_docs()


if __name__ == "__main__":
    main()
