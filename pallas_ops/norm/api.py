"""Normalisation over the last axis."""

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.norm import kernels
from pallas_ops.references import norm as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch

_RMS_NORM = Op(
    references.rms_norm,
    (Kernel("pallas", kernels.rms_norm, refuses=kernels.unsupported, loses=kernels.too_few_rows),),
    axes="...d, d -> ...d",
    pad_with=(None,),
)


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x * rsqrt(mean(x**2) + eps) * (weight + weight_offset)`, over the last axis.

    Args:
      x: `[..., D]`. The result has its shape and dtype.
      weight: `[D]`. It is applied in f32, before the only rounding.
      weight_offset: 1 for Gemma, whose checkpoints store `weight - 1`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    check = Check("rms_norm")
    x = check.floats("x", x)
    return dispatch(
        _RMS_NORM,
        x,
        check.floats("weight", weight, shape=x.shape[-1:]),
        eps=check.number("eps", eps, at_least=0),
        weight_offset=check.number("weight_offset", weight_offset),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_ADD_RMS_NORM = Op(
    references.add_rms_norm,
    (Kernel("pallas", kernels.add_rms_norm, refuses=kernels.unsupported),),
    axes="...d, ...d, d -> ...d, ...d",
    pad_with=(None, None),
)


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`(rms_norm(x + residual, weight), x + residual)`, in one pass over memory.

    The norm sees the sum in f32, before it is rounded.

    Args:
      x: `[..., D]`. The first result has its dtype.
      residual: Shaped like `x`. The sum has the dtype that the two promote to, so an f32 residual
        stream stays in f32.
      weight: `[D]`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    check = Check("add_rms_norm")
    x = check.floats("x", x)
    return dispatch(
        _ADD_RMS_NORM,
        x,
        check.floats("residual", residual, shape=x.shape),
        check.floats("weight", weight, shape=x.shape[-1:]),
        eps=check.number("eps", eps, at_least=0),
        weight_offset=check.number("weight_offset", weight_offset),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_DUAL_RMS_NORM = Op(
    references.dual_rms_norm,
    (Kernel("pallas", kernels.dual_rms_norm, refuses=kernels.unsupported),),
    axes="...d, d, ...e, e -> ...d, ...e",
    pad_with=(None, None),
)


def dual_rms_norm(
    x1: ArrayLike,
    weight1: ArrayLike,
    x2: ArrayLike,
    weight2: ArrayLike,
    *,
    eps: float = 1e-6,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`(rms_norm(x1, weight1), rms_norm(x2, weight2))`, in one launch.

    Args:
      x1: `[..., D1]`, with `weight1` `[D1]`.
      x2: `[..., D2]` with the same leading axes, with `weight2` `[D2]`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    check = Check("dual_rms_norm")
    x1, x2 = check.floats("x1", x1), check.floats("x2", x2)
    rows = x1.shape[:-1]
    check.that(x2.shape[:-1] == rows, "x2", f"have the leading axes of x1, {rows}", x2.shape)
    return dispatch(
        _DUAL_RMS_NORM,
        x1,
        check.floats("weight1", weight1, shape=x1.shape[-1:]),
        x2,
        check.floats("weight2", weight2, shape=x2.shape[-1:]),
        eps=check.number("eps", eps, at_least=0),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_LAYER_NORM = Op(
    references.layer_norm,
    (
        Kernel(
            "pallas", kernels.layer_norm, refuses=kernels.unsupported, loses=kernels.too_few_rows
        ),
    ),
    axes="...d, d, d -> ...d",
    pad_with=(None,),
)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: DTypeLike | None = None,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`(x - mean(x)) * rsqrt(var(x) + eps) * weight + bias`, over the last axis.

    The variance divides by D and is taken about the mean, so a large mean costs no accuracy.

    Args:
      x: `[..., D]`.
      weight: `[D]`, as is `bias`.
      out_dtype: By default that of `x`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    check = Check("layer_norm")
    x = check.floats("x", x)
    return dispatch(
        _LAYER_NORM,
        x,
        check.floats("weight", weight, shape=x.shape[-1:]),
        None if bias is None else check.floats("bias", bias, shape=x.shape[-1:]),
        eps=check.number("eps", eps, at_least=0),
        out_dtype=check.dtype("out_dtype", x.dtype if out_dtype is None else out_dtype),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_ADD_LAYER_NORM = Op(
    references.add_layer_norm,
    (Kernel("pallas", kernels.add_layer_norm, refuses=kernels.unsupported),),
    axes="...d, ...d, d, d -> ...d, ...d",
    pad_with=(None, None),
)


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`(layer_norm(x + residual, weight, bias), x + residual)`, in one pass over memory.

    The arguments and the dtypes of the results are as for `add_rms_norm`.
    """
    check = Check("add_layer_norm")
    x = check.floats("x", x)
    return dispatch(
        _ADD_LAYER_NORM,
        x,
        check.floats("residual", residual, shape=x.shape),
        check.floats("weight", weight, shape=x.shape[-1:]),
        None if bias is None else check.floats("bias", bias, shape=x.shape[-1:]),
        eps=check.number("eps", eps, at_least=0),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_GATED_NORM = Op(
    references.gated_rms_norm,
    (Kernel("pallas", kernels.gated_rms_norm, kernels.unsupported),),
    axes="...d, ...d, d -> ...d",
)


def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    implementation: Implementation | None = None,
) -> Array:
    """`rms_norm(x, weight) * activation(gate)`, rounded once.

    Args:
      x: `[..., D]`, as are `gate` and the result.
      weight: `[D]`. It has no offset, even in models whose other norms do.
      activation: "silu" or "sigmoid".
    """
    check = Check("gated_rms_norm")
    x = check.floats("x", x)
    return dispatch(
        _GATED_NORM,
        x,
        check.floats("gate", gate, shape=x.shape),
        check.floats("weight", weight, shape=x.shape[-1:]),
        eps=check.number("eps", eps, at_least=0),
        activation=check.one_of("activation", activation, ("silu", "sigmoid")),
        implementation=implementation,
    )
