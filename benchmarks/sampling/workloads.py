"""Sampling and speculative verification, beside plain JAX and FlashInfer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.ops import XLA, Form, OpWorkload, Peer, is_close, least_bytes, unchanged
from benchmarks.runner import BASELINE, OURS
from benchmarks.sampling import xla
from pallas_ops.check.case import BF16, F32, Case, Inputs, Random
from pallas_ops.sampling import cases

BATCHES = (1, 64)
VOCABULARY = 128256
DRAFTS = 4


def _likely_drafts(inputs: Inputs) -> Inputs:
    """Makes each draft pass about two times in three."""
    if "target_probs" in inputs:
        drafts = np.roll(inputs["candidates"].clip(0), -1, 1)[..., None]
        for name in inputs.keys() & {"target_probs", "draft_probs"}:
            own = drafts[:, : inputs[name].shape[1]]
            np.put_along_axis(inputs[name], own, 2 * inputs[name].sum(-1, keepdims=True), -1)
            inputs[name] /= inputs[name].sum(-1, keepdims=True)
        inputs["candidates"] = inputs["candidates"].clip(0)
    return inputs


def _is_plausible(case: Case, name: str, inputs: Inputs, results: Any, wanted: Any) -> bool:
    """Other contenders draw their own random numbers, so their tokens only have to be possible."""
    got, want = results[0], wanted[0]
    if case.op is po.sampling_probs:
        return np.allclose(got, want, rtol=1e-3, atol=0)
    if case.op in (po.apply_penalties, po.token_logprobs):
        return is_close(name, inputs, results, wanted)
    if name in (OURS, BASELINE):  # They are exact, but for a draw that lies on a boundary.
        return np.count_nonzero(got != want) <= got.size // 64
    if case.op is po.sample:  # FlashInfer's joint filter takes top-p of the whole row.
        filters = case.options | ({"top_p": 1} if "top_k" in case.options else {})
        probs = po.sampling_probs(inputs["logits"], **filters, implementation="xla")
        return bool(jnp.take_along_axis(probs, got[:, None], 1).all())
    if case.op in (po.verify_chain_sampling, po.verify_chain_rejection):
        is_accepted = got[:, 1:] >= 0
        return bool((got[:, :-1] == inputs["candidates"][:, 1:])[is_accepted].all())
    return np.array_equal(got, want)


def _at_each_batch(
    case: Case, forms: Mapping[str, Callable[..., Any]], speedups: Mapping[int, float] = {}
) -> Iterator[OpWorkload]:
    """`speedups` are those wanted over the usual forms in XLA, by batch."""

    def form(function: Callable[..., Any]) -> Form:
        return Form(lambda inputs: function(**inputs, **case.options))

    names = {name: f"{name} {XLA}" if name == xla.TWO_LEVEL else f"{XLA}, {name}" for name in forms}
    for batch in BATCHES:
        yield OpWorkload(
            replace(case, label=f"{case.label}, batch {batch}".removeprefix(", ")),
            batch,
            {XLA: speedups[batch]} if speedups else {},
            {names[name]: form(function) for name, function in forms.items()},
            [Peer("flashinfer", "flashinfer", "contenders", {"op": case.op.__name__})],
            adjust=_likely_drafts
            if "target_probs" in case.types(1) and "parents" not in case.types(1)
            else unchanged,
            is_right=partial(_is_plausible, case),
            reference=f"{XLA}, reference",
        )


def _chains(rows: int, has_draft: bool) -> dict[str, Any]:
    arguments = cases.chains(rows, DRAFTS + 1, VOCABULARY, has_draft)
    del arguments["threshold_acc"]
    return arguments


def _flat(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.normal(size=size)


def _zipf(rng: np.random.Generator, size: int) -> np.ndarray:
    """Draws logits whose probabilities fall as their rank to the power 1.5."""
    return rng.exponential(1.5, size)


def _filtering(
    op: Callable[..., Any], label: str, dtype: Any, values: Any = _flat, **settings: Any
) -> Case:
    key = {"key": cases.KEY} if op is po.sample else {}
    return Case(
        op,
        f"{np.dtype(dtype).name.replace('loat', '')} {label}".strip(),
        lambda rows: key | {"logits": Random((rows, VOCABULARY), dtype, values)} | settings,
        kernel="cuda",
    )


_CHAIN = Case(po.verify_chain_sampling, "", partial(_chains, has_draft=False), kernel="cuda")
_WITH_DRAFT = replace(_CHAIN, label="with draft_probs", arguments=partial(_chains, has_draft=True))
_top_k = partial(_filtering, label="top-k 50, top-p 0.9", top_k=50, top_p=0.9)


def _for_servers(size: int) -> Iterator[OpWorkload]:
    """Each is to beat XLA three times over at batch 64, unless it is near the speed of a copy."""
    table: list[tuple[Any, str, Callable[[int], Inputs], Any]] = [
        (
            po.apply_penalties,
            "",
            lambda n: cases.penalised(n, size, F32, (2048, 512)),
            xla.PENALTIES,
        ),
        (po.token_logprobs, "", lambda n: cases.scored(n, size), xla.LOGPROBS),
        (po.token_logprobs, ", top 20", lambda n: cases.scored(n, size, top=20), xla.LOGPROBS),
        (
            po.verify_chain_rejection,
            "",
            lambda n: cases.drafted(n, DRAFTS + 1, size),
            xla.REJECTION,
        ),
        (po.verify_tree_sampling, ", 16 nodes", lambda n: cases.trees(n, 16, size), {}),
    ]
    for op, label, arguments, forms in table:
        case = Case(op, f"{size}{label}", arguments, "cuda")
        for workload in _at_each_batch(case, forms, {1: 1, 64: 3}):
            moved = least_bytes(case, workload.rows) if "logits" in case.types(1) else None
            yield replace(workload, peers=(), bytes_moved=moved)


WORKLOADS = (
    *_at_each_batch(_CHAIN, xla.CHAIN, {1: 2, 64: 3}),
    *_at_each_batch(_WITH_DRAFT, xla.CHAIN, {1: 2, 64: 3}),
    *_at_each_batch(_top_k(po.sample, dtype=F32), xla.SAMPLE_TOP_K, {1: 2.5, 64: 20}),
    *_at_each_batch(_top_k(po.sample, dtype=BF16), xla.SAMPLE_TOP_K, {1: 2.5, 64: 20}),
    *_at_each_batch(_filtering(po.sample, "top-p 0.9", F32, top_p=0.9), xla.SAMPLE_TOP_P),
    *_at_each_batch(
        _filtering(po.sample, "top-p 0.9, Zipf", F32, _zipf, top_p=0.9), xla.SAMPLE_TOP_P
    ),
    *_at_each_batch(_filtering(po.sample, "no filter", F32), xla.SAMPLE, {1: 1, 64: 1}),
    *_at_each_batch(_top_k(po.sampling_probs, dtype=F32), xla.PROBS_TOP_K),
    *_at_each_batch(
        Case(po.verify_chain_greedy, "", partial(cases.matches, length=DRAFTS + 1), "cuda"), {}
    ),
    *_at_each_batch(
        _filtering(po.sample, "top-k 1000, top-p 0.9", F32, top_k=1000, top_p=0.9), xla.SAMPLE_TOP_K
    ),
    *_for_servers(VOCABULARY),
    *_for_servers(262144),
    *(
        replace(workload, peers=())
        for workload in _at_each_batch(
            Case(po.verify_tree_greedy, "16 nodes", partial(cases.matched_trees, nodes=16), "cuda"),
            {},
            {1: 1, 64: 3},
        )
    ),
)
