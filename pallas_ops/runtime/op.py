"""The declaration of an op, and the description of one call to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax

from pallas_ops.runtime.axes import Axes, Labels
from pallas_ops.runtime.gpu import FROM_AMPERE, HOPPER_ONLY, Architectures

Objection = Callable[..., str | None]
"""A function of the reference's arguments, as shapes and dtypes, that gives a reason or None."""

KERNEL_NAMES: set[str] = set()
"""The full name, such as "pallas:sm90", of every kernel that has been declared."""


def _no_objection(*arrays: Any, **options: Any) -> None:
    return None


def always(*arrays: Any, **options: Any) -> bool:
    return True


@dataclass(frozen=True)
class Kernel:
    """One GPU implementation of an op.

    Attributes:
      run: Takes the reference's arguments, and `padding=` if the op declares `pad_with`.
      refuses: Why the kernel cannot take a call. The answer must not depend on the length of an
        independent axis, unless a shorter one is never refused: sharding shortens those.
      loses: Why XLA is faster on a call. Only the default choice heeds it, and first.
      load: For a kernel that is compiled outside JAX. It is called when a program is lowered, and
        returns why it failed, or None. Such a kernel cannot travel in an exported program.
      architectures: The cards that the kernel is offered on.
      name: What tells it from the op's other kernels in `implementation="KIND:NAME"`. The default
        is its oldest architecture, such as "sm80".
      missing: What the kernel needs that is not installed, or None.
      card_refuses: Why this card cannot run a call that a newer one of `architectures` can.
    """

    kind: Literal["pallas", "cuda", "triton"]
    run: Callable[..., Any]
    refuses: Objection = _no_objection
    loses: Objection = _no_objection
    load: Callable[[], str | None] | None = None
    _: KW_ONLY
    architectures: Architectures = FROM_AMPERE
    name: str = ""
    missing: Callable[[], str | None] = _no_objection
    card_refuses: Objection = _no_objection

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or "sm{}{}".format(*self.architectures.oldest))
        KERNEL_NAMES.add(str(self))

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}"

    def unavailable(self) -> str | None:
        """Why the kernel can run no call at all on this card and this installation."""
        return self.architectures.refusal(str(self)) or self.missing()


def tensor_core_kernels(
    run: Callable[..., Any], refuses: Objection, loses: Objection = _no_objection
) -> tuple[Kernel, ...]:
    """The kernels "sm90" and "sm80" of an op whose `run` first takes whether to use `wgmma`."""
    return (
        Kernel("pallas", partial(run, True), refuses, loses, architectures=HOPPER_ONLY),
        Kernel("pallas", partial(run, False), refuses, loses),
    )


def backward_kernels(run: Callable[..., Any], refuses: Objection) -> tuple[Kernel, ...]:
    """The same for a backward op. In f32 it runs on XLA, which is no fallback."""

    def loses(x: Any, *others: Any, **options: Any) -> str | None:
        return "XLA takes gradients in f32" if x.dtype.itemsize > 2 else None

    return tensor_core_kernels(run, refuses, loses)


@dataclass(frozen=True, eq=False)
class Backward:
    """An op's backward pass, which `grad` runs in place of transposing the reference.

    Attributes:
      run: `run(arrays, saved, cotangents, *, implementation, **options)` returns the cotangents of
        `arrays`, with None for those that have none. It calls ops, so that they choose their own
        kernels and `po.explain` lists them. Under sharding, each device runs it on its own shard.
      applies: Whether it takes a call, given the reference's arguments. If not, the reference's
        `vjp` runs in its place.
      saves: The options with which the forward pass returns `saved`, starting with its own results.
        With None, nothing is saved.
    """

    run: Callable[..., Any]
    applies: Callable[..., bool] = always
    saves: Mapping[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Op:
    """All that the runtime needs to know about an op.

    Attributes:
      reference: Takes arrays, pytrees of them or None by position, and options by keyword.
      kernels: In order of preference.
      axes: The op's signature (see `runtime.axes`), or a function from the reference's
        arguments to it.
      pad_with: For each result that has rows, what its padding rows hold when `out=` does not
        say: None for zeros, or the position of the array that they are copied from.
      name: By default the reference's.
    """

    reference: Callable[..., Any]
    kernels: tuple[Kernel, ...]
    axes: str | Callable[..., str]
    pad_with: tuple[int | None, ...] = ()
    name: str = ""
    backward: Backward | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or self.reference.__name__)


class Operands(NamedTuple):
    """The run-time values of a call, or anything laid out like them: types, axes, shardings."""

    arrays: tuple[Any, ...]
    num_rows: Any
    out: tuple[Any, ...]

    @property
    def leaves(self) -> list[Any]:
        """What each entry of the op's signature stands for."""
        return jax.tree.leaves(self.arrays, is_leaf=lambda x: x is None)


@dataclass(frozen=True)
class Call:
    """The static half of a call. With the flat operands, it is all that a rule is given.

    Attributes:
      is_shard: Whether the call is one device's part of another, and must not be split again.
      gathers: The weights and caches that were gathered over explicit axes to make this part.
    """

    op: Op
    options: tuple[tuple[str, Any], ...]
    implementation: str | None
    tree: Any
    is_shard: bool = False
    gathers: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.op.name

    @property
    def is_interpreted(self) -> bool:
        return (self.implementation or "").startswith("interpret")

    def operands(self, flat: Sequence[Any]) -> Operands:
        return jax.tree.unflatten(self.tree, flat)

    def apply(self, function: Callable[..., Any], arrays: Sequence[Any], **more: Any) -> Any:
        """Calls a function that has the reference's signature."""
        return function(*arrays, **dict(self.options), **more)

    def axes(self, flat: Sequence[Any]) -> Axes:
        operands, axes = self.operands(flat), self.op.axes
        ranks = [0 if x is None else x.ndim for x in operands.leaves]
        return Axes.parse(self.apply(axes, operands.arrays) if callable(axes) else axes, ranks)

    def labels(self, flat: Sequence[Any]) -> list[Labels]:
        """The axis labels of each flat operand."""
        axes, operands = self.axes(flat), self.operands(flat)
        arrays, num_rows, out = operands.leaves, operands.num_rows, operands.out
        counted = axes.rows[: 0 if num_rows is None else num_rows.ndim]
        labels = (*axes.arrays, counted, *axes.results[: len(out)])
        given = (*arrays, num_rows, *out)
        return [label for label, x in zip(labels, given, strict=True) if x is not None]

    def positions(self, flat: Sequence[Any], flags: Sequence[bool]) -> list[int]:
        """Where the flat operands are whose entries in the signature are flagged."""
        leaves = self.operands(range(len(flat))).leaves
        return [i for i, flag in zip(leaves, flags, strict=True) if flag and i is not None]
