"""The command line."""

import argparse
import sys
from collections.abc import Sequence

import jax

from pallas_ops.check.bench import bench
from pallas_ops.check.cases import CASES, FIRST_CASES
from pallas_ops.check.command import check
from pallas_ops.ffi.command import architecture, build


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m pallas_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Run each op's kernel against its reference: on the GPU, or else interpreted."
    checking = commands.add_parser("check", help=summary, description=summary)
    checking.add_argument("ops", nargs="*", metavar="op", help="the ops to check (default: all)")
    checking.add_argument("--quick", action="store_true", help="check one small case of each op")
    summary = "Compile the CUDA kernels into their cache now, not at first use."
    commands.add_parser("build", help=summary, description=summary).add_argument(
        "architectures",
        nargs="*",
        type=architecture,
        metavar="architecture",
        help="such as sm_80 or sm_120 (default: this GPU's, or sm_90a without one)",
    )
    summary = "Time the main ops beside XLA on this GPU, and print a table in Markdown."
    timing = commands.add_parser("bench", help=summary, description=summary)
    options = parser.parse_args(arguments)
    if options.command == "bench":
        if jax.default_backend() != "gpu":
            timing.error(f"it needs a GPU, and JAX is running on {jax.default_backend()}")
        return 0 if bench() else 1
    if options.command == "build":
        return 0 if build(options.architectures) else 1

    known = sorted({case.op.__name__ for case in CASES})
    if unknown := [op for op in options.ops if op not in known]:
        checking.error(f"unknown op {unknown[0]!r}; choose from {', '.join(known)}")
    cases = FIRST_CASES if options.quick else CASES
    chosen = [case for case in cases if case.op.__name__ in (options.ops or known)]
    return 0 if check(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
