"""FP8 with one scale for each block of 128 columns."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

FP8_BLOCK = 128
E4M3_MAX = 448.0
SMALLEST_MAGNITUDE = 1e-10  # Keeps the scale of an all-zero block above zero.


def saturating_cast(x: Array, dtype: DTypeLike) -> Array:
    """`x.astype(dtype)`, except that overflow in FP8 gives the largest value, not NaN."""
    if jnp.dtype(dtype).itemsize == 1 and x.dtype != dtype:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.clip(x.astype(jnp.float32), -largest, largest)
    return x.astype(dtype)


def _blocks(x: Array) -> Array:
    return x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // FP8_BLOCK, FP8_BLOCK)


def quantize_fp8(x: Array, *, transpose_scales: bool = False) -> tuple[Array, Array]:
    blocks = _blocks(x)
    scales = jnp.maximum(jnp.abs(blocks).max(axis=-1), SMALLEST_MAGNITUDE) / E4M3_MAX
    q = saturating_cast(blocks * (1 / scales[..., None]), jnp.float8_e4m3fn)
    return q.reshape(x.shape), scales.mT if transpose_scales else scales


def dequantize_fp8(
    q: Array, scales: Array, dtype: DTypeLike, *, transpose_scales: bool = False
) -> Array:
    scales = scales.mT if transpose_scales else scales
    return (_blocks(q) * scales[..., None]).reshape(q.shape).astype(dtype)
