"""Sampling, and the verification step of speculative decoding."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.references import sampling as references
from pallas_ops.references.sampling import Verified
from pallas_ops.runtime import Check, Implementation, Op, dispatch, exportable
from pallas_ops.sampling import kernels

exportable(Verified)

_F32 = (jnp.float32,)
_SETTINGS = "...?, ...?, ...?, ...?"

_SAMPLING_PROBS = Op(
    references.sampling_probs, (kernels.SAMPLING_PROBS,), axes=f"...v, {_SETTINGS} -> ...v"
)


def sampling_probs(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`softmax(logits / temperature)` over the tokens that pass top-k, then top-p, then min-p.

    It is the distribution that `sample` draws from. A filter always keeps the most likely token,
    and those that tie with the last one that it keeps. NaN counts as `-inf`, and a row with nothing
    above that gives token 0. Each setting is a number, or an array that broadcasts to the rows.

    Args:
      logits: `[..., V]`.
      temperature: 0 puts all the mass on the first of the largest logits.
      top_k: Keep this many tokens. 0 or -1 keeps all.
      top_p: Keep the fewest tokens that hold this share of what top-k left. 1 keeps all.
      min_p: Keep the tokens at least this fraction as likely as the best. 0 keeps all.

    Returns:
      f32 probabilities, `[..., V]`.
    """
    check = Check("sampling_probs")
    logits = _logits(check, logits)
    settings = _settings(check, logits, temperature, top_k, top_p, min_p)
    return dispatch(_SAMPLING_PROBS, logits, *settings, implementation=implementation)


_SAMPLE = Op(references.sample, (kernels.SAMPLE,), axes=f"...v, ...u, {_SETTINGS} -> ...")


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """One token for each row, drawn from `sampling_probs(logits, ...)`. Temperature 0 is argmax.

    Args:
      key: One PRNG key. For a key of its own for each row, `vmap` over both.
      logits: `[..., V]`.

    Returns:
      int32 token ids, `[...]`.
    """
    check = Check("sample")
    logits = _logits(check, logits)
    settings = _settings(check, logits, temperature, top_k, top_p, min_p)
    uniforms = jax.random.uniform(check.key("key", key), (*logits.shape[:-1], 2), jnp.float32)
    return dispatch(_SAMPLE, logits, uniforms, *settings, implementation=implementation)


_VERIFY_CHAIN_GREEDY = Op(
    references.verify_chain_greedy,
    (kernels.VERIFY_CHAIN_GREEDY,),
    axes="...n, ...n, ...n -> ...n, ...n, ...",
)


def verify_chain_greedy(
    candidates: ArrayLike,
    target_tokens: ArrayLike,
    *,
    fill: int = -1,
    implementation: Implementation | None = None,
) -> Verified:
    """Accepts drafts while `candidates[i + 1] == target_tokens[i]`, then adds the target's token.

    Args:
      candidates: `[..., N]`: the last committed token, and then `N - 1` drafts.
      target_tokens: `[..., N]`: the target model's argmax after each candidate.
      fill: What the results hold after the final token.
    """
    check = Check("verify_chain_greedy")
    candidates = _candidates(check, candidates)
    results = dispatch(
        _VERIFY_CHAIN_GREEDY,
        candidates,
        _flat_index(candidates),
        check.integers("target_tokens", target_tokens, shape=candidates.shape),
        fill=check.integer("fill", fill),
        implementation=implementation,
    )
    return Verified(*results)


_VERIFY_CHAIN_SAMPLING = Op(
    references.verify_chain_sampling,
    (kernels.VERIFY_CHAIN_SAMPLING,),
    axes=lambda *arrays, **_: (
        "...n, ...n, ...nv, ...n, ..., ...nv -> ...n, ...n, ..."
        + ("" if arrays[-1] is None else ", ...nv")
    ),
)


