"""NVFP4: E2M1 codes, an E4M3 scale for each block of 16 in a row, and one f32 scale for all."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .linear import finished, product_in_f32
from .quant import E4M3_MAX

BLOCK = 16
E2M1_MAX = 6.0
SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def default_global_scale(x: Array) -> Array:
    """The one that takes the largest block's scale to 448, as far as f32 reaches."""
    largest = jnp.abs(x).max(initial=0).astype(jnp.float32)
    scale = jnp.minimum(divide(jnp.float32(E4M3_MAX * E2M1_MAX), largest), 2.0**110)
    return jnp.where(largest == 0, 1, scale)


def quantize_nvfp4(x: Array, global_scale: Array) -> tuple[Array, Array]:
    """Half inputs often land on ties, so the order of these operations is part of the format."""
    *rows, width = x.shape
    blocks = x.astype(jnp.float32).reshape(*rows, width // BLOCK, BLOCK)
    wanted = global_scale * lax.optimization_barrier(jnp.abs(blocks).max(-1) * (1 / E2M1_MAX))
    scales = lax.optimization_barrier(jnp.minimum(wanted, E4M3_MAX).astype(jnp.float8_e4m3fn))
    one, rounded = jnp.float32(1), scales.astype(jnp.float32)[..., None]
    codes = to_e2m1(blocks * divide(one, rounded * divide(one, global_scale)))
    return pack_codes(jnp.where(rounded > 0, codes, 0).reshape(x.shape)), scales


def dequantize_nvfp4(
    packed: Array, scales: Array, global_scale: Array, *, dtype: DTypeLike
) -> Array:
    """`global_scale` is a scalar, or has as many axes as `scales` and broadcasts to them."""
    values = unpack_values(packed).reshape(*scales.shape, BLOCK)
    y = values * divide(scales.astype(jnp.float32), global_scale)[..., None]
    return y.reshape(*packed.shape[:-1], 2 * packed.shape[-1]).astype(dtype)


def nvfp4_matmul(
    x: Array,
    packed: Array,
    scales: Array,
    global_scale: Array,
    residual: Array | None = None,
    *,
    gated: bool = False,
) -> Array:
    return finished([product(x, packed, scales, global_scale)], gated, residual, x.dtype)


def product(x: Array, packed: Array, scales: Array, global_scale: Array) -> Array:
    """A code times its scale is exact in either half. `global_scale` may be one for each row."""
    y = product_in_f32(x, dequantize_nvfp4(packed, scales, jnp.float32(1), dtype=x.dtype).T)
    return y / jnp.broadcast_to(global_scale.ravel(), y.shape)


def swizzle_scales(scales: Array) -> Array:
    """In a tile of 128 by 4, the four rows that are 32 apart lie side by side."""
    *batch, rows, columns = scales.shape
    padding = [(0, 0)] * len(batch) + [(0, -rows % SWIZZLE_ROWS), (0, -columns % SWIZZLE_COLUMNS)]
    padded = jnp.pad(scales, padding)
    down, across = padded.shape[-2] // SWIZZLE_ROWS, padded.shape[-1] // SWIZZLE_COLUMNS
    return padded.reshape(*batch, down, 4, 32, across, 4).swapaxes(-4, -2).reshape(padded.shape)


def unswizzle_scales(swizzled: Array, *, rows: int, columns: int) -> Array:
    *batch, padded_rows, padded_columns = swizzled.shape
    down, across = padded_rows // SWIZZLE_ROWS, padded_columns // SWIZZLE_COLUMNS
    tiles = swizzled.reshape(*batch, down, across, 32, 4, 4).swapaxes(-4, -2)
    return tiles.reshape(swizzled.shape)[..., :rows, :columns]


def to_e2m1(x: Array) -> Array:
    """The nearest code, and on a tie the even one."""
    codes = jnp.signbit(x).astype(jnp.uint8) << 3
    for code in range(1, len(_MAGNITUDES)):
        tie = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes += (jnp.abs(x) > tie if code % 2 else jnp.abs(x) >= tie).astype(jnp.uint8)
    return codes


def pack_codes(codes: Array) -> Array:
    pairs = codes.reshape(*codes.shape[:-1], codes.shape[-1] // 2, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def unpack_values(packed: Array) -> Array:
    """The f32 values of the codes, before any scale."""
    width = 2 * packed.shape[-1]
    codes = jnp.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], width)
    magnitudes = (jnp.full(codes.shape, x, jnp.float32) for x in _MAGNITUDES)
    magnitude = lax.select_n((codes & 7).astype(jnp.int32), *magnitudes)
    return jnp.where(codes < 8, magnitude, -magnitude)


def divide(a: Array, b: Array) -> Array:
    """`a / b` correctly rounded, which XLA's own is not on a GPU: its remainder corrects it."""

    def halves(x: Array) -> tuple[Array, Array]:  # Of 12 bits, so that their products are exact.
        bits = lax.bitcast_convert_type(x, jnp.int32) & -(2**12)
        high = lax.bitcast_convert_type(bits, jnp.float32)
        return high, x - high

    quotient = a / b
    remainder = a
    for q in halves(quotient):
        for part in halves(b):
            remainder -= q * part
    correction = remainder / b
    return quotient + jnp.where(jnp.abs(correction) < jnp.inf, correction, 0)
