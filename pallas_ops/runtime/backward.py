"""One call of an op's backward pass, as a function of flat arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops.runtime import compat
from pallas_ops.runtime.op import Call
from pallas_ops.runtime.padding import padded_reference


@dataclass(frozen=True)
class BackwardCall:
    """Its operands are those of `forward`, some saved results, and the results' cotangents.

    Attributes:
      saved, results: How many results it is given, and how many cotangents.
      wanted: The operands of `forward` whose cotangents it returns.
    """

    forward: Call
    saved: int
    results: int
    wanted: tuple[int, ...]

    def __repr__(self) -> str:
        return repr(self.forward)

    def __call__(self, *operands: Array) -> Sequence[Array]:
        applies = _applies(self.forward, self.parts(operands)[0])
        return compat.without_dead_code(
            self._by_the_op if applies else self._by_the_reference, *operands
        )

    @property
    def as_run(self) -> Call:
        """The forward call with any options that made it give the saved results."""
        return saving(self.forward) if self.saved else self.forward

    def parts(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        return split_operands(self.forward, self.saved, operands)

    def laid_out(self, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, Any]:
        """Returns the labels or specs of its own operands and results, from those of `as_run`."""
        given = *operands, *results[: self.saved], *results[: self.results]
        return given, tuple(operands[i] for i in self.wanted)

    def _by_the_op(self, *operands: Array) -> list[Array]:
        call, (primals, saved, cotangents) = self.forward, self.parts(operands)
        assert call.op.backward is not None
        gradients = call.op.backward.run(
            call.operands(primals).arrays,
            saved,
            cotangents,
            implementation=call.implementation,
            **dict(call.options),
        )
        found: dict[int, Array] = {}

        def record(gradient: Array | None, index: int) -> None:
            if gradient is not None:
                found[index] = jnp.astype(gradient, primals[index].dtype)

        places = call.operands(range(len(primals))).arrays
        jax.tree.map(record, gradients, places, is_leaf=lambda x: x is None)
        return [found[i] for i in self.wanted]

    def _by_the_reference(self, *operands: Array) -> list[Array]:
        primals, _, cotangents = self.parts(operands)
        reference = reference_of(self.forward, primals, self.wanted)
        return list(jax.vjp(reference, *(primals[i] for i in self.wanted))[1](list(cotangents)))


def split_operands(call: Call, saved: int, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    """Returns the call's own operands, its `saved` results, and the tangents or cotangents."""
    count = call.tree.num_leaves
    return operands[:count], operands[count : count + saved], operands[count + saved :]


def needs_results(call: Call, primals: Sequence[Array]) -> bool:
    """Whether the call's backward pass needs any of its results saved."""
    assert call.op.backward is not None
    return call.op.backward.saves is not None and _applies(call, primals)


def saving(call: Call) -> Call:
    """Returns the call with the options that make it give what its backward pass needs."""
    assert call.op.backward is not None
    options = dict(call.options) | dict(call.op.backward.saves or {})
    return replace(call, options=tuple(options.items()))


def reference_of(call: Call, primals: Sequence[Array], moving: Sequence[int]) -> Callable[..., Any]:
    """Returns the call's reference as a function of its `moving` operands alone."""

    def reference(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        return list(padded_reference(call, *(given.get(i, x) for i, x in enumerate(primals))))

    return reference


def _applies(call: Call, primals: Sequence[Array]) -> bool:
    assert call.op.backward is not None
    return call.apply(call.op.backward.applies, call.operands(primals).arrays)
