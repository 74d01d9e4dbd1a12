"""Sampling and speculative verification, beside plain JAX and FlashInfer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.ops import XLA, Form, OpWorkload, Peer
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
            np.put_along_axis(inputs[name], drafts, 2 * inputs[name].sum(-1, keepdims=True), -1)
            inputs[name] /= inputs[name].sum(-1, keepdims=True)
        inputs["candidates"] = inputs["candidates"].clip(0)
    return inputs


def _is_plausible(case: Case, name: str, inputs: Inputs, results: Any, wanted: Any) -> bool:
    """Other contenders draw their own random numbers, so their tokens only have to be possible."""
    got, want = results[0], wanted[0]
    if case.op is po.sampling_probs:
        return np.allclose(got, want, rtol=1e-3, atol=0)
    if name in (OURS, BASELINE):  # They are exact, but for a draw that lies on a boundary.
        return np.count_nonzero(got != want) <= got.size // 64
    if case.op is po.sample:  # FlashInfer's joint filter takes top-p of the whole row.
        filters = case.options | ({"top_p": 1} if "top_k" in case.options else {})
        probs = po.sampling_probs(inputs["logits"], **filters, implementation="xla")
        return bool(jnp.take_along_axis(probs, got[:, None], 1).all())
    if case.op is po.verify_chain_sampling:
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
            adjust=_likely_drafts,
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


def _on_request(op: Any, arguments: Callable[[int], Inputs]) -> Iterator[OpWorkload]:
    for batch in BATCHES:
        case, targets = Case(op, f"batch {batch}", arguments, "cuda"), {XLA: 3 if batch > 1 else 1}
        judge, name = partial(_is_plausible, case), f"{XLA}, reference"
        yield OpWorkload(
            case, batch, targets, is_right=judge, reference=name, implementation="cuda"
        )


WORKLOADS = (
    *_at_each_batch(_CHAIN, xla.CHAIN, {1: 2, 64: 3}),
    *_at_each_batch(_WITH_DRAFT, xla.CHAIN, {1: 2, 64: 3}),
    *_at_each_batch(_top_k(po.sample, dtype=F32), xla.SAMPLE_TOP_K, {1: 2.5, 64: 20}),
    *_at_each_batch(_top_k(po.sample, dtype=BF16), xla.SAMPLE_TOP_K, {1: 2.5, 64: 20}),
    *_at_each_batch(_filtering(po.sample, "top-p 0.9", F32, top_p=0.9), xla.SAMPLE_TOP_P),
    *_at_each_batch(
        _filtering(po.sample, "top-p 0.9, Zipf", F32, _zipf, top_p=0.9), xla.SAMPLE_TOP_P
    ),
    *_at_each_batch(_filtering(po.sample, "no filter", F32), xla.SAMPLE),
    *_at_each_batch(_top_k(po.sampling_probs, dtype=F32), xla.PROBS_TOP_K),
    *_at_each_batch(
        Case(po.verify_chain_greedy, "", partial(cases.matches, length=DRAFTS + 1), "cuda"), {}
    ),
    *_on_request(po.verify_chain_rejection, lambda n: cases.drafted(n, DRAFTS + 1, VOCABULARY)),
    *_on_request(po.verify_tree_greedy, lambda n: cases.matched_trees(n, 16)),
    *_on_request(po.verify_tree_sampling, lambda n: cases.trees(n, 16, VOCABULARY)),
)
