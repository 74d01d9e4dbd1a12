"""The same matmul for a weight that is not quantised."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pallas_ops.mosaic import hopper
from pallas_ops.quant.matmul import floats
from pallas_ops.references import linear as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch


def _axes(x: Any, weight: Any, norm: Any, residual: Any, *, gated: bool, eps: float) -> str:
    k = "K" if norm is None and residual is None and not gated else "k"
    rows, n = "gn" if gated else "NN"
    return f"...{k}, {rows}{k}, {k}, ...{n} -> ...{n}"


_LINEAR = Op(
    references.linear, (Kernel("pallas", floats.linear, hopper.refuses, floats.loses),), _axes
)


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
    gated, residual = checked_ending(check, x, len(weight), gated, residual)
    options = {"gated": gated, "eps": check.number("eps", eps, at_least=0)}
    return dispatch(_LINEAR, x, weight, norm, residual, **options, implementation=implementation)


def checked_ending(
    check: Check, x: Array, columns: int, gated: Any, residual: Any
) -> tuple[bool, Array | None]:
    """The arguments that say what follows a product."""
    gated = check.flag("gated", gated)
    check.that(not gated or columns % 2 == 0, "weight", "have an even N to be gated", columns)
    if residual is not None:
        shape = *x.shape[:-1], columns // (1 + gated)
        residual = check.floats("residual", residual, shape=shape, dtypes=[x.dtype])
    return gated, residual
