"""Ternary arrays, in the bit layout of unsloth-rs."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.references import ternary as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch, exportable
from pallas_ops.ternary import quantize


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TernaryArray:
    """An array `[..., dim]` whose values are -1, 0 or 1 times a scale for each row.

    Attributes:
      plus, minus: uint32 `[..., ceil(dim / 32)]`. Element `d` is bit `d % 32` of word `d // 32`,
        and is set in `plus` for 1 and in `minus` for -1. Bits from `dim` on are 0.
      scales: f32 `[...]`.
    """

    plus: Array
    minus: Array
    scales: Array
    dim: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.plus.shape[:-1], self.dim)

    def nonzeros(self) -> Array:
        """How many trits are not 0. It is an f32, so that it cannot overflow."""
        plus, minus, _ = checked(Check("TernaryArray"), "self", self)
        return lax.population_count(plus ^ minus).sum(dtype=jnp.float32)

    def sparsity(self) -> Array:
        """The share of the trits that are 0."""
        return 1 - self.nonzeros() / float(max(math.prod(self.shape), 1))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        check = Check("TernaryArray.dequantize")
        plus, minus, scales = checked(check, "self", self)
        values = references.trits(plus, minus, self.dim) * scales[..., None]
        return values.astype(check.dtype("dtype", dtype))


def checked(check: Check, name: str, array: Any) -> tuple[Array, Array, Array]:
    """The planes and the scales."""
    check.instance(name, array, TernaryArray)
    plus, minus = (
        check.bits(f"{name}.{part}", getattr(array, part), jnp.uint32, also=jnp.int32)
        for part in ("plus", "minus")
    )
    shape = *plus.shape[:-1], math.ceil(check.size(f"{name}.dim", array.dim) / references.BITS)
    got = f"{plus.shape} and {minus.shape}"
    check.that(plus.shape == minus.shape == shape, name, f"have planes of shape {shape}", got)
    scales = check.floats(f"{name}.scales", array.scales, shape=shape[:-1], min_rank=0)
    return plus, minus, scales.astype(jnp.float32)


_QUANTIZE = Op(
    references.quantize_ternary,
    (Kernel("pallas", quantize.quantize_ternary, quantize.refuses),),
    axes="...d -> ...w, ...w, ...",
)

_PARAM_RANGES = {
    "absmax": (0, 1),
    "percentile": (0, 100),
    "meanstd": (-math.inf, math.inf),
    "manual": (0, math.inf),
}


def quantize_ternary(
    x: ArrayLike,
    *,
    calibration: str = "absmax",
    param: float | None = None,
    implementation: Implementation | None = None,
) -> TernaryArray:
    """1 where `x > h`, -1 where `x < -h` and 0 between, for a threshold `h` in each row.

    A row's scale is the mean `|x|` where its trits are not 0, or 1 if they all are. A row that
    holds a NaN or an infinity has trits of 0 and a NaN scale.

    Args:
      x: `[..., D]`.
      calibration: Where `h` is. "absmax": `param * max|x|`. "percentile": entry
        `floor(param / 100 * (D - 1))` of the sorted `|x|`. "meanstd": `mean|x| + param * std|x|`,
        but at least 0. "manual": `param`.
      param: Only "absmax" has a default, which is 0.7.
    """
    check = Check("quantize_ternary")
    x, calibration = check.floats("x", x), check.one_of("calibration", calibration, _PARAM_RANGES)
    check.that(x.shape[-1] > 0, "x", "have at least one column", f"shape {x.shape}")
    param = 0.7 if param is None and calibration == "absmax" else param
    check.that(param is not None, "param", f"be given for calibration {calibration!r}", param)
    low, high = _PARAM_RANGES[calibration]
    param = check.number("param", param, at_least=low, at_most=high)
    plus, minus, scales = dispatch(
        _QUANTIZE, x, calibration=calibration, param=param, implementation=implementation
    )
    return TernaryArray(plus, minus, scales, x.shape[-1])
