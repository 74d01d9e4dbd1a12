"""The suites. Each has a module of workloads, a file of results and a section of the docs."""

import importlib
from collections.abc import Sequence

from benchmarks.runner import Workload

_NAMES = "rowwise small sampling formats matmul attention paged fused moe ternary rows models"

SUITES: dict[str, Sequence[Workload]] = {
    name: importlib.import_module(f"benchmarks.{name}.workloads").WORKLOADS
    for name in _NAMES.split()
}
