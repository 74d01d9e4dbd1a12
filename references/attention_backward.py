"""The gradients of attention within packed sequences, in a time that follows their lengths."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .attention import Window, boundaries, sequence_of_rows
from .batching import over_leading_axes
from .linear import einsum_in_f32

_BLOCK = 512  # The queries, and the keys, of one block of scores.


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    d_out: Array,
    out: Array,
    lse: Array,
    d_lse: Array | None,
    cu_seqlens: Array,
    cu_seqlens_k: Array,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """The cotangents of q, k and v. A logit's is its probability times `d_out @ v - delta`.

    Args:
      options: The `window`, `scale` and `softcap`, and `aligns_ends`. Without that, a sequence's
        first query is level with its first key.
    """

    def run(*arrays: Array, skips: bool) -> tuple[Array, Array, Array]:
        return over_leading_axes(partial(_packed, skips=skips, **options), q.ndim - 3)(*arrays)

    # JAX cannot transpose a loop of run-time length, so further derivatives visit every block.
    gradients = jax.custom_jvp(partial(run, skips=True))
    gradients.defjvp(partial(jax.jvp, partial(run, skips=False)))
    return gradients(
        q, k, v, d_out, lse, delta_of(d_out, out, lse, d_lse), cu_seqlens, cu_seqlens_k
    )


def delta_of(d_out: Array, out: Array, lse: Array, d_lse: Array | None) -> Array:
    """For each query that sees a key, `d_out @ out` less the cotangent of its log-sum-exp."""
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    return jnp.where(lse == -jnp.inf, 0, delta if d_lse is None else delta - d_lse)


def _packed(
    q: Array,
    k: Array,
    v: Array,
    d_out: Array,
    lse: Array,
    delta: Array,
    cu_seqlens: Array,
    cu_seqlens_k: Array,
    *,
    skips: bool,
    window: Window,
    aligns_ends: bool,
    **options: Any,
) -> tuple[Array, Array, Array]:
    tokens, keys = len(q), len(k)
    start, stop = _keys_seen(cu_seqlens, tokens, cu_seqlens_k, keys, window, aligns_ends)
    by_head = (x.reshape(tokens, k.shape[1], -1, *x.shape[2:]) for x in (q, d_out, lse, delta))
    queries = [_blocks(x, start < stop) for x in (*by_head, start, stop)]
    k, v = (_blocks(x, sequence_of_rows(cu_seqlens_k, keys)[0] >= 0) for x in (k, v))
    count, size = k.shape[:2]

    def of_queries(sums: tuple[Array, ...], own: list[Array]) -> tuple[Any, Array]:
        *arrays, start, stop = own

        @jax.checkpoint
        def of_keys(i: Array, carry: Any) -> Any:
            key = (i * size + jnp.arange(size, dtype=jnp.int32))[None]
            is_seen = (key >= start[:, None]) & (key < stop[:, None])
            dq, dk, dv = _block(*arrays, k[i], v[i], is_seen, **options)
            return carry[0] + dq, carry[1].at[i].add(dk), carry[2].at[i].add(dv)

        first = jnp.where(start < stop, start, keys).min() // size if skips else 0
        end = -(-stop.max() // size) if skips else count
        dq, *added = lax.fori_loop(
            first, end, of_keys, (jnp.zeros_like(own[0], jnp.float32), *sums)
        )
        return tuple(added), dq.astype(q.dtype)

    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in (k, v))
    sums, dq = lax.scan(of_queries, zeros, queries)
    dk, dv = (lax.collapse(x, 0, 2)[:keys].astype(q.dtype) for x in sums)
    return lax.collapse(dq, 0, 2)[:tokens].reshape(q.shape), dk, dv


def _block(*arrays: Array, scale: float, softcap: float | None) -> tuple[Array, Array, Array]:
    """The products take their operands in the dtype of q, and so run on tensor cores."""
    q, d_out, lse, delta, k, v, is_seen = arrays
    logits = einsum_in_f32("qhgd,khd->qhgk", q, k) * scale
    slope: Array | float = scale
    if softcap is not None:
        capped = jnp.tanh(logits / softcap)
        logits, slope = softcap * capped, scale * (1 - capped * capped)
    is_seen = is_seen[:, None, None]
    probs = jnp.exp(jnp.where(is_seen, logits - lse[..., None], -jnp.inf))
    d_logits = probs * (einsum_in_f32("qhge,khe->qhgk", d_out, v) - delta[..., None])
    d_scores = jnp.where(is_seen, d_logits * slope, 0).astype(q.dtype)
    return (
        einsum_in_f32("qhgk,khd->qhgd", d_scores, k),
        einsum_in_f32("qhgk,qhgd->khd", d_scores, q),
        einsum_in_f32("qhgk,qhge->khe", probs.astype(q.dtype), d_out),
    )


def _keys_seen(
    cu_seqlens: Array, tokens: int, cu_seqlens_k: Array, keys: int, window: Window, ends: bool
) -> tuple[Array, Array]:
    """Each query's first key, and the one after its last."""
    sequence, _ = sequence_of_rows(cu_seqlens, tokens)
    edges, key_edges = boundaries(cu_seqlens, tokens), boundaries(cu_seqlens_k, keys)
    position = (
        jnp.arange(tokens, dtype=jnp.int32) + (key_edges - edges)[sequence + (2 if ends else 1)]
    )
    left, right = (tokens + keys if side is None else side for side in window)
    start = jnp.maximum(key_edges[sequence + 1], position - left)
    stop = jnp.minimum(key_edges[sequence + 2], position + right + 1)
    return start, jnp.where(sequence >= 0, stop, 0)


def _blocks(x: Array, is_real: Array) -> Array:
    """`x` in blocks of rows, with zeros for those that are not real, whatever they held."""
    x, size = jnp.where(lax.broadcast_in_dim(is_real, x.shape, [0]), x, 0), min(_BLOCK, len(x))
    padded = jnp.pad(x, [(0, -len(x) % size), *[(0, 0)] * (x.ndim - 1)])
    return padded.reshape(-1, size, *x.shape[1:])
