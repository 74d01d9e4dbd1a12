"""The kernels that convert to and from block-scaled FP8."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.mosaic import fp8, threads
from pallas_ops.mosaic.launch import launch
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, thread_index
from pallas_ops.mosaic.rowwise import Block, RowMap, Rows, map_rows
from pallas_ops.references.quant import FP8_BLOCK
from pallas_ops.runtime import Padding

_RUN, _WIDEST = 8, 16384  # A thread's values at a time, and the widest row that registers hold.


def quantize_fp8(x: Array, *, transpose_scales: bool, padding: Padding) -> tuple[Array, ...]:
    job = fp8.quantizing(
        Block.load, [Rows(x)], width=x.shape[-1], transpose_scales=transpose_scales
    )
    return map_rows("quantize_fp8", padding, job)


def can_norm_to_fp8(x: Array) -> bool:
    return x.shape[1] % FP8_BLOCK == 0 and x.shape[1] <= _WIDEST


def rms_norm_to_fp8(x: Array, weight: Array, *, eps: float, weight_offset: float) -> list[Array]:
    """Returns the codes of a matrix's norm in pairs, as int16, and their transposed scales."""
    rows, width = x.shape

    def kernel(row: Array, inputs: Any, results: Any, scratch: Ref) -> None:
        columns = [first + thread_index() * _RUN for first in range(0, width, THREADS * _RUN)]
        places = [jnp.minimum(column, width - _RUN) for column in columns]
        runs = [threads.read_run(inputs[0], [row, place], _RUN) for place in places]
        squares = threads.total(
            jnp.where(column < width, threads.total(x * x for x in run), 0)
            for column, run in zip(columns, runs, strict=True)
        )
        factor = lax.rsqrt(threads.across_warpgroup("add", squares, scratch) * (1 / width) + eps)
        for column, place, run in zip(columns, places, runs, strict=True):
            pairs = zip(run, threads.read_run(inputs[1], [place], _RUN), strict=True)
            normed = ((y * factor * (w + weight_offset)).astype(x.dtype) for y, w in pairs)
            words, scale = fp8.quantize_among_lanes([y.astype(jnp.float32) for y in normed])
            halves = [word >> shift for word in words for shift in (0, 16)]
            threads.write_run(results[0], [row, place >> 1], halves, column < width)
            is_first = (column < width) & (column & FP8_BLOCK - 1 == 0)
            threads.write(results[1], [lax.div(place, FP8_BLOCK), row], scale, is_first)

    types = ((rows, width // 2), jnp.int16), ((width // FP8_BLOCK, rows), jnp.float32)
    return launch(
        "rms_norm_to_fp8",
        kernel,
        blocks=rows,
        inputs=(x, weight),
        result_types=[jax.ShapeDtypeStruct(*own) for own in types],
        shared=[plgpu.SMEM((threads.WARPS,), jnp.float32)],
        by_thread=True,
    )


def dequantize_fp8(
    q: Array, scales: Array, *, dtype: DTypeLike, transpose_scales: bool, padding: Padding
) -> Array:
    def body(block: Block, q: Rows, scales: fp8.Scales) -> Array:
        return block.load(q) * block.tile.spread(block.load(scales))

    shape = q.shape
    if not transpose_scales and padding.counts is None:
        # With each block a row of its own, a tile's scales are adjacent: 2% faster.
        q, scales = q.reshape(-1, FP8_BLOCK), scales.reshape(-1, 1)
    view = fp8.Scales(scales, transpose_scales)
    job = RowMap(body, [Rows(q), view], [Rows.like(q, dtype)], fp8.block_tile(q), view.run)
    return map_rows("dequantize_fp8", padding, job)[0].reshape(shape)
