"""Attention within packed or padded sequences, and the merging of its results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .batching import over_leading_axes
from .rope import apply_rope

Window = tuple[int | None, int | None]
"""How many keys a query sees before and after its own. None is no limit."""

_QUERIES = 256  # At a time, so that no array has a score for every pair of tokens.
_MASKED = -2e38  # Finite as in `jax.nn`, so a query whose `mask` hides every key averages them.


def boundaries(cu_seqlens: Array, tokens: int) -> Array:
    """Offsets that never fall: of the padding in front, of each sequence, of the rest, the end."""
    edges = lax.cummax(cu_seqlens.clip(0, tokens), cu_seqlens.ndim - 1)
    return jnp.concatenate([edges[..., :1] * 0, edges, edges[..., :1] * 0 + tokens], -1)


def sequence_of_rows(cu_seqlens: Array, tokens: int) -> tuple[Array, Array]:
    """For each row its sequence, or -1 for padding, and its position there."""
    edges, rows = boundaries(cu_seqlens, tokens)[1:-1], jnp.arange(tokens, dtype=jnp.int32)
    sequence = jnp.searchsorted(edges, rows, side="right", method="scan_unrolled") - 1
    is_real = (sequence >= 0) & (sequence < len(edges) - 1)
    return jnp.where(is_real, sequence, -1), jnp.where(is_real, rows - edges[sequence], 0)


def rotated(q: Array, k: Array, positions: Array, table: Array) -> tuple[Array, Array]:
    """Rope as attention applies it, where a position past the table gives NaN."""
    return apply_rope(q, k, positions, jnp.pad(table, [(0, 1), (0, 0)], constant_values=jnp.nan))


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    rope_cache: Array | None,
    cu_seqlens_k: Array | None = None,
    sinks: Array | None = None,
    *,
    out_dtype: DTypeLike,
    return_lse: bool,
    **options: Any,
) -> tuple[Array, ...]:
    one = partial(_packed, rope_cache=rope_cache, sinks=sinks, **options)
    out, lse = over_leading_axes(one, q.ndim - 3)(q, k, v, cu_seqlens, cu_seqlens_k)
    return (out.astype(out_dtype), lse)[: 1 + return_lse]


def _packed(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    cu_seqlens_k: Array | None,
    *,
    rope_cache: Array | None,
    sinks: Array | None,
    window: Window,
    **options: Any,
) -> tuple[Array, Array]:
    tokens, keys = q.shape[0], k.shape[0]
    if tokens == 0:
        return no_keys(q, v.shape[-1])
    sequence, position = sequence_of_rows(cu_seqlens, tokens)
    left, right = (tokens + keys if side is None else side for side in window)
    if cu_seqlens_k is None:
        key_sequence, shift = sequence, jnp.zeros_like(sequence)
        span = jax.core.min_dim(left + jax.core.min_dim(_QUERIES, tokens) + right, keys)
    else:
        key_sequence, span = sequence_of_rows(cu_seqlens_k, keys)[0], keys
        shift = (boundaries(cu_seqlens_k, keys) - boundaries(cu_seqlens, tokens))[sequence + 2]
    q = jnp.where(sequence[:, None, None] >= 0, q, 0)
    k, v = (jnp.where(key_sequence[:, None, None] >= 0, x, 0) for x in (k, v))
    if rope_cache is not None:
        q, k = rotated(q, k, position, rope_cache)

    @jax.checkpoint
    def attend(rows: Array) -> tuple[Array, Array]:
        first = jnp.clip(rows[0] - left, 0, keys - span)
        *spans, owner = (lax.dynamic_slice_in_dim(x, first, span) for x in (k, v, key_sequence))
        ahead = first + jnp.arange(span)[None] - (rows + shift[rows])[:, None]
        own = sequence[rows, None]
        is_seen = (owner[None] == own) & (own >= 0) & (ahead >= -left) & (ahead <= right)
        return attend_to(q[rows], spans[0], spans[1], is_seen, **options)

    out, lse = in_blocks(attend, tokens)
    return with_sinks(out, lse, sinks, sequence >= 0)


def dot_product_attention(
    q: Array,
    k: Array,
    v: Array,
    q_lengths: Array,
    kv_lengths: Array,
    bias: Array | None,
    mask: Array | None,
    dropout: Array | None,
    *,
    window: Window,
    scale: float,
    return_lse: bool,
) -> tuple[Array, ...]:
    """`bias`, `mask` and `dropout`, a factor for each weight, broadcast to `[..., Hq, T, S]`."""
    tokens, keys = q.shape[-3], k.shape[-3]
    left, right = (tokens + keys if side is None else side for side in window)

    def one(q: Array, k: Array, v: Array, q_length: Array, kv_length: Array, pairs: Any) -> Any:
        if tokens == 0:
            return no_keys(q, v.shape[-1])
        is_query, is_key = jnp.arange(tokens) < q_length, jnp.arange(keys) < kv_length
        q = jnp.where(is_query[:, None, None], q, 0)
        k, v = (jnp.where(is_key[:, None, None], x, 0) for x in (k, v))

        @jax.checkpoint
        def attend(rows: Array) -> tuple[Array, Array]:
            ahead = jnp.arange(keys)[None] - rows[:, None]
            is_seen = is_query[rows, None] & is_key[None] & (ahead >= -left) & (ahead <= right)
            own = jax.tree.map(lambda x: x.take(rows, 1, mode="clip").swapaxes(0, 1), pairs)
            return attend_to(q[rows], k, v, is_seen, scale, **own)

        return in_blocks(attend, tokens)

    pairs = {"bias": bias, "mask": mask, "dropout": dropout}
    out, lse = over_leading_axes(one, q.ndim - 3)(q, k, v, q_lengths, kv_lengths, pairs)
    return (out.astype(q.dtype), lse)[: 1 + return_lse]


def in_blocks(attend: Callable[[Array], Any], queries: int) -> Any:
    """Calls `attend` on the indices of a few queries at a time, and joins its results."""
    blocks, count = (queries - 1) // _QUERIES + 1, jax.core.min_dim(_QUERIES, queries)
    rows = jnp.arange(blocks * count).clip(0, queries - 1).reshape(blocks, count)
    results = lax.map(attend, rows)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:queries], results)


def attend_to(
    q: Array,
    k: Array,
    v: Array,
    is_seen: Array,
    scale: float,
    softcap: float | None = None,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    dropout: Array | None = None,
) -> tuple[Array, Array]:
    """The result and the log-sum-exp of `[Q, Hq, D]`, given `[Q, K]` of the keys that each sees.

    `bias`, `mask` and `dropout` broadcast to `[Q, Hq, K]`.
    """
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    # Zero times NaN is NaN. A value that is not finite moves to its key, where a mask can stop it.
    is_finite = jnp.isfinite(v).all(-1, keepdims=True)
    k, v = jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)
    (queries, heads, dim), (keys, kv_heads, value_dim) = q.shape, v.shape
    groups = queries, kv_heads, heads // kv_heads
    scores = jnp.einsum("qhgd,khd->qhgk", q.reshape(*groups, dim), k, precision="highest") * scale
    scores = scores.reshape(queries, heads, keys)
    if softcap is not None:
        scores = softcap * jnp.tanh(scores / softcap)
    if bias is not None:
        scores += bias.astype(jnp.float32)
    if mask is not None:
        scores = jnp.where(mask, scores, _MASKED)
    scores, has_keys = jnp.where(is_seen[:, None], scores, -jnp.inf), is_seen.any(1)[:, None]
    peak = lax.stop_gradient(jnp.where(has_keys, scores.max(-1, initial=-jnp.inf), 0))
    weights = jnp.exp(scores - peak[..., None])
    total = jnp.where(has_keys, weights.sum(-1), 1)
    weights = (weights if dropout is None else weights * dropout).reshape(*groups, keys)
    out = jnp.einsum("qhgk,khe->qhge", weights, v, precision="highest")
    lse = jnp.where(has_keys, peak + jnp.log(total), -jnp.inf)
    return out.reshape(queries, heads, value_dim) / total[..., None], lse


def no_keys(q: Array, value_dim: int) -> tuple[Array, Array]:
    """The result and the log-sum-exp of queries that see nothing."""
    lse = jnp.full_like(q[..., 0], -jnp.inf, jnp.float32)
    return jnp.broadcast_to(jnp.zeros_like(lse)[..., None], (*lse.shape, value_dim)), lse


def with_sinks(out: Array, lse: Array, sinks: Array | None, is_real: Array) -> tuple[Array, Array]:
    """Merges in each head's sink, a key with no value, for the tokens that are not padding."""
    if sinks is None:
        return out, lse
    logits = jnp.where(is_real[:, None], sinks.astype(jnp.float32)[None], -jnp.inf)
    return merge_attention(out, lse, jnp.zeros_like(out), logits)


def merge_attention(out_a: Array, lse_a: Array, out_b: Array, lse_b: Array) -> tuple[Array, Array]:
    lse_a, lse_b = lse_a.astype(jnp.float32), lse_b.astype(jnp.float32)
    peak = lax.stop_gradient(jnp.maximum(lse_a, lse_b))
    has_keys = peak != -jnp.inf
    peak = jnp.where(has_keys, peak, 0)
    total = jnp.where(has_keys, jnp.exp(lse_a - peak) + jnp.exp(lse_b - peak), 1)

    def share(out: Array, lse: Array) -> Array:
        out = jnp.where(lse[..., None] == -jnp.inf, 0, out.astype(jnp.float32))
        return out * (jnp.exp(lse - peak) / total)[..., None]

    out = share(out_a, lse_a) + share(out_b, lse_b)
    return out.astype(out_a.dtype), jnp.where(has_keys, peak + jnp.log(total), -jnp.inf)
