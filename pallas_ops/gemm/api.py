"""The public functions of the GEMM family."""

from functools import partial
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pallas_ops.gemm import grouped_sm90
from pallas_ops.gemm.formats import half, marlin, nvfp4
from pallas_ops.mosaic.sm90 import refuses_f32
from pallas_ops.quant.api.marlin_weight import MarlinWeight, checked_marlin
from pallas_ops.quant.api.nvfp4 import NVFP4Array, checked_nvfp4
from pallas_ops.references import linear as linear_references
from pallas_ops.references import marlin as marlin_references
from pallas_ops.references import moe as moe_references
from pallas_ops.references import nvfp4 as nvfp4_references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.gpu import HOPPER_ONLY

_on_hopper = partial(Kernel, "pallas", refuses=refuses_f32, architectures=HOPPER_ONLY)


def _linear_axes(x: Any, weight: Any, norm: Any, residual: Any, *, gated: bool, eps: float) -> str:
    k = "K" if norm is None and residual is None and not gated else "k"
    rows, n = "gn" if gated else "NN"
    return f"...{k}, {rows}{k}, {k}, ...{n} -> ...{n}"


_LINEAR = Op(linear_references.linear, (_on_hopper(half.linear, loses=half.loses),), _linear_axes)


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ weight.T`, summed in f32.

    Args:
      x: `[..., K]`.
      weight: `[N, K]`, with the dtype of `x`.
      norm: `[K]`, with that dtype. Multiply `rms_norm(x, norm, eps=eps)` instead of `x`.
      gated: Take `silu_and_mul` of the product, `[..., N / 2]`, before rounding.
      residual: Add this, which has the shape and dtype of the result, before rounding.
    """
    check = Check("linear")
    x = check.floats("x", x)
    weight = check.floats("weight", weight, dtypes=[x.dtype])
    fits = weight.shape[1:] == x.shape[-1:] and weight.size > 0
    needs = f"have shape [N, {x.shape[-1]}] and not be empty, for x of shape {x.shape}"
    check.that(fits, "weight", needs, weight.shape)
    if norm is not None:
        norm = check.floats("norm", norm, shape=x.shape[-1:], dtypes=[x.dtype])
    gated, residual = _checked_epilogue(check, x, len(weight), gated, residual)
    options = {"gated": gated, "eps": check.number("eps", eps, at_least=0)}
    return dispatch(_LINEAR, x, weight, norm, residual, **options, implementation=implementation)


def _marlin_axes(*arrays: Any, group_size: int | None, rows: Any, columns: Any, gated: bool) -> str:
    """K and N may be split unless the weight is gated, or padded or reordered along them.

    Nor may K with a residual, which each shard would add.
    """
    is_whole = rows or gated or arrays[-1] is not None
    k, tiles, group = "kag" if is_whole else "KKK" if group_size else "KKg"
    n, strips = "nb" if columns or gated else "NN"
    by_group = f"{group}{strips}c"
    return f"...{k}, {tiles}{strips}w, {by_group}, {by_group}, k, ...{n} -> ...{n}"


_MARLIN = Op(marlin_references.marlin_matmul, (_on_hopper(marlin.marlin_matmul),), _marlin_axes)


def marlin_matmul(
    x: ArrayLike,
    weight: MarlinWeight,
    *,
    gated: bool = False,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ W` in the dtype of `x`, summed in f32 in a fixed order.

    `W` is `weight.dequantize(x.dtype)`, with the scales first rounded to that dtype too.

    Args:
      x: `[..., K]`. The kernel takes bf16 and f16.
      weight: `[K, N]`.
      gated: Take `silu_and_mul` of the product, `[..., N / 2]`, before rounding.
      residual: Add this, which has the shape and dtype of the result, before rounding.
    """
    check = Check("marlin_matmul")
    check.instance("weight", weight, MarlinWeight)
    x, (arrays, shape) = check.floats("x", x), checked_marlin(check, weight)
    needs = f"have {shape[0]} columns, for a weight of shape {shape}"
    check.that(x.shape[-1] == shape[0], "x", needs, f"shape {x.shape}")
    options = {name: getattr(weight, name) for name in ("group_size", "rows", "columns")}
    options["gated"], residual = _checked_epilogue(check, x, shape[1], gated, residual)
    return dispatch(_MARLIN, x, *arrays, residual, **options, implementation=implementation)


def _nvfp4_axes(*arrays: Any, gated: bool) -> str:
    k, codes, scales = "KKK" if arrays[-1] is None and not gated else "kps"
    rows, n = "gn" if gated else "NN"
    return f"...{k}, {rows}{codes}, {rows}{scales}, , ...{n} -> ...{n}"


_NVFP4 = Op(
    nvfp4_references.nvfp4_matmul,
    (_on_hopper(nvfp4.nvfp4_matmul),),
    axes=_nvfp4_axes,
)


def nvfp4_matmul(
    x: ArrayLike,
    weight: NVFP4Array,
    *,
    gated: bool = False,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ W.T` in the dtype of `x`, summed in f32 in a fixed order. `x` is not quantised.

    Args:
      x: `[..., K]`. The kernel takes bf16 and f16.
      weight: `[N, K]`. Its scales are copied on each call if they are swizzled, or if K is no
        multiple of 256.
      gated: Take `silu_and_mul` of the product, `[..., N / 2]`, before rounding.
      residual: Add this, which has the shape and dtype of the result, before rounding.
    """
    check = Check("nvfp4_matmul")
    x, arrays = check.floats("x", x), checked_nvfp4(check, "weight", weight)
    fits = weight.shape[1:] == x.shape[-1:] and 0 not in weight.shape
    needs = f"have shape [N, {x.shape[-1]}] and not be empty, for x of shape {x.shape}"
    check.that(fits, "weight", needs, weight.shape)
    gated, residual = _checked_epilogue(check, x, weight.shape[0], gated, residual)
    return dispatch(_NVFP4, x, *arrays, residual, gated=gated, implementation=implementation)


