"""The calls to the handlers in `ffi/cuda`, which take a single axis of rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from pallas_ops.ffi import SOURCES, Library
from pallas_ops.references.sampling import SEGMENT, Setting

MAX_VOCABULARY = SEGMENT * SEGMENT
_MOST_NODES, _MOST_TOP = 64, 128

_LOGITS = Library(SOURCES / "logits.cu")
_SAMPLING = Library(SOURCES / "sampling.cu")
_SPECULATIVE = Library(SOURCES / "speculative.cu")
_TREES = Library(SOURCES / "trees.cu")


def _sampling_probs(logits: Array, *settings: Setting) -> Any:
    results = [_floats(logits.shape)]
    return _call(_SAMPLING, "sampling_probs", results, logits, *_complete(settings))


def _sample(logits: Array, uniforms: Array, *settings: Any) -> Any:
    results = [_ints(logits.shape[:-1])]
    if all(x is None for x in settings[1:]):
        return _call(_SAMPLING, "sample_unfiltered", results, logits, uniforms, settings[0])
    return _call(_SAMPLING, "sample", results, logits, uniforms, *_complete(settings))


def _apply_penalties(logits: Array, *others: Array) -> Any:
    return _call(_LOGITS, "apply_penalties", [_floats(logits.shape)], logits, *others)


def _token_logprobs(logits: Array, tokens: Array, *, top: int) -> Any:
    shapes = tokens.shape, (*tokens.shape, top)
    results = [kind(shape) for shape in shapes for kind in (_floats, _ints)]
    return _call(_LOGITS, "token_logprobs", results, logits, tokens)


def _complete(settings: Sequence[Setting]) -> list[Array]:
    """Temperature, top-k, top-p and min-p, where one that is not given changes nothing."""
    neutral = jnp.float32(1), jnp.int32(0), jnp.float32(1), jnp.float32(0)
    return [default if x is None else x for x, default in zip(settings, neutral, strict=True)]


def _verify(
    library: Library, handler: str, *operands: Array, fill: int, **thresholds: float
) -> Any:
    attributes = jax.tree.map(np.float32, thresholds) | {"fill": np.int32(fill)}
    return _call(library, handler, _verdict_types(operands[0]), *operands, **attributes)


def _verify_chain_rejection(*arrays: Array, fill: int) -> Any:
    """The handler takes a uniform for each candidate. A lone one has no use for `draft_probs`."""
    candidates, flat_index, target_probs, draft_probs, uniform, uniform_final = arrays
    spare = candidates.shape[-1] - uniform.shape[-1]
    uniform = jnp.pad(uniform, [*[(0, 0)] * (uniform.ndim - 1), (0, spare)])
    drafts = [] if draft_probs is None or candidates.shape[-1] == 1 else [draft_probs]
    operands = candidates, flat_index, target_probs, uniform, uniform_final, *drafts
    return _verify(_SPECULATIVE, "verify_chain_rejection", *operands, fill=fill)


def _verify_chain_sampling(*arrays: Array, fill: int, **thresholds: float) -> Any:
    *operands, draft_probs = arrays
    results, aliases = _verdict_types(operands[0]), {}
    if draft_probs is not None:
        aliases = {len(operands): len(results)}
        operands.append(draft_probs)
        results.append(_floats(draft_probs.shape))
    return _call(
        _SPECULATIVE,
        "verify_chain_sampling",
        results,
        *operands,
        aliases=aliases,
        fill=np.int32(fill),
        **jax.tree.map(np.float32, thresholds),
    )


def _call(
    library: Library, handler: str, results: list[ShapeDtypeStruct], *operands: Array, **more: Any
) -> list[Array]:
    """Calls `handler` with the rows of the first operand, and of all but scalars, as one axis."""
    rank = operands[0].ndim - 1
    rows = operands[0].size // operands[0].shape[-1]

    def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (rows, *shape[rank:]) if len(shape) >= rank else shape

    flat_results = library.call(
        handler,
        [t.update(shape=flat(t.shape)) for t in results],
        *(x.reshape(flat(x.shape)) for x in operands),
        **more,
    )
    return [y.reshape(t.shape) for y, t in zip(flat_results, results, strict=True)]


def _verdict_types(candidates: Array) -> list[ShapeDtypeStruct]:
    return [_ints(candidates.shape), _ints(candidates.shape), _ints(candidates.shape[:-1])]


def _ints(shape: tuple[int, ...]) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)


def _floats(shape: tuple[int, ...]) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _too_many_tokens(scores: Array, *others: Any, **options: Any) -> str | None:
    if scores.shape[-1] <= MAX_VOCABULARY:
        return None
    return f"the vocabulary has {scores.shape[-1]} tokens, and the limit is {MAX_VOCABULARY}"


def _refuses_logprobs(logits: Array, tokens: Array, *, top: int) -> str | None:
    if top > _MOST_TOP:
        return f"the kernel lists up to {_MOST_TOP} tokens"
    return _too_many_tokens(logits)


def _refuses_chains(candidates: Array, flat_index: Array, probs: Array, *_: Any, **__: Any) -> Any:
    return _too_many_tokens(probs)


def _refuses_trees(
    candidates: Array, flat_index: Any, parents: Any, target: Array, *_: Any, **__: Any
) -> Any:
    if candidates.shape[-1] > _MOST_NODES:
        return f"the kernel takes trees of up to {_MOST_NODES} nodes"
    return _too_many_tokens(target)


APPLY_PENALTIES = _LOGITS.kernel(_apply_penalties, _too_many_tokens)
TOKEN_LOGPROBS = _LOGITS.kernel(_token_logprobs, _refuses_logprobs)
SAMPLING_PROBS = _SAMPLING.kernel(_sampling_probs, _too_many_tokens)
SAMPLE = _SAMPLING.kernel(_sample, _too_many_tokens)
VERIFY_CHAIN_GREEDY = _SPECULATIVE.kernel(partial(_verify, _SPECULATIVE, "verify_chain_greedy"))
VERIFY_CHAIN_SAMPLING = _SPECULATIVE.kernel(_verify_chain_sampling, _refuses_chains)
VERIFY_CHAIN_REJECTION = _SPECULATIVE.kernel(_verify_chain_rejection, _refuses_chains)
VERIFY_TREE_GREEDY, VERIFY_TREE_SAMPLING = (
    _TREES.kernel(partial(_verify, _TREES, f"verify_tree_{kind}"), _refuses_trees)
    for kind in ("greedy", "sampling")
)
