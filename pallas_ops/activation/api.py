"""Gated activations, and an activation after a bias."""

from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.activation import kernels
from pallas_ops.mosaic.rowwise import too_few_elements
from pallas_ops.references import activation as references
from pallas_ops.references.quant import FP8_BLOCK
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.gpu import FROM_ADA


def _gated_axes(x: Any, up: Any, **options: Any) -> str:
    return "...w, ...d -> ...d" if up is None else "...D, ...D -> ...D"


def _too_few_gates(x: Any, up: Any, **options: Any) -> str | None:
    return too_few_elements(x.size // 2 if up is None else x.size)


def _gate_and_up(check: Check, x: ArrayLike, up: ArrayLike | None) -> tuple[Array, Array | None]:
    x = check.floats("x", x)
    if up is not None:
        return x, check.floats("up", up, shape=x.shape)
    check.that(x.shape[-1] % 2 == 0, "x", "have an even width, as [gate | up]", f"shape {x.shape}")
    return x, None


_SILU_AND_MUL = Op(
    references.silu_and_mul,
    (Kernel("pallas", kernels.silu_and_mul, loses=_too_few_gates),),
    axes=_gated_axes,
    pad_with=(None,),
)


def silu_and_mul(
    x: ArrayLike,
    up: ArrayLike | None = None,
    *,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`gate / (1 + exp(-gate)) * up`: SwiGLU.

    Args:
      x: The gate, `[..., D]`, or without `up`, `[gate | up]` as `[..., 2 * D]`. The result is
        `[..., D]` in its dtype.
      up: Shaped like the gate.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    return dispatch(
        _SILU_AND_MUL,
        *_gate_and_up(Check("silu_and_mul"), x, up),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_GELU_AND_MUL = Op(
    references.gelu_and_mul,
    (Kernel("pallas", kernels.gelu_and_mul, loses=_too_few_gates),),
    axes=_gated_axes,
    pad_with=(None,),
)


def gelu_and_mul(
    x: ArrayLike,
    up: ArrayLike | None = None,
    *,
    approximate: bool = False,
    out_dtype: DTypeLike | None = None,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`gate / 2 * (1 + erf(gate / sqrt(2))) * up`: GeGLU.

    Args:
      x: The gate, `[..., D]`, or without `up`, `[gate | up]` as `[..., 2 * D]`.
      up: Shaped like the gate.
      approximate: Use the tanh form. Unlike in `jax.nn.gelu`, it is off by default.
      out_dtype: By default that of `x`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    check = Check("gelu_and_mul")
    x, up = _gate_and_up(check, x, up)
    return dispatch(
        _GELU_AND_MUL,
        x,
        up,
        approximate=check.flag("approximate", approximate),
        out_dtype=check.dtype("out_dtype", x.dtype if out_dtype is None else out_dtype),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_BIAS_ACT = Op(
    references.bias_act,
    (Kernel("pallas", kernels.bias_act, loses=lambda x, *_, **__: too_few_elements(x.size)),),
    axes="...D, D -> ...D",
    pad_with=(0,),
)


def bias_act(
    x: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Literal["identity", "gelu", "relu", "silu"] = "identity",
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`activation(x + bias)`.

    Args:
      x: `[..., D]`. The result has its shape and dtype.
      bias: `[D]`.
      activation: "gelu" is the erf form.
      num_rows: The run-time count of real rows. The others come back unchanged, or as in `out`.
    """
    check = Check("bias_act")
    x = check.floats("x", x)
    return dispatch(
        _BIAS_ACT,
        x,
        None if bias is None else check.floats("bias", bias, shape=x.shape[-1:]),
        activation=check.one_of("activation", activation, references.ACTIVATIONS),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_SILU_AND_MUL_FP8 = Op(
    references.silu_and_mul_fp8,
    (Kernel("pallas", kernels.silu_and_mul_fp8, architectures=FROM_ADA),),
    axes=lambda x, transpose_scales: (
        "...Tw -> ...Td, ...gT" if transpose_scales else "...w -> ...d, ...g"
    ),
    pad_with=(None, None),
)


def silu_and_mul_fp8(
    x: ArrayLike,
    *,
    counts: ArrayLike | None = None,
    transpose_scales: bool = False,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`quantize_fp8(silu_and_mul(x))`, with the product kept in f32 between the two.

    Args:
      x: `[gate | up]` as `[..., T, 2 * D]`, with D a multiple of 128.
      counts: For `x` of `[experts, T, 2 * D]`, each expert's run-time count of real rows,
        `[experts]`. The others come back as zeros in both results, or as in `out`.
      transpose_scales: Return the scales column-major, as DeepGEMM reads them.
      num_rows: Instead of `counts`, as on the other ops.

    Returns:
      The `float8_e4m3fn` codes `[..., T, D]`, and f32 scales `[..., T, D / 128]` or, transposed,
      `[..., D / 128, T]`.
    """
    check = Check("silu_and_mul_fp8")
    transpose_scales = check.flag("transpose_scales", transpose_scales)
    x = check.floats("x", x, min_rank=2 if transpose_scales or counts is not None else 1)
    needs = f"be [gate | up] with each a multiple of {FP8_BLOCK} wide"
    check.that(x.shape[-1] % (2 * FP8_BLOCK) == 0, "x", needs, f"shape {x.shape}")
    if counts is not None:
        check.that(num_rows is None, "counts", "come without num_rows", "both")
        num_rows = check.integers("counts", counts)
        experts = x.shape[:-2]
        check.that(num_rows.shape == experts, "counts", f"have shape {experts}", num_rows.shape)
    return dispatch(
        _SILU_AND_MUL_FP8,
        x,
        transpose_scales=transpose_scales,
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )
