"""FP8 weights: E4M3 codes `[..., N, K]`, and a scale for each block, each row or the whole matrix.

`block` is `(rows, columns)`, and the last blocks may be short. Without one, `scales` is
`[..., N, 1]` or `[..., 1, 1]`.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .linear import product_in_f32
from .quant import E4M3_MAX, SMALLEST_MAGNITUDE, saturating_cast

Block = tuple[int, int] | None


def quantize(w: Array, *, block: Block) -> tuple[Array, Array]:
    (*stack, rows, columns), (tall, wide) = w.shape, block or (1, w.shape[-1])
    padding = [*[(0, 0)] * len(stack), (0, -rows % tall), (0, -columns % wide)]
    padded = jnp.pad(jnp.abs(w).astype(jnp.float32), padding)
    blocks = padded.reshape(*stack, padded.shape[-2] // tall, tall, padded.shape[-1] // wide, wide)
    scales = jnp.maximum(blocks.max((-3, -1)), SMALLEST_MAGNITUDE) / E4M3_MAX
    return _codes(w, _of_each_code(scales, w.shape, block)), scales


def dequantize(codes: Array, scales: Array, *, block: Block, dtype: DTypeLike) -> Array:
    return (codes.astype(jnp.float32) * _of_each_code(scales, codes.shape, block)).astype(dtype)


def product(x: Array, codes: Array, scales: Array, *, block: Block) -> Array:
    """The weight-only product. Codes are exact in either half, so a row's scale comes last."""
    if block is not None:
        w = dequantize(codes, scales, block=block, dtype=x.dtype)
        return product_in_f32(x, lax.optimization_barrier(w).T)  # Or XLA may skip the rounding.
    y = product_in_f32(x, codes.astype(x.dtype).T)
    return y * jnp.broadcast_to(scales.ravel(), y.shape)


def quantize_input(x: Array, input_scale: Array | None, *, block: Block) -> tuple[Array, Array]:
    """The codes of a matrix of tokens, and a scale for each block of a token or one for all."""
    if input_scale is None:
        return quantize(x, block=block and (1, block[1]))
    return _codes(x, input_scale.reshape(1, 1)), input_scale.reshape(1, 1)


def rounded_input(x: Array, input_scale: Array | None, *, block: Block) -> Array:
    """The f32 values that W8A8 multiplies in place of `x`. Derivatives pass straight through."""
    wide, by_token = x.astype(jnp.float32), block and input_scale is None and (1, block[1])
    tokens, input_scale = lax.stop_gradient((wide.reshape(-1, x.shape[-1]), input_scale))
    codes, scales = quantize_input(tokens, input_scale, block=block)
    rounded = dequantize(codes, scales, block=by_token or None, dtype=jnp.float32)
    return rounded.reshape(x.shape) + (wide - lax.stop_gradient(wide))


def _codes(x: Array, scales: Array) -> Array:
    codes = saturating_cast(x.astype(jnp.float32) / scales, jnp.float8_e4m3fn)
    return lax.optimization_barrier(codes)  # Or XLA may skip the rounding.


def _of_each_code(scales: Array, shape: tuple[int, ...], block: Block) -> Array:
    if block is None:
        return scales
    *stack, down, across = scales.shape
    blocks = jnp.broadcast_to(
        scales[..., None, :, None], (*stack, down, block[0], across, block[1])
    )
    return blocks.reshape(*stack, down * block[0], across * block[1])[..., : shape[-2], : shape[-1]]
