"""The kernels that convert to and from block-scaled FP8."""

from jax import Array
from jax.typing import DTypeLike

from pallas_ops.mosaic import fp8
from pallas_ops.mosaic.rowwise import Block, RowMap, Rows, map_rows
from pallas_ops.references.quant import FP8_BLOCK
from pallas_ops.runtime import Padding


def quantize_fp8(x: Array, *, transpose_scales: bool, padding: Padding) -> tuple[Array, ...]:
    job = fp8.quantizing(
        Block.load, [Rows(x)], width=x.shape[-1], transpose_scales=transpose_scales
    )
    return map_rows("quantize_fp8", padding, job)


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
