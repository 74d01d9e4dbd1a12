"""Choosing the implementation of a call."""

import functools
import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax

from pallas_ops.runtime import gpu
from pallas_ops.runtime.op import Call, Kernel, Op

Implementation = Literal["pallas", "cuda", "triton", "xla", "interpret"]
Stage = Literal["trace", "compile", "export"]

_default = jax.make_user_context(None)


class FallbackWarning(UserWarning):
    """A call on a GPU ran on the reference because no kernel could take it."""


@dataclass(frozen=True)
class Choice:
    """An implementation, its kernel (None for the reference), and why it was chosen."""

    name: str
    kernel: Kernel | None
    reason: str
    is_fallback: bool = False


def implementation(name: Implementation | None) -> AbstractContextManager[Any]:
    """Makes `name` the default `implementation=` of every op traced inside the `with` block.

    Ops with no kernel of that kind use the reference. The setting is part of the `jit` cache key,
    so the same jitted model can be run under several.

    >>> with po.implementation("xla"):
    ...     baseline = model(tokens)
    """
    _check_name("implementation", name)
    return _default(name)


def requested(op: Op, name: str | None) -> str | None:
    """The implementation that a call asks for, by its argument or by the enclosing default."""
    _check_name(op.name, name)
    if name is None and _default.value is not None:
        return _default.value if _kernels(op, _default.value) else "xla"
    return name


def choose(call: Call, types: Sequence[Any], platform: str, stage: Stage = "trace") -> Choice:
    """The implementation of `call` on `platform`. Raises if it asks for one that cannot run."""
    name, arrays = call.implementation, call.operands(types).arrays
    if name == "xla":
        return Choice("xla", None, "requested")
    if name is not None and not _kernels(call.op, name):
        raise _cannot_run(call, f"the op has no {name} kernel")
    if not call.op.kernels:
        return Choice("xla", None, "the op needs no kernel")
    if platform != "cuda" and name is None:
        return Choice("xla", None, f"kernels need an NVIDIA GPU, not {platform}")
    if platform != "cuda" and name != "interpret":
        raise _cannot_run(
            call,
            f"it needs an NVIDIA GPU, and the program is lowered for {platform} "
            '(implementation="interpret" simulates a Pallas kernel on the CPU)',
        )
    if any(size == 0 for size in arrays[0].shape):
        return Choice("xla", None, "the input is empty")

    refusals, losses = [], []
    for kernel in _kernels(call.op, name):
        if refusal := _refusal_of_any_kernel(types):
            refusals.append(refusal)
        elif name is None and (loss := call.apply(kernel.loses, arrays)):
            losses.append(loss)
        elif refusal := call.apply(kernel.refuses, arrays) or _failure_to_load(kernel, stage):
            refusals.append(refusal)
        else:
            reason = "the fastest that fits" if name is None else "requested"
            return Choice(name or kernel.kind, kernel, reason)
    if name is not None:
        raise _cannot_run(call, "; ".join(refusals))
    if losses:
        return Choice("xla", None, losses[0])
    return Choice("xla", None, f"no kernel can take it: {'; '.join(refusals)}", is_fallback=True)


@functools.cache
def warn_once(op_name: str, reason: str) -> None:
    warnings.warn(
        f'{op_name} runs on its XLA reference, as {reason}. Pass implementation="xla" to accept '
        "that without a warning.",
        FallbackWarning,
        stacklevel=2,
    )


def _kernels(op: Op, name: str | None) -> list[Kernel]:
    kind = "pallas" if name == "interpret" else name
    return [kernel for kernel in op.kernels if kind in (None, kernel.kind)]


def _refusal_of_any_kernel(types: Sequence[Any]) -> str | None:
    if any(jax.export.is_symbolic_dim(size) for t in types for size in t.shape):
        return "a shape is symbolic"
    if any(t.ndim and max(math.prod(t.shape[:-1]), t.shape[-1]) >= 2**31 for t in types):
        return "an array has 2**31 or more rows or columns"
    return gpu.needs(gpu.AMPERE, "every kernel")


def _failure_to_load(kernel: Kernel, stage: Stage) -> str | None:
    if kernel.load is None or stage == "trace":
        return None
    if stage == "export":
        return f"an exported program cannot hold a {kernel.kind} kernel"
    return kernel.load()


def _cannot_run(call: Call, reason: str) -> ValueError:
    return ValueError(
        f"{call.op.name}: implementation={call.implementation!r} cannot take this call: {reason}"
    )


def _check_name(where: str, name: str | None) -> None:
    names = get_args(Implementation)
    if name is not None and name not in names:
        raise ValueError(f"{where}: implementation must be None or one of {names}, got {name!r}")
