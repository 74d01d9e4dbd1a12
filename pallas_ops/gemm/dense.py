"""The dense GEMM's kernel on Hopper, for every format of the weight.

One warp of the last warpgroup is the producer: it fills a pipeline with tiles of `x` and of the
weight's arrays by TMA. The other warpgroups are consumers, which run the mainloop and the epilogue.
Where a block has several tiles, the producer loads the next during the epilogue of the last.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm import config as configs
from pallas_ops.gemm import norm, sm90
from pallas_ops.gemm.config import FEW_TOKENS, STRIP, Config, Problem
from pallas_ops.gemm.epilogue import Epilogue, Fusion
from pallas_ops.gemm.formats.base import Tokens, padded
from pallas_ops.gemm.operands import Operands, Place, Stage, token_stages
from pallas_ops.gemm.scheduler import DenseScheduler, DenseTile
from pallas_ops.gemm.weights import Weights
from pallas_ops.mosaic.launch import launch, share_registers, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import operand_scratch
from pallas_ops.runtime import compat, gpu

_ALIGNMENT = 8  # TMA takes rows in multiples of 16 bytes.


def gemm(x: Tokens, weights: Weights, fusion: Fusion, eps: float | None) -> Array:
    """Returns `fusion(x @ weights)`, with some columns to spare. `x` counts as zero past its end.

    With `eps`, the weights hold that of an RMSNorm too, through which `x` passes first.
    """
    m, k = x.values.shape
    problem = Problem(m, k, weights.columns, *weights.storage, weights.matrices, eps)
    x, residual = jax.tree.map(partial(padded, multiple=_ALIGNMENT), (x, fusion.residual))
    config = configs.choose(problem)

    scheduler = DenseScheduler.of(problem, config)

    def kernel(index: Array, inputs: Any, y_ref: Ref, shared: _Shared) -> None:
        (x_ref, weights, fusion), warpgroup = inputs, warpgroup_index()
        block = _Block(problem, config, weights, shared)

        def produce() -> None:
            steps = scheduler.each_tile(index, partial(block.produce, x_ref))
            shared.pipeline.producer_tail(steps)

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=False)
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(produce))

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=True)
            scheduler.each_tile(index, partial(block.consume, warpgroup, fusion, y_ref))

    return launch(
        weights.format.kernel_name,
        kernel,
        blocks=scheduler.blocks,
        inputs=(x, weights, replace(fusion, residual=residual)),
        result_types=jax.ShapeDtypeStruct(
            (problem.m, problem.n + -problem.n % _ALIGNMENT), weights.format.dtype
        ),
        shared=[_Shared.scratch(config, x, weights, residual is not None)],
        gives_layouts=True,
        warpgroups=config.consumers + 1,
        cluster=config.split_k,
    )


class _Shared(NamedTuple):
    """A block's shared memory. The pipeline holds the stages of `x` and of the weight's arrays."""

    pipeline: Pipeline
    epilogue: Epilogue
    inverse_rms: Ref
    operands: Ref | None

    @classmethod
    def scratch(cls, config: Config, x: Tokens, weights: Weights, adds: bool) -> Self:
        chunks, stages, dtype = config.tile_k // STRIP, config.stages, weights.format.dtype
        parts = weights.scratch(config, stages, config.matrices)
        smem, copies = (
            (token_stages(x, stages, chunks, config.tile_m, by_tma=True), parts),
            chunks + (x.scales is not None) + config.matrices * len(parts),
        )
        return cls(
            Pipeline.scratch(smem, stages, arrivals=copies, consumers=config.consumers),
            Epilogue.scratch(config, dtype, adds),
            plgpu.SMEM((config.tile_m,), jnp.float32),
            operand_scratch(config.consumers, dtype),
        )


@dataclass(frozen=True)
class _Block:
    """The producer and the consumers of one block, which computes a tile at a time."""

    problem: Problem
    config: Config
    weights: Weights
    shared: _Shared

    def share_registers(self, *, is_consumer: bool) -> None:
        if self.config.tile_m > 64:
            share_registers(232, 40, is_consumer=is_consumer)

    def produce(self, x: Tokens, tile: DenseTile) -> None:
        """TMA fills what lies outside an array with zeros, which is all the padding there is.

        Filling is slow, so a lone tile's spare tokens keep what was there. No result has them.
        A weight that is read once would push everything else out of L2, so it is evicted first.
        """
        config, pipeline = self.config, self.shared.pipeline
        (x_views, x_scales), weight_stages = pipeline.smem
        tokens = min(config.tile_m, self.problem.m)
        is_read_once = self.problem.m <= min(config.tile_m, FEW_TOKENS)

        @pl.loop(0, tile.steps)
        def _(step: Array) -> None:
            (stage, full), start = (
                pipeline.producer_acquire(tile.first_step + step),
                tile.first_k(step),
            )
            for matrix in range(config.matrices):
                copies = self.weights.copies(config, matrix, start, tile.first_strip * STRIP)
                for i, (ref, window) in enumerate(copies):
                    target = weight_stages[i][0].at[stage, matrix]
                    plgpu.copy_gmem_to_smem(ref.at[*window], target, full)
                    if is_read_once and i == 0 and not gpu.is_simulated.value:
                        compat.evict_last_copy_first()
            for i in range(config.tile_k // STRIP):
                chunk = x.values.at[
                    pl.ds(tile.first_token, tokens), pl.ds(start + i * STRIP, STRIP)
                ]
                plgpu.copy_gmem_to_smem(chunk, x_views[0].at[stage, i, :tokens], full)
            if x.scales is not None:
                firsts = lax.div(start, STRIP), tile.first_token
                scales = x.scales.at[*map(pl.ds, firsts, x_scales.shape[1:])]
                plgpu.copy_gmem_to_smem(scales, x_scales.at[stage], full)

    def consume(self, consumer: Array, fusion: Fusion, y_ref: Ref, tile: DenseTile) -> None:
        (pipeline, epilogue, inverse_rms, scratch), config = self.shared, self.config
        first_column, eps = tile.first_strip * STRIP, self.problem.eps
        places = [Place(matrix, matrix, first_column, i) for matrix, i in tile.strips(consumer)]
        terms = [fusion.terms(self.weights, place.matrix, place.column) for place in places]
        epilogue.load_residual(tile, consumer, fusion.residual)

        row = lax.div(consumer, config.consumers_n) * config.consumer_k
        extent = config.tile_m, tile.first_step, tile.steps, tile.first_k(0), row
        operands = Operands(self.weights, config, pipeline, places, *extent)
        if eps is None:
            sums, _ = sm90.mainloop(operands, scratch, consumer)
        else:
            start = norm.no_squares(config.tile_m)
            sums, squares = sm90.mainloop(operands, scratch, consumer, self._apply_norm, start)
            scale = norm.inverse_rms(squares, self.problem.k, eps, inverse_rms)
            terms = [own._replace(scale=own.scale * scale) for own in terms]
        epilogue.run(tile, consumer, sums, terms, fusion, self.weights.format, y_ref)

    def _apply_norm(self, stage: Stage, squares: Array) -> Array:
        pipeline = self.shared.pipeline
        weight = pipeline.smem[1][1][-1].at[pipeline.stage(stage.step), 0, 0]
        return norm.apply_weight(stage.tokens, weight, squares)
