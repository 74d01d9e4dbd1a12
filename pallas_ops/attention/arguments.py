"""Checking the arguments that the attention ops have in common."""

import math
from typing import Any

from jax import Array

from pallas_ops.runtime import Check


def kv_head_axis(k: Any) -> str:
    """The label of the KV heads, which are sharded with the query heads unless there is one."""
    return "H" if k.shape[-2] > 1 else "h"


def heads(check: Check, q: Array, k: Array, v: Array, k_name: str, v_name: str) -> None:
    (count, dim), got = q.shape[-2:], f"shape {k.shape}"
    check.that(k.shape[-1] == dim > 0, k_name, f"have the head size of q, {dim}", got)
    divides = k.shape[-2] > 0 and count % k.shape[-2] == 0
    check.that(divides, k_name, f"have a number of heads that divides q's, {count}", got)
    needs = f"have the shape of {k_name} but for its head size, {k.shape[:-1]}"
    check.that(v.shape[:-1] == k.shape[:-1] and v.shape[-1] > 0, v_name, needs, f"shape {v.shape}")


def limit(check: Check, side: Any, tokens: Any) -> int | None:
    """One side of a window, or None where it excludes nothing."""
    keys = -1 if side is None else check.integer("window", side)
    return None if keys < 0 or (isinstance(tokens, int) and keys >= tokens) else keys


def scale(check: Check, value: Any, q: Array) -> float:
    if value is None:
        return 1 / math.sqrt(q.shape[-1])
    return check.number("scale", value, at_least=1e-30)


def window(check: Check, value: Any, tokens: Any, *, causal: bool) -> tuple[int | None, int | None]:
    """How many keys a query sees before and after its own, from one number or a pair."""
    sides = tuple(value) if isinstance(value, tuple | list) else (value, value)
    check.that(len(sides) == 2, "window", "be a number or a pair (left, right)", value)
    left, right = (limit(check, side, tokens) for side in sides)
    return left, 0 if causal else right


def softcap(check: Check, value: Any) -> float | None:
    """None for no cap, which other libraries spell 0."""
    return (
        None if value is None else check.number("softcap", value, at_least=0, at_most=1e30) or None
    )


def sinks(check: Check, value: Any, q: Array) -> Array | None:
    return None if value is None else check.floats("sinks", value, shape=q.shape[-2:-1])
