"""Checks of the arguments that the dense and the grouped GEMMs share."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_ops.quant.api import FP8Weight
from pallas_ops.quant.api.weight import Weight, checked_weight, shape_of, unwrapped
from pallas_ops.references.activation import GATES
from pallas_ops.runtime import Check
from pallas_ops.runtime.sharding import gathered


def matrix(check: Check, name: str, value: Any, x: Array) -> Weight:
    weight = checked_weight(check, name, value, dtypes=[x.dtype])
    shape = shape_of(weight)
    needs = f"have shape [N, {x.shape[-1]}] and not be empty, for x of shape {x.shape}"
    needs += " (use vmap or scan for a stack)" * (len(shape) > 2)
    check.that(shape[1:] == x.shape[-1:] and 0 not in shape, name, needs, _described(weight))
    return weight


def experts(check: Check, name: str, value: Any, x: Array) -> Weight:
    weight = checked_weight(check, name, value, dtypes=[x.dtype])
    shape, needs = shape_of(weight), f"be [experts, out, {x.shape[-1]}], and not empty"
    fits = len(shape) == 3 and shape[2] == x.shape[-1] and 0 not in shape
    check.that(fits, name, needs, f"shape {_described(weight)}")
    return weight


def one_or_pair(check: Check, name: str, value: Any, x: Array, *, rank: int) -> tuple[Weight, ...]:
    """A weight, or both of `(gate, up)`. Each is a matrix or, with a `rank` of 3, a stack."""
    each = matrix if rank == 2 else experts
    if not _is_pair(value, rank):
        return (each(check, name, value, x),)
    check.that(len(value) == 2, name, "be one weight or a pair (gate, up)", f"{len(value)} of them")
    gate, up = (each(check, f"{name}[{i}]", part, x) for i, part in enumerate(value))
    needs = f"have the shape of {name}[0], {_described(gate)}"
    check.that(shape_of(gate) == shape_of(up), f"{name}[1]", needs, _described(up))
    return gate, up


def biases(check: Check, name: str, value: Any, weights: Sequence[Weight]) -> Any:
    """None, or a bias for each of `weights`. A gated bias may be joined or a pair, as they may."""
    if value is None:
        return None
    (*stack, rows, _), count = shape_of(weights[0]), len(weights)
    given = value if _is_pair(value, 1 + len(stack)) and len(value) == 2 else [value]
    parts = [check.floats(name, x, shape=(*stack, rows * count // len(given))) for x in given]
    if len(parts) == count:
        return tuple(parts)
    whole = [gathered(x, [-1]) for x in parts]
    return (jnp.concatenate(whole, -1),) if count == 1 else tuple(jnp.split(whole[0], 2, -1))


def activation(check: Check, name: Any, limit: Any, *, gated: bool) -> dict[str, Any]:
    """The options `activation` and `limit`. One that would have no effect is refused."""
    check.one_of("activation", name, [*GATES, "relu2"])
    if gated:
        check.that(name != "relu2", "activation", "have a gate, for a gated weight", repr(name))
    else:
        check.that(name in ("silu", "relu2"), "activation", "come with gated=True", repr(name))
        check.that(limit is None, "limit", "come with a gate, which it clamps", limit)
    limit = None if limit is None else check.number("limit", limit, at_least=0)
    return {"activation": name, "limit": limit}


def quantizes_input(check: Check, value: Any, weights: Sequence[Weight]) -> bool:
    quantizes = check.flag("quantize_input", value)
    other = next((type(w).__name__ for w in weights if not isinstance(w, FP8Weight)), None)
    check.that(not (quantizes and other), "quantize_input", "come with FP8Weights alone", other)
    return quantizes


def _is_pair(value: Any, rank: int) -> bool:
    """A list of numbers or of rows is one array."""
    is_sequence = isinstance(value, tuple | list)
    return is_sequence and all(len(getattr(unwrapped(x), "shape", ())) >= rank for x in value)


def _described(weight: Weight) -> str:
    shape = shape_of(weight)
    return str(shape) if shape == weight.shape else f"{shape}, stored as {weight.shape}"
