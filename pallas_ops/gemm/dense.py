"""The dense GEMM's kernel on Hopper, for every format of the weight.

One warp of the last warpgroup is the producer: it fills a pipeline with tiles of `x` and of the
weight's arrays by TMA. The other warpgroups are consumers, which run the mainloop and the epilogue.
Where a block has several tiles, the producer loads the next during the epilogue of the last.
`RawTokens` take all the threads of the producer's warpgroup.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm import dense_config, promoting, sm90
from pallas_ops.gemm.config import FEW_TOKENS, STRIP, Config, Problem
from pallas_ops.gemm.epilogue import ALIGNMENT, Epilogue, Fusion, Terms
from pallas_ops.gemm.formats.base import Tokens, padded
from pallas_ops.gemm.operands import Operands, Place, token_stages
from pallas_ops.gemm.raw_tokens import RawTokens, Squares, TokenLoader
from pallas_ops.gemm.rows import LoneRows
from pallas_ops.gemm.scheduler import DenseScheduler, DenseTile
from pallas_ops.gemm.weights import Weights
from pallas_ops.mosaic.launch import MOST_REGISTERS, launch, share_registers, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.sm90 import operand_scratch

_FEW_STEPS = 16  # With no more than these, L2 promotion only holds up the first.


def gemm(
    x: Tokens | RawTokens,
    weights: Weights,
    fusion: Fusion,
    rows: LoneRows | None = None,
    name: str = "",
) -> Array:
    """Returns `fusion(x @ weights)`, with columns to spare. `x` counts as zero past its end."""
    m, k = (x.staged(weights.format) if isinstance(x, RawTokens) else x).values.shape
    m, items = (m, 1) if rows is None else (1, len(rows.ids))
    adds = fusion.residual is not None
    problem = Problem(m, k, weights.columns, *weights.storage, weights.matrices, items, adds)
    x, residual = jax.tree.map(partial(padded, multiple=ALIGNMENT), (x, fusion.residual))
    config = dense_config.choose(problem)
    scheduler = DenseScheduler.of(problem, config)
    assert isinstance(x, Tokens) or m <= config.tile_m <= FEW_TOKENS

    def kernel(index: Array, inputs: Any, y_ref: Ref, shared: _Shared) -> None:
        x, weights, fusion, rows = inputs
        if rows is None:
            return run(index, (x, weights, fusion), y_ref, shared)
        item = lax.div(index, scheduler.blocks // items)
        group, token = rows.ids[item] - rows.first_id[0], pl.ds(lax.div(item, rows.repeats), 1)
        own = replace(x, values=x.values.at[token]), weights.of_group(group), fusion
        is_here = (group >= 0) & (group < weights.format.arrays[0].shape[0])
        pl.when(is_here)(partial(run, index, own, y_ref, shared))

    def run(index: Array, inputs: Any, y_ref: Ref, shared: _Shared) -> None:
        (x, weights, fusion), warpgroup = inputs, warpgroup_index()
        block = _Block(problem, config, x, weights, shared)

        def produce(fill: Callable[[DenseTile], None]) -> None:
            shared.pipeline.producer_tail(scheduler.each_tile(index, fill))

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=False)
            if isinstance(x, RawTokens):
                return produce(block.produce_by_thread)
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(partial(produce, block.produce)))

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=True)
            scheduler.each_tile(index, partial(block.consume, warpgroup, fusion, y_ref))
            shared.epilogue.wait_for_stores()

    return launch(
        name or weights.format.kernel_name,
        kernel,
        blocks=scheduler.blocks,
        inputs=(x, weights, replace(fusion, residual=residual), rows),
        result_types=fusion.result_type(m * items, problem.n, weights.format.dtype),
        shared=[_Shared.scratch(problem, config, x, weights)],
        gives_layouts=True,
        overlaps=scheduler.overlaps,
        warpgroups=config.consumers + 1,
        cluster=config.cluster,
    )


class _Shared(NamedTuple):
    """A block's shared memory. The pipeline holds the stages of `x` and of the weight's arrays."""

    pipeline: Pipeline
    epilogue: Epilogue
    squares: Squares | None
    operands: Ref | None

    @classmethod
    def scratch(
        cls, problem: Problem, config: Config, x: Tokens | RawTokens, weights: Weights
    ) -> Self:
        chunks, stages, dtype = config.tile_k // STRIP, config.stages, weights.format.dtype
        parts, squares = weights.scratch(config, stages, config.matrices), None
        if isinstance(x, RawTokens):
            squares = None if x.norm is None else Squares.scratch(x, config)
            staged, copies = x.staged(weights.format), 1
        else:
            staged, copies = x, chunks + (x.scales is not None)
        tokens = token_stages(staged, stages, chunks, config.tile_m, by_tma=staged is x)
        pipeline = Pipeline.scratch(
            (tokens, parts),
            stages,
            arrivals=copies + config.matrices * len(parts),
            consumers=config.consumers,
            multicasts=config.multicast > 1,
        )
        epilogue = Epilogue.scratch(problem, config, dtype)
        return cls(pipeline, epilogue, squares, operand_scratch(config.consumers, dtype))


@dataclass(frozen=True)
class _Block:
    """The producer and the consumers of one block, which computes a tile at a time."""

    problem: Problem
    config: Config
    x: Any
    weights: Weights
    shared: _Shared

    def share_registers(self, *, is_consumer: bool) -> None:
        if self.config.tile_m > 64:
            share_registers(*MOST_REGISTERS[self.config.consumers], is_consumer=is_consumer)

    def produce(self, tile: DenseTile) -> None:
        """TMA fills what lies outside an array with zeros, which is all the padding there is.

        Filling is slow, so a lone tile's spare tokens keep what was there. No result has them.
        """
        x, (x_views, x_scales) = self.x, self.shared.pipeline.smem[0]
        tokens = tile.tokens

        @pl.loop(0, tile.steps)
        def _(step: Array) -> None:
            (stage, full), start = self._copy_weights(tile, step), tile.first_k(step)
            for i in range(self.config.tile_k // STRIP):
                window = pl.ds(tile.first_token, tokens), pl.ds(start + i * STRIP, STRIP)
                plgpu.copy_gmem_to_smem(x.values.at[window], x_views[0].at[stage, i, :tokens], full)
            if x.scales is not None:
                firsts = lax.div(start, STRIP), tile.first_token
                scales = x.scales.at[*map(pl.ds, firsts, x_scales.shape[1:])]
                plgpu.copy_gmem_to_smem(scales, x_scales.at[stage], full)

    def produce_by_thread(self, tile: DenseTile) -> None:
        """Under split-K, the first block also adds up the squares of the others' columns."""
        pipeline, loader = (
            self.shared.pipeline,
            TokenLoader(self.x, self.weights.format, self.config),
        )
        x_views, x_scales = pipeline.smem[0]

        def fill(step: Array, squares: Any) -> Any:
            stage, _ = self._copy_weights(tile, step)
            target = Tokens(x_views[0].at[stage], None if x_scales is None else x_scales.at[stage])
            squares = loader.load(tile.first_k(step), target, squares)
            plgpu.commit_smem()
            pipeline.producer_commit(tile.first_step + step)
            return squares

        def add_squares(step: Array, squares: Any) -> Any:
            return loader.load(tile.first_k(step), None, squares)

        loader.prefetch()
        squares = lax.fori_loop(0, tile.steps, fill, loader.no_squares())
        if self.shared.squares is not None:
            if self.config.split_k > 1:
                stop = lax.select(tile.split == 0, tile.steps * self.config.split_k, 0)
                squares = lax.fori_loop(tile.steps, stop, add_squares, squares)
            loader.publish(squares, self.shared.squares)

    def consume(self, consumer: Array, fusion: Fusion, y_ref: Ref, tile: DenseTile) -> None:
        (pipeline, epilogue, squares, scratch), config = self.shared, self.config
        tile, first_column = tile.with_tokens_of(consumer), tile.first_strip * STRIP
        places = [Place(matrix, matrix, first_column, i) for matrix, i in tile.strips(consumer)]
        residuals = epilogue.load_residual(tile, consumer, fusion.residual, self.weights.format)

        starts = lax.div(consumer, config.parts) * config.consumer_k, tile.token_offset(consumer)
        extent = config.consumer_m, tile.first_step, tile.steps, tile.first_k(0), *starts
        terms: Iterable[Terms]
        operands = Operands(self.weights, config, pipeline, places, *extent)
        if config.by_token:
            sums = promoting.by_token(operands)  # This leaves no registers to read the terms first.
            terms = map(partial(fusion.terms, self.weights), places, sums)
        else:
            terms = [fusion.terms(self.weights, place) for place in places]
            sums = sm90.mainloop(operands, scratch, consumer, runs_on=config.runs_on)
        if squares is not None:
            factors = squares.inverse_rms(self.problem.k, self.x.eps)
            terms = [own.times(factors) for own in terms]
        epilogue.run(tile, consumer, sums, terms, residuals, fusion, self.weights.format, y_ref)

    def _copy_weights(self, tile: DenseTile, step: Array) -> tuple[Array, Barrier]:
        """Acquires the step's stage, and returns it with its barrier."""
        config, pipeline = self.config, self.shared.pipeline
        stage, full = pipeline.producer_acquire(tile.first_step + step)
        m = self.problem.m
        is_read_once = m <= config.tile_m and (m <= FEW_TOKENS or config.by_token)
        is_long = tile.steps > _FEW_STEPS
        sharers = "cluster" if config.multicast > 1 else None
        for matrix in range(config.matrices):
            copies = self.weights.copies(
                config, matrix, tile.first_k(step), tile.first_strip * STRIP
            )
            for i, (ref, window) in enumerate(copies):
                target = pipeline.smem[1][i][0].at[stage, matrix]
                plgpu.copy_gmem_to_smem(ref.at[*window], target, full, collective_axes=sharers)
                if i == 0:
                    self.weights.advise_l2(config, is_read_once=is_read_once, is_long=is_long)
        return stage, full
