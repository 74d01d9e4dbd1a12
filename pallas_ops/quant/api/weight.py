"""What the quantised types share, and what an op asks of a weight of any type."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.runtime import Check

Shape = tuple[int, ...]


class QuantizedWeight(abc.ABC):
    """A frozen dataclass and a pytree that stands for a matrix, or for a stack of them.

    Users call `shape`, `dequantize` and `partition_specs`. The ops and the functions that join
    weights call the rest, and all but `checked` on a weight that has passed it.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> Shape:
        """The shape of the values."""

    @abc.abstractmethod
    def dequantize(self, dtype: DTypeLike) -> Array:
        """The values, computed in f32 and rounded once."""

    @abc.abstractmethod
    def partition_specs(self, rows: Any = None, columns: Any = None, *, stack: Any = None) -> Self:
        """A `PartitionSpec` for each array, to split the last two axes of `shape` and the first."""

    @abc.abstractmethod
    def checked(self, check: Check, name: str) -> Self:
        """The same values, in the one form that the other methods and the kernels take."""

    @abc.abstractmethod
    def product(self, x: Array, *, quantize_input: bool) -> Array:
        """`[..., K]` by one matrix, in f32, by the format's reference."""

    @abc.abstractmethod
    def axes(self, n: str, k: str) -> Sequence[str]:
        """For each field that is not static, its axes in an op's signature, after the stack's."""

    @classmethod
    @abc.abstractmethod
    def concatenated(cls, check: Check, weights: Sequence[Self]) -> Self:
        """Weights that are `alike`, one after another along N."""

    @classmethod
    def alike(cls, check: Check, weights: Sequence[Self]) -> Sequence[Self]:
        """The same values in pytrees of one structure, or an error."""
        return weights

    @property
    def is_transposed(self) -> bool:
        """Whether `shape` ends in K and N, and not in N and K as a checkpoint's does."""
        return False

    @property
    def splits(self) -> tuple[bool, bool]:
        """Whether a shard along N, and one along K, is a weight of its own."""
        return True, True


Weight = Array | QuantizedWeight
WeightLike = ArrayLike | QuantizedWeight


def shape_of(weight: Any) -> Shape:
    """`(*stack, N, K)`, whatever the type."""
    if isinstance(weight, QuantizedWeight) and weight.is_transposed:
        return (*weight.shape[:-2], weight.shape[-1], weight.shape[-2])
    return weight.shape


def splits(weight: Any) -> tuple[bool, bool]:
    return weight.splits if isinstance(weight, QuantizedWeight) else (True, True)


def signature(weights: Sequence[Any], stack: str, n: str, k: str) -> str:
    """The entries of `weights` in an op's signature. An axis that is `_` is not split."""
    each = (w.axes(n, k) if isinstance(w, QuantizedWeight) else [n + k] for w in weights)
    return ", ".join(f"{stack}{term}!" for terms in each for term in terms)


def unwrapped(value: Any) -> Any:
    """The quantised weight in a box such as `nnx.Param`. Any other value comes back as it is."""
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, QuantizedWeight))
    is_box = not isinstance(value, tuple | list | dict) and len(leaves) == 1
    return leaves[0] if is_box and isinstance(leaves[0], QuantizedWeight) else value


def checked_weight(check: Check, name: str, value: Any, **of_floats: Any) -> Weight:
    weight = unwrapped(value)
    if isinstance(weight, QuantizedWeight):
        return weight.checked(check, name)
    return check.floats(name, weight, **of_floats)


def fp4_scales_shape(check: Check, name: str, packed: Array, block: int) -> Shape:
    """The shape of one scale for each `block` codes, which `packed` holds two to a byte."""
    blocks, rest = divmod(2 * packed.shape[-1], block)
    needs = f"have {block // 2} bytes for each block"
    check.that(rest == 0, f"{name}.packed", needs, f"shape {packed.shape}")
    return (*packed.shape[:-1], blocks)


def stack_spec(check: Check, shape: Shape, stack: Any) -> tuple[Any, ...]:
    """The entries of a `PartitionSpec` for the axes before a matrix's."""
    check.that(stack is None or len(shape) > 2, "stack", "be None for one matrix", repr(stack))
    return (stack, *[None] * len(shape))[: max(len(shape) - 2, 0)]


def spec_beside(x: Any, spec: Iterable[Any]) -> PartitionSpec:
    """`spec` for an array that broadcasts to the one which it is for."""
    shape = np.shape(x)
    return PartitionSpec(*(None if n == 1 else s for n, s in zip(shape, spec, strict=False)))


def are_equal(arrays: Sequence[Any]) -> bool:
    """Whether they are known to be equal, which traced ones are only if they are one array."""
    return all(
        x is arrays[0]
        or (
            not any(isinstance(y, jax.core.Tracer) for y in (x, arrays[0]))
            and np.array_equal(x, arrays[0])
        )
        for x in arrays
    )


def check_shared(check: Check, what: str, values: Sequence[Any]) -> None:
    distinct = list(dict.fromkeys(values))
    check.that(len(distinct) == 1, "weights", f"have one {what}", " and ".join(map(str, distinct)))