def checked_matrices(check: Check, name: str, value: ArrayLike, x: Array) -> Array:
    matrices = check.floats(name, value, dtypes=[x.dtype])
    fits = matrices.ndim == 3 and matrices.shape[2] == x.shape[-1] and matrices.size > 0
    needs = f"be [experts, out, {x.shape[-1]}], and not empty"
    check.that(fits, name, needs, f"shape {matrices.shape}")
    return matrices


_GROUPED_MATMUL = Op(
    moe_references.grouped_matmul,
    (
        Kernel(
            "pallas", grouped_sm90.grouped_matmul, grouped_sm90.refuses, architectures=HOPPER_ONLY
        ),
    ),
    axes="...mK, eNK, ...e -> ...mN",
)


def grouped_matmul(
    x: ArrayLike,
    weights: ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """`x[rows of group e] @ weights[e].T`, for groups of consecutive rows.

    The matrix of an empty group is not read. Rows after the last group give zeros.

    Args:
      x: `[..., M, K]`. The result is `[..., M, N]`.
      weights: `[E, N, K]`, with the dtype of `x`.
      group_sizes: `[..., E]`. A negative size counts as 0, and the groups end at row M.
    """
    check = Check("grouped_matmul")
    x = check.floats("x", x, min_rank=2)
    weights = checked_matrices(check, "weights", weights, x)
    sizes = check.integers("group_sizes", group_sizes, shape=(*x.shape[:-2], len(weights)))
    return dispatch(_GROUPED_MATMUL, x, weights, sizes, implementation=implementation)


def _checked_epilogue(
    check: Check, x: Array, columns: int, gated: Any, residual: Any
) -> tuple[bool, Array | None]:
    """Checks the arguments that say what the epilogue does."""
    gated = check.flag("gated", gated)
    check.that(not gated or columns % 2 == 0, "weight", "have an even N to be gated", columns)
    if residual is not None:
        shape = *x.shape[:-1], columns // (1 + gated)
        residual = check.floats("residual", residual, shape=shape, dtypes=[x.dtype])
    return gated, residual
