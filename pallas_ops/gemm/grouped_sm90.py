"""The grouped GEMM on Hopper: a product for each of several groups of rows.

The kernel is persistent. Its last warpgroup is the producer, which loads the weights by TMA and
gathers the tokens with `cp.async`. The others are consumers, whose epilogue scatters the result.

A weight is the left operand of `wgmma`, so an accumulator holds the transposed product. A tile can
then have any multiple of 16 tokens, and not only of 64.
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
from jax.typing import DTypeLike

from pallas_ops.gemm import config as configs
from pallas_ops.gemm.config import GROUPED_STRIPS, STAGED, STRIP, GroupedConfig
from pallas_ops.gemm.scheduler import GroupedScheduler, GroupedTile, Starts
from pallas_ops.mosaic import gather, sm90, threads, tma
from pallas_ops.mosaic.activations import silu
from pallas_ops.mosaic.launch import launch, persistent_blocks, split_index, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import AccumulatorRef, Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.quant.api.weight import QuantizedWeight

MAX_GROUPS = 2048


def refuses_quantized(*weights: Any) -> str | None:
    kinds = (type(weight).__name__ for weight in weights if isinstance(weight, QuantizedWeight))
    return next((f"the kernel takes experts in bf16 or f16, not as {kind}" for kind in kinds), None)


def refuses(x: Array, weights: Any, group_sizes: Array, *, quantize_input: bool) -> str | None:
    if x.shape[-2] >= 2**30:
        return "the kernel takes fewer than 2**30 rows"
    if weights.shape[0] > MAX_GROUPS:
        return f"the kernel takes up to {MAX_GROUPS:,} experts"
    return refuses_quantized(weights) or sm90.refuses_f32(x)


def grouped_matmul(x: Array, weights: Array, group_sizes: Array, *, quantize_input: bool) -> Array:
    sizes = group_sizes.reshape(-1, len(weights))
    y = grouped_gemm("grouped_matmul", x.reshape(-1, x.shape[-1]), weights, sizes, fills=True)
    return y.reshape(*x.shape[:-1], -1)


def grouped_gemm(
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
    """Computes `y[targets[i]] = x[sources[i]] @ weights[group of i].T`.

    Args:
      sizes: `[items, groups]`. Each item has an equal share of the rows.
      is_gated: Whether a matrix is `[gate; up]`, and the result `silu(gate) * up`.
      fills: Whether the rows after an item's last group get zeros. If not, they hold anything.
    """
    padding = 0, -x.shape[1] % gather.PIECE
    x, weights = jnp.pad(x, [(0, 0), padding]), jnp.pad(weights, [(0, 0), (0, 0), padding])
    items, groups, width = len(sizes), len(weights), weights.shape[1] // (1 + is_gated)
    rows = len(x if sources is None else sources) // items
    config = configs.choose_grouped(rows, groups).within_smem(groups)
    columns = pl.cdiv(width, config.consumers * STRIP * (1 if is_gated else GROUPED_STRIPS))
    most_tiles = columns * (min(groups + fills, rows) + rows // config.tile_m)
    blocks = persistent_blocks(most_tiles)
    scheduler = GroupedScheduler(rows, config.tile_m, columns, blocks)

    def kernel(index: Array, inputs: Any, y: Ref, shared: _Shared) -> None:
        x, weights, sizes, sources, targets = inputs
        (item, number), warpgroup = split_index(index, blocks), warpgroup_index()
        block = _Block(config, shared, weights, item * rows, is_gated)
        each_tile = partial(scheduler.each_tile, number, shared.starts)

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=False)
            scheduler.list_groups(sizes.at[item], shared.starts)
            block.finish_producing(each_tile(partial(block.produce, x, sources)))

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=True)
            each_tile(partial(block.consume, warpgroup, y, targets))

    return launch(
        name,
        kernel,
        blocks=items * blocks,
        inputs=(x, weights, sizes, sources, targets),
        result_types=jax.ShapeDtypeStruct((items * rows, width + -width % gather.PIECE), x.dtype),
        shared=[_Shared.scratch(config, groups + fills, x.dtype)],
        gives_layouts=True,
        warpgroups=config.consumers + 1,
    )[:, :width]


class _Shared(NamedTuple):
    """A block's shared memory. The pipeline holds the stages of `x` and of the weights."""

    pipeline: Pipeline
    staged: Ref
    starts: Starts

    @classmethod
    def scratch(cls, config: GroupedConfig, groups: int, dtype: DTypeLike) -> Self:
        def stages(*shape: int) -> Any:
            return tma.swizzled_smem((config.stages, config.chunks, *shape, ATOM), dtype)

        smem = (
            stages(config.tile_m),
            tma.with_tma_view(stages(GROUPED_STRIPS, config.consumers * STRIP)),
        )
        copies = config.chunks * GROUPED_STRIPS + 1
        return cls(
            Pipeline.scratch(smem, config.stages, arrivals=copies, consumers=config.consumers),
            plgpu.SMEM((config.consumers, STAGED, STRIP), dtype),
            Starts.scratch(groups),
        )


