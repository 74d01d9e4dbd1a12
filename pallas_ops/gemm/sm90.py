"""The dense GEMM on Hopper, for every format of the weight.

One warp of the last warpgroup is the producer: it fills a pipeline with tiles of `x` and of the
weight's arrays by TMA. The other warpgroups are consumers. Their mainloop dequantises a stage into
registers and multiplies it, and `epilogue` finishes the tile.

The weight is the left operand of `wgmma`, the one that may be in registers, so an accumulator
holds the transposed product. Tokens are then the instruction's short side, and 8 of them fill it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.gemm import config as configs
from pallas_ops.gemm import norm
from pallas_ops.gemm.config import FEW_TOKENS, STRIP, Config, Problem
from pallas_ops.gemm.epilogue import Epilogue
from pallas_ops.gemm.formats.base import Weight
from pallas_ops.gemm.scheduler import DenseTile
from pallas_ops.mosaic import registers, tma
from pallas_ops.mosaic.launch import launch, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import AccumulatorRef, Ref
from pallas_ops.runtime import compat, gpu

_ALIGNMENT = 8  # TMA takes rows in multiples of 16 bytes.


def gemm(
    name: str,
    x: Array,
    weight: Weight,
    problem: Problem,
    residual: Array | None,
    divisor: Array | None = None,
) -> Array:
    """Returns `x @ weight / divisor + residual`. The matrix `x` counts as zero past its end.

    With two `problem.matrices` side by side, `silu_and_mul` comes before the residual.
    """
    x, residual = jax.tree.map(partial(_aligned, len(x)), (x, residual))
    divisor = None if divisor is None else divisor.reshape(1)
    config = configs.choose(problem)

    def kernel(index: Array, inputs: Any, y_ref: Ref, shared: _Shared) -> None:
        x_ref, weight_refs, residual_ref, divisor_ref = inputs
        tile, warpgroup = DenseTile.of_block(index, problem, config), warpgroup_index()
        block = _Block(problem, config, weight, tile, shared)

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=False)
            produce = partial(block.produce, x_ref, weight_refs, residual_ref)
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(produce))

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=True)
            scale = weight.scale if divisor_ref is None else weight.scale / divisor_ref[0]
            accumulators, squares = block.mainloop(warpgroup)
            if problem.eps is not None:
                scale *= norm.inverse_rms(squares, problem.k, problem.eps, shared.inverse_rms)
            shared.epilogue.run(tile, warpgroup, accumulators, scale, weight, y_ref)

    return launch(
        name,
        kernel,
        blocks=math.prod(config.tiles(problem)),
        inputs=(x, weight.arrays, residual, divisor),
        result_types=jax.ShapeDtypeStruct((len(x), problem.n + -problem.n % _ALIGNMENT), x.dtype),
        shared=[_Shared.scratch(config, weight, x.dtype, residual is not None)],
        gives_layouts=True,
        warpgroups=config.consumers + 1,
        cluster=config.split_k,
    )[:, : problem.n]


def _aligned(tokens: int, x: Array) -> Array:
    return jnp.pad(x.reshape(tokens, -1), [(0, 0), (0, -x.shape[-1] % _ALIGNMENT)])


class _Shared(NamedTuple):
    """A block's shared memory. The pipeline holds the stages of `x` and of the weight's arrays."""

    pipeline: Pipeline
    epilogue: Epilogue
    inverse_rms: Ref
    operand: Ref

    @classmethod
    def scratch(cls, config: Config, weight: Weight, dtype: DTypeLike, adds: bool) -> Self:
        chunks, stages, matrices = config.tile_k // STRIP, config.stages, config.matrices
        windows = jax.eval_shape(lambda: weight.windows(config, jnp.int32(0), jnp.int32(0)))
        x = tma.swizzled_smem((stages, chunks, config.tile_m, STRIP), dtype)
        parts = [
            plgpu.SMEM(
                (stages, matrices, *(axis.size for axis in window)),
                array.dtype,
                transforms=() if i or weight.fragments else tma.swizzled(STRIP, dtype),
            )
            for i, (array, window) in enumerate(zip(weight.arrays, windows, strict=True))
        ]
        smem, copies = (tma.with_tma_view(x), parts), chunks + matrices * len(parts)
        operand = plgpu.SMEM((config.consumers, STRIP, STRIP), dtype)
        return cls(
            Pipeline.scratch(smem, stages, arrivals=copies, consumers=config.consumers),
            Epilogue.scratch(config, dtype, adds),
            plgpu.SMEM((config.tile_m,), jnp.float32),
            operand if gpu.is_simulated.value else None,
        )


@dataclass(frozen=True)
class _Block:
    """The producer and the consumers of one block, which computes one tile."""

    problem: Problem
    config: Config
    weight: Weight
    tile: DenseTile
    shared: _Shared

    def share_registers(self, *, is_consumer: bool) -> None:
        if self.config.tile_m * self.config.strips * self.config.matrices > 128:
            plgpu.set_max_registers(
                232 if is_consumer else 40, action="increase" if is_consumer else "decrease"
            )

    def produce(self, x_ref: Ref, weight_refs: Sequence[Ref], residual_ref: Ref | None) -> None:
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
                column = matrix * self.problem.n + tile.first_strip * STRIP
                windows = self.weight.windows(config, start, column)
                for ref, window, stages in zip(weight_refs, windows, weight_stages, strict=True):
                    plgpu.copy_gmem_to_smem(ref.at[*window], stages.at[stage, matrix], full)
                    if is_read_once and ref is weight_refs[0] and not gpu.is_simulated.value:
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
                norm_weight = weight_stages[1].at[stage, 0, 0]
                squares = norm.apply_weight(x_stages.at[stage], norm_weight, squares)
            for (matrix, strip), accumulator in zip(strips, accumulators, strict=True):
                arrays = [stages.at[stage, matrix] for stages in weight_stages]
                operands = self._operands(consumer, arrays, start, depth * config.consumer_k, strip)
                for chunk, operand in enumerate(operands):
                    x = x_stages.at[stage, depth * (config.consumer_k // STRIP) + chunk]
                    plgpu.wgmma(accumulator, operand, x.transpose((1, 0)))
                    plgpu.wgmma_wait(1)  # The next chunk is unpacked while this one is multiplied.
            plgpu.wgmma_wait(0)
            pipeline.consumer_release(step)
            return squares

        def run(*accumulators: AccumulatorRef) -> tuple[list[Array], Any]:
            squares = None if self.problem.eps is None else norm.no_squares(config.tile_m)
            squares = lax.fori_loop(0, tile.steps, partial(consume, accumulators), squares)
            return [accumulator[...] for accumulator in accumulators], squares

        return pl.run_scoped(run, *[plgpu.ACC((STRIP, config.tile_m))] * len(strips))

    def _operands(
        self, consumer: Array, arrays: Sequence[Ref], start: Array, row: Array, strip: Array
    ) -> Iterator[Array | Ref]:
        if self.weight.fragments is None:
            for first in range(0, self.config.consumer_k, STRIP):
                yield arrays[0].at[pl.ds(strip * STRIP, STRIP), pl.ds(row + first, STRIP)]
            return
        fragments = self.weight.fragments(self.config, arrays, start, row, strip)
        for chunk in itertools.batched(fragments, STRIP // 16):
            operand = registers.as_operand(chunk, self.shared.epilogue.y.dtype)
            if gpu.is_simulated.value:  # The interpreter of JAX 0.11 needs it in memory.
                self.shared.operand[consumer] = operand
                operand = self.shared.operand.at[consumer]
            yield operand
