"""One run on the GPU: every workload, checked bit for bit and then timed."""

from collections.abc import Sequence

import jax

from benchmarks import page, timing
from benchmarks.formats.workloads import Workload


def run(workloads: Sequence[Workload]) -> page.Results:
    records = [_measure(workload) for workload in workloads]
    return page.conditions() | {"copy_gb_per_s": timing.copy_ceiling(), "calls": records}


def _measure(workload: Workload) -> page.Results:
    case, types = workload.case, workload.case.types(workload.rows)
    copies = timing.copies_of(case.draw(workload.rows))
    calls = {}
    for name, implementation in ("pallas-ops", None), ("reference", "xla"):
        program = timing.Repeatable(case.function(implementation), types, case.in_place)
        calls[name] = [program.bind(inputs) for inputs in copies]

    got, want = (jax.tree.leaves(each[0]()) for each in calls.values())
    if not all((a == b).all() for a, b in zip(got, want, strict=True)):
        raise RuntimeError(f"the kernel differs from the reference on {case}")
    record = {
        "case": str(case),
        "bytes": sum(x.nbytes for x in jax.tree.leaves((copies[0], want))),
        "target_copy_share": workload.copy_share,
        "us": {name: round(timing.kernel_time(each), 2) for name, each in calls.items()},
    }
    print(record, flush=True)
    return record
