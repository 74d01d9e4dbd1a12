"""What is timed, and the targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

import pallas_ops as po
from benchmarks.sampling import xla
from pallas_ops.check.case import BF16, F32, Case, Inputs, Random
from pallas_ops.sampling import cases

BATCHES = (1, 64)
VOCABULARY = 128256
DRAFTS = 4


@dataclass(frozen=True)
class Workload:
    """A case, and its forms in plain JAX besides the reference.

    Attributes:
      speedups: For each batch that has a target: the best XLA form's time over ours.
    """

    case: Case
    forms: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    speedups: Mapping[int, float] = field(default_factory=dict)

    def draw(self, batch: int) -> Inputs:
        inputs = self.case.draw(batch)
        if "target_probs" in inputs:  # Drafts that pass about two times in three.
            drafts = np.roll(inputs["candidates"].clip(0), -1, 1)[..., None]
            for name in inputs.keys() & {"target_probs", "draft_probs"}:
                np.put_along_axis(inputs[name], drafts, 2 * inputs[name].sum(-1, keepdims=True), -1)
                inputs[name] /= inputs[name].sum(-1, keepdims=True)
            inputs["candidates"] = inputs["candidates"].clip(0)
        return jax.device_put(inputs)


def _chains(rows: int, has_draft: bool) -> dict[str, Any]:
    arguments = cases.chains(rows, DRAFTS + 1, VOCABULARY, has_draft)
    del arguments["threshold_acc"]
    return arguments


def _flat(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.normal(size=size)


def _zipf(rng: np.random.Generator, size: int) -> np.ndarray:
    """Logits whose probabilities fall as their rank to the power 1.5."""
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

WORKLOADS = (
    Workload(_CHAIN, xla.CHAIN, {1: 2, 64: 3}),
    Workload(_WITH_DRAFT, xla.CHAIN, {1: 2, 64: 3}),
    Workload(_top_k(po.sample, dtype=F32), xla.SAMPLE_TOP_K, {1: 2.5, 64: 20}),
    Workload(_top_k(po.sample, dtype=BF16), xla.SAMPLE_TOP_K, {1: 2.5, 64: 20}),
    Workload(_filtering(po.sample, "top-p 0.9", F32, top_p=0.9), xla.SAMPLE_TOP_P),
    Workload(_filtering(po.sample, "top-p 0.9, Zipf", F32, _zipf, top_p=0.9), xla.SAMPLE_TOP_P),
    Workload(_filtering(po.sample, "no filter", F32), xla.SAMPLE),
    Workload(_top_k(po.sampling_probs, dtype=F32), xla.PROBS_TOP_K),
    Workload(Case(po.verify_chain_greedy, "", partial(cases.matches, length=DRAFTS + 1), "cuda")),
)
