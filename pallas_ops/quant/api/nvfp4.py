"""NVFP4, as FlashInfer, SGLang and vLLM store it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.quant import nvfp4
from pallas_ops.quant.api.stored import weight_type
from pallas_ops.quant.api.weight import (
    QuantizedWeight,
    are_equal,
    fp4_scales_shape,
    spec_beside,
    stack_spec,
    unwrapped,
)
from pallas_ops.references import nvfp4 as references
from pallas_ops.references.nvfp4 import BLOCK, SWIZZLE_COLUMNS, SWIZZLE_ROWS
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.gpu import FROM_ADA

_SCALE_DTYPES = (jnp.float8_e4m3fn, jnp.uint8)


@weight_type
@dataclass(frozen=True)
class NVFP4Array(QuantizedWeight):
    """An array `[..., K]` whose values are `e2m1(code) * (scale / global_scale)`.

    Attributes:
      packed: uint8 `[..., K / 2]`. A byte holds an even column's code in its low four bits.
      scales: `float8_e4m3fn` or its bits as uint8, `[..., K / 16]` unless swizzled.
      global_scale: An f32 scalar, or one for each matrix of a stack, or `[..., N, 1]` for each row.
        ModelOpt's `weight_scale_2` is its reciprocal.
      is_swizzled: Whether `scales` is as `swizzle_scales` gives it. Its shape may not tell.
    """

    packed: Array
    scales: Array
    global_scale: Array
    is_swizzled: bool = field(default=False, kw_only=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def dequantize(self, dtype: DTypeLike) -> Array:
        return dequantize_nvfp4(self, dtype)

    def partition_specs(self, rows: Any = None, columns: Any = None, *, stack: Any = None) -> Self:
        check, split = Check("NVFP4Array.partition_specs"), (rows, columns)
        needs = "be None for swizzled scales"
        check.that(not self.is_swizzled or split == (None, None), "rows and columns", needs, split)
        spec = PartitionSpec(*stack_spec(check, self.shape, stack), *split)
        specs: Any = spec, spec, spec_beside(self.global_scale, spec)
        return type(self)(*specs, is_swizzled=self.is_swizzled)

    def checked(self, check: Check, name: str) -> Self:
        """The scales come back linear, and the global scale with the stack's axes first."""
        min_rank = 2 if self.is_swizzled else 1
        packed = check.bits(f"{name}.packed", self.packed, jnp.uint8, min_rank=min_rank)
        linear, is_swizzled = fp4_scales_shape(check, name, packed, BLOCK), self.is_swizzled

        scales = check.bits(f"{name}.scales", self.scales, jnp.float8_e4m3fn, also=jnp.uint8)
        shape = _swizzled_shape(linear) if is_swizzled else linear
        needs = f"have shape {shape}, for {name}.packed {packed.shape} and {is_swizzled=}"
        check.that(scales.shape == shape, f"{name}.scales", needs, scales.shape)
        if is_swizzled:
            scales = unswizzle_scales(scales, *linear[-2:])

        stack, by_row, given = linear[:-2], (*linear[:-1], 1), np.shape(self.global_scale)
        if given in ((), (1,)):
            global_scale = jnp.broadcast_to(_global_scale(check, self.global_scale), stack)
            return type(self)(packed, scales, global_scale)
        needs = f"be a scalar, or have shape {stack} for each matrix or {by_row} for each row"
        check.that(given in (stack, (*stack, 1), by_row), "global_scale", needs, f"shape {given}")
        global_scale = _global_scale(check, self.global_scale, given)
        return type(self)(
            packed, scales, global_scale.reshape(by_row if given == by_row else stack)
        )

    def product(self, x: Array, *, quantize_input: bool) -> Array:
        return references.product(x, self.packed, self.scales, self.global_scale)

    def axes(self, n: str, k: str) -> Sequence[str]:
        return n + k, n + k, f"{n}_" if self.is_by_row else ""

    @property
    def is_by_row(self) -> bool:
        """Whether each row has a global scale of its own."""
        return np.ndim(self.global_scale) == self.packed.ndim

    @classmethod
    def alike(cls, check: Check, weights: Sequence[Self]) -> Sequence[Self]:
        return [w._by_row() for w in weights] if any(w.is_by_row for w in weights) else weights

    @classmethod
    def concatenated(cls, check: Check, weights: Sequence[Self]) -> Self:
        """Parts whose global scales differ keep them, as one for each row."""
        joined = jax.tree.map(lambda *x: jnp.concatenate(x, -2), *(w._by_row() for w in weights))
        is_shared = not weights[0].is_by_row and are_equal([w.global_scale for w in weights])
        return replace(joined, global_scale=weights[0].global_scale) if is_shared else joined

    def _by_row(self) -> Self:
        scale = self.global_scale if self.is_by_row else self.global_scale[..., None, None]
        return replace(self, global_scale=jnp.broadcast_to(scale, (*self.shape[:-1], 1)))


_QUANTIZE = Op(
    references.quantize_nvfp4,
    (Kernel("pallas", nvfp4.quantize_nvfp4, refuses=nvfp4.refuses, architectures=FROM_ADA),),
    axes="...k, -> ...p, ...s",
)


