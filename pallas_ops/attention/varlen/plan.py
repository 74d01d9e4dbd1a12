"""The work of a block, which each of its warpgroups goes through in the same order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.attention.tiles import Tile
from pallas_ops.mosaic.hopper import ROWS, RUN
from pallas_ops.mosaic.launch import ceil_div, split_index
from pallas_ops.references.attention import Window

_REGISTERS = 512  # For one thread of each of a block's warpgroups together.


class Shape(NamedTuple):
    """Of a block.

    Attributes:
      chunks, value_chunks: The pieces, `RUN` wide, of a head of q or k, and of one of v.
      keys: In a step.
      query_slots, slots: Of shared memory, for q, and for each of k and v.
    """

    chunks: int
    value_chunks: int
    workers: int
    keys: int
    query_slots: int
    slots: int

    @classmethod
    def for_heads(cls, dim: int, value_dim: int) -> Self:
        """Narrow heads leave the tensor cores little to do, and need more warps to hide latency."""
        chunks = pl.cdiv(dim, RUN), pl.cdiv(value_dim, RUN)
        if max(chunks) == 1:
            return cls(*chunks, workers=3, keys=64, query_slots=2, slots=8)
        if max(chunks) == 2:
            return cls(*chunks, workers=2, keys=128, query_slots=2, slots=2)
        return cls(*chunks, workers=2, keys=64, query_slots=1, slots=2)

    @property
    def queries(self) -> int:
        return self.workers * ROWS

    def registers(self, rotates: bool) -> tuple[int, int, int]:
        """For a thread that attends, one that fetches and one that prepares. They come in 8s."""
        warpgroups, to_fetch, to_prepare = self.workers + 2, 32, 64 if rotates else 32
        at_launch = _REGISTERS // warpgroups // 8 * 8
        spare = at_launch * warpgroups - to_fetch - to_prepare
        return spare // self.workers // 8 * 8, to_fetch, to_prepare


class Item(NamedTuple):
    """One head of one tile.

    It takes `steps` blocks of keys from `key` on, which are the rings' turns from `turn` on.
    """

    tile: Tile
    head: Array
    key: Array
    steps: Array
    turn: Array
    query_turn: Array


@dataclass(frozen=True)
class Plan:
    """`group` query heads share a key head, and `blocks` share the `items`."""

    shape: Shape
    heads: int
    group: int
    window: Window
    scale: float
    items: int
    blocks: int

    def keys_seen(self, tile: Tile, row: Array, count: int) -> tuple[Array, Array]:
        """Where they start and stop, for `count` queries from `row` on."""
        left, right = self.window
        first = tile.start if left is None else jnp.maximum(tile.start, row - left)
        return first, tile.stop if right is None else jnp.minimum(tile.stop, row + count + right)

    def each_item(
        self,
        tiles: Any,
        run: Callable[[Item], None],
        pad: Callable[[Item], None] = lambda item: None,
    ) -> tuple[Array, Array]:
        """Calls `run` on the block's items, or `pad` if one has no keys.

        Returns the turns taken, of k and v, and of q.
        """
        block = lax.axis_index("block")

        def visit(lap: Array, turns: tuple[Array, Array]) -> tuple[Array, Array]:
            # Going to and fro evens out items that get shorter.
            index = lap * self.blocks + lax.select(lap & 1 == 0, block, self.blocks - 1 - block)
            number, head = split_index(jnp.minimum(index, self.items - 1), self.heads)
            row, start, stop = (tiles[number, i] for i in range(len(Tile._fields)))
            tile = Tile(row, start, lax.select(index < self.items, stop, 0))
            first, last = self.keys_seen(tile, row, self.shape.queries)
            steps = ceil_div(jnp.maximum(last - first, 0), self.shape.keys)
            item = Item(tile, head, first, steps, *turns)
            lax.cond(steps > 0, lambda: run(item), lambda: pad(item))
            return turns[0] + steps, turns[1] + jnp.minimum(steps, 1)

        return lax.fori_loop(0, pl.cdiv(self.items, self.blocks), visit, (jnp.int32(0),) * 2)

    def each_step(self, item: Item, run: Callable[[Array, Array], None]) -> None:
        """Calls `run(turn, first key)`."""
        pl.loop(0, item.steps)(lambda i: run(item.turn + i, item.key + i * self.shape.keys))
