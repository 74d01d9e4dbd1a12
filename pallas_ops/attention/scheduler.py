"""The persistent tile scheduler of packed attention.

A work tile is one head of one tile of queries. Every warpgroup of a block visits the block's work
tiles in the same order, and so agrees on the step that each pipeline has reached.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.attention.config import Config
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.query_tiles import QueryTile
from pallas_ops.attention.seqlen import KeyRange
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.refs import Ref


class WorkTile(NamedTuple):
    """One head of the queries from `row` on, in the sequence that has `keys`.

    Attributes:
      first_key, steps: Where its tiles of keys begin, and how many there are.
      kv_step, q_step: The steps that the block's pipelines took before it.
    """

    row: Array
    keys: KeyRange
    head: Array
    first_key: Array
    steps: Array
    kv_step: Array
    q_step: Array


@dataclass(frozen=True)
class TileScheduler:
    """The work of `block`, one of `blocks` that share out all `heads` of the query `tiles`."""

    config: Config
    mask: Mask
    tiles: Ref
    heads: int
    block: Array
    blocks: int

    def each_tile(
        self,
        visit: Callable[[WorkTile], None],
        visit_empty: Callable[[WorkTile], None] = lambda work: None,
    ) -> tuple[Array, Array]:
        """Calls `visit` on each work tile of the block, or `visit_empty` if it has no keys.

        Returns:
          The steps taken in all by the pipelines of K and V, and by that of Q.
        """
        count = self.tiles.shape[0] * self.heads

        def wave(i: Array, taken: tuple[Array, Array]) -> tuple[Array, Array]:
            # Going to and fro evens out tiles that get shorter.
            own = lax.select(i & 1 == 0, self.block, self.blocks - 1 - self.block)
            index = i * self.blocks + own
            number, head = split_index(jnp.minimum(index, count - 1), self.heads)
            tile = QueryTile(*(self.tiles[number, j] for j in range(len(QueryTile._fields))))
            keys = KeyRange(tile.start, lax.select(index < count, tile.stop, 0))
            seen = self.mask.key_range(keys, tile.row, self.config.tile_m)
            steps = seen.tiles(self.config.tile_n)
            work = WorkTile(tile.row, keys, head, seen.start, steps, *taken)
            lax.cond(steps > 0, lambda: visit(work), lambda: visit_empty(work))
            return taken[0] + steps, taken[1] + jnp.minimum(steps, 1)

        return lax.fori_loop(0, pl.cdiv(count, self.blocks), wave, (jnp.int32(0),) * 2)

    def each_step(self, work: WorkTile, visit: Callable[[Array, Array], None]) -> None:
        """Calls `visit(pipeline step, first key)` for each of the work tile's tiles of keys."""
        tile_n = self.config.tile_n
        pl.loop(0, work.steps)(lambda i: visit(work.kv_step + i, work.first_key + i * tile_n))
