"""NVFP4, as FlashInfer, SGLang and vLLM store it."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.quant import nvfp4
from pallas_ops.references import nvfp4 as references
from pallas_ops.references.nvfp4 import BLOCK, SWIZZLE_COLUMNS, SWIZZLE_ROWS
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch, exportable
from pallas_ops.runtime.gpu import FROM_ADA

_SCALE_DTYPES = (jnp.float8_e4m3fn, jnp.uint8)


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NVFP4Array:
    """An array `[..., K]` whose values are `e2m1(code) * (scale / global_scale)`.

    Attributes:
      packed: uint8 `[..., K / 2]`. A byte holds an even column's code in its low four bits.
      scales: `float8_e4m3fn` or its bits as uint8, `[..., K / 16]` unless swizzled.
      global_scale: An f32 scalar. ModelOpt's `weight_scale_2` is its reciprocal.
      is_swizzled: Whether `scales` is as `swizzle_scales` gives it. Its shape may not tell.
    """

    packed: Array
    scales: Array
    global_scale: Array
    is_swizzled: bool = field(default=False, kw_only=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])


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


def dequantize_nvfp4(
    array: NVFP4Array, dtype: DTypeLike, *, implementation: Implementation | None = None
) -> Array:
    """`e2m1(code) * (scale / global_scale)` in `dtype`, with the shape `array.shape`."""
    check = Check("dequantize_nvfp4")
    arrays, dtype = checked_nvfp4(check, "array", array), check.dtype("dtype", dtype)
    return dispatch(_DEQUANTIZE, *arrays, dtype=dtype, implementation=implementation)


def checked_nvfp4(check: Check, name: str, array: NVFP4Array) -> tuple[Array, Array, Array]:
    """Returns the codes, the linear scales and the global scale."""
    check.instance(name, array, NVFP4Array)
    min_rank = 2 if array.is_swizzled else 1
    packed = check.bits(f"{name}.packed", array.packed, jnp.uint8, min_rank=min_rank)
    blocks, rest = divmod(2 * packed.shape[-1], BLOCK)
    check.that(rest == 0, f"{name}.packed", "have 8 bytes for each block", f"shape {packed.shape}")

    scales = check.bits(f"{name}.scales", array.scales, jnp.float8_e4m3fn, also=jnp.uint8)
    linear = (*packed.shape[:-1], blocks)
    shape = _swizzled_shape(linear) if array.is_swizzled else linear
    needs = f"have shape {shape}, for {name}.packed {packed.shape} and {array.is_swizzled=}"
    check.that(scales.shape == shape, f"{name}.scales", needs, scales.shape)
    if array.is_swizzled:
        scales = unswizzle_scales(scales, *linear[-2:])
    return packed, scales, _global_scale(check, array.global_scale)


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


def _global_scale(check: Check, value: Any) -> Array:
    """Checkpoints store it with the shape `[]` or `[1]`."""
    if getattr(value, "shape", None) == (1,):
        value = value[0]
    limits = jnp.finfo(jnp.float32)
    low, high = float(limits.tiny), float(limits.max)
    return check.per_row("global_scale", value, (), jnp.float32, at_least=low, at_most=high)
