"""The GEMM's tile schedulers, which say what part of the product a block computes.

A dense GEMM has a block for each tile, a cluster of them under split-K, or persistent blocks if
there are several waves of tall tiles. A grouped GEMM is persistent: each block cuts the groups into
tiles for itself, and takes every so many.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import FEW_TOKENS, Config, Problem
from pallas_ops.mosaic import threads
from pallas_ops.mosaic.gather import PASS
from pallas_ops.mosaic.launch import ceil_div, persistent_blocks, split_index
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import Register

_BAND = 8  # This many tiles of tokens go through the columns together, so that they stay in L2.


@dataclass(frozen=True)
class DenseTile:
    """A block's work: `steps` stages of K, in its `split`, of one tile of the result."""

    config: Config
    steps: int
    first_token: Array
    tokens: int
    first_strip: Array
    split: Array
    first_step: Array | int

    def first_k(self, step: Array | int) -> Array:
        return (self.split * self.steps + step) * self.config.tile_k

    def part(self, consumer: Array) -> Array:
        """Returns which of `Config.parts` a consumer works on."""
        return lax.rem(consumer, self.config.parts)

    def token_offset(self, consumer: Array) -> Array | int:
        """Returns where a consumer's tokens begin among the tile's."""
        config = self.config
        if config.consumers_m == 1:
            return 0
        return lax.div(self.part(consumer), config.consumers_n) * config.consumer_m

    def with_tokens_of(self, consumer: Array) -> Self:
        first = self.first_token + self.token_offset(consumer)
        return replace(self, first_token=first, tokens=min(self.tokens, self.config.consumer_m))

    def adding_block(self, consumer: Array) -> Array:
        """Returns the block of the cluster that adds up and stores a consumer's strips."""
        return lax.div(self.part(consumer), self.config.adders)

    def rank(self, consumer: Array) -> Array:
        """Numbers the warpgroups that share a strip. The first stores it."""
        config = self.config
        block = lax.rem(self.split + config.split_k - self.adding_block(consumer), config.split_k)
        return block * config.consumers_k + lax.div(consumer, config.parts)

    def strips(self, consumer: Array) -> list[tuple[int, Array]]:
        """Returns the matrix and the strip of each of a consumer's accumulators."""
        config = self.config
        first = lax.rem(consumer, config.consumers_n) * config.strips
        own = [first + i for i in range(config.strips)]
        return [(matrix, strip) for strip in own for matrix in range(config.matrices)]


@dataclass(frozen=True)
class DenseScheduler:
    problem: Problem
    config: Config
    blocks: int

    @classmethod
    def of(cls, problem: Problem, config: Config) -> Self:
        """Partial sums have one buffer, so their blocks take one tile."""
        tiles = problem.items * math.prod(config.tiles(problem))
        persists = config.partials == 1 and config.tile_m > FEW_TOKENS
        clusters = persistent_blocks(tiles * config.multicast) // config.multicast
        return cls(problem, config, clusters if persists else tiles)

    @property
    def overlaps(self) -> bool:
        """Whether the last tile of tokens begins early, since TMA is slow to fill rows past them.

        It then stores some of the same bits as the one before. Tiles by column come in sizes that
        leave few rows to fill.
        """
        config = self.config
        has_spare_rows = self._end % (config.tile_m * config.multicast) > 0
        return config.by_token and self._end > config.tile_m and has_spare_rows

    def each_tile(self, block: Array, run: Callable[[DenseTile], None]) -> Array | int:
        """Calls `run` on a block's tiles, and returns the steps that its pipeline has taken."""
        tiles, steps = math.prod(self.config.tiles(self.problem)), self.config.steps(self.problem)
        if tiles * self.problem.items == self.blocks:
            run(self._tile(block, 0))
            return steps
        waves = ceil_div(tiles - block, self.blocks)
        pl.loop(0, waves)(lambda i: run(self._tile(i * self.blocks + block, i * steps)))
        return waves * steps

    def _tile(self, index: Array, first_step: Array | int) -> DenseTile:
        config, (tiles_m, tiles_n) = self.config, self.config.tiles(self.problem)
        item, index = (
            split_index(index, tiles_m * tiles_n) if self.problem.items > 1 else (0, index)
        )
        band, index = split_index(index, _BAND * tiles_n)
        height = jnp.minimum(_BAND, tiles_m - band * _BAND)
        column, in_band = split_index(index, height if tiles_m > _BAND else tiles_m)
        row = band * _BAND + in_band
        if config.multicast > 1:
            row = row * config.multicast + lax.axis_index("cluster")
        return DenseTile(
            config,
            config.steps(self.problem),
            first_token=item + self._first_token(row),
            tokens=min(config.tile_m, self.problem.m),
            first_strip=column * config.block_strips,
            split=lax.axis_index("cluster") if config.split_k > 1 else jnp.int32(0),
            first_step=first_step,
        )

    def _first_token(self, row: Array) -> Array:
        first = row * self.config.tile_m
        return jnp.minimum(first, self._end - self.config.tile_m) if self.overlaps else first

    @property
    def _end(self) -> int:
        """A tile begins on a multiple of 8 tokens, and so it ends on one."""
        return 8 * pl.cdiv(self.problem.m, 8)


