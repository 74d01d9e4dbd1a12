"""Sampling and verification at the vocabularies of real models, and at some awkward ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pallas_ops.check.case import BF16, F16, F32, Case, Random, integers, normal, updated
from pallas_ops.sampling.api import (
    apply_penalties,
    sample,
    sampling_probs,
    token_logprobs,
)
from pallas_ops.sampling.speculative import (
    verify_chain_greedy,
    verify_chain_rejection,
    verify_chain_sampling,
    verify_tree_greedy,
    verify_tree_sampling,
)

KEY = Random((2,), np.uint32, lambda rng, size: rng.integers(2**32, size=size))


def _one_of(rows: int, values: Sequence[float], dtype: Any = F32) -> Random:
    return Random((rows,), dtype, lambda rng, size: rng.choice(values, size))


def _uniform(*shape: int) -> Random:
    return Random(shape, F32, lambda rng, size: rng.random(size, np.float32))


def _masses(*shape: int) -> Random:
    """Multiples of a power of two with a sum near 1, which is then exact in any order."""
    unit = 2.0 ** -(shape[-1].bit_length() + 1)
    return Random(shape, F32, lambda rng, size: unit * rng.integers(8, size=size))


def logits(rows: int, vocabulary: int, dtype: Any = F32, **settings: Any) -> dict[str, Any]:
    return {"logits": normal(rows, vocabulary, dtype=dtype, std=5)} | settings


def mixed(rows: int, vocabulary: int, dtype: Any = F32) -> dict[str, Any]:
    """A batch of requests, each with settings of its own."""
    return logits(
        rows,
        vocabulary,
        dtype,
        temperature=_one_of(rows, [0, 0.6, 0.8, 1, 1.3]),
        top_k=_one_of(rows, [0, 0, 1, 20, 64, 2500], np.int32),
        top_p=_one_of(rows, [0.5, 0.9, 1]),
        min_p=_one_of(rows, [0, 0, 0.05]),
    )


def seeded(rows: int, vocabulary: int, **settings: Any) -> dict[str, Any]:
    return logits(rows, vocabulary, key=replace(KEY, shape=(rows, 2)), **settings)


def penalised(
    rows: int, vocabulary: int, dtype: Any = F32, history: tuple[int, int] = (700, 300)
) -> dict[str, Any]:
    """Histories with padding, in which the output repeats itself."""
    return logits(
        rows,
        vocabulary,
        dtype,
        prompt_tokens=integers(rows, history[0], low=-20, high=vocabulary + 20),
        output_tokens=integers(rows, history[1], low=-1, high=history[1] + 1),
        repetition=_one_of(rows, [0.8, 1, 1.3]),
        frequency=_one_of(rows, [0, 0.5]),
        presence=_one_of(rows, [-1, 0, 2]),
    )


def scored(rows: int, vocabulary: int, dtype: Any = F32, top: int = 0) -> dict[str, Any]:
    return logits(rows, vocabulary, dtype, tokens=integers(rows, high=vocabulary), top=top)


def matches(rows: int, length: int, odds: int = 4, **options: Any) -> dict[str, Any]:
    """Chains in which the target disagrees with one draft in `odds`."""
    return {
        "candidates": Random((rows, length), np.int32, lambda rng, size: np.arange(size) % length),
        "target_tokens": Random(
            (rows, length),
            np.int32,
            lambda rng, size: np.arange(size) % length + (rng.integers(odds, size=size) > 0),
        ),
    } | options


def chains(
    rows: int, length: int, vocabulary: int, has_draft: bool = False, **options: Any
) -> dict[str, Any]:
    """Chains with a `threshold_acc` so low that most drafts pass."""
    return {
        "candidates": integers(rows, length, low=-1, high=vocabulary),
        "target_probs": _masses(rows, length, vocabulary),
        "uniform": _uniform(rows, length),
        "uniform_final": _uniform(rows),
        "draft_probs": updated(_masses(rows, length, vocabulary)) if has_draft else None,
        "threshold_acc": 2.0 ** -(vocabulary.bit_length() - 1),
    } | options


def drafted(rows: int, length: int, vocabulary: int, has_draft: bool = True) -> dict[str, Any]:
    arguments = chains(rows, length, vocabulary)
    del arguments["threshold_acc"]
    return arguments | {"draft_probs": _masses(rows, length - 1, vocabulary) if has_draft else None}


def _parents(rows: int, nodes: int) -> Random:
    """Most nodes have three children. A few hang from an earlier node instead, or from none."""
    regular = np.tile((np.arange(nodes) + 2) // 3, rows)
    return Random(
        (rows, nodes), np.int32, lambda rng, size: regular[:size] - rng.geometric(0.9, size)
    )


def matched_trees(rows: int, nodes: int) -> dict[str, Any]:
    tokens = integers(rows, nodes, high=2)
    return {"candidates": tokens, "parents": _parents(rows, nodes), "target_tokens": tokens}


def trees(rows: int, nodes: int, vocabulary: int, **options: Any) -> dict[str, Any]:
    arguments = chains(rows, nodes, vocabulary, parents=_parents(rows, nodes), **options)
    del arguments["draft_probs"]
    return arguments


def _with_key(arguments: Callable[[int], dict[str, Any]]) -> Callable[[int], dict[str, Any]]:
    return lambda rows: {"key": KEY} | arguments(rows)


_FILTERS = {
    "3002 f32 mixed": partial(mixed, vocabulary=3002),
    "128256 bf16 top-k top-p": partial(logits, vocabulary=128256, dtype=BF16, top_k=50, top_p=0.9),
    "151936 f32 top-p": partial(logits, vocabulary=151936, temperature=0.7, top_p=0.9),
    "50257 f16 mixed": partial(mixed, vocabulary=50257, dtype=F16),
    "49152 f32": partial(logits, vocabulary=49152),
}

_case = partial(Case, kernel="cuda")

CASES = (
    *(_case(sampling_probs, label, f, has_ties=True) for label, f in _FILTERS.items()),
    *(_case(sample, label, _with_key(f), has_ties=True) for label, f in _FILTERS.items()),
    _case(sample, "3002, a key for each row", partial(seeded, vocabulary=3002), has_ties=True),
    _case(apply_penalties, "9001 f32", lambda n: penalised(n, 9001)),
    _case(apply_penalties, "128256 bf16, no output", lambda n: penalised(n, 128256, BF16, (9, 0))),
    _case(token_logprobs, "3002 f32, top 5", lambda n: scored(n, 3002, top=5)),
    _case(token_logprobs, "128256 bf16, top 128", lambda n: scored(n, 128256, BF16, 128)),
    _case(token_logprobs, "50257 f16", lambda n: scored(n, 50257, F16)),
    _case(verify_chain_greedy, "3 drafts", lambda n: matches(n, 4)),
    _case(verify_chain_greedy, "69 drafts fill 0", lambda n: matches(n, 70, odds=50, fill=0)),
    _case(
        verify_chain_sampling,
        "3002, 3 drafts with draft_probs",
        lambda n: chains(n, 4, 3002, has_draft=True),
    ),
    _case(verify_chain_sampling, "128256, 4 drafts", lambda n: chains(n, 5, 128256)),
    _case(
        verify_chain_sampling,
        "32000, 2 drafts relaxed with draft_probs",
        lambda n: chains(n, 3, 32000, has_draft=True, threshold_single=2.0**-15, fill=0),
    ),
    _case(verify_chain_sampling, "50257, no draft", lambda n: chains(n, 1, 50257)),
    _case(verify_chain_rejection, "3002, 3 drafts", lambda n: drafted(n, 4, 3002)),
    _case(verify_chain_rejection, "128256, certain drafts", lambda n: drafted(n, 3, 128256, False)),
    _case(verify_tree_greedy, "7 nodes", lambda n: matched_trees(n, 7)),
    _case(verify_tree_greedy, "64 nodes", lambda n: matched_trees(n, 64)),
    _case(verify_tree_sampling, "3002, 7 nodes", lambda n: trees(n, 7, 3002)),
    _case(verify_tree_sampling, "37, 64 nodes", lambda n: trees(n, 64, 37, threshold_acc=0.0625)),
)
