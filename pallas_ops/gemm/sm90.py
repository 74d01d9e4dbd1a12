"""The GEMM's `wgmma` mainloop on Hopper, for dense and grouped products in every format.

The weight is the left operand, the one that may be in registers, so an accumulator holds the
transposed product. Tokens are then the instruction's short side, and 8 of them fill it. A packed
weight is unpacked during the product of the chunk before. Products with a bf16 or f16 one run on
into the next step, where the pipeline has a stage to spare.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STRIP
from pallas_ops.gemm.formats.base import Packed
from pallas_ops.gemm.formats.w8a8 import W8A8
from pallas_ops.gemm.operands import Operands, Stage
from pallas_ops.mosaic import sm90
from pallas_ops.mosaic.refs import AccumulatorRef, Ref
from pallas_ops.runtime import gpu

_DEEP = 4  # Stages.


def mainloop(
    operands: Operands,
    scratch: Ref | None,
    consumer: Array,
    prepare: Callable[[Stage, Any], Any] = lambda stage, state: state,
    state: Any = None,
) -> tuple[list[Array], Any]:
    """Returns a `[STRIP, height]` sum for each place, and the last `state`.

    Args:
      scratch: That of `sm90.operand_scratch`.
      prepare: It may change each stage before that is multiplied, and returns the next `state`.
    """
    if isinstance(operands.weights.format, W8A8):
        return _promoting(operands), state
    pipeline, first = operands.pipeline, operands.first_step
    runs_on = pipeline.stages >= _DEEP and not isinstance(operands.weights.format, Packed)

    def release_before(step: Array | int, pending: int) -> None:
        plgpu.wgmma_wait(pending)
        pl.when(step > first)(lambda: pipeline.consumer_release(step - 1))

    def running_on(accumulators: Sequence[AccumulatorRef], stage: Stage) -> None:
        for chunk, tokens in enumerate(stage.tokens):
            for place, (accumulator, lefts) in enumerate(
                zip(accumulators, stage.lefts, strict=True)
            ):
                plgpu.wgmma(accumulator, next(lefts), tokens.transpose((1, 0)))
                if chunk == place == 0:
                    release_before(stage.step, pending=1)

    def step_by_step(accumulators: Sequence[AccumulatorRef], stage: Stage) -> None:
        for accumulator, lefts in zip(accumulators, stage.lefts, strict=True):
            for operand, tokens in zip(lefts, stage.tokens, strict=True):
                left = sm90.left_operand(operand, scratch, consumer)
                plgpu.wgmma(accumulator, left, tokens.transpose((1, 0)))
                plgpu.wgmma_wait(1)
        plgpu.wgmma_wait(0)
        pipeline.consumer_release(stage.step)

    def run(*accumulators: AccumulatorRef) -> tuple[list[Array], Any]:
        def multiply(stage: Stage, state: Any) -> Any:
            state = prepare(stage, state)
            (running_on if runs_on else step_by_step)(accumulators, stage)
            return state

        last = operands.each_stage(multiply, state)
        if runs_on:
            release_before(first + operands.steps, pending=0)
        return [accumulator[...] for accumulator in accumulators], last

    return pl.run_scoped(run, *[plgpu.ACC((STRIP, operands.height))] * len(operands.places))


def _promoting(operands: Operands) -> list[Array]:
    """The tensor cores sum FP8 in less than f32, so each chunk is scaled and added outside them."""

    def scaled_product(left: Ref, tokens: Ref, token_scales: Ref, weight_scale: Array) -> Array:
        def multiply(product: sm90.Accumulator) -> Array:
            product.mma(_as_fp8(left), _as_fp8(tokens).transpose((1, 0)))
            scales = sm90.load_per_column(token_scales.at[: operands.height]) * weight_scale
            return product.read() * scales

        return sm90.with_accumulator((STRIP, operands.height), multiply)

    def multiply(stage: Stage, sums: list[Array]) -> list[Array]:
        assert stage.token_scales is not None
        for chunk, (tokens, *lefts) in enumerate(zip(stage.tokens, *stage.lefts, strict=True)):
            sums = [
                total + scaled_product(left, tokens, stage.token_scales.at[chunk], scales[chunk])
                for total, left, scales in zip(sums, lefts, stage.looked_up, strict=True)
            ]
        operands.pipeline.consumer_release(stage.step)
        return sums

    zeros = sm90.filled((STRIP, operands.height), 0)
    return operands.each_stage(multiply, [zeros] * len(operands.places))


def _as_fp8(ref: Ref) -> Array | Ref:
    """The interpreter has no second name for shared memory, and unpacks the pairs."""
    if not gpu.is_simulated.value:
        return ref
    return lax.bitcast_convert_type(ref[...], jnp.float8_e4m3fn).reshape(ref.shape[0], -1)
