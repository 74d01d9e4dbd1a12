"""Cutting packed sequences into tiles of queries, at run time."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Tile(NamedTuple):
    """Queries from `row` on, of the sequence from `start` up to `stop`.

    Padding is a sequence that has no keys, as it ends before it starts. A tile that is not needed
    is all zeros.
    """

    row: Array
    start: Array
    stop: Array


def tiles_of(cu_seqlens: Array, tokens: int, size: int) -> Array:
    """A `Tile` in each row, for `[batch, S + 1]` offsets into rows of `tokens` laid end to end.

    No tile spans two sequences. A sequence's last tile comes first, since under a causal mask it
    takes longest.
    """
    batch, count = cu_seqlens.shape
    # Three masked reductions are three launches, where scans and a search would be five.
    edge = jnp.arange(count + 2)
    edges = jnp.where(edge[:-2] < edge[:, None], cu_seqlens.clip(0, tokens)[:, None], 0).max(-1)
    edges = jnp.where(edge > count, tokens, edges) + tokens * jnp.arange(batch)[:, None]
    start, stop = edges[:, :-1].ravel(), edges[:, 1:].ravel()
    tiles = (stop - start + size - 1) // size
    end = jnp.where(jnp.tri(len(start), dtype=bool), tiles, 0).sum(1)

    is_padding = jnp.arange(len(start)) % (count + 1) % count == 0
    later = end - 1 - jnp.arange(batch * min(tokens, tokens // size + count + 1))[:, None, None]
    field, tile = (
        jnp.arange(3)[:, None],
        Tile(start + later * size, jnp.where(is_padding, stop, start), stop),
    )
    fields = jnp.where(field == 0, tile.row, jnp.where(field == 1, tile.start, tile.stop))
    return jnp.where((later >= 0) & (later < tiles), fields, 0).sum(-1)


def longest_first(tiles: Array, causal: bool) -> Array:
    """In falling order of their keys, and otherwise as they were, in two launches."""
    tile, index = Tile(*tiles.T), jnp.arange(len(tiles))
    keys = jnp.minimum(tile.row + 1 if causal else tile.stop, tile.stop) - tile.start
    is_ahead = (keys > keys[:, None]) | ((keys == keys[:, None]) & (index < index[:, None]))
    return jnp.where(is_ahead.sum(1) == index[:, None, None], tiles.T, 0).sum(-1)
