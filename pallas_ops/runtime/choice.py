"""Choosing the implementation of a call."""

import functools
import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax

from pallas_ops.runtime.op import KERNEL_NAMES, Call, Kernel, Op

Kind = Literal["pallas", "cuda", "triton", "xla", "interpret"]

Implementation = Kind | str
"""A kind of implementation, or a kind and one kernel's name, as in "pallas:sm90"."""

Stage = Literal["trace", "explain", "compile", "export"]
"""When the choice is made. While a call is traced, the GPU that will run it is not yet known."""

_default = jax.make_user_context(None)


class FallbackWarning(UserWarning):
    """A call on a GPU ran on the reference because no kernel could take it."""


class UnavailableError(ValueError):
    """The requested kernel takes the call, but needs another card or something not installed."""


@dataclass(frozen=True)
class Choice:
    """A kind of implementation, its kernel (None for the reference), and why it was chosen."""

    kind: str
    kernel: Kernel | None
    reason: str
    is_fallback: bool = False


def implementation(name: Implementation | None) -> AbstractContextManager[Any]:
    """Makes `name` the default `implementation=` of every op traced inside the `with` block.

    An op with no kernel of that name uses another of the same kind, or else its reference. The
    setting is part of the `jit` cache key, so the same jitted model can be run under several.

    >>> with po.implementation("xla"):
    ...     baseline = model(tokens)
    """
    _check_name("implementation", name)
    return _default(name)


def requested(op: Op, name: str | None) -> str | None:
    """The implementation that a call asks for, by its argument or by the enclosing default."""
    _check_name(op.name, name)
    return nearest(op, _default.value) if name is None else name


def nearest(op: Op, name: str | None) -> str | None:
    """The op's kernel of that name, or else its kind, or else the op's reference."""
    if name is None:
        return None
    return next(
        (choice for choice in (name, name.partition(":")[0]) if _kernels(op, choice)), "xla"
    )


def choose(call: Call, types: Sequence[Any], platform: str, stage: Stage) -> Choice:
    """The implementation of `call` on `platform`. Raises if it asks for one that cannot run."""
    name, arrays = call.implementation, call.operands(types).arrays
    if name == "xla":
        return Choice("xla", None, "requested")
    if name is not None and not _kernels(call.op, name):
        own = ", ".join(map(str, call.op.kernels)) or "none"
        raise ValueError(_cannot_run(call, f"the op has no {name} kernel (it has {own})"))
    if not call.op.kernels:
        return Choice("xla", None, "the op has no kernel")
    if platform != "cuda" and name is None:
        return Choice("xla", None, f"kernels need an NVIDIA GPU, not {platform}")
    if platform != "cuda" and not call.is_interpreted:
        reason = (
            f"it needs an NVIDIA GPU, and the program is lowered for {platform} "
            '(implementation="interpret" simulates a Pallas kernel on the CPU)'
        )
        raise ValueError(_cannot_run(call, reason))
    if any(size == 0 for size in types[0].shape):
        return Choice("xla", None, "the input is empty")

    refusals, losses, error = [], [], ValueError
    knows_the_card = stage != "trace" and not call.is_interpreted
    for kernel in _kernels(call.op, name):
        if refusal := _refusal_of_any_kernel(types):
            refusals.append(refusal)
        elif name is None and (loss := call.apply(kernel.loses, arrays)):
            losses.append(loss)
        elif refusal := call.apply(kernel.refuses, arrays):
            refusals.append(refusal)
        elif knows_the_card and (
            refusal := kernel.unavailable() or call.apply(kernel.card_refuses, arrays)
        ):
            refusals.append(refusal)
            error = UnavailableError
        elif refusal := _failure_to_load(kernel, stage):
            refusals.append(refusal)
        elif name is None:
            return Choice(kernel.kind, kernel, "the fastest that fits")
        else:
            return Choice(name.partition(":")[0], kernel, "requested")
    reasons = "; ".join(dict.fromkeys(refusals))
    if name is not None:
        raise error(_cannot_run(call, reasons))
    if losses:
        return Choice("xla", None, losses[0])
    return Choice("xla", None, f"no kernel can take it: {reasons}", is_fallback=True)


@functools.cache
def warn_once(op_name: str, reason: str) -> None:
    warnings.warn(
        f'{op_name} runs on its XLA reference, as {reason}. Pass implementation="xla" to accept '
        "that without a warning.",
        FallbackWarning,
        stacklevel=2,
    )


def _kernels(op: Op, name: str | None) -> list[Kernel]:
    wanted = name and name.replace("interpret", "pallas", 1)
    return [kernel for kernel in op.kernels if wanted in (None, kernel.kind, str(kernel))]


def _refusal_of_any_kernel(types: Sequence[Any]) -> str | None:
    if any(jax.export.is_symbolic_dim(size) for t in types for size in t.shape):
        return "a shape is symbolic"
    if any(t.ndim and max(math.prod(t.shape[:-1]), t.shape[-1]) >= 2**31 for t in types):
        return "an array has 2**31 or more rows or columns"
    return None


def _failure_to_load(kernel: Kernel, stage: Stage) -> str | None:
    if kernel.load is None or stage in ("trace", "explain"):
        return None
    if stage == "export":
        return f"an exported program cannot hold a {kernel.kind} kernel"
    return kernel.load()


def _cannot_run(call: Call, reason: str) -> str:
    return f"{call.op.name}: implementation={call.implementation!r} cannot take this call: {reason}"


def _check_name(where: str, name: str | None) -> None:
    kinds, kernels = get_args(Kind), sorted(KERNEL_NAMES)
    is_kernel = isinstance(name, str) and name.replace("interpret:", "pallas:", 1) in kernels
    if name is not None and name not in kinds and not is_kernel:
        raise ValueError(
            f"{where}: implementation must be None or one of {kinds}, or one of the kernels "
            f"{tuple(kernels)}, got {name!r}"
        )
