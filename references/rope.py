"""Rotary position embedding from a table of cosines and sines."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .quant import saturating_cast


def rope_cache(max_positions: int, frequencies: ArrayLike, magnitude: float = 1.0) -> Array:
    angles = jnp.outer(jnp.arange(max_positions, dtype=jnp.float32), jnp.asarray(frequencies))
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1) * magnitude


def _rotate(x: Array, positions: Array, cache: Array, interleaved: bool) -> Array:
    """The heads of `x`, rotated and left in f32."""
    half = cache.shape[-1] // 2
    angles = jnp.take(cache, positions, axis=0, mode="clip").astype(jnp.float32)[..., None, :]
    cos, sin = angles[..., :half], angles[..., half:]
    rotary, rest = jnp.split(x.astype(jnp.float32), [2 * half], axis=-1)
    pair_axis, pair_shape = (-1, (half, 2)) if interleaved else (-2, (2, half))
    a, b = jnp.unstack(rotary.reshape(*x.shape[:-1], *pair_shape), axis=pair_axis)
    rotated = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=pair_axis)
    return jnp.concatenate([rotated.reshape(rotary.shape), rest], axis=-1)


def apply_rope(
    q: Array, k: Array, positions: Array, cache: Array, *, interleaved: bool = False
) -> tuple[Array, Array]:
    return (
        _rotate(q, positions, cache, interleaved).astype(q.dtype),
        _rotate(k, positions, cache, interleaved).astype(k.dtype),
    )


def _write(cache: Array, slots: Array, values: Array) -> Array:
    """`cache[..., slots[..., t], :, :] = values[..., t, :, :]`, for the slots in range."""
    *batch, _ = jnp.indices(slots.shape, sparse=True)
    stored = saturating_cast(values, cache.dtype)
    return cache.at[*batch, slots].set(stored, mode="drop", wrap_negative_indices=False)


def apply_rope_and_cache(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    cache: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    interleaved: bool = False,
) -> tuple[Array, Array, Array, Array]:
    """`slots` is `[..., T]` and the caches are `[..., slots, heads, dim]`."""
    keys = _rotate(k, positions, cache, interleaved)
    return (
        _rotate(q, positions, cache, interleaved).astype(q.dtype),
        keys.astype(k.dtype),
        _write(k_cache, slots, keys),
        _write(v_cache, slots, v),
    )
