"""The same matmul for a weight that is not quantised."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from pallas_ops.mosaic import hopper
from pallas_ops.quant.matmul import floats
from pallas_ops.references import linear as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch


def _axes(*arrays: Any, gated: bool) -> str:
    return "...k, gk -> ...n" if gated else "...K, NK -> ...N"


_LINEAR = Op(
    references.linear, (Kernel("pallas", floats.linear, hopper.refuses, floats.loses),), _axes
)


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    gated: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ weight.T`, summed in f32. Its kernel is for decoding, and XLA takes larger batches.

    Args:
      x: `[..., K]`.
      weight: `[N, K]`, with the dtype of `x`.
      gated: Return `silu_and_mul` of the product, `[..., N / 2]`, and round only that.
    """
    check = Check("linear")
    x = check.floats("x", x)
    weight = check.floats("weight", weight, dtypes=[x.dtype])
    fits = weight.shape[1:] == x.shape[-1:] and weight.size > 0
    needs = f"have shape [N, {x.shape[-1]}] and not be empty, for x of shape {x.shape}"
    check.that(fits, "weight", needs, weight.shape)
    gated = checked_gate(check, gated, len(weight))
    return dispatch(_LINEAR, x, weight, gated=gated, implementation=implementation)


def checked_gate(check: Check, gated: Any, columns: int) -> bool:
    gated = check.flag("gated", gated)
    check.that(not gated or columns % 2 == 0, "weight", "have an even N to be gated", columns)
    return gated
