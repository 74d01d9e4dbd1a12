"""The scheduler of attention to ternary keys: which packed rows and keys each work tile has."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.attention.kv.ternary import TILE_N
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.mosaic.launch import ceil_div, split_index
from pallas_ops.mosaic.refs import Ref


class WorkTile(NamedTuple):
    """The packed rows from `top` on of one KV head, and `steps` tiles of keys from `first` on.

    Attributes:
      offset: The position of query 0 under a causal mask, or None without one.
      is_spare: Whether it only fills the last block, and so must store nothing.
    """

    sequence: Array
    kv_head: Array
    split: Array
    top: Array
    offset: Array | None
    first: Array
    steps: Array
    is_spare: Array

    @property
    def mask(self) -> Mask:
        return Mask(right=None if self.offset is None else 0)

    def position(self, query: Array) -> Array:
        return query if self.offset is None else query + self.offset


@dataclass(frozen=True)
class Scheduler:
    """Cuts the packed rows into tiles of `tile_m`, and each sequence's keys into `splits`."""

    gqa: PackGQA
    keys: int
    tile_m: int
    splits: int = 1

    @property
    def row_tiles(self) -> int:
        return pl.cdiv(self.gqa.rows, self.tile_m)

    @property
    def work_tiles(self) -> int:
        return self.gqa.sequences * self.splits * self.row_tiles * self.gqa.kv_heads

    def work_tile(self, number: Array, offsets: Ref | None, lengths: Ref | None) -> WorkTile:
        """Lays the steps out backwards from the last key that the tile sees.

        The first step may then start before key 0, where TMA gives zeros, and none reads past a
        sequence's length.
        """
        gqa = self.gqa
        index, kv_head = split_index(jnp.minimum(number, self.work_tiles - 1), gqa.kv_heads)
        index, from_last = split_index(index, self.row_tiles)  # Those that see most keys go first.
        sequence, split = split_index(index, self.splits)
        top = (self.row_tiles - 1 - from_last) * self.tile_m

        def own(limits: Ref, least: int) -> Array:
            return jnp.clip(limits[lax.rem(sequence, limits.size)], least, self.keys)

        stop = jnp.int32(self.keys) if lengths is None else own(lengths, 0)
        offset = None if offsets is None else own(offsets, -gqa.queries)
        if offset is not None:
            last_query = jnp.minimum(gqa.query(top + self.tile_m - 1), gqa.queries - 1)
            stop = jnp.clip(last_query + offset + 1, 0, stop)
        each = ceil_div(ceil_div(stop, TILE_N), self.splits)
        left = ceil_div(stop, TILE_N) - split * each
        first = jnp.where(left > 0, stop - left * TILE_N, -TILE_N)  # No keys take one masked step.
        steps = jnp.maximum(jnp.minimum(left, each), 1)
        is_spare = number >= self.work_tiles
        return WorkTile(sequence, kv_head, split, top, offset, first, steps, is_spare)

    def q_index(self, work: WorkTile, row: Array) -> Array:
        return self.gqa.flat_index(work.sequence, work.kv_head, row)

    def result_index(self, work: WorkTile, row: Array) -> Array:
        return work.split * self.gqa.total_rows + self.q_index(work, row)
