"""The dense GEMM on Hopper, for every format of the weight.

One warp of the last warpgroup is the producer: it fills a pipeline with tiles of `x` and of the
weight's arrays by TMA. The other warpgroups are consumers. Their mainloop dequantises a stage into
registers and multiplies it, and `epilogue` finishes the tile.

The weight is the left operand of `wgmma`, the one that may be in registers, so an accumulator
holds the transposed product. Tokens are then the instruction's short side, and 8 of them fill it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm import config as configs
from pallas_ops.gemm import norm
from pallas_ops.gemm.config import FEW_TOKENS, STRIP, Config, Problem
from pallas_ops.gemm.epilogue import Epilogue, Fusion
from pallas_ops.gemm.formats.base import Strip, padded
from pallas_ops.gemm.scheduler import DenseTile
from pallas_ops.gemm.weights import Weights
from pallas_ops.mosaic import sm90, tma
from pallas_ops.mosaic.launch import launch, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import AccumulatorRef, Ref
from pallas_ops.runtime import compat, gpu

_ALIGNMENT = 8  # TMA takes rows in multiples of 16 bytes.


def gemm(x: Array, weights: Weights, fusion: Fusion, eps: float | None) -> Array:
    """Returns `fusion(x @ weights)`, with some columns to spare. `x` counts as zero past its end.

    With `eps`, the weights hold that of an RMSNorm too, through which `x` passes first.
    """
    problem = Problem(len(x), x.shape[1], weights.columns, *weights.storage, weights.matrices, eps)
    x, residual = jax.tree.map(partial(padded, multiple=_ALIGNMENT), (x, fusion.residual))
    config = configs.choose(problem)

    def kernel(index: Array, inputs: Any, y_ref: Ref, shared: _Shared) -> None:
        x_ref, weights, fusion = inputs
        tile, warpgroup = DenseTile.of_block(index, problem, config), warpgroup_index()
        block = _Block(problem, config, weights, tile, shared)

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=False)
            produce = partial(block.produce, x_ref, fusion.residual)
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(produce))

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=True)
            terms = [
                fusion.terms(weights, matrix, (tile.first_strip + strip) * STRIP)
                for matrix, strip in tile.strips(warpgroup)
            ]
            accumulators, squares = block.mainloop(warpgroup)
            if eps is not None:
                inverse_rms = norm.inverse_rms(squares, problem.k, eps, shared.inverse_rms)
                terms = [own._replace(scale=own.scale * inverse_rms) for own in terms]
            shared.epilogue.run(tile, warpgroup, accumulators, terms, fusion, weights.format, y_ref)

    return launch(
        weights.format.kernel_name,
        kernel,
        blocks=math.prod(config.tiles(problem)),
        inputs=(x, weights, replace(fusion, residual=residual)),
        result_types=jax.ShapeDtypeStruct((len(x), problem.n + -problem.n % _ALIGNMENT), x.dtype),
        shared=[_Shared.scratch(config, weights, residual is not None)],
        gives_layouts=True,
        warpgroups=config.consumers + 1,
        cluster=config.split_k,
    )


def multiply_strip(
    accumulator: AccumulatorRef,
    operands: Iterable[Array | Ref],
    x: Sequence[Ref],
    scratch: Ref | None,
    consumer: Array,
) -> None:
    """Adds up a strip's chunks times those of `x`. Each is unpacked during the last's product."""
    for operand, tokens in zip(operands, x, strict=True):
        left = sm90.left_operand(operand, scratch, consumer)
        plgpu.wgmma(accumulator, left, tokens.transpose((1, 0)))
        plgpu.wgmma_wait(1)


class _Shared(NamedTuple):
    """A block's shared memory. The pipeline holds the stages of `x` and of the weight's arrays."""

    pipeline: Pipeline
    epilogue: Epilogue
    inverse_rms: Ref
    operands: Ref | None

    @classmethod
    def scratch(cls, config: Config, weights: Weights, adds: bool) -> Self:
        chunks, stages, dtype = config.tile_k // STRIP, config.stages, weights.format.dtype
        x = tma.swizzled_smem((stages, chunks, config.tile_m, STRIP), dtype)
        parts = weights.scratch(config, stages, config.matrices)
        smem, copies = (tma.with_tma_view(x), parts), chunks + config.matrices * len(parts)
        return cls(
            Pipeline.scratch(smem, stages, arrivals=copies, consumers=config.consumers),
            Epilogue.scratch(config, dtype, adds),
            plgpu.SMEM((config.tile_m,), jnp.float32),
            sm90.operand_scratch(config.consumers, dtype),
        )


@dataclass(frozen=True)
class _Block:
    """The producer and the consumers of one block, which computes one tile."""

    problem: Problem
    config: Config
    weights: Weights
    tile: DenseTile
    shared: _Shared

    def share_registers(self, *, is_consumer: bool) -> None:
        if self.config.tile_m * self.config.strips * self.config.matrices > 128:
            plgpu.set_max_registers(
                232 if is_consumer else 40, action="increase" if is_consumer else "decrease"
            )

    def produce(self, x_ref: Ref, residual_ref: Ref | None) -> None:
        """TMA fills what lies outside an array with zeros, which is all the padding there is.

        Filling is slow, so a lone tile's spare tokens keep what was there. No result has them.
        A weight that is read once would push everything else out of L2, so it is evicted first.
        """
        config, tile, pipeline = self.config, self.tile, self.shared.pipeline
        x_stages, weight_stages = pipeline.smem[0][0], pipeline.smem[1]
        tokens = min(config.tile_m, self.problem.m)
        is_read_once = self.problem.m <= min(config.tile_m, FEW_TOKENS)

        @pl.loop(0, tile.steps)
        def _(step: Array) -> None:
            (stage, full), start = pipeline.producer_acquire(step), tile.first_k(step)
            for matrix in range(config.matrices):
                copies = self.weights.copies(config, matrix, start, tile.first_strip * STRIP)
                for i, (ref, window) in enumerate(copies):
                    target = weight_stages[i][0].at[stage, matrix]
                    plgpu.copy_gmem_to_smem(ref.at[*window], target, full)
                    if is_read_once and i == 0 and not gpu.is_simulated.value:
                        compat.evict_last_copy_first()
            for i in range(config.tile_k // STRIP):
                chunk = x_ref.at[pl.ds(tile.first_token, tokens), pl.ds(start + i * STRIP, STRIP)]
                plgpu.copy_gmem_to_smem(chunk, x_stages.at[stage, i, :tokens], full)

        if residual_ref is not None:
            self.shared.epilogue.load_residual(tile, residual_ref)
        pipeline.producer_tail(tile.steps)

    def mainloop(self, consumer: Array) -> tuple[list[Array], Any]:
        """Returns a `[STRIP, tile_m]` sum for each of a consumer's strips, and a norm's squares."""
        config, tile, pipeline = self.config, self.tile, self.shared.pipeline
        x_stages, weight_stages = pipeline.smem[0][-1], pipeline.smem[1]
        depth, strips = lax.div(consumer, config.consumers_n), tile.strips(consumer)

        def consume(accumulators: Sequence[AccumulatorRef], step: Array, squares: Any) -> Any:
            stage, start = pipeline.consumer_wait(step), tile.first_k(step)
            if squares is not None:
                norm_weight = weight_stages[1][-1].at[stage, 0, 0]
                squares = norm.apply_weight(x_stages.at[stage], norm_weight, squares)
            chunks, row = config.consumer_k // STRIP, depth * config.consumer_k
            x = [x_stages.at[stage, depth * chunks + i] for i in range(chunks)]
            for (matrix, index), accumulator in zip(strips, accumulators, strict=True):
                windows = [views[-1].at[stage, matrix] for views in weight_stages]
                strip = Strip(windows, start, tile.first_strip * STRIP, row, index)
                operands = self.weights.operands(config, matrix, strip)
                multiply_strip(accumulator, operands, x, self.shared.operands, consumer)
            plgpu.wgmma_wait(0)
            pipeline.consumer_release(step)
            return squares

        def run(*accumulators: AccumulatorRef) -> tuple[list[Array], Any]:
            squares = None if self.problem.eps is None else norm.no_squares(config.tile_m)
            squares = lax.fori_loop(0, tile.steps, partial(consume, accumulators), squares)
            return [accumulator[...] for accumulator in accumulators], squares

        return pl.run_scoped(run, *[plgpu.ACC((STRIP, config.tile_m))] * len(strips))