class GroupedTile(NamedTuple):
    """A tile holds `size` rows of a group from `row` on, in the `column`th tile of columns."""

    group: Array
    row: Array
    size: Array
    column: Array


class Starts(NamedTuple):
    """Shared memory with each group's first row and first tile, and then where the last ends."""

    rows: Ref
    tiles: Ref
    warp_sums: Ref
    are_known: Barrier

    @classmethod
    def scratch(cls, groups: int) -> Self:
        table = plgpu.SMEM((groups + 1,), jnp.int32)
        return cls(table, table, plgpu.SMEM((2, threads.WARPS), jnp.int32), plgpu.Barrier())

    @property
    def groups(self) -> int:
        return self.rows.size - 1


@dataclass(frozen=True)
class GroupedScheduler:
    """The `blocks` share tiles of up to `tile_m` of the `rows`, `columns` of them side by side."""

    rows: int
    tile_m: int
    columns: int
    blocks: int

    def read_sizes(self, sizes: Ref, starts: Starts) -> list[Register]:
        """Reads those of the thread's own groups. One past `sizes` takes the rows that are left."""

        def size(group: Array) -> Array:
            given = threads.read(sizes, [jnp.minimum(group, sizes.size - 1)])
            return jnp.where(group < sizes.size, jnp.clip(given, 0, self.rows), self.rows)

        return list(map(size, threads.in_runs(starts.groups)))

    def list_groups(self, starts: Starts, sizes: Sequence[Register]) -> list[Register]:
        """Fills `starts` from the sizes of the thread's groups, and returns their first rows."""
        own = threads.in_runs(starts.groups)

        def add_up_to_rows(a: Array, b: Array) -> Array:
            return jnp.minimum(a + b, self.rows)

        rows = threads.running_sums(sizes, starts.warp_sums.at[0], add_up_to_rows)
        counts = [ceil_div(stop - start, self.tile_m) for start, stop in itertools.pairwise(rows)]
        tiles = threads.running_sums(counts, starts.warp_sums.at[1])
        for table, sums in (starts.rows, rows), (starts.tiles, tiles):
            threads.write(table, [0], 0, where=own[0] == 0)
            for group, end in zip(own, sums[1:], strict=True):
                threads.write(table, [group + 1], end, where=group < starts.groups)
        return rows[:-1]

    def each_tile(
        self, block: Array, starts: Starts, run: Callable[[GroupedTile, Array], Array]
    ) -> Array:
        """Calls `run(tile, step)` on a block's tiles. It returns the pipeline's next step."""
        plgpu.barrier_wait(starts.are_known)
        total = starts.tiles[starts.groups] * self.columns

        def visit(wave: Array, step: Array) -> Array:
            return run(self._tile(wave * self.blocks + block, starts), step)

        return lax.fori_loop(0, ceil_div(total - block, self.blocks), visit, jnp.int32(0))

    def _tile(self, index: Array, starts: Starts) -> GroupedTile:
        """Tiles with the same part of a matrix are neighbours, so that it is read from L2."""
        groups, group, number = starts.groups, jnp.int32(0), lax.div(index, self.columns)
        for power in reversed(range((groups - 1).bit_length())):
            later = jnp.minimum(group + 2**power, groups)
            group = lax.select(starts.tiles[later] <= number, later, group)
        first, start, stop = starts.tiles[group], starts.rows[group], starts.rows[group + 1]
        parts = starts.tiles[group + 1] - first
        column, part = split_index(index - first * self.columns, parts)
        height = PASS * ceil_div(stop - start, PASS * parts)
        row = start + part * height
        return GroupedTile(group, row, jnp.minimum(height, stop - row), column)
