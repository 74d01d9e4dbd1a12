"""Cutting packed sequences into tiles of queries, at run time.

A masked reduction is one launch, where XLA's scans and searches take several. But its time grows
with the square of its size, so large calls do without.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_FEW_SEQUENCES, _FEW_TILES = 512, 2048


class QueryTile(NamedTuple):
    """The queries from `row` on, of the sequence from `start` up to `stop`.

    Padding is a sequence that has no keys: it starts where it stops. A tile that is not needed is
    all zeros.
    """

    row: Array
    start: Array
    stop: Array


def query_tiles(cu_seqlens: Array, tokens: int, tile_m: int) -> Array:
    """Lists a `QueryTile` in each row, for `[batch, S + 1]` offsets into buckets of `tokens`.

    No tile spans two sequences. A sequence's last tile comes first, since under a causal mask it
    takes longest.
    """
    (batch, count), are_few = cu_seqlens.shape, cu_seqlens.size <= _FEW_SEQUENCES
    offsets, edge = cu_seqlens.clip(0, tokens), jnp.arange(count + 2)
    if are_few:
        edges = jnp.where(edge[:-2] < edge[:, None], offsets[:, None], 0).max(-1)
    else:
        edges = lax.cummax(jnp.pad(offsets, [(0, 0), (1, 1)]), 1)
    edges = jnp.where(edge > count, tokens, edges) + tokens * jnp.arange(batch)[:, None]
    start, stop = edges[:, :-1].ravel(), edges[:, 1:].ravel()
    tiles = (stop - start + tile_m - 1) // tile_m
    end = jnp.where(jnp.tri(len(start), dtype=bool), tiles, 0).sum(1) if are_few else tiles.cumsum()
    is_padding = jnp.arange(len(start)) % (count + 1) % count == 0

    # The axes are the tile, its field, and the sequences that it may belong to.
    number = jnp.arange(batch * min(tokens, tokens // tile_m + count + 1))[:, None, None]
    if not are_few:
        own = jnp.searchsorted(end[:-1], number, side="right")
        start, stop, is_padding = start[own], stop[own], is_padding[own]
        tiles, end = tiles[own], end[own]
    later, field = end - 1 - number, jnp.arange(len(QueryTile._fields))[:, None]
    tile = QueryTile(start + later * tile_m, jnp.where(is_padding, stop, start), stop)
    fields = jnp.where(field == 0, tile.row, jnp.where(field == 1, tile.start, tile.stop))
    return jnp.where((later >= 0) & (later < tiles), fields, 0).sum(-1)


def longest_first(tiles: Array, causal: bool) -> Array:
    """Sorts tiles by how many keys they see, most first. The sort is stable."""
    tile, index = QueryTile(*tiles.T), jnp.arange(len(tiles))
    keys = jnp.minimum(tile.row + 1 if causal else tile.stop, tile.stop) - tile.start
    if len(tiles) > _FEW_TILES:
        return tiles[jnp.argsort(-keys)]
    is_ahead = (keys > keys[:, None]) | ((keys == keys[:, None]) & (index < index[:, None]))
    return jnp.where(is_ahead.sum(1) == index[:, None, None], tiles.T, 0).sum(-1)
