"""`po.explain`: which implementation each op of a function runs on, and why."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.backend import get_default_device
from jax.extend.core import Jaxpr

from pallas_ops.runtime import gpu, partitioning
from pallas_ops.runtime.checks import Check
from pallas_ops.runtime.choice import Choice, choose
from pallas_ops.runtime.propagation import op_calls

_TRACED = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class _Row(NamedTuple):
    op: str
    shapes: str
    implementation: str
    reason: str
    is_fallback: bool
    calls: int


class Decision(_Row):
    """One row of an `Explanation`. It unpacks as its first six attributes.

    Attributes:
      calls: How often the function makes this call. One in a loop body counts once.
      kernel: The name that picks the kernel in `implementation=`, or None for the reference.
      architectures: The cards that the kernel is offered on, such as "sm_90" or "sm_80+".
      gathers: The weights and caches that each call gathers, as they are sharded.
    """

    kernel: str | None = None
    architectures: str | None = None
    gathers: tuple[str, ...] = ()


class Explanation(tuple[Decision, ...]):
    """The decisions for a function's distinct calls, in program order. It prints as a table."""

    def __repr__(self) -> str:
        def why(d: Decision) -> str:
            reason = f"{d.reason}: {d.kernel}, for {d.architectures}" if d.kernel else d.reason
            return "; gathers ".join([reason, *d.gathers])

        rows = [(d.op, str(d.calls), d.shapes, d.implementation, why(d)) for d in self]
        return format_table([("op", "calls", "shapes", "implementation", "why"), *rows])


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    platform: str | None = None,
    arch: str | None = None,
    **kwargs: Any,
) -> Explanation:
    """Lists the ops that `fn(*args, **kwargs)` calls: shapes, the kernel, and why.

    Nothing is compiled or run. Arrays and `jax.ShapeDtypeStruct`s in the arguments are traced,
    and every other value reaches `fn` as it is. With automatic mesh axes, a gather shows if the
    array comes from those arguments by way of reshapes, loops and other ops of this library.

    Args:
      platform: "cuda", "cpu", "rocm" or "tpu". By default, where the arguments live. "cuda" on
        a machine without a GPU answers for a Hopper card.
      arch: An NVIDIA architecture such as "sm_80", to answer for a card that need not be there.
        If `fn` has a parameter of this name, any other value is passed on to it.
    """
    check, capability = Check("explain"), gpu.parse_architecture(str(arch))
    if arch is not None and capability is None:
        check.that(_takes_arch(fn), "arch", 'name an architecture, such as "sm_80"', repr(arch))
        kwargs["arch"] = arch
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, _TRACED)}

    def with_arrays(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    device = _device_of(leaves)
    platform = platform or ("cuda" if capability else _platform_of(device))
    check.one_of("platform", platform, ("cuda", "cpu", "rocm", "tpu"))
    check.that(platform == "cuda" or not capability, "platform", 'be "cuda" with arch', platform)
    jaxpr = jax.make_jaxpr(with_arrays)(arrays).jaxpr
    with (
        jax.default_device(device if device.platform == "gpu" else get_default_device()),
        gpu.assumed_capability(capability),
    ):
        calls = Counter(_calls(jaxpr, list(arrays.values()), platform))
    return Explanation(_decision(count, *call) for call, count in calls.items())


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _calls(jaxpr: Jaxpr, arrays: Sequence[Any], platform: str) -> Iterator[tuple[Any, ...]]:
    for call, types, gathers in op_calls(jaxpr, [getattr(x, "sharding", None) for x in arrays]):
        shapes = " ".join(t.str_short(short_dtypes=True) for t in types)
        chosen = choose(call, types, platform, "explain")
        is_split = partitioning.follows_signature(call, types, chosen, "explain")
        yield call.op.name, shapes, chosen, gathers if is_split else call.gathers


def _decision(calls: int, op: str, shapes: str, chosen: Choice, gathers: Any) -> Decision:
    decision = Decision(op, shapes, chosen.kind, chosen.reason, chosen.is_fallback, calls)
    decision.gathers = gathers
    if chosen.kernel is not None:
        decision.kernel = f"{chosen.kind}:{chosen.kernel.name}"
        decision.architectures = str(chosen.kernel.architectures)
    return decision


def _takes_arch(fn: Callable[..., Any]) -> bool:
    parameters = inspect.signature(fn).parameters.values()
    return any(p.name == "arch" or p.kind == p.VAR_KEYWORD for p in parameters)


def _device_of(leaves: Sequence[Any]) -> Any:
    concrete = (
        x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    )
    return next((next(iter(x.devices())) for x in concrete if x.committed), get_default_device())


def _platform_of(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
