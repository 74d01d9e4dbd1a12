"""Checks, times and profiles whole models."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from benchmarks import page, timing
from benchmarks.contest import OURS, fastest_forms
from benchmarks.models.tasks import Programs, abstract
from benchmarks.models.workloads import PLAIN, Workload
from benchmarks.page import Results

_CHECKED_LAYERS, _TOLERANCE = 2, 0.01

Compiled = Mapping[str, Any]


def run(workloads: Sequence[Workload]) -> Results:
    """Profiles come last, since the profiler slows launches for good."""
    shallow = [w._replace(shape=replace(w.shape, layers=_CHECKED_LAYERS)) for w in workloads]
    compiled = _compile([*workloads, *shallow])
    for workload in shallow:
        check_agreement(workload.programs(), compiled[workload])
    records = [_timed(workload, compiled[workload]) for workload in workloads]
    for workload, record in zip(workloads, records, strict=True):
        record |= _profile(workload, compiled[workload])
    return page.conditions() | {"calls": records}


def check_agreement(programs: Programs, compiled: Compiled) -> None:
    """By the median token, since rounding sends a few to other experts."""
    states = {
        name: np.float32(program.bind(compiled.get(name))())[program.comparable]
        for name, program in programs.items()
    }
    ours = states.pop(OURS)
    for name, theirs in states.items():
        errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
        if not (error := np.median(errors)) < _TOLERANCE:
            raise RuntimeError(f"{OURS} and {name} differ by {error:.1%}")


def _compile(workloads: Sequence[Workload]) -> dict[Workload, Compiled]:
    """In threads. XLA's autotuner takes the GPU for one of them at a time."""
    futures: dict[Workload, dict[str, Future[Any]]] = {workload: {} for workload in workloads}
    with ThreadPoolExecutor() as pool:
        for workload, own in futures.items():
            for name, program in abstract(workload.programs).items():
                own[name] = pool.submit(program.jitted().lower(*program.arguments).compile)
    return {w: {name: f.result() for name, f in own.items()} for w, own in futures.items()}


def _timed(workload: Workload, compiled: Compiled) -> Results:
    queued, awaited = {}, {}
    for name, program in workload.programs().items():
        times = timing.step_times(program.bind(compiled[name]))
        queued[name], awaited[name] = (us / workload.task.steps for us in times)
    print(workload, queued, awaited, flush=True)
    return {
        "case": str(workload),
        "us": fastest_forms(queued),
        "awaited_us": fastest_forms(awaited),
        "targets": {PLAIN: workload.target} if workload.target else {},
    }


def _profile(workload: Workload, compiled: Compiled) -> Results:
    """The launches of a step, and the microseconds that it spends in each kernel."""
    task, steps = workload.task, workload.task.steps
    call = task.programs(workload.shape, {})[OURS].bind(compiled[OURS])
    jax.block_until_ready(call())
    kernels = timing.trace_kernels(call)
    times: dict[str, float] = defaultdict(float)
    for name, milliseconds in kernels:
        times[name.rstrip("_0123456789")] += 1e3 * milliseconds / steps
    slowest = sorted(times, key=times.__getitem__, reverse=True)
    return {
        "launches": round(len(kernels) / steps),
        "kernels": {name: round(times[name], 1) for name in slowest},
    }
