"""A matmul for each of several groups of rows, on Hopper.

A matrix is the left operand of `wgmma`, which computes the transposed product. A tile can then have
any multiple of 16 tokens, and not only of 64. A block stays on its multiprocessor and takes tile
after tile. Its last warpgroup fetches for the others.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.moe.matmul import moving
from pallas_ops.moe.matmul import tiling as tilings
from pallas_ops.moe.matmul.schedule import Schedule, Starts, Tile
from pallas_ops.moe.matmul.tiling import STAGED, STRIPS, Tiling
from pallas_ops.moe.topk import too_many
from pallas_ops.mosaic import hopper, threads
from pallas_ops.mosaic.activations import silu
from pallas_ops.mosaic.hopper import ROWS, RUN, Ring
from pallas_ops.mosaic.launch import WITH_GIVEN_LAYOUTS, split_index
from pallas_ops.mosaic.registers import Register
from pallas_ops.runtime import gpu


def refuses(x: Array, weights: Array, group_sizes: Array) -> str | None:
    if x.shape[-2] >= 2**30:
        return "the kernel takes fewer than 2**30 rows"
    return hopper.refuses(x) or too_many(weights.shape[0])


def grouped_matmul(x: Array, weights: Array, group_sizes: Array) -> Array:
    sizes = group_sizes.reshape(-1, len(weights))
    y = multiply("grouped_matmul", x.reshape(-1, x.shape[-1]), weights, sizes, fills=True)
    return y.reshape(*x.shape[:-1], -1)


def multiply(
    name: str,
    x: Array,
    weights: Array,
    sizes: Array,
    *,
    sources: Array | None = None,
    targets: Array | None = None,
    is_gated: bool = False,
    fills: bool = False,
) -> Array:
    """`y[targets[i]] = x[sources[i]] @ weights[group of i].T`.

    Args:
      sizes: `[items, groups]`. Each item has an equal share of the rows.
      is_gated: Whether a matrix is `[gate; up]`, and the result `silu(gate) * up`.
      fills: Whether the rows after an item's last group get zeros. If not, they hold anything.
    """
    padding = 0, -x.shape[1] % moving.PIECE
    x, weights = jnp.pad(x, [(0, 0), padding]), jnp.pad(weights, [(0, 0), (0, 0), padding])
    items, groups, width = len(sizes), len(weights), weights.shape[1] // (1 + is_gated)
    rows = len(x if sources is None else sources) // items
    tiling = tilings.fit(rows, groups).within_memory(groups)
    columns = pl.cdiv(width, tiling.workers * ROWS * (1 if is_gated else STRIPS))
    most_tiles = columns * (min(groups + fills, rows) + rows // tiling.tokens)
    blocks = min(most_tiles, 2 if gpu.is_simulated.value else gpu.multiprocessors())
    schedule = Schedule(rows, tiling.tokens, columns, blocks)

    def kernel(x: Any, weights: Any, sizes: Any, *others: Any, shared: _Shared) -> None:
        (sources, targets), y = others
        (item, number), role = split_index(lax.axis_index("block"), blocks), lax.axis_index("role")
        block = _Block(tiling, shared, weights, item * rows, is_gated)
        each_tile = partial(schedule.each_tile, number, shared.starts)

        @pl.when(role == tiling.workers)
        def _() -> None:
            block.share_registers(is_worker=False)
            schedule.list_groups(sizes.at[item], shared.starts)
            block.finish_fetching(each_tile(partial(block.fetch, x, sources)))

        @pl.when(role < tiling.workers)
        def _() -> None:
            block.share_registers(is_worker=True)
            each_tile(partial(block.compute, role, y, targets))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((items * rows, width + -width % moving.PIECE), x.dtype),
        scratch_types={"shared": _Shared.types(tiling, groups + fills, x.dtype)},
        grid=(items * blocks,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=WITH_GIVEN_LAYOUTS,
        **hopper.roles(tiling.workers + 1, "role"),
    )(x, weights, sizes, (sources, targets))[:, :width]


class _Shared(NamedTuple):
    """A block's shared memory. The ring's slots hold the stages of x and of the matrices."""

    ring: Ring
    staged: Any
    starts: Starts

    @classmethod
    def types(cls, tiling: Tiling, groups: int, dtype: Any) -> Self:
        def stages(*shape: int) -> Any:
            tiles = hopper.swizzled(RUN, dtype)
            return plgpu.SMEM((tiling.stages, tiling.chunks, *shape, RUN), dtype, transforms=tiles)

        slots = stages(tiling.tokens), hopper.landing_for(stages(STRIPS, tiling.workers * ROWS))
        copies = tiling.chunks * STRIPS + 1
        return cls(
            Ring.of(slots, tiling.stages, copies=copies, consumers=tiling.workers),
            plgpu.SMEM((tiling.workers, STAGED, ROWS), dtype),
            Starts.types(groups),
        )


@dataclass(frozen=True)
class _Block:
    """What a block does with a tile of the item whose rows begin at `first_row`."""

    tiling: Tiling
    shared: _Shared
    weights: Any
    first_row: Array
    is_gated: bool

    def share_registers(self, *, is_worker: bool) -> None:
        if self.tiling.workers > 1:
            plgpu.set_max_registers(
                216 if is_worker else 72, action="increase" if is_worker else "decrease"
            )

    def fetch(self, x: Any, sources: Any, tile: Tile, first_turn: Array) -> Array:
        """The copies of the matrix fill what lies outside it with zeros."""
        tiling, ring, end = self.tiling, self.shared.ring, first_turn + self._steps(tile)
        rows, x_stages, landings = (
            self._rows(sources, tile, tiling.tokens),
            ring.slots[0],
            ring.slots[1][0],
        )

        @pl.loop(first_turn, end)
        def _(turn: Array) -> None:
            slot, barrier = ring.claim(turn)
            first = (turn - first_turn) * tiling.chunks * RUN
            for strip, chunk in np.ndindex(STRIPS, tiling.chunks):
                down = pl.ds(self._first_of_strip(tile, strip), tiling.workers * ROWS)
                window = self.weights.at[tile.group, down, pl.ds(first + chunk * RUN, RUN)]
                plgpu.copy_gmem_to_smem(window, landings.at[slot, chunk, strip], barrier)
            for chunk in range(tiling.chunks):
                moving.start_gather(x, rows, first + chunk * RUN, x_stages.at[slot, chunk])
            moving.finish_gathers(pending=self._lag)
            pl.when(turn >= self._lag)(lambda: self._announce(turn - self._lag))

        return end

    def finish_fetching(self, turns: Array) -> None:
        moving.finish_gathers(pending=0)
        pl.loop(jnp.maximum(turns - self._lag, 0), turns)(self._announce)
        self.shared.ring.close(turns)

    def compute(self, worker: Array, y: Any, targets: Any, tile: Tile, first_turn: Array) -> Array:
        end = first_turn + self._steps(tile)

        def at_height(height: int) -> None:
            rows = self._rows(targets, tile, height)
            sums = pl.run_scoped(
                partial(self._multiply, worker, first_turn, end),
                *[plgpu.ACC((ROWS, height))] * STRIPS,
            )
            for strip, result in enumerate([silu(sums[0]) * sums[1]] if self.is_gated else sums):
                column = self._first_of_strip(tile, strip) + worker * ROWS
                moving.scatter(y, rows, column, result, self.shared.staged.at[worker])

        heights = self.tiling.heights
        too_low = sum((tile.size > height).astype(jnp.int32) for height in heights[:-1])
        lax.switch(too_low, [partial(at_height, height) for height in heights])
        return end

    def _multiply(self, worker: Array, first_turn: Array, end: Array, *sums: Any) -> list[Array]:
        ring = self.shared.ring
        x_stages, matrices = ring.slots[0], ring.slots[1][-1]

        def release_before(turn: Array, pending: int) -> None:
            plgpu.wgmma_wait(pending)
            pl.when(turn > first_turn)(lambda: ring.release(turn - 1))

        @pl.loop(first_turn, end)
        def _(turn: Array) -> None:
            slot = ring.wait(turn)
            for chunk, strip in np.ndindex(self.tiling.chunks, STRIPS):
                own = matrices.at[slot, chunk, strip, pl.ds(worker * ROWS, ROWS)]
                tokens = x_stages.at[slot, chunk, : sums[0].shape[1]]
                plgpu.wgmma(sums[strip], own, tokens.transpose((1, 0)))
                if chunk == strip == 0:
                    release_before(turn, pending=1)

        release_before(end, pending=0)
        return [strip_sums[...] for strip_sums in sums]

    @property
    def _lag(self) -> int:
        """The turns until gathered tokens are announced. More would wait for their own slot."""
        return self.tiling.stages - 2

    def _announce(self, turn: Array) -> None:
        plgpu.barrier_arrive(self.shared.ring.is_full.at[self.shared.ring.slot(turn)])

    def _steps(self, tile: Tile) -> Array:
        """None for the rows that no group has."""
        groups, _, depth = self.weights.shape
        return jnp.where(tile.group < groups, pl.cdiv(depth, self.tiling.chunks * RUN), 0)

    def _first_of_strip(self, tile: Tile, strip: int) -> Array:
        """Its first row in the matrix, for the first worker."""
        together = self.tiling.workers * ROWS
        if self.is_gated:
            return tile.column * together + strip * (self.weights.shape[1] // 2)
        return (tile.column * STRIPS + strip) * together

    def _rows(self, table: Any, tile: Tile, count: int) -> list[Register]:
        def row(token: Register) -> Register:
            row = self.first_row + tile.row + jnp.minimum(token, tile.size - 1)
            row = row if table is None else threads.read(table, [row])
            return jnp.where(token < tile.size, row, -1)

        return list(map(row, moving.token_index(count)))
