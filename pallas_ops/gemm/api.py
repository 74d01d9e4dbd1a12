"""The public functions of the GEMM family."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.gemm import arguments, grouped, weight_gradient
from pallas_ops.gemm import linear as linear_kernels
from pallas_ops.quant.api import MarlinWeight, NVFP4Array
from pallas_ops.quant.api.weight import WeightLike, shape_of, signature, splits, unwrapped
from pallas_ops.references import linear as linear_references
from pallas_ops.references import moe as moe_references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.choice import nearest
from pallas_ops.runtime.gpu import HOPPER_ONLY
from pallas_ops.runtime.op import Backward, backward_kernels


def _linear_axes(
    x: Any, weights: Sequence[Any], norm: Any, residual: Any, bias: Any, **options: Any
) -> str:
    """N is whole where a gate lies beside its up, and K where a whole sum is needed."""
    is_linear = not options["gated"] and options["activation"] == "silu" and norm is None
    is_joined = options["gated"] and len(weights) == 1
    n = "N" if all(splits(w)[0] for w in weights) and not is_joined else "_"
    k = "K" if all(splits(w)[1] for w in weights) and is_linear else "_"
    biases = ", ".join([f"{n}+"] * len(bias or [None]))
    return f"...{k}, {signature(weights, '', n, k)}, {k}, ...{n}+, {biases} -> ...{n}"


_LINEAR = Op(
    linear_references.linear,
    (
        Kernel(
            "pallas",
            linear_kernels.linear_sm90,
            linear_kernels.refuses,
            linear_kernels.loses_on_sm90,
            architectures=HOPPER_ONLY,
        ),
        Kernel(
            "pallas",
            linear_kernels.linear_sm80,
            linear_kernels.refuses_on_sm80,
            linear_kernels.loses_on_sm80,
        ),
    ),
    _linear_axes,
)


def linear(
    x: ArrayLike,
    weight: WeightLike | tuple[WeightLike, WeightLike],
    bias: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    *,
    norm: ArrayLike | None = None,
    norm_offset: float = 0.0,
    eps: float = 1e-6,
    gated: bool = False,
    activation: str = "silu",
    limit: float | None = None,
    residual: ArrayLike | None = None,
    quantize_input: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ weight.T + bias`, summed in f32, for a weight of any type.

    Args:
      x: `[..., K]`.
      weight: `[N, K]` with the dtype of `x`, or a quantised weight. A pair `(gate, up)` is gated,
        and unlike a joined one can be sharded along N.
      bias: `[N]`, or a pair.
      norm: `[K]`, with that dtype. Multiply `rms_norm(x, norm, eps=eps)` instead of `x`.
      norm_offset: The norm's `weight_offset`, which is 1 for Gemma.
      gated: The product is `[gate | up]`. Return `activation(gate) * up`, `[..., N / 2]`.
      activation: The gate's: "silu", "gelu", "gelu_tanh" or "gpt_oss". "relu2" takes no gate, and
        gives `max(product, 0) ** 2`.
      limit: Clamp the gate from above, and the up on both sides. For "gpt_oss" it is 7 by default.
      residual: Add this, which has the shape and dtype of the result, last.
      quantize_input: For an `FP8Weight`, round `x` to FP8 too (W8A8), which moves results by 2-3%.
      out_dtype: That of `x`, or f32 for a result that is not rounded, such as logits.
    """
    return _linear(
        _LINEAR,
        x,
        weight,
        bias,
        norm=norm,
        norm_offset=norm_offset,
        eps=eps,
        gated=gated,
        activation=activation,
        limit=limit,
        residual=residual,
        quantize_input=quantize_input,
        out_dtype=out_dtype,
        implementation=implementation,
    )


_MARLIN = replace(_LINEAR, name="marlin_matmul")


