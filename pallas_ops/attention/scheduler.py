"""The tile scheduler of the persistent kernel.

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
from pallas_ops.attention.tile_queue import TileQueue
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.refs import Ref

_FEWEST_WAVES = 3
_L2_BYTES = 32 * 2**20  # Of Hopper's 50 MB, since q and the output pass through it too.

type Steps = tuple[Array, Array]
"""The steps taken by the pipelines of K and V, and by that of Q."""


def heads_in_l2(kv_heads: int, bytes_each: int, at_least: int = 1) -> int:
    """The most KV heads whose keys and values fit in L2 together, and that divide them all."""
    most = max(_L2_BYTES // bytes_each, at_least)
    return max(n for n in range(1, min(most, kv_heads) + 1) if kv_heads % n == 0)


def long_enough(section: int, heads: int, tiles: int, blocks: int) -> int:
    """Widens a section until it has waves enough for going to and fro to even them out."""
    wider = (n for n in range(section, heads, section) if heads % n == 0)
    return next((n for n in wider if n * tiles >= _FEWEST_WAVES * blocks), heads)


class WorkTile(NamedTuple):
    """One head of `tile`, which is in row `number` of the list.

    Attributes:
      first_key, steps: Where its tiles of keys begin, and how many there are.
      kv_step, q_step: The steps that the block's pipelines took before it.
    """

    tile: QueryTile
    number: Array
    head: Array
    first_key: Array
    steps: Array
    kv_step: Array
    q_step: Array

    def key_at(self, step: Array, tile_n: int, *, reverse: bool) -> Array:
        """The first key of its own `step`. In `reverse`, the last tile of keys comes first."""
        return self.first_key + (self.steps - 1 - step if reverse else step) * tile_n


@dataclass(frozen=True)
class TileScheduler:
    """The work of `block`, one of `blocks` that share out all `heads` of the query `tiles`.

    Attributes:
      group: The rows of a token, which are the query heads of a KV head under GQA packing.
      section: The heads that go through all the tiles together, and so share keys in L2.
      queue: Without one, the blocks take the work tiles in turn.
    """

    config: Config
    mask: Mask
    tiles: Ref
    heads: int
    group: int
    section: int
    block: Array
    blocks: int
    queue: TileQueue | None = None

    def each_tile(self, visit: Callable[[WorkTile], None], *, even_if_empty: bool = False) -> Steps:
        """Calls `visit` on each work tile of the block that has keys."""
        count = self.tiles.shape[0] * self.heads

        def take(index: Array, taken: Steps) -> Steps:
            number, head = self._locate(jnp.minimum(index, count - 1))
            tile = QueryTile.read(self.tiles, number)
            tile = tile._replace(row_stop=lax.select(index < count, tile.row_stop, 0))
            seen = tile.keys_seen(self.mask, self.group, self.config.tile_m)
            steps = seen.tiles(self.config.tile_n)
            work = WorkTile(tile, number, head, seen.start, steps, *taken)
            pl.when(even_if_empty or steps > 0)(lambda: visit(work))
            return taken[0] + steps, taken[1] + jnp.minimum(steps, 1)

        def wave(i: Array, taken: Steps) -> Steps:
            # Going to and fro evens out tiles that get shorter.
            own = lax.select(i & 1 == 0, self.block, self.blocks - 1 - self.block)
            return take(i * self.blocks + own, taken)

        none = jnp.int32(0), jnp.int32(0)
        if self.queue is None:
            return lax.fori_loop(0, pl.cdiv(count, self.blocks), wave, none)
        return self.queue.each_index(self.block, self.blocks, count, take, none)

    def each_step(
        self, work: WorkTile, visit: Callable[[Array, Array], None], *, reverse: bool = False
    ) -> None:
        """Calls `visit(pipeline step, first key)` for each of the work tile's tiles of keys."""

        @pl.loop(0, work.steps)
        def _(i: Array) -> None:
            visit(work.kv_step + i, work.key_at(i, self.config.tile_n, reverse=reverse))

    def _locate(self, index: Array) -> tuple[Array, Array]:
        """The tile and the head of a work tile.

        Sections go down and up the list in turn, ending on its shortest tiles, so that the tiles
        of any one wave are of like lengths.
        """
        tiles, sections = self.tiles.shape[0], self.heads // self.section
        index, head = split_index(index, self.section)
        if sections == 1:
            return index, head
        section, number = split_index(index, tiles)
        goes_down = (sections - section) & 1 == 1
        return lax.select(goes_down, number, tiles - 1 - number), section * self.section + head
