"""Plain JAX that prepares run-time offsets for a kernel, in few launches.

A masked reduction is one launch, where XLA's scans, sorts and searches take several. But its time
grows with the square of its size, so large calls do without.
"""

import jax.numpy as jnp
from jax import Array, lax

FEW_PAIRS = 2**21
"""The most pairs that a masked reduction compares."""


def runs(cu_seqlens: Array, tokens: int) -> tuple[Array, Array, Array]:
    """The start, stop and number of each bucket's sequences, between two runs of padding."""
    (batch, count), offsets = cu_seqlens.shape, cu_seqlens.clip(0, tokens)
    edge, bucket = jnp.arange(count + 2), jnp.arange(batch)[:, None]
    if batch * count**2 <= FEW_PAIRS:
        edges = jnp.where(edge[:-2] < edge[:, None], offsets[:, None], 0).max(-1)
    else:
        edges = lax.cummax(jnp.pad(offsets, [(0, 0), (1, 1)]), 1)
    edges = jnp.where(edge > count, tokens, edges) + tokens * bucket
    number = jnp.where(edge[:-1] % count == 0, -1, bucket * (count - 1) + edge[:-1] - 1)
    return edges[:, :-1], edges[:, 1:], number


def running_sums(counts: Array) -> Array:
    """The sums before each count and after the last, along the last axis."""
    size = counts.shape[-1]
    if counts.size * size > FEW_PAIRS:
        return jnp.cumulative_sum(counts, axis=-1, include_initial=True)
    is_before = jnp.arange(size) < jnp.arange(size + 1)[:, None]
    return jnp.where(is_before, counts[..., None, :], 0).sum(-1)