def marlin_matmul(
    x: ArrayLike,
    weight: MarlinWeight,
    *,
    gated: bool = False,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ W`, which is `linear` for a `[K, N]` `MarlinWeight`.

    `W` is `weight.dequantize(x.dtype)`, with the scales first rounded to that dtype too.
    """
    Check(_MARLIN.name).instance("weight", unwrapped(weight), MarlinWeight)
    return _linear(
        _MARLIN, x, weight, gated=gated, residual=residual, implementation=implementation
    )


_NVFP4 = replace(_LINEAR, name="nvfp4_matmul")


def nvfp4_matmul(
    x: ArrayLike,
    weight: NVFP4Array,
    *,
    gated: bool = False,
    residual: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ W.T`, which is `linear` for an `[N, K]` `NVFP4Array`. `x` is not quantised."""
    Check(_NVFP4.name).instance("weight", unwrapped(weight), NVFP4Array)
    return _linear(_NVFP4, x, weight, gated=gated, residual=residual, implementation=implementation)


def _linear(
    op: Op,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    norm: Any = None,
    norm_offset: float = 0.0,
    eps: float = 1e-6,
    gated: bool,
    activation: str = "silu",
    limit: float | None = None,
    residual: Any,
    quantize_input: bool = False,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation | None,
) -> Array:
    check = Check(op.name)
    x, norm_offset = check.floats("x", x), check.number("norm_offset", norm_offset)
    weights = arguments.one_or_pair(check, "weight", weight, x, rank=2)
    gated = check.flag("gated", gated) or len(weights) == 2
    rows = shape_of(weights[0])[0] * len(weights)
    check.that(not gated or rows % 2 == 0, "weight", "have an even N to be gated", rows)
    check.that(norm is not None or not norm_offset, "norm_offset", "come with norm", norm_offset)
    if norm is not None:
        norm = check.floats("norm", norm, shape=x.shape[-1:], dtypes=[x.dtype])
    dtypes = list(dict.fromkeys([x.dtype, jnp.dtype(jnp.float32)]))
    out_dtype = check.dtype("out_dtype", x.dtype if out_dtype is None else out_dtype, dtypes)
    if residual is not None:
        shape = *x.shape[:-1], rows // (1 + gated)
        residual = check.floats("residual", residual, shape=shape, dtypes=[out_dtype])
    return dispatch(
        op,
        x,
        weights,
        norm,
        residual,
        arguments.biases(check, "bias", bias, weights),
        gated=gated,
        eps=check.number("eps", eps, at_least=0),
        norm_offset=norm_offset,
        **arguments.activation(check, activation, limit, gated=gated),
        quantize_input=arguments.quantizes_input(check, quantize_input, weights),
        out_dtype=out_dtype,
        implementation=implementation,
    )


def _grouped_axes(x: Any, weights: Any, group_sizes: Any, *, quantize_input: bool) -> str:
    n, k = (
        label if is_split else "_" for label, is_split in zip("NK", splits(weights), strict=True)
    )
    return f"...m{k}, {signature([weights], 'e', n, k)}, ...e -> ...m{n}"


def _rows_of(label: str, rows: Any) -> str:
    """The axis of an array's rows, which are the product's own unless `rows` picks among them."""
    return "m" if rows is None else label


def _gradient_axes(x: Any, dy: Any, sizes: Any, x_rows: Any, dy_rows: Any) -> str:
    t, u = _rows_of("t", x_rows), _rows_of("u", dy_rows)
    return f"...{t}K, ...{u}N, ...e, ...m, ...m -> ...eNK"


INPUT_GRADIENT = Op(
    moe_references.grouped_matmul_transposed,
    backward_kernels(grouped.transposed_matmul, grouped.refuses),
    lambda dy, weights, sizes, rows: f"...{_rows_of('t', rows)}N, eNK!, ...e, ...m -> ...mK",
)
WEIGHT_GRADIENT = Op(
    moe_references.grouped_matmul_backward,
    backward_kernels(weight_gradient.grouped_matmul_backward, weight_gradient.refuses),
    _gradient_axes,
)


def _grouped_backward(
    arrays: Sequence[Array],
    saved: Any,
    cotangents: Sequence[Array],
    *,
    implementation: str | None,
    quantize_input: bool,
) -> tuple[Array, Array, None]:
    (x, weights, sizes), [dy] = arrays, cotangents
    chosen = nearest(WEIGHT_GRADIENT, implementation)
    dx = dispatch(INPUT_GRADIENT, dy, weights, sizes, None, implementation=chosen)
    by_item = dispatch(WEIGHT_GRADIENT, x, dy, sizes, None, None, implementation=chosen)
    return dx, by_item.sum(range(x.ndim - 2)), None


_GROUPED_MATMUL = Op(
    moe_references.grouped_matmul,
    grouped.kernels(grouped.grouped_matmul, grouped.refuses),
    _grouped_axes,
    backward=Backward(_grouped_backward, lambda *arrays, **_: not grouped.is_quantized(*arrays)),
)


def grouped_matmul(
    x: ArrayLike,
    weights: WeightLike,
    group_sizes: ArrayLike,
    *,
    quantize_input: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """`x[rows of group e] @ weights[e].T`, for groups of consecutive rows.

    The matrix of an empty group is not read. Rows after the last group give zeros.

    Args:
      x: `[..., M, K]`. The result is `[..., M, N]`.
      weights: `[E, N, K]` with the dtype of `x`, or a stack of quantised weights.
      group_sizes: `[..., E]`. A negative size counts as 0, and the groups end at row M.
      quantize_input: As for `linear`.
    """
    check = Check("grouped_matmul")
    x = check.floats("x", x, min_rank=2)
    stack = arguments.experts(check, "weights", weights, x)
    return dispatch(
        _GROUPED_MATMUL,
        x,
        stack,
        check.integers("group_sizes", group_sizes, shape=(*x.shape[:-2], stack.shape[0])),
        quantize_input=arguments.quantizes_input(check, quantize_input, [stack]),
        implementation=implementation,
    )
