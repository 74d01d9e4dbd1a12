"""MXFP4, as gpt-oss and compressed-tensors store it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.quant.api.stored import weight_type
from pallas_ops.quant.api.weight import QuantizedWeight, Shape, fp4_scales_shape, stack_spec
from pallas_ops.references import mxfp4 as references
from pallas_ops.references.mxfp4 import BLOCK
from pallas_ops.runtime import Check, Implementation, Op, dispatch

_QUANTIZE = Op(references.quantize_mxfp4, (), axes="...k -> ...p, ...s")
_DEQUANTIZE = Op(references.dequantize_mxfp4, (), axes="...K, ...K -> ...K")


@weight_type
@dataclass(frozen=True)
class MXFP4Array(QuantizedWeight):
    """An array `[..., N, K]` whose values are `e2m1(code) * 2 ** (scale - 127)`.

    Attributes:
      packed: uint8 `[..., N, K / 2]`. A byte holds an even column's code in its low four bits.
      scales: uint8 or `float8_e8m0fnu` `[..., N, K / 32]`. A byte of 255 is NaN.
    """

    packed: Array
    scales: Array

    @property
    def shape(self) -> Shape:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def dequantize(self, dtype: DTypeLike) -> Array:
        check = Check("MXFP4Array.dequantize")
        own, dtype = self.checked(check, "array"), check.dtype("dtype", dtype)
        return dispatch(_DEQUANTIZE, own.packed, own.scales, dtype=dtype, implementation=None)

    def partition_specs(self, rows: Any = None, columns: Any = None, *, stack: Any = None) -> Self:
        leading = stack_spec(Check("MXFP4Array.partition_specs"), self.shape, stack)
        return jax.tree.map(lambda _: PartitionSpec(*leading, rows, columns), self)

    def checked(self, check: Check, name: str) -> Self:
        packed = check.bits(f"{name}.packed", self.packed, jnp.uint8)
        scales = check.bits(f"{name}.scales", self.scales, jnp.uint8, also=jnp.float8_e8m0fnu)
        shape = fp4_scales_shape(check, name, packed, BLOCK)
        needs = f"have shape {shape}, for {name}.packed {packed.shape}"
        check.that(scales.shape == shape, f"{name}.scales", needs, scales.shape)
        return type(self)(packed, scales)

    def product(self, x: Array, *, quantize_input: bool) -> Array:
        return references.product(x, self.packed, self.scales)

    def axes(self, n: str, k: str) -> Sequence[str]:
        return n + k, n + k

    @classmethod
    def concatenated(cls, check: Check, weights: Sequence[Self]) -> Self:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, -2), *weights)


def quantize_mxfp4(w: ArrayLike, *, implementation: Implementation | None = None) -> MXFP4Array:
    """`scale = 2 ** ceil(log2(max|block| / 6))` and `code = e2m1(w / scale)`, with ties to even.

    A block is 32 consecutive columns. One that holds a NaN or an infinity becomes NaN.

    Args:
      w: `[..., K]`, with K a multiple of 32.
    """
    check = Check("quantize_mxfp4")
    w, needs = check.floats("w", w), f"have a width that is a multiple of {BLOCK}"
    check.that(w.shape[-1] % BLOCK == 0, "w", needs, f"shape {w.shape}")
    return MXFP4Array(*dispatch(_QUANTIZE, w, implementation=implementation))