@dataclass(frozen=True)
class _Block:
    """The producer and the consumers of a block, whose item's rows begin at `first_row`."""

    config: GroupedConfig
    shared: _Shared
    weights: Ref
    first_row: Array
    is_gated: bool

    def share_registers(self, *, is_consumer: bool) -> None:
        if self.config.consumers > 1:
            plgpu.set_max_registers(
                216 if is_consumer else 72, action="increase" if is_consumer else "decrease"
            )

    def produce(self, x: Ref, sources: Ref, tile: GroupedTile, first_step: Array) -> Array:
        """Loads a tile's stages. TMA fills what lies outside a weight with zeros."""
        config, pipeline, end = self.config, self.shared.pipeline, first_step + self._steps(tile)
        rows = self._rows(sources, tile, config.tile_m)
        x_stages, weight_stages = pipeline.smem[0], pipeline.smem[1][0]

        @pl.loop(first_step, end)
        def _(step: Array) -> None:
            stage, full = pipeline.producer_acquire(step)
            first = (step - first_step) * config.tile_k
            for strip, chunk in np.ndindex(GROUPED_STRIPS, config.chunks):
                down = pl.ds(self._first_of_strip(tile, strip), config.consumers * STRIP)
                window = self.weights.at[tile.group, down, pl.ds(first + chunk * ATOM, ATOM)]
                plgpu.copy_gmem_to_smem(window, weight_stages.at[stage, chunk, strip], full)
            for chunk in range(config.chunks):
                gather.start_gather(x, rows, first + chunk * ATOM, x_stages.at[stage, chunk])
            gather.finish_gathers(pending=self._lag)
            pl.when(step >= self._lag)(lambda: pipeline.producer_commit(step - self._lag))

        return end

    def finish_producing(self, steps: Array) -> None:
        gather.finish_gathers(pending=0)
        pl.loop(jnp.maximum(steps - self._lag, 0), steps)(self.shared.pipeline.producer_commit)
        self.shared.pipeline.producer_tail(steps)

    def consume(
        self, consumer: Array, y: Ref, targets: Ref, tile: GroupedTile, first_step: Array
    ) -> Array:
        end = first_step + self._steps(tile)

        def at_height(height: int) -> None:
            rows = self._rows(targets, tile, height)
            accumulators = pl.run_scoped(
                partial(self._mainloop, consumer, first_step, end),
                *[plgpu.ACC((STRIP, height))] * GROUPED_STRIPS,
            )
            self._epilogue(consumer, tile, accumulators, y, rows)

        heights = self.config.heights
        too_low = sum((tile.size > height).astype(jnp.int32) for height in heights[:-1])
        lax.switch(too_low, [partial(at_height, height) for height in heights])
        return end

    def _mainloop(
        self, consumer: Array, first_step: Array, end: Array, *accumulators: AccumulatorRef
    ) -> list[Array]:
        pipeline = self.shared.pipeline
        x_stages, weight_stages = pipeline.smem[0], pipeline.smem[1][-1]

        def release_before(step: Array, pending: int) -> None:
            plgpu.wgmma_wait(pending)
            pl.when(step > first_step)(lambda: pipeline.consumer_release(step - 1))

        @pl.loop(first_step, end)
        def _(step: Array) -> None:
            stage = pipeline.consumer_wait(step)
            for chunk, strip in np.ndindex(self.config.chunks, GROUPED_STRIPS):
                own = weight_stages.at[stage, chunk, strip, pl.ds(consumer * STRIP, STRIP)]
                tokens = x_stages.at[stage, chunk, : accumulators[0].shape[1]]
                plgpu.wgmma(accumulators[strip], own, tokens.transpose((1, 0)))
                if chunk == strip == 0:
                    release_before(step, pending=1)

        release_before(end, pending=0)
        return [accumulator[...] for accumulator in accumulators]

    def _epilogue(
        self,
        consumer: Array,
        tile: GroupedTile,
        accumulators: list[Array],
        y: Ref,
        rows: list[Register],
    ) -> None:
        for strip, result in enumerate(
            [silu(accumulators[0]) * accumulators[1]] if self.is_gated else accumulators
        ):
            column = self._first_of_strip(tile, strip) + consumer * STRIP
            gather.scatter(y, rows, column, result, self.shared.staged.at[consumer])

    @property
    def _lag(self) -> int:
        """Gathers are committed this many steps late. Any later, they would wait for themselves."""
        return self.config.stages - 2

    def _steps(self, tile: GroupedTile) -> Array:
        """Counts the steps of a tile, of which the rows that no group has take none."""
        groups, _, depth = self.weights.shape
        return jnp.where(tile.group < groups, pl.cdiv(depth, self.config.tile_k), 0)

    def _first_of_strip(self, tile: GroupedTile, strip: int) -> Array:
        """Returns the row of the weight at which the first consumer's strip starts."""
        together = self.config.consumers * STRIP
        if self.is_gated:
            return tile.column * together + strip * (self.weights.shape[1] // 2)
        return (tile.column * GROUPED_STRIPS + strip) * together

    def _rows(self, table: Ref, tile: GroupedTile, count: int) -> list[Register]:
        def row(token: Register) -> Register:
            row = self.first_row + tile.row + jnp.minimum(token, tile.size - 1)
            row = row if table is None else threads.read(table, [row])
            return jnp.where(token < tile.size, row, -1)

        return list(map(row, gather.token_index(count)))
