"""Rotary position embedding from a table of cosines and sines, and the writes to a KV cache."""

import itertools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .norm import rms_norm
from .quant import saturating_cast


def rope_cache(max_positions: int, frequencies: ArrayLike, magnitude: float = 1.0) -> Array:
    angles = jnp.outer(jnp.arange(max_positions, dtype=jnp.float32), jnp.asarray(frequencies))
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1) * magnitude


def _rotate(x: Array, positions: Array, cache: Array, interleaved: bool) -> Array:
    """The heads of `x`, rotated and left in f32. Of the equal forms, XLA runs this one fastest."""
    angles = jnp.take(cache, positions, axis=0, mode="clip").astype(jnp.float32)[..., None, :]
    rotary, rest = jnp.split(x.astype(jnp.float32), [cache.shape[-1]], axis=-1)
    if interleaved:
        cos, sin = (jnp.repeat(half, 2, axis=-1) for half in jnp.split(angles, 2, axis=-1))
        is_first = lax.broadcasted_iota(jnp.int32, rotary.shape, rotary.ndim - 1) % 2 == 0
        partner = jnp.where(is_first, -jnp.roll(rotary, -1, axis=-1), jnp.roll(rotary, 1, axis=-1))
    else:
        cos, sin = (jnp.concatenate([half] * 2, axis=-1) for half in jnp.split(angles, 2, axis=-1))
        first, second = jnp.split(rotary, 2, axis=-1)
        partner = jnp.concatenate([-second, first], axis=-1)
    return jnp.concatenate([rotary * cos + partner * sin, rest], axis=-1)


def apply_rope(
    q: Array, k: Array, positions: Array, cache: Array, *, interleaved: bool = False
) -> tuple[Array, Array]:
    return (
        _rotate(q, positions, cache, interleaved).astype(q.dtype),
        _rotate(k, positions, cache, interleaved).astype(k.dtype),
    )


def write_cache(cache: Array, rows: Array, slots: Array, scale: Array | None = None) -> Array:
    """`cache[..., slots[..., t]] = rows[..., t] / scale`, for the slots in range."""
    *batch, _ = jnp.indices(slots.shape, sparse=True)
    scaled = rows if scale is None else rows.astype(jnp.float32) / scale
    return cache.at[*batch, slots].set(
        saturating_cast(scaled, cache.dtype),
        mode="drop",
        unique_indices=True,
        wrap_negative_indices=False,
    )


def apply_rope_and_cache(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    cache: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    *,
    interleaved: bool = False,
) -> tuple[Array, Array, Array, Array]:
    """`slots` is `[..., T]` and the caches are `[..., slots, heads, dim]`."""
    keys = _rotate(k, positions, cache, interleaved)
    return (
        _rotate(q, positions, cache, interleaved).astype(q.dtype),
        keys.astype(k.dtype),
        write_cache(k_cache, keys, slots, k_scale),
        write_cache(v_cache, v, slots, v_scale),
    )


def split_rope_and_cache(
    qkv: Array | tuple[Array, Array, Array],
    positions: Array,
    cache: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> tuple[Array, ...]:
    q, k, v = qkv if isinstance(qkv, tuple) else split_heads(qkv, k_cache.shape[-2])
    q, k = (
        x if weight is None else rms_norm(x.astype(jnp.float32), weight, eps=eps)
        for x, weight in ((q, q_norm), (k, k_norm))
    )
    q, k, *caches = apply_rope_and_cache(
        q,
        k,
        v,
        positions,
        cache,
        k_cache,
        v_cache,
        slots,
        k_scale,
        v_scale,
        interleaved=interleaved,
    )
    return q.astype(v.dtype), k.astype(v.dtype), v, *caches


def split_heads(qkv: Array, kv_heads: int) -> tuple[Array, ...]:
    heads = qkv.shape[-2]
    edges = 0, heads - 2 * kv_heads, heads - kv_heads, heads
    return tuple(qkv[..., start:stop, :] for start, stop in itertools.pairwise(edges))
