"""One run on the GPU: every contender on every workload, checked and then timed."""

import importlib.util
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks import page, timing
from benchmarks.sampling.workloads import BATCHES, Workload
from pallas_ops.check.case import Case, Inputs

OURS, PEER = "pallas-ops", "FlashInfer"


def run(workloads: Sequence[Workload]) -> page.Results:
    jobs = [(workload, batch) for workload in workloads for batch in BATCHES]
    with ThreadPoolExecutor(8) as pool:
        compiled = list(pool.map(lambda job: _compile(*job), jobs))
    records = [_measure(*job, programs) for job, programs in zip(jobs, compiled, strict=True)]
    return page.conditions("flashinfer") | {"calls": records}


def _compile(workload: Workload, batch: int) -> dict[str, timing.Repeatable]:
    case = workload.case

    def with_options(form: Callable[..., Any], inputs: Inputs) -> Any:
        return form(**inputs, **case.options)

    functions = {OURS: case.function(None), "reference": case.function("xla")}
    functions |= {name: partial(with_options, form) for name, form in workload.forms.items()}
    return {
        name: timing.Repeatable(function, case.types(batch), case.in_place)
        for name, function in functions.items()
    }


def _measure(
    workload: Workload, batch: int, programs: dict[str, timing.Repeatable]
) -> page.Results:
    case, inputs = workload.case, workload.draw(batch)
    calls = {name: program.bind(inputs) for name, program in programs.items()}
    if importlib.util.find_spec("flashinfer"):
        from benchmarks.sampling import peers

        forms = peers.contenders(case.op.__name__, case.options | inputs)
        calls |= {f"{PEER} {name}": call for name, call in forms.items()}

    want = jax.tree.leaves(calls["reference"]())[0]
    for name, call in calls.items():
        got = jnp.from_dlpack(jax.tree.leaves(call())[0])
        if not _is_plausible(case, inputs, got, want, is_exact=name == OURS):
            raise RuntimeError(f"{name} is wrong on {case}, batch {batch}")
    times = {name: timing.flushed_kernel_time(call) for name, call in calls.items()}
    record = {
        "case": str(case),
        "batch": batch,
        "target_speedup": workload.speedups.get(batch),
        "us": {name: round(us, 2) for name, (us, _) in times.items()},
        "launches": times[OURS][1],
    }
    print(record, flush=True)
    return record


def _is_plausible(case: Case, inputs: Inputs, got: Any, want: Any, *, is_exact: bool) -> bool:
    """The others have random numbers of their own, so their tokens only have to be possible."""
    if case.op is po.sampling_probs:
        return np.allclose(got, want, rtol=1e-3, atol=0)
    if is_exact:  # But for a draw that lies on a boundary.
        return np.count_nonzero(got != want) <= got.size // 64
    if case.op is po.sample:  # FlashInfer's joint filter takes top-p of the whole row.
        filters = case.options | ({"top_p": 1} if "top_k" in case.options else {})
        probs = po.sampling_probs(inputs["logits"], **filters, implementation="xla")
        return bool(jnp.take_along_axis(probs, got[:, None], 1).all())
    if case.op is po.verify_chain_sampling:
        is_accepted = got[:, 1:] >= 0
        return bool((got[:, :-1] == inputs["candidates"][:, 1:])[is_accepted].all())
    return np.array_equal(got, want)
