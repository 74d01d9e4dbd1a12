"""Sampling from filtered logits, and verifying a chain of draft tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

SEGMENT = 1024
"""`sample` draws a segment of this many tokens, and then a token in it. One f32 uniform has 2**23
values, too few to give each of a million tokens its due."""

Setting = Array | None
"""A scalar, one value for each row, or None for no filter."""


class Verified(NamedTuple):
    """The verdict on each chain of `N` candidates, of which `n` drafts were accepted.

    Attributes:
      tokens: `[..., N]`: the accepted drafts, the target's own next token, and then `fill`.
      accept_index: `[..., N]`: where those `n + 1` tokens are in `tokens.ravel()`, and then `fill`.
      num_accepted: `[...]`: `n`.
      draft_probs: Those that were given, with the target's probability at each rejected token.
    """

    tokens: Array
    accept_index: Array
    num_accepted: Array
    draft_probs: Array | None = None


def sampling_probs(
    logits: Array, temperature: Array, top_k: Setting, top_p: Setting, min_p: Setting
) -> Array:
    weights = _filtered_weights(logits, temperature, top_k, top_p, min_p)
    return weights / weights.sum(-1, keepdims=True)


def sample(
    logits: Array,
    uniforms: Array,
    temperature: Array,
    top_k: Setting,
    top_p: Setting,
    min_p: Setting,
) -> Array:
    """`uniforms` is `[..., 2]`: one for the segment, and one for the token."""
    weights = _filtered_weights(logits, temperature, top_k, top_p, min_p)
    *rows, size = weights.shape
    weights = jnp.pad(weights, [(0, 0)] * len(rows) + [(0, -size % SEGMENT)])
    segments = weights.reshape(*rows, weights.shape[-1] // SEGMENT, SEGMENT)
    segment = _draw(segments.sum(-1), uniforms[..., 0])
    return segment * SEGMENT + _draw(_row(segments, segment), uniforms[..., 1])


def verify_chain_greedy(
    candidates: Array, flat_index: Array, target_tokens: Array, *, fill: int = -1
) -> Verified:
    """`flat_index` numbers the candidates, for `accept_index`."""
    accepted = _count_leading(candidates[..., 1:] == target_tokens[..., :-1])
    return _verdict(candidates, flat_index, accepted, _entry(target_tokens, accepted), fill)


def verify_chain_sampling(
    candidates: Array,
    flat_index: Array,
    target_probs: Array,
    uniform: Array,
    uniform_final: Array,
    draft_probs: Array | None = None,
    *,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    fill: int = -1,
) -> Verified:
    """`flat_index` numbers the candidates, for `accept_index`."""
    length, size = target_probs.shape[-2:]
    drafts = jnp.concatenate([candidates[..., 1:], jnp.full_like(candidates[..., :1], -1)], -1)
    p = _mass(_entry(target_probs, drafts))
    is_lucky = (p > 0) & (uniform <= p / max(threshold_acc, 1e-9))
    accepted = _count_leading(
        (drafts >= 0) & (drafts < size) & ((p >= threshold_single) | is_lucky)
    )

    target, rejected = _row(target_probs, accepted), _entry(drafts, accepted)
    residual = target
    if draft_probs is not None:
        residual -= jnp.where((accepted < length - 1)[..., None], _row(draft_probs, accepted), 0)
        draft_probs = _write_back(draft_probs, accepted, rejected, _entry(target, rejected))
    residual = _mass(_without(residual, rejected))
    weights = jnp.where((residual > 0).any(-1, keepdims=True), residual, _mass(target))
    verdict = _verdict(candidates, flat_index, accepted, _draw(weights, uniform_final), fill)
    return verdict._replace(draft_probs=draft_probs)


def _filtered_weights(
    logits: Array, temperature: Array, top_k: Setting, top_p: Setting, min_p: Setting
) -> Array:
    """Probabilities as fractions of the largest, and 0 for what the filters drop."""

    def column(setting: Setting, default: float) -> Array:
        return jnp.broadcast_to(default if setting is None else setting, logits.shape[:-1])[
            ..., None
        ]

    temperature = column(temperature, 1.0)
    x = jnp.where(jnp.isnan(logits), -jnp.inf, logits).astype(jnp.float32)
    best = lax.stop_gradient(x.max(-1, keepdims=True))
    is_greedy = ~(temperature >= jnp.finfo(jnp.float32).tiny) | (best == -jnp.inf)

    # Infinities stay out of the arithmetic, where they would make the gradient NaN.
    gap = x - best
    scaled = jnp.where(jnp.isfinite(gap), gap, 0) / jnp.where(is_greedy, 1, temperature)
    weights = jnp.where(jnp.isfinite(gap) | (x == best), jnp.exp(scaled), 0)

    is_kept = ~(weights < jnp.minimum(column(min_p, 0.0), 1))
    if top_k is not None or top_p is not None:
        arguments = x, weights, column(top_k, 0), column(top_p, 1.0)
        is_kept &= _passes_top_k_and_top_p(*lax.stop_gradient(arguments))
    is_first_best = _indices(x) == lax.argmax(x, x.ndim - 1, jnp.int32)[..., None]
    return jnp.where(is_greedy, is_first_best.astype(x.dtype), jnp.where(is_kept, weights, 0))


def _passes_top_k_and_top_p(x: Array, weights: Array, top_k: Array, top_p: Array) -> Array:
    """Each filter is a threshold, so tokens that tie with the last one kept are kept too."""
    negated, ranked = lax.sort((-x, weights), num_keys=1, is_stable=False)
    k = jnp.where(top_k > 0, top_k, x.shape[-1])[..., 0]
    min_logit = -_entry(negated, k - 1)[..., None]
    running = jnp.where(-negated >= min_logit, ranked, 0).cumsum(-1)
    last = (running < top_p * running[..., -1:]).sum(-1, dtype=jnp.int32)
    min_weight = jnp.where(top_p < 1, _entry(ranked, last)[..., None], 0)
    return (x >= min_logit) & (weights >= min_weight)


def _draw(weights: Array, uniform: Array) -> Array:
    """The first index with mass whose running sum passes `uniform` times the total.

    If rounding leaves none it is the last with mass, and with no mass at all it is 0.
    """
    running, indices = weights.cumsum(-1), _indices(weights)
    passes = (weights > 0) & (running > uniform[..., None] * running[..., -1:])
    first = jnp.where(passes, indices, weights.shape[-1]).min(-1)
    return jnp.minimum(first, jnp.where(weights > 0, indices, 0).max(-1))


def _verdict(
    candidates: Array, flat_index: Array, accepted: Array, final: Array, fill: int
) -> Verified:
    position, n = _indices(candidates), accepted[..., None]
    tokens = jnp.where(position < n, jnp.roll(candidates, -1, -1), final[..., None])
    return Verified(
        jnp.where(position <= n, tokens, fill),
        jnp.where(position <= n, flat_index, fill),
        accepted,
    )


def _write_back(probs: Array, position: Array, token: Array, value: Array) -> Array:
    """`probs` with `value` at `[position, token]` in each chain, unless `token` is out of range."""
    rows = tuple(range(position.ndim))
    axes = (position.ndim, position.ndim + 1)
    numbers = lax.ScatterDimensionNumbers((), axes, axes, rows, rows)
    return lax.scatter(probs, jnp.stack([position, token], -1), value, numbers, mode="drop")


def _without(weights: Array, token: Array) -> Array:
    return jnp.where(_indices(weights) == token[..., None], 0, weights)


def _mass(probs: Array) -> Array:
    return jnp.where(probs > 0, probs, 0)


def _count_leading(mask: Array) -> Array:
    return jnp.where(mask, mask.shape[-1], _indices(mask)).min(-1, initial=mask.shape[-1])


def _indices(x: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)


def _entry(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index[..., None], -1, mode="clip")[..., 0]


def _row(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index[..., None, None], -2, mode="clip")[..., 0, :]
