"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from pallas_ops.check.cases import CASES
from pallas_ops.check.command import check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pallas_ops")
    summary = "Run each op's kernel against its reference: on the GPU, or else interpreted."
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check", help=summary, description=summary
    )
    command.add_argument("ops", nargs="*", metavar="op", help="the ops to check (default: all)")
    ops = parser.parse_args(arguments).ops

    known = sorted({case.op.__name__ for case in CASES})
    if unknown := [op for op in ops if op not in known]:
        command.error(f"unknown op {unknown[0]!r}; choose from {', '.join(known)}")
    return 0 if check([case for case in CASES if case.op.__name__ in (ops or known)]) else 1


if __name__ == "__main__":
    sys.exit(main())
