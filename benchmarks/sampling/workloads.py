"""Sampling and speculative verification, beside plain JAX and FlashInfer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.ops import COPY, XLA, Form, OpWorkload, Peer, is_close, least_bytes, unchanged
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


def _rejections(rows: int) -> np.ndarray:
    """Where each chain stops. One in five keeps all its drafts."""
    return (np.arange(rows) + 2) % (DRAFTS + 1)


def _with_rejections(inputs: Inputs) -> Inputs:
    """The draft gives its token 0.9 and the target two thirds, so a uniform of 0.9 rejects it."""
    stops = _rejections(len(inputs["uniform"]))[:, None] == np.arange(DRAFTS + 1)
    inputs = _likely_drafts(inputs) | {"uniform": np.where(stops, 0.9, 0.1).astype(F32)}
    drafts = inputs["candidates"][:, 1:, None]
    np.put_along_axis(inputs["draft_probs"], drafts, 3, -1)
    inputs["draft_probs"] /= inputs["draft_probs"].sum(-1, keepdims=True)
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
    if case.op is po.verify_tree_sampling:
        is_accepted = want[:, 1:] >= 0
        return np.array_equal(got < 0, want < 0) and bool((got == want)[:, :-1][is_accepted].all())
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
            {XLA: speedups[batch]} if batch in speedups else {},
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
    """At batch 64 the plain calls are held to a copy, as a third of XLA's time is less."""

    def rows(op: Any, label: str, arguments: Any, forms: Any) -> Iterator[OpWorkload]:
        is_near_copy = not label
        for row in _at_each_batch(Case(op, f"{size}{label}", arguments, "cuda"), forms):
            rivals = {XLA, *(name.partition(",")[0] for name in row.forms)}
            targets: Any = dict.fromkeys(rivals, 1 if row.rows == 1 else 3)
            targets = {COPY: 0.85} if is_near_copy and row.rows > 1 else targets
            moved = 4 * size * row.rows
            if op is po.verify_chain_rejection:
                row = replace(row, adjust=_with_rejections)
                moved += 4 * size * int((_rejections(row.rows) < DRAFTS).sum())
            elif "logits" in row.case.types(1):
                moved = least_bytes(row.case, row.rows)
            yield replace(row, targets=targets, peers=(), bytes_moved=moved)

    penalised = partial(cases.penalised, vocabulary=size, dtype=F32, history=(2048, 512))
    scored, trees = (
        partial(cases.scored, vocabulary=size),
        partial(cases.trees, nodes=16, vocabulary=size),
    )
    drafted = partial(cases.drafted, length=DRAFTS + 1, vocabulary=size)
    yield from rows(po.apply_penalties, "", penalised, xla.PENALTIES)
    yield from rows(po.token_logprobs, "", scored, xla.LOGPROBS)
    yield from rows(po.token_logprobs, ", top 20", partial(scored, top=20), xla.LOGPROBS)
    yield from rows(po.verify_chain_rejection, "", drafted, xla.REJECTION)
    yield from rows(po.verify_tree_sampling, ", 16 nodes", trees, xla.TREE)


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
