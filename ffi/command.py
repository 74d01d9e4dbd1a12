"""`python -m pallas_ops build`."""

import argparse
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pallas_ops.ffi import cache
from pallas_ops.ffi.compiler import BuildError
from pallas_ops.ffi.library import SOURCES, architecture_of, default_architecture
from pallas_ops.runtime import gpu


def architecture(name: str) -> str:
    """The name under which a GPU of architecture `name` looks for its libraries."""
    capability = gpu.parse_architecture(name)
    if capability is None or capability < gpu.AMPERE:
        raise argparse.ArgumentTypeError(f"must be sm_80 or later, such as sm_90a, got {name!r}")
    return architecture_of(capability)


def build(architectures: Sequence[str]) -> bool:
    """Prints the path of each library, or why it could not be built. Returns whether all were."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(cache.build, source, name)
            for name in dict.fromkeys(architectures or [default_architecture()])
            for source in sorted(SOURCES.glob("*.cu"))
        ]
        for job in jobs:
            try:
                print(job.result(), flush=True)
            except BuildError as error:
                print(f"error: {error}", file=sys.stderr)
    return not any(job.exception() for job in jobs)
