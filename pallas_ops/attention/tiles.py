"""Cutting packed sequences into tiles of queries, at run time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_ops.references.attention import boundaries


class Tile(NamedTuple):
    """Queries from `row` on, of the sequence from `start` up to `stop`.

    Padding is a sequence that has no keys, as it ends before it starts. A tile that is not needed
    has `row` at or past `stop`.
    """

    row: Array
    start: Array
    stop: Array


def tiles_of(cu_seqlens: Array, tokens: int, size: int) -> Array:
    """A `Tile` in each row, for `[batch, S + 1]` offsets into rows of `tokens` laid end to end.

    No tile spans two sequences. A sequence's last tile comes first, since under a causal mask it
    takes longest.
    """
    edges = boundaries(cu_seqlens, tokens) + tokens * jnp.arange(len(cu_seqlens))[:, None]
    starts, stops, parts = edges[:, :-1].ravel(), edges[:, 1:].ravel(), edges.shape[1] - 1
    ends = jnp.cumsum((stops - starts + size - 1) // size)
    index = jnp.arange(len(cu_seqlens) * min(tokens, tokens // size + parts))
    part = jnp.searchsorted(ends, index, side="right", method="scan_unrolled")
    start, stop, end = (x.take(part, mode="fill", fill_value=0) for x in (starts, stops, ends))
    is_padding = (part % parts == 0) | (part % parts == parts - 1)
    row = start + jnp.maximum(end - 1 - index, 0) * size
    return jnp.stack(Tile(row, jnp.where(is_padding, stop, start), stop), -1)
