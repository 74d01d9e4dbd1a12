"""The suites. Each has a module of workloads, a file of results and a section of the docs."""

import importlib
import re
from collections.abc import Sequence

from benchmarks.runner import Workload

_NAMES = """
    rowwise small sampling formats matmul attention paged fused moe linear gradients ternary rows
    models serving finetune
"""

SUITES: dict[str, Sequence[Workload]] = {
    name: importlib.import_module(f"benchmarks.{name}.workloads").WORKLOADS
    for name in _NAMES.split()
}


def chosen(suites: Sequence[str], subjects: Sequence[str], pattern: str) -> list[Workload]:
    workloads = (workload for suite in suites for workload in SUITES[suite])
    return [x for x in workloads if x.subject in subjects and re.search(pattern, str(x))]
