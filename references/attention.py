"""Attention within packed sequences, and to a paged cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .rope import apply_rope

Window = tuple[int | None, int | None]
"""How many keys a query sees before and after its own. None is no limit."""

_QUERIES = 256  # At a time, so that no array has a score for every pair of tokens.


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


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    rope_cache: Array | None,
    *,
    window: Window,
    scale: float,
    out_dtype: DTypeLike,
    return_lse: bool,
) -> tuple[Array, ...]:
    attend = partial(_packed, rope_cache=rope_cache, window=window, scale=scale)
    for _ in q.shape[:-3]:
        attend = jax.vmap(attend)
    out, lse = attend(q, k, v, cu_seqlens)
    return (out.astype(out_dtype), lse)[: 1 + return_lse]


def _packed(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    *,
    rope_cache: Array | None,
    window: Window,
    scale: float,
) -> tuple[Array, Array]:
    tokens = q.shape[0]
    if tokens == 0:
        return jnp.zeros((*q.shape[:-1], v.shape[-1])), jnp.zeros(q.shape[:-1], jnp.float32)
    sequence, position = sequence_of_rows(cu_seqlens, tokens)
    q, k, v = (jnp.where(sequence[:, None, None] >= 0, x, 0) for x in (q, k, v))
    if rope_cache is not None:
        table = jnp.pad(rope_cache, [(0, 1), (0, 0)], constant_values=jnp.nan)
        q, k = apply_rope(q, k, position, table)
    left, right = (tokens if side is None else side for side in window)
    count = jax.core.min_dim(_QUERIES, tokens)
    span = jax.core.min_dim(left + count + right, tokens)

    @jax.checkpoint
    def attend(rows: Array) -> tuple[Array, Array]:
        keys = jnp.clip(rows[0] - left, 0, tokens - span) + jnp.arange(span)
        ahead, own = keys[None] - rows[:, None], sequence[rows, None]
        is_seen = (sequence[None, keys] == own) & (own >= 0) & (ahead >= -left) & (ahead <= right)
        k_span, v_span = (lax.dynamic_slice_in_dim(x, keys[0], span) for x in (k, v))
        return attend_to(q[rows], k_span, v_span, is_seen, scale)

    return in_blocks(attend, tokens)


def in_blocks(attend: Callable[[Array], Any], queries: int) -> Any:
    """Calls `attend` on the indices of a few queries at a time, and joins its results."""
    blocks, count = (queries - 1) // _QUERIES + 1, jax.core.min_dim(_QUERIES, queries)
    rows = jnp.arange(blocks * count).clip(0, queries - 1).reshape(blocks, count)
    results = lax.map(attend, rows)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:queries], results)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    scale: float,
    window: int | None,
) -> Array:
    def one(q: Array, k_cache: Array, v_cache: Array, pages: Array, length: Array) -> Array:
        k, v = (
            lax.collapse(x.take(pages.clip(0), 0, mode="clip"), 0, 2) for x in (k_cache, v_cache)
        )
        own = length.clip(0, len(k)) - len(q) + jnp.arange(len(q))
        behind = own[:, None] - jnp.arange(len(k))[None]
        is_seen = (behind >= 0) & (behind <= (len(k) if window is None else window))
        k, v = (jnp.where(is_seen.any(0)[:, None, None], x.astype(jnp.float32), 0) for x in (k, v))
        return attend_to(q, k, v, is_seen, scale)[0].astype(q.dtype)

    attend = jax.vmap(one, (0, None, None, 0, 0))
    for _ in q.shape[:-4]:
        attend = jax.vmap(attend)
    return attend(q, k_cache, v_cache, page_table, lengths)


def attend_to(q: Array, k: Array, v: Array, is_seen: Array, scale: float) -> tuple[Array, Array]:
    """The result and the log-sum-exp of `[Q, Hq, D]`, given `[Q, K]` of the keys that each sees."""
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    # Zero times NaN is NaN. A value that is not finite moves to its key, where a mask can stop it.
    is_finite = jnp.isfinite(v).all(-1, keepdims=True)
    k, v = jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)
    grouped = q.reshape(q.shape[0], k.shape[1], q.shape[1] // k.shape[1], q.shape[2])
    scores = jnp.einsum("qhgd,khd->qhgk", grouped, k, precision="highest") * scale
    scores = jnp.where(is_seen[:, None, None], scores, -jnp.inf)
    has_keys = is_seen.any(1)[:, None, None, None]
    peak = lax.stop_gradient(jnp.where(has_keys, scores.max(-1, keepdims=True), 0))
    weights = jnp.exp(scores - peak)
    total = jnp.where(has_keys, weights.sum(-1, keepdims=True), 1)
    out = jnp.einsum("qhgk,khe->qhge", weights, v, precision="highest") / total
    lse = jnp.where(has_keys, peak + jnp.log(total), -jnp.inf)
    return out.reshape(*q.shape[:2], v.shape[2]), lse.reshape(q.shape[:2])