def verify_chain_sampling(
    candidates: ArrayLike,
    target_probs: ArrayLike,
    uniform: ArrayLike,
    uniform_final: ArrayLike,
    *,
    draft_probs: ArrayLike | None = None,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    fill: int = -1,
    implementation: Implementation | None = None,
) -> Verified:
    """Accepts drafts while `p >= threshold_single or uniform <= p / threshold_acc`, then draws.

    `p` is `target_probs[i, candidates[i + 1]]`, and must be above 0 for the second test. A draft
    outside the vocabulary, such as -1, is rejected. The final token is drawn from the target's
    next row, less the rejected draft if there is one and that leaves any mass. With the defaults,
    the tokens follow the target's distribution exactly, however the drafts were chosen.

    Args:
      candidates: `[..., N]`: the last committed token, and then `N - 1` drafts.
      target_probs: f32 `[..., N, V]`, for the token after each candidate. NaN counts as 0.
      uniform: f32 `[..., N]` in `[0, 1)`. The last column is unused.
      uniform_final: f32 `[...]` in `[0, 1)`, for the final token.
      draft_probs: f32 `[..., N, V]`, subtracted from the target's row after a rejection. It has no
        say in acceptance, so anything but zeros changes the distribution. It is returned with the
        target's probability at the rejected token, in place if it is donated.
      threshold_single, threshold_acc: From 0 to 1. Lower ones give up exactness to accept more.
      fill: What the results hold after the final token.
    """
    check = Check("verify_chain_sampling")
    candidates = _candidates(check, candidates)
    probs = check.floats("target_probs", target_probs, dtypes=_F32)
    needs = f"have the axes of candidates, {candidates.shape}, and then at least one token"
    fits = probs.shape[:-1] == candidates.shape and probs.shape[-1] != 0
    check.that(fits, "target_probs", needs, f"shape {probs.shape}")

    def floats(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Array:
        return check.floats(name, value, shape=shape, min_rank=0, dtypes=_F32)

    results = dispatch(
        _VERIFY_CHAIN_SAMPLING,
        candidates,
        _flat_index(candidates),
        probs,
        floats("uniform", uniform, candidates.shape),
        floats("uniform_final", uniform_final, candidates.shape[:-1]),
        None if draft_probs is None else floats("draft_probs", draft_probs, probs.shape),
        threshold_single=check.number("threshold_single", threshold_single, at_least=0, at_most=1),
        threshold_acc=check.number("threshold_acc", threshold_acc, at_least=0, at_most=1),
        fill=check.integer("fill", fill),
        implementation=implementation,
    )
    return Verified(*results)


def _logits(check: Check, value: ArrayLike) -> Array:
    logits = check.floats("logits", value)
    check.that(logits.shape[-1] != 0, "logits", "have at least one token", f"shape {logits.shape}")
    return logits


def _settings(
    check: Check, logits: Array, temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> tuple[Array | None, ...]:
    def per_row(name: str, value: Any, dtype: Any, low: float, high: float) -> Array:
        return check.per_row(name, value, logits.shape[:-1], dtype, at_least=low, at_most=high)

    return (
        per_row("temperature", temperature, jnp.float32, 0, math.inf),
        None if top_k is None else per_row("top_k", top_k, jnp.int32, -1, math.inf),
        None if top_p is None else per_row("top_p", top_p, jnp.float32, 0, 1),
        None if min_p is None else per_row("min_p", min_p, jnp.float32, 0, 1),
    )


def _candidates(check: Check, value: ArrayLike) -> Array:
    candidates = check.integers("candidates", value)
    shape = f"shape {candidates.shape}"
    has_committed = candidates.ndim > 0 and candidates.shape[-1] != 0
    check.that(has_committed, "candidates", "be [..., N] with N at least 1", shape)
    fits = jax.export.is_symbolic_dim(candidates.size) or candidates.size < 2**31
    check.that(fits, "candidates", "have fewer than 2**31 elements, for accept_index", shape)
    return candidates


def _flat_index(candidates: Array) -> Array:
    """Each candidate's place when flattened. It is an operand because a shard cannot know it."""
    numpy: Any = jnp if jax.export.is_symbolic_dim(candidates.size) else np  # An iota is a launch.
    return jnp.asarray(numpy.arange(candidates.size, dtype=np.int32).reshape(candidates.shape))
