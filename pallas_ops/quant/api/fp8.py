"""FP8 with a scale for each 128 columns."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.mosaic.fp8 import scales_shape
from pallas_ops.mosaic.rowwise import too_few_elements
from pallas_ops.quant import fp8
from pallas_ops.references import quant as references
from pallas_ops.references.quant import FP8_BLOCK
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.gpu import FROM_ADA


def _check_blocks(check: Check, name: str, x: Array) -> None:
    needs = f"have a width that is a multiple of {FP8_BLOCK}"
    check.that(x.shape[-1] % FP8_BLOCK == 0, name, needs, f"shape {x.shape}")


_QUANTIZE_FP8 = Op(
    references.quantize_fp8,
    (Kernel("pallas", fp8.quantize_fp8, architectures=FROM_ADA),),
    axes=lambda x, transpose_scales: (
        "...Td -> ...Td, ...gT" if transpose_scales else "...d -> ...d, ...g"
    ),
    pad_with=(None, None),
)


def quantize_fp8(
    x: ArrayLike,
    *,
    transpose_scales: bool = False,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`scale = max(max|x|, 1e-10) / 448` and `q = e4m3(x / scale)`, for each 128 columns of a row.

    Args:
      x: `[..., T, D]`, with D a multiple of 128.
      transpose_scales: Return the scales column-major, as DeepGEMM reads them.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.

    Returns:
      The `float8_e4m3fn` codes, shaped like `x`, and f32 scales `[..., T, D / 128]` or, transposed,
      `[..., D / 128, T]`.
    """
    check = Check("quantize_fp8")
    transpose_scales = check.flag("transpose_scales", transpose_scales)
    x = check.floats("x", x, min_rank=2 if transpose_scales else 1)
    _check_blocks(check, "x", x)
    return dispatch(
        _QUANTIZE_FP8,
        x,
        transpose_scales=transpose_scales,
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_DEQUANTIZE_FP8 = Op(
    references.dequantize_fp8,
    (
        Kernel(
            "pallas",
            fp8.dequantize_fp8,
            architectures=FROM_ADA,
            loses=lambda q, *_, **__: too_few_elements(q.size),
        ),
    ),
    axes=lambda q, scales, dtype, transpose_scales: (
        "...Td, ...gT -> ...Td" if transpose_scales else "...d, ...g -> ...d"
    ),
    pad_with=(None,),
)


def dequantize_fp8(
    q: ArrayLike,
    scales: ArrayLike,
    dtype: DTypeLike,
    *,
    transpose_scales: bool = False,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`q * scale` in `dtype`, with one scale for each 128 columns of a row.

    Args:
      q: `float8_e4m3fn` codes, `[..., T, D]`.
      scales: f32, `[..., T, D / 128]`, or `[..., D / 128, T]` with `transpose_scales`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    check = Check("dequantize_fp8")
    transpose_scales = check.flag("transpose_scales", transpose_scales)
    q = check.floats("q", q, min_rank=2 if transpose_scales else 1, dtypes=[jnp.float8_e4m3fn])
    _check_blocks(check, "q", q)
    shape = scales_shape(q.shape, transpose_scales)
    return dispatch(
        _DEQUANTIZE_FP8,
        q,
        check.floats("scales", scales, shape=shape, dtypes=[jnp.float32]),
        dtype=check.dtype("dtype", dtype),
        transpose_scales=transpose_scales,
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )
