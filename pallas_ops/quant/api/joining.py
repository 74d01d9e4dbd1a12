"""Making one weight of several, with none of their values changed."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_ops.quant.api.weight import (
    QuantizedWeight,
    Weight,
    WeightLike,
    check_shared,
    checked_weight,
    shape_of,
)
from pallas_ops.runtime import Check


def concatenate_weights(weights: Iterable[WeightLike]) -> Weight:
    """The weight whose results are those of `weights` side by side, as for q, k and v.

    Each part keeps its scales. FP8 parts with a static `input_scale` get the largest.

    Args:
      weights: Of one type and format, and of one shape but for N. Act-order must be the same.
    """
    check = Check("concatenate_weights")
    parts = _alike(check, weights)
    check_shared(check, "K", [shape_of(w)[-1] for w in parts])
    check_shared(check, "shape before N and K", [w.shape[:-2] for w in parts])
    if isinstance(parts[0], QuantizedWeight):
        return parts[0].concatenated(check, parts)
    return jnp.concatenate(parts, -2)


def stack_weights(weights: Iterable[WeightLike]) -> Weight:
    """`weights` along a new first axis, as the experts of a layer or the layers of a `scan`.

    Args:
      weights: Of one type, format and shape. Each keeps its scales, zero points and act-order.
    """
    check = Check("stack_weights")
    parts = _alike(check, weights)
    check_shared(check, "shape", [w.shape for w in parts])
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *parts)


def _alike(check: Check, weights: Iterable[WeightLike]) -> Sequence[Any]:
    parts: Any = [checked_weight(check, f"weights[{i}]", w) for i, w in enumerate(weights)]
    check.that(len(parts) > 0, "weights", "hold at least one weight", "none")
    for i, w in enumerate(parts):
        check.that(len(w.shape) >= 2, f"weights[{i}]", "be a matrix", f"shape {w.shape}")
    kinds = [type(w).__name__ if isinstance(w, QuantizedWeight) else w.dtype for w in parts]
    check_shared(check, "type", kinds)
    return parts[0].alike(check, parts) if isinstance(parts[0], QuantizedWeight) else parts
