"""MXFP4: E2M1 codes, and a power of two for each block of 32 in a row, stored as its exponent."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .linear import product_in_f32
from .nvfp4 import pack_codes, to_e2m1, unpack_values

BLOCK = 32

_BIAS, _NAN, _MANTISSA = 127, 255, 23
_FRACTION = 2**_MANTISSA - 1


def quantize_mxfp4(w: Array) -> tuple[Array, Array]:
    """A block's scale is the least that clips nothing: 6 times it reaches the largest value."""
    blocks = w.astype(jnp.float32).reshape(*w.shape[:-1], w.shape[-1] // BLOCK, BLOCK)
    largest = lax.bitcast_convert_type(jnp.abs(blocks), jnp.int32).max(-1)
    exponents = ((largest + _FRACTION // 2 >> _MANTISSA) - 2).clip(0)
    is_finite = largest >> _MANTISSA < _NAN
    reciprocals = lax.bitcast_convert_type(2 * _BIAS - exponents << _MANTISSA, jnp.float32)
    codes = jnp.where(is_finite[..., None], to_e2m1(blocks * reciprocals[..., None]), 0)
    scales = jnp.where(is_finite, exponents, _NAN).astype(jnp.uint8)
    return pack_codes(codes.reshape(w.shape)), scales


def dequantize_mxfp4(packed: Array, scales: Array, *, dtype: DTypeLike) -> Array:
    values = unpack_values(packed)
    blocks = times_e8m0(values.reshape(*scales.shape, BLOCK), scales[..., None])
    return blocks.reshape(values.shape).astype(dtype)


def product(x: Array, packed: Array, scales: Array) -> Array:
    """The weights are exact in bf16. f16 lacks their range, so its product is in f32."""
    x = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    return product_in_f32(x, dequantize_mxfp4(packed, scales, dtype=x.dtype).T)


def times_e8m0(values: Array, scales: Array) -> Array:
    """`values * 2 ** (scales - 127)` by their bits, since XLA may flush subnormals to zero."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    fraction, sign = bits & _FRACTION, bits & -(2**31)
    exponent = (bits >> _MANTISSA & _NAN) + scales.astype(jnp.int32) - _BIAS
    subnormal = (fraction | 2**_MANTISSA) >> (1 - exponent).clip(0, 31)
    normal = jnp.where(exponent < _NAN, exponent << _MANTISSA | fraction, _NAN << _MANTISSA)
    magnitude = jnp.where(values == 0, 0, jnp.where(exponent > 0, normal, subnormal))
    y = lax.bitcast_convert_type(sign | magnitude, jnp.float32)
    return jnp.where(scales == _NAN, jnp.nan, y)
