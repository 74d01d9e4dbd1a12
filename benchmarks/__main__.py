"""The benchmark command line."""

import argparse
import json
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.

import jax

from benchmarks import page
from benchmarks.models import report as models
from benchmarks.rowwise import report as rowwise
from benchmarks.suites import SUITES, recorded, updated_page


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("run", help="time a suite on this GPU, and write the results")
    measure.add_argument("suite", choices=SUITES)
    measure.add_argument("--ops", nargs="+", metavar="OP", help="ops or models (default: all)")
    measure.add_argument("--out", type=Path, required=True, help="a JSON file")
    show = commands.add_parser("report", help="print the tables for a file of results")
    show.add_argument("suite", choices=SUITES)
    show.add_argument("results", type=Path, nargs="?", help="default: the recorded ones")
    commands.add_parser("docs", help="regenerate the tables and plots from the recorded results")
    options = parser.parse_args()

    if options.command == "docs":
        page.PAGE.write_text(updated_page())
        rowwise.plot(recorded("rowwise"))
        models.plot(recorded("models"))
        return
    suite = SUITES[options.suite]
    if options.command == "report":
        file = options.results or page.results_file(options.suite)
        if not file.is_file():
            parser.error(f"there are no results in {file}; `run` writes them")
        print(suite.tables(json.loads(file.read_text())))
        return

    known = sorted(set(map(suite.subject, suite.workloads)))
    if unknown := set(options.ops or ()) - set(known):
        parser.error(f"unknown op {min(unknown)!r}; choose from {', '.join(known)}")
    if jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU")
    with options.out.open("a"):  # A path that cannot be written fails now, not after the run.
        pass
    results = suite.run([w for w in suite.workloads if suite.subject(w) in (options.ops or known)])
    options.out.write_text(page.to_json(results))
    print(suite.tables(results))


if __name__ == "__main__":
    main()
