"""Row look-ups, and what a packed encoder does for each sequence."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .attention import sequence_of_rows

FEATURES = 4
SMALLEST_PROBABILITY, MOST_MARKERS = 1e-9, 255


def gather_rows(ids: Array, table: Array) -> Array:
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def type_of_rows(types: Array, cu_seqlens: Array, tokens: int) -> Array:
    """-1 outside every sequence."""

    def one(types: Array, cu_seqlens: Array) -> Array:
        return jnp.append(types, -1)[sequence_of_rows(cu_seqlens, tokens)[0]]

    return jnp.vectorize(one, signature="(s),(c)->(t)")(types, cu_seqlens)


def add_type_rows(x: Array, table: Array, types: Array, cu_seqlens: Array) -> Array:
    ids = type_of_rows(types, cu_seqlens, x.shape[-2])
    added = x.astype(jnp.float32) + gather_rows(ids, table).astype(jnp.float32)
    return jnp.where(((ids >= 0) & (ids < len(table)))[..., None], added.astype(x.dtype), x)


def decision_features(
    hidden: Array,
    logits: Array,
    cu_seqlens: Array,
    cu_markers: Array,
    num_sequences: Array | None,
    out: Array | None,
) -> Array:
    starts, stops = _spans(cu_seqlens, hidden.shape[-2])
    is_real = jnp.ones(starts.shape, bool)
    if num_sequences is not None:
        is_real &= jnp.arange(starts.shape[-1]) < num_sequences[..., None]
    pick = jnp.vectorize(gather_rows, signature="(s),(t,d)->(s,d)")
    padded = jnp.pad(hidden, [(0, 0)] * (hidden.ndim - 2) + [(0, not hidden.shape[-2]), (0, 0)])
    first = pick(jnp.where(is_real & (starts < stops), starts, -1), padded).astype(jnp.float32)

    starts, stops = (x[..., None] for x in _spans(cu_markers, logits.shape[-1]))
    marker = jnp.arange(logits.shape[-1] + 2)  # Two more, so that there is always a second best.
    marker = lax.broadcast_to_rank(marker, starts.ndim)
    logits = jnp.pad(logits.astype(jnp.float32), [(0, 0)] * (logits.ndim - 1) + [(0, 2)])
    is_own = (marker >= starts) & (marker < stops) & is_real[..., None]
    p = jax.nn.softmax(jnp.where(is_own, logits[..., None, :], 0), where=is_own)
    best = p.max(-1)
    second = jnp.where(marker == p.argmax(-1, keepdims=True), 0, p).max(-1)
    entropy = -(p * jnp.log(jnp.maximum(p, SMALLEST_PROBABILITY))).sum(-1)
    count = jnp.maximum(is_own.sum(-1), 2).astype(jnp.float32)
    features = jnp.stack([best, best - second, entropy / jnp.log(count), count / MOST_MARKERS], -1)
    result = jnp.concatenate([first, features], -1)
    return jnp.where(is_real[..., None], result, 0 if out is None else out)


def _spans(offsets: Array, size: int) -> tuple[Array, Array]:
    return offsets[..., :-1].clip(0, size), offsets[..., 1:].clip(0, size)


def to_float16(x: Array) -> Array:
    return x.astype(jnp.float16)
