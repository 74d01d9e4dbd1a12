"""Rows of -1, 0 and 1 with a scale each, and attention to keys that are stored so."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .attention import attend_to, in_blocks

BITS = 32
QUERY_THRESHOLD = 0.5
MASK_VALUE = -1e9


def percentile_rank(percentile: float, count: int) -> int:
    """Works in f32, as unsloth-rs does."""
    return int(np.float32(percentile) / np.float32(100) * np.float32(count - 1))


def quantize_ternary(x: Array, *, calibration: str, param: float) -> tuple[Array, Array, Array]:
    is_finite = jnp.isfinite(x).all(-1)
    x = jnp.where(is_finite[..., None], x.astype(jnp.float32), 0)
    size = jnp.abs(x)
    thresholds = {
        "absmax": lambda: param * size.max(-1),
        "percentile": lambda: size.sort()[..., percentile_rank(param, x.shape[-1])],
        "meanstd": lambda: jnp.maximum(size.mean(-1) + param * size.std(-1), 0),
        "manual": lambda: jnp.full(x.shape[:-1], param, jnp.float32),
    }
    is_kept = size > thresholds[calibration]()[..., None]
    count = is_kept.sum(-1, dtype=jnp.float32)
    scales = jnp.where(count > 0, size.sum(-1, where=is_kept) / jnp.maximum(count, 1), 1)
    planes = _packed(is_kept & (x > 0)), _packed(is_kept & (x < 0))
    return *planes, jnp.where(is_finite, scales, jnp.nan)


def trits(plus: Array, minus: Array, dim: int) -> Array:
    """f32 `[..., dim]`."""

    def unpacked(words: Array) -> Array:
        bits = lax.broadcast_in_dim(words, (*words.shape, BITS), range(words.ndim))
        bits = bits >> lax.broadcasted_iota(jnp.uint32, bits.shape, words.ndim) & 1
        return lax.collapse(bits, -2)[..., :dim].astype(jnp.float32)

    return unpacked(plus) - unpacked(minus)


def ternary_scores(
    q: Array, plus: Array, minus: Array, scales: Array, *, scale: float, causal: bool
) -> Array:
    group = q.shape[-2] // plus.shape[-2]
    k, scales = trits(plus, minus, q.shape[-1]).repeat(group, -2), scales.repeat(group, -1)
    scores = jnp.einsum("...qhd,...khd->...hqk", _ternary_queries(q), k)
    scores = scores * jnp.broadcast_to(scales.mT[..., None, :], scores.shape) * scale
    is_seen = jnp.tri(q.shape[-3], plus.shape[-3], dtype=bool)
    return jnp.where(is_seen, scores, scores + MASK_VALUE) if causal else scores


def ternary_attention(
    q: Array,
    plus: Array,
    minus: Array,
    scales: Array,
    v: Array,
    offset: Array | None,
    lengths: Array | None,
    *,
    scale: float,
    float_queries: bool,
) -> Array:
    """Attention to ternary keys is causal if it has an `offset`."""
    batch, keys = q.shape[:-3], v.shape[-3]
    if 0 in (q.shape[-3], keys):
        return jnp.zeros((*q.shape[:-1], v.shape[-1]), v.dtype)
    limits = (jnp.broadcast_to(keys if x is None else x, batch) for x in (offset, lengths))
    attend, key_axis = partial(_one_sequence, scale=scale), 0 if plus.ndim == q.ndim else None
    for _ in batch:
        attend = jax.vmap(attend, (0, key_axis, key_axis, 0, 0, 0))
    q = q if float_queries else _ternary_queries(q)
    return attend(q, trits(plus, minus, q.shape[-1]), scales, v, *limits).astype(v.dtype)


def _one_sequence(
    q: Array, k: Array, scales: Array, v: Array, offset: Array, length: Array, *, scale: float
) -> Array:
    key = jnp.arange(k.shape[0])[None]
    is_real = key < length
    k, v = (jnp.where(is_real.reshape(-1, 1, 1), x, 0) for x in (k * scales[..., None], v))

    @jax.checkpoint
    def attend(rows: Array) -> Array:
        return attend_to(q[rows], k, v, is_real & (key - rows[:, None] <= offset), scale)[0]

    return in_blocks(attend, q.shape[0])


def _ternary_queries(q: Array) -> Array:
    return (q > QUERY_THRESHOLD).astype(jnp.float32) - (q < -QUERY_THRESHOLD).astype(jnp.float32)


def _packed(is_set: Array) -> Array:
    bits = jnp.pad(is_set, [(0, 0)] * (is_set.ndim - 1) + [(0, -is_set.shape[-1] % BITS)])
    bits = bits.reshape(*bits.shape[:-1], bits.shape[-1] // BITS, BITS).astype(jnp.uint32)
    places = lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return (bits << places).sum(-1, dtype=jnp.uint32)