def quantize_nvfp4(
    x: ArrayLike,
    global_scale: ArrayLike | None = None,
    *,
    swizzle: bool = False,
    implementation: Implementation | None = None,
) -> NVFP4Array:
    """`scale = e4m3(global_scale * max|block| / 6)` and `code = e2m1(x * global_scale / scale)`.

    A block is 16 consecutive columns. Both conversions saturate, and round ties to even. A block
    whose scale rounds to 0 has codes of 0, and one that holds a NaN has a NaN scale.

    Args:
      x: `[..., K]`, with K a multiple of 16.
      global_scale: A positive scalar. By default it is `448 * 6 / max|x|` over all of `x`, however
        that is sharded, at the cost of another pass. Give one to share it between arrays.
      swizzle: Lay the scales of each matrix out as `swizzle_scales` does.
    """
    check = Check("quantize_nvfp4")
    swizzle = check.flag("swizzle", swizzle)
    x = check.floats("x", x, min_rank=2 if swizzle else 1)
    needs = f"have a width that is a multiple of {BLOCK}"
    check.that(x.shape[-1] % BLOCK == 0, "x", needs, f"shape {x.shape}")
    if global_scale is None:
        global_scale = references.default_global_scale(x)
    global_scale = _global_scale(check, global_scale)
    packed, scales = dispatch(_QUANTIZE, x, global_scale, implementation=implementation)
    if swizzle:
        scales = swizzle_scales(scales)
    return NVFP4Array(packed, scales, global_scale, is_swizzled=swizzle)


_DEQUANTIZE = Op(
    references.dequantize_nvfp4,
    (Kernel("pallas", nvfp4.dequantize_nvfp4, refuses=nvfp4.refuses, architectures=FROM_ADA),),
    axes="...p, ...s, -> ...k",
)
_DEQUANTIZE_BY_ROW = replace(_DEQUANTIZE, kernels=(), axes="...K, ...K, ..._ -> ...K")


def dequantize_nvfp4(
    array: NVFP4Array, dtype: DTypeLike, *, implementation: Implementation | None = None
) -> Array:
    """`e2m1(code) * (scale / global_scale)` in `dtype`, with the shape `array.shape`."""
    check = Check("dequantize_nvfp4")
    check.instance("array", array := unwrapped(array), NVFP4Array)
    own, dtype = array.checked(check, "array"), check.dtype("dtype", dtype)
    if np.shape(array.global_scale) in ((), (1,)):
        op, scale = _DEQUANTIZE, _global_scale(check, array.global_scale)
    else:
        op, scale = _DEQUANTIZE_BY_ROW, own._by_row().global_scale
    return dispatch(op, own.packed, own.scales, scale, dtype=dtype, implementation=implementation)


_SWIZZLE = Op(references.swizzle_scales, (), axes="...mc -> ...pq")


def swizzle_scales(scales: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """`[..., M, C]` scales in the tiles of 128 by 4 that Blackwell's tensor cores read.

    Both axes are padded with zeros to whole tiles. It is a transpose, which XLA does.
    """
    check = Check("swizzle_scales")
    scales = check.floats("scales", scales, min_rank=2, dtypes=_SCALE_DTYPES)
    return dispatch(_SWIZZLE, scales, implementation=implementation)


_UNSWIZZLE = Op(references.unswizzle_scales, (), axes="...pq -> ...mc")


def unswizzle_scales(
    swizzled: ArrayLike, rows: int, columns: int, *, implementation: Implementation | None = None
) -> Array:
    """The `[..., rows, columns]` scales that `swizzle_scales` was given. `columns` is K / 16.

    `swizzled` has the padded shape, or is a single flat buffer of that size.
    """
    check = Check("unswizzle_scales")
    rows, columns = check.integer("rows", rows), check.integer("columns", columns)
    check.that(min(rows, columns) >= 0, "rows and columns", "not be negative", (rows, columns))
    swizzled = check.floats("swizzled", swizzled, dtypes=_SCALE_DTYPES)
    shape = _swizzled_shape((rows, columns))
    if swizzled.shape == (shape[0] * shape[1],):
        swizzled = swizzled.reshape(shape)
    needs = f"end in the axes {shape}, for {rows} by {columns} scales"
    check.that(swizzled.shape[-2:] == shape, "swizzled", needs, f"shape {swizzled.shape}")
    return dispatch(_UNSWIZZLE, swizzled, rows=rows, columns=columns, implementation=implementation)


def _swizzled_shape(linear: tuple[int, ...]) -> tuple[int, ...]:
    *batch, rows, columns = linear
    return (*batch, rows + -rows % SWIZZLE_ROWS, columns + -columns % SWIZZLE_COLUMNS)


def _global_scale(check: Check, value: Any, shape: tuple[int, ...] = ()) -> Array:
    """Checkpoints store a scalar with the shape `[]` or `[1]`."""
    if getattr(value, "shape", None) == (1,):
        value = value[0]
    limits = jnp.finfo(jnp.float32)
    low, high = float(limits.tiny), float(limits.max)
    return check.per_row("global_scale", value, shape, jnp.float32, at_least=low, at_most=high)
