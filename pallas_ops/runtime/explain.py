"""`po.explain`: which implementation each op of a function runs on, and why."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import get_backend, get_default_device
from jax.extend.core import Jaxpr, jaxprs_in_params

from pallas_ops.runtime.checks import Check
from pallas_ops.runtime.choice import choose
from pallas_ops.runtime.primitive import op_p

_TRACED = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Decision(NamedTuple):
    """One row of an `Explanation`. `calls` counts a call in a loop body once."""

    op: str
    shapes: str
    implementation: str
    reason: str
    is_fallback: bool
    calls: int


class Explanation(tuple[Decision, ...]):
    """The decisions for a function's distinct calls, in program order. It prints as a table."""

    def __repr__(self) -> str:
        rows = [(d.op, str(d.calls), d.shapes, d.implementation, d.reason) for d in self]
        return format_table([("op", "calls", "shapes", "implementation", "why"), *rows])


def explain(
    fn: Callable[..., Any], /, *args: Any, platform: str | None = None, **kwargs: Any
) -> Explanation:
    """Lists the ops that `fn(*args, **kwargs)` calls: shapes, the implementation, and why.

    Nothing is compiled or run. Arrays and `jax.ShapeDtypeStruct`s in the arguments are traced,
    and every other value reaches `fn` as it is.

    Args:
      platform: "cuda", "cpu", "rocm" or "tpu". By default, where the arguments live. "cuda" on
        a machine without a GPU answers for a Hopper card.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, _TRACED)}

    def with_arrays(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    platform = platform or _platform_of(leaves)
    Check("explain").one_of("platform", platform, ("cuda", "cpu", "rocm", "tpu"))
    decisions = Counter(_decisions(jax.make_jaxpr(with_arrays)(arrays).jaxpr, platform))
    return Explanation(row._replace(calls=calls) for row, calls in decisions.items())


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _decisions(jaxpr: Jaxpr, platform: str) -> Iterator[Decision]:
    for eqn in jaxpr.eqns:
        if eqn.primitive is op_p:
            call, types = eqn.params["call"], [var.aval for var in eqn.invars]
            chosen = choose(call, types, platform)
            shapes = " ".join(t.str_short(short_dtypes=True) for t in types)
            yield Decision(call.op.name, shapes, chosen.name, chosen.reason, chosen.is_fallback, 1)
        for inner in jaxprs_in_params(eqn.params):
            yield from _decisions(inner, platform)


def _platform_of(leaves: Sequence[Any]) -> str:
    concrete = (
        x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    )
    device = next((next(iter(x.devices())) for x in concrete if x.committed), get_default_device())
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in get_backend("gpu").platform_version.lower() else "rocm"
