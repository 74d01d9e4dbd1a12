"""A case: one real use of an op, for any number of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_ops.check import compare

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2

_PERIOD = 1_000_003  # Larger arrays repeat their values. It is prime, so their rows still differ.


@dataclass(frozen=True)
class Random:
    """An array yet to be drawn. `sample(rng, size)` gives its values."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    sample: Callable[[np.random.Generator, int], np.ndarray]
    is_updated: bool = False

    def draw(self, rng: np.random.Generator, resize: Callable[..., Any] = np.resize) -> Any:
        values = self.sample(rng, min(math.prod(self.shape), _PERIOD))
        return resize(values.astype(self.dtype), self.shape)


def normal(*shape: int, dtype: DTypeLike = BF16, mean: float = 0.0, std: float = 1.0) -> Random:
    return Random(shape, dtype, lambda rng, size: rng.normal(mean, std, size))


def integers(*shape: int, low: int = 0, high: int) -> Random:
    return Random(shape, jnp.int32, lambda rng, size: rng.integers(low, high, size))


def distinct(*shape: int, low: int = 0, high: int) -> Random:
    return Random(shape, jnp.int32, lambda rng, size: low + rng.permutation(high - low)[:size])


def offsets(sequences: int, tokens: int) -> Random:
    """`cu_seqlens` for random lengths, which may be 0. A fifth of the rows is padding."""
    real = tokens - tokens // 5

    def sample(rng: np.random.Generator, size: int) -> np.ndarray:
        return np.array([0, *np.sort(rng.integers(0, real + 1, size - 2)), real])

    return Random((sequences + 1,), jnp.int32, sample)


def most_of(rows: int) -> Random:
    """A `num_rows` that leaves some padding."""
    return Random((), jnp.int32, lambda rng, size: np.array(rows * 2 // 3))


def updated(array: Random) -> Random:
    """An argument that the op updates in place. These come back, in order, as its last results."""
    return replace(array, is_updated=True)


Inputs = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """`arguments(rows)` gives the keyword arguments of `op`, with a `Random` for each array.

    Attributes:
      kernel: The kind of kernel that the op has.
      has_ties: Whether rounding can tip a whole row, as it does a draw that lies on a boundary.
      rounds_weights: Whether the kernel rounds weights that it computes to half, as a softmax's.
      is_recurrent: Whether it also rounds a state, its last result, each time that it reads it.
    """

    op: Callable[..., Any]
    label: str
    arguments: Callable[[int], dict[str, Any]]
    kernel: str = "pallas"
    has_ties: bool = False
    rounds_weights: bool = False
    is_recurrent: bool = False

    def __str__(self) -> str:
        return f"{self.op.__name__} {self.label}".strip()

    @property
    def in_place(self) -> list[str]:
        return [name for name, x in self._arrays(1).items() if getattr(x, "is_updated", False)]

    @property
    def options(self) -> dict[str, Any]:
        return {name: x for name, x in self.arguments(1).items() if not _is_random(x)}

    def error(self, got: Any, want: Any) -> float:
        """How far a kernel's results are from the reference's, as a fraction of the tolerance."""
        if self.is_recurrent:
            return compare.error_of_recurrence(got, want)
        if self.rounds_weights:
            return compare.error_of_averages(got, want)
        return (compare.error_but_for_ties if self.has_ties else compare.error)(got, want)

    def types(self, rows: int, sharding: Any = None) -> Inputs:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), self._arrays(rows)
        )

    def draw(self, rows: int, seed: int = 0, resize: Callable[..., Any] = np.resize) -> Inputs:
        """With `jnp.resize`, large arrays are filled on the device."""
        rng = np.random.default_rng(seed)
        return jax.tree.map(lambda x: x.draw(rng, resize), self._arrays(rows))

    def function(self, implementation: str | None) -> Callable[[Inputs], Any]:
        """The op as a function of what `draw` returns."""
        return lambda inputs: self.op(**inputs, **self.options, implementation=implementation)

    def _arrays(self, rows: int) -> Inputs:
        return {name: x for name, x in self.arguments(rows).items() if _is_random(x)}


def _is_random(argument: Any) -> bool:
    return any(isinstance(leaf, Random) for leaf in jax.tree.leaves(argument))
