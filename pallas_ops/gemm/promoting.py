"""The GEMM's mainloop for FP8 times FP8, which Hopper's tensor cores sum in less than f32.

So each chunk's product is scaled and added outside them, while the other consumer multiplies.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STRIP
from pallas_ops.gemm.operands import Operands, Stage
from pallas_ops.mosaic import sm90, threads
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.runtime import compat, gpu


def by_column(operands: Operands) -> list[Array]:
    """Returns a `[STRIP, height]` sum for each place, as the other mainloops do."""

    def scaled_product(stage: Stage, chunk: int, left: Ref, weight_scales: Register) -> Array:
        def multiply(product: sm90.Accumulator) -> Array:
            _start(product, left, stage.tokens[chunk])
            scales = sm90.load_per_column(_token_scales(stage, chunk, slice(operands.height)))
            scales *= _of_chunk(operands, stage, chunk, weight_scales)
            return product.read() * scales

        return sm90.with_accumulator((STRIP, operands.height), multiply)

    def multiply(stage: Stage, sums: list[Array]) -> list[Array]:
        for chunk, lefts in enumerate(zip(*stage.lefts, strict=True)):
            places = zip(sums, lefts, stage.looked_up, strict=True)
            sums = [total + scaled_product(stage, chunk, *own) for total, *own in places]
        operands.pipeline.consumer_release(stage.step)
        return sums

    zeros = sm90.filled((STRIP, operands.height), 0)
    return _each_stage(operands, multiply, [zeros] * len(operands.places))


def by_token(operands: Operands) -> list[Array]:
    """Returns a `[height, STRIP]` sum for each place.

    With the tokens as the left operand, a thread reads two of their scales, and not a quarter.
    All the strips are one right operand, since a `wgmma` of one strip is nearly as slow as of two.
    """
    firsts, places = range(0, operands.height, STRIP), operands.places

    def multiply(stage: Stage, sums: list[list[Array]]) -> list[list[Array]]:
        sums = [_add_products(operands, stage, *own) for own in zip(firsts, sums, strict=True)]
        operands.pipeline.consumer_release(stage.step)
        return sums

    zeros = [sm90.filled((STRIP, STRIP), 0)] * len(places)
    sums = _each_stage(operands, multiply, [zeros] * len(firsts))
    return [jnp.concatenate(parts) for parts in zip(*sums, strict=True)]


def _add_products(operands: Operands, stage: Stage, first: int, sums: list[Array]) -> list[Array]:
    """Adds a stage to the sums of 64 tokens. Each chunk is added while the later ones still run.

    A lone product hides the work on its scales. Behind several, that would wait for them all.
    """
    rows, chunks = slice(first, first + STRIP), len(stage.tokens)

    def scales_of(chunk: int) -> list[Array]:
        own = plgpu.load(_token_scales(stage, chunk, rows), layout=sm90.PER_ROW, optimized=False)
        return [own * _of_chunk(operands, stage, chunk, x) for x in stage.looked_up]

    def while_it_runs() -> list[Array]:
        threads.keep_order(stage.step)
        scales = scales_of(0)
        threads.keep_order(stage.step)
        return scales

    def start_next(*running: sm90.Accumulator) -> list[Array]:
        def start(product: sm90.Accumulator) -> list[Array]:
            _start(product, stage.tokens[chunk].at[rows], _all_strips(operands, stage, chunk))
            return (add if chunk == chunks - 1 else start_next)(*running, product)

        chunk = len(running)
        return sm90.with_accumulator((STRIP, len(sums) * STRIP), start)

    def add(*products: sm90.Accumulator) -> list[Array]:
        scales, totals = early_scales or [while_it_runs()], list(sums)
        for chunk, product in enumerate(products):
            whole = product.read(pending=chunks - 1 - chunk)
            for i, scale in enumerate(scales[chunk]):
                part = whole[:, i * STRIP : (i + 1) * STRIP]
                totals[i] += part * sm90.spread(scale, part)
        return totals

    if first:  # Starting before the last product is added up would spill registers.
        threads.keep_order(stage.step)
    early_scales = [scales_of(chunk) for chunk in range(chunks)] if chunks > 1 else None
    return start_next()


def _each_stage[T](operands: Operands, multiply: Callable[[Stage, T], T], start: T) -> T:
    """A warp holds the weight's scales for 32 chunks, since a load in every step would stall it."""
    span = threads.LANES * STRIP // operands.tiling.tile_k
    return operands.each_stage_in_spans(span, multiply, start)


def _all_strips(operands: Operands, stage: Stage, chunk: int) -> Array | Ref:
    """A consumer's strips are neighbours in a stage, where a gate is followed by its up."""
    [views], index = operands.pipeline.smem[1], operands.pipeline.stage(stage.step)
    column, width = operands.places[0].number * STRIP, len(operands.places) * STRIP
    pair = operands.row + chunk * STRIP
    if gpu.is_simulated.value:
        return lax.dynamic_slice(jnp.vstack(views[0][index]), (column, pair), (width, STRIP))
    return views[1].at[index, pl.ds(column, width), pl.ds(2 * pair, 2 * STRIP)]


def _start(product: sm90.Accumulator, left: Ref, right: Array | Ref) -> None:
    """Starts a new accumulator on the product with the transpose of `right`."""
    product.mma(_as_fp8(left), _as_fp8(right).transpose((1, 0)))
    if not gpu.is_simulated.value:
        compat.overwrite_accumulator()


def _token_scales(stage: Stage, chunk: int, tokens: slice) -> Ref:
    assert stage.token_scales is not None
    return stage.token_scales.at[chunk, tokens]


def _of_chunk(operands: Operands, stage: Stage, chunk: int, weight_scales: Register) -> Array:
    lane = stage.age * (operands.tiling.tile_k // STRIP) + chunk
    return threads.uniform(threads.shuffle(weight_scales, threads.each(lane)))


def _as_fp8(ref: Array | Ref) -> Array | Ref:
    """The interpreter has no second name for shared memory, and unpacks the pairs."""
    if not gpu.is_simulated.value:
        return ref
    return lax.bitcast_convert_type(ref[...], jnp.float8_e4m3fn).reshape(ref.shape[0], -1)
