"""Cutting groups of run-time sizes into tiles. Each block works this out for itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.moe.matmul.tiling import PASS
from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import ceil_div, split_index
from pallas_ops.mosaic.registers import THREADS, thread_index


class Tile(NamedTuple):
    """`size` rows of a group from `row` on, and the `column`th tile of its columns."""

    group: Array
    row: Array
    size: Array
    column: Array


class Starts(NamedTuple):
    """Shared memory with each group's first row and first tile, and then where the last ends."""

    rows: Any
    tiles: Any
    scratch: Any
    are_known: Any

    @classmethod
    def types(cls, groups: int) -> Self:
        table = plgpu.SMEM((groups + 1,), jnp.int32)
        return cls(table, table, plgpu.SMEM((2, threads.WARPS), jnp.int32), plgpu.Barrier())


@dataclass(frozen=True)
class Schedule:
    """`blocks` share the tiles, which have up to `height` of the `rows`, in `columns` columns."""

    rows: int
    height: int
    columns: int
    blocks: int

    def list_groups(self, sizes: Any, starts: Starts) -> None:
        """A group past those in `sizes` takes the rows that are left."""
        groups = starts.rows.size - 1
        each = pl.cdiv(groups, THREADS)
        own = [thread_index() * each + i for i in range(each)]

        def size(group: Array) -> Array:
            given = threads.read(sizes, [jnp.minimum(group, sizes.size - 1)])
            return jnp.where(group < sizes.size, jnp.clip(given, 0, self.rows), self.rows)

        def add_up_to_rows(a: Array, b: Array) -> Array:
            return jnp.minimum(a + b, self.rows)

        rows = threads.running_sums(list(map(size, own)), starts.scratch.at[0], add_up_to_rows)
        counts = [ceil_div(rows[i + 1] - rows[i], self.height) for i in range(each)]
        tiles = threads.running_sums(counts, starts.scratch.at[1])
        for table, sums in (starts.rows, rows), (starts.tiles, tiles):
            threads.write(table, [0], 0, where=own[0] == 0)
            for group, end in zip(own, sums[1:], strict=True):
                threads.write(table, [group + 1], end, where=group < groups)
        plgpu.barrier_arrive(starts.are_known)

    def each_tile(self, block: Array, starts: Starts, run: Callable[[Tile, Array], Array]) -> Array:
        """Calls `run(tile, turn)`, which returns the ring's next turn, on the block's tiles."""
        plgpu.barrier_wait(starts.are_known)
        total = starts.tiles[starts.tiles.size - 1] * self.columns

        def visit(lap: Array, turn: Array) -> Array:
            return run(self._tile(lap * self.blocks + block, starts), turn)

        return lax.fori_loop(0, ceil_div(total - block, self.blocks), visit, jnp.int32(0))

    def _tile(self, index: Array, starts: Starts) -> Tile:
        """Tiles with the same part of a matrix are neighbours, so that it is read from L2."""
        groups, group, number = starts.tiles.size - 1, jnp.int32(0), lax.div(index, self.columns)
        for power in reversed(range((groups - 1).bit_length())):
            later = jnp.minimum(group + 2**power, groups)
            group = lax.select(starts.tiles[later] <= number, later, group)
        first, start, stop = starts.tiles[group], starts.rows[group], starts.rows[group + 1]
        parts = starts.tiles[group + 1] - first
        column, part = split_index(index - first * self.columns, parts)
        height = PASS * ceil_div(stop - start, PASS * parts)
        row = start + part * height
        return Tile(group, row, jnp.minimum(height, stop - row), column)
