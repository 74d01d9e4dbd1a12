"""The schedule of an attention kernel: its tiles of queries, listed from the run-time lengths.

It is plain JAX, so XLA computes it once for all the layers that have the same lengths. A list is
int32 `[tiles, fields]`, with a `QueryTile` in each row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.attention.mask import Mask
from pallas_ops.attention.seqlen import KeyRange
from pallas_ops.mosaic import offsets
from pallas_ops.mosaic.refs import Ref


class QueryTile(NamedTuple):
    """Some queries of one sequence, and the keys that they may see.

    Rows and keys count from the start of their arrays, or for a paged cache keys count within their
    sequence. With GQA packing, a token has `group` rows. A tile that is not needed is all zeros.

    Attributes:
      row, row_stop: The tile's first row, and the end of its sequence's rows.
      shift: What takes a token's index to its position among the keys.
      sequence: The row of the page table, or -1 for padding, which has no keys and no sink.
      split, splits: Which KV split of these queries it is, and how many they have.
    """

    row: Any
    row_stop: Any
    shift: Any
    key_start: Any
    key_stop: Any
    sequence: Any
    split: Any = 0
    splits: Any = 1

    @classmethod
    def read(cls, tiles: Ref, index: Array) -> Self:
        return cls(*(tiles[index, i] for i in range(len(cls._fields))))

    @classmethod
    def aligned_at_ends(cls, *edges: Array, sequence: Array) -> Self:
        """A whole sequence, from where its rows and then its keys start and stop."""
        row, row_stop, start, stop = edges
        start = jnp.where(sequence < 0, stop, start)
        return cls(row, row_stop, stop - row_stop, start, stop, sequence)

    @property
    def keys(self) -> KeyRange:
        return KeyRange(self.key_start, self.key_stop)

    def keys_seen(self, mask: Mask, group: int, rows: int) -> KeyRange:
        """The keys that any of the first `rows` sees. They are none if the tile has no rows."""
        last_row = jnp.maximum(jnp.minimum(self.row + rows, self.row_stop) - 1, 0)
        first, last = token_of(self.row, group), token_of(last_row, group)
        start, stop = mask.key_range(self.keys, first + self.shift, last - first + 1)
        return KeyRange(start, jnp.where(self.row < self.row_stop, stop, start))

    def with_gqa_packing(self, group: int) -> Self:
        """Turns rows that are tokens into `group` rows for each token."""
        return self._replace(row=self.row * group, row_stop=self.row_stop * group)

    def sink(self, logit: Array) -> Array:
        """A sink counts in the first split only, and not for padding."""
        return logit + jnp.where((self.split == 0) & (self.sequence >= 0), 0.0, -jnp.inf)

    def as_list(self) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*self), -1, dtype=jnp.int32).reshape(-1, len(self))


def token_of(row: Array, group: int) -> Array:
    return row if group == 1 else lax.div(row, group)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Offsets:
    """The `[batch, S + 1]` offsets of packed sequences, into buckets of so many tokens."""

    queries: Ref
    tokens: int = field(metadata={"static": True})
    keys: Ref
    key_tokens: int = field(metadata={"static": True})

    @property
    def runs(self) -> int:
        """Counts the sequences, and the padding before and after those of each bucket."""
        return self.queries.size + self.queries.shape[0]

    def sequences(self) -> QueryTile:
        *rows, sequence = offsets.runs(self.queries, self.tokens)
        *keys, _ = offsets.runs(self.keys, self.key_tokens)
        return QueryTile.aligned_at_ends(*rows, *keys, sequence=sequence)


def padded_sequences(q_lengths: Array, tokens: int, kv_lengths: Array, keys: int) -> QueryTile:
    """One sequence at the start of each bucket, with its starts aligned, and then its padding."""
    bucket, is_real = jnp.arange(len(q_lengths))[:, None], jnp.arange(2) == 0
    length, start = q_lengths.clip(0, tokens)[:, None], bucket * keys
    row, row_stop = jnp.where(is_real, 0, length), jnp.where(is_real, length, tokens)
    stop = start + jnp.where(is_real, kv_lengths.clip(0, keys)[:, None], 0)
    first, sequence = bucket * tokens, jnp.where(is_real, bucket, -1)
    return QueryTile(first + row, first + row_stop, start - first, start, stop, sequence)


def cached_sequences(
    lengths: Array, cu_seqlens: Array | None, tokens: int, group: int
) -> QueryTile:
    """Sequences whose queries are their last tokens: `tokens` each, or in buckets of that many."""
    if cu_seqlens is None:
        sequence = jnp.arange(len(lengths))
        first, end = sequence * tokens, (sequence + 1) * tokens
    else:
        first, end, sequence = offsets.runs(cu_seqlens, tokens)
        lengths = jnp.pad(lengths.reshape(len(cu_seqlens), -1), [(0, 0), (1, 1)])
    return QueryTile(first * group, end * group, lengths - end, 0, lengths, sequence)


def query_tiles(sequences: QueryTile, rows: int, tile_m: int, *, are_equal: bool = False) -> Array:
    """Cuts sequences, which have `rows` between them, into tiles of `tile_m`.

    A sequence's last tile comes first, since under a causal mask it takes longest.
    """

    def tile(sequence: QueryTile, index: Array, count: Any) -> QueryTile:
        return sequence._replace(row=sequence.row + (count - 1 - index) * tile_m)

    if are_equal:
        count = math.ceil(rows // len(sequences.row) / tile_m)
        each = QueryTile(*(jnp.asarray(x)[..., None] for x in sequences))
        return tile(each, jnp.arange(count), count).as_list()
    sequences = QueryTile(*(x.ravel() for x in jnp.broadcast_arrays(*sequences)))
    counts = (sequences.row_stop - sequences.row + tile_m - 1) // tile_m
    most = min(rows, rows // tile_m + len(counts))
    return repeated(sequences, counts, jnp.zeros_like(counts), most, tile)


def longest_first(tiles: Array, mask: Mask, tile_m: int) -> Array:
    """Sorts tiles whose rows are tokens by how many keys they see, most first."""
    tile = QueryTile(*lax.optimization_barrier(tiles).T)  # Or XLA lists each field apart.
    start, stop = tile.keys_seen(mask, 1, tile_m)
    return repeated(tile, jnp.ones_like(start), stop - start, len(tiles), lambda tile, *_: tile)


def repeated(
    tiles: QueryTile,
    counts: Array,
    priority: Array,
    most: int,
    part: Callable[[QueryTile, Array, Array], QueryTile],
) -> Array:
    """Lists `part(tile, index, count)` for each index below each tile's count, in `most` rows.

    Tiles of higher priority come first, and otherwise they keep their order.
    """
    number, own = jnp.arange(most)[:, None, None], jnp.arange(len(counts))
    if most * len(counts) <= offsets.FEW_PAIRS:
        # The axes are the part, its field, and the tiles that it may be of.
        is_tied = (priority == priority[:, None]) & (own < own[:, None])
        first = jnp.where((priority > priority[:, None]) | is_tied, counts, 0).sum(1)
    else:
        order = jnp.argsort(-priority)
        ends = counts[order].cumsum()
        place = jnp.searchsorted(ends[:-1], number, side="right")
        tiles = QueryTile(*(x[order[place]] for x in tiles))
        counts = counts[order[place]]
        first = ends[place] - counts
    index, which = number - first, jnp.arange(len(QueryTile._fields))[:, None]
    fields = sum(jnp.where(which == i, x, 0) for i, x in enumerate(part(tiles, index, counts)))
    return jnp.where((index >= 0) & (index < counts), fields, 0).sum(-1)
