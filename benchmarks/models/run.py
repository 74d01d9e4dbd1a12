"""Checks, times and profiles whole models."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchmarks import page, timing
from benchmarks.contest import OURS, fastest_forms
from benchmarks.models.tasks import Program, Programs
from benchmarks.models.workloads import PLAIN, Workload
from benchmarks.page import Results

_CHECKED_LAYERS, _TOLERANCE = 2, 0.01


def run(workloads: Sequence[Workload]) -> Results:
    """Profiles come last, since the profiler slows launches for good."""
    records = [_timed(workload) for workload in workloads]
    for workload, record in zip(workloads, records, strict=True):
        programs = workload.task.programs(workload.shape, {})
        record |= _profile(programs.pop(OURS), workload.task.steps)
    return page.conditions() | {"calls": records}


def check_agreement(programs: Programs) -> None:
    """By the median token, since rounding sends a few to other experts."""
    states = {name: np.float32(p.bind()())[p.comparable] for name, p in programs.items()}
    ours = states.pop(OURS)
    for name, theirs in states.items():
        errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
        if not (error := np.median(errors)) < _TOLERANCE:
            raise RuntimeError(f"{OURS} and {name} differ by {error:.1%}")


def _timed(workload: Workload) -> Results:
    task, shape, forms = workload.task, workload.shape, workload.forms()
    check_agreement(task.programs(replace(shape, layers=_CHECKED_LAYERS), forms))
    programs = task.programs(shape, forms)
    times = {name: timing.wall_time(p.bind()) / task.steps for name, p in programs.items()}
    print(workload, times, flush=True)
    targets = {PLAIN: workload.target} if workload.target else {}
    return {"case": str(workload), "us": fastest_forms(times), "targets": targets}


def _profile(program: Program, steps: int) -> Results:
    """The launches of a step, and the microseconds that it spends in each kernel."""
    call = program.bind()
    call()
    kernels = timing.trace_kernels(call)
    times: dict[str, float] = defaultdict(float)
    for name, milliseconds in kernels:
        times[name.rstrip("_0123456789")] += 1e3 * milliseconds / steps
    slowest = sorted(times, key=times.__getitem__, reverse=True)
    return {
        "launches": round(len(kernels) / steps),
        "kernels": {name: round(times[name], 1) for name in slowest},
    }
