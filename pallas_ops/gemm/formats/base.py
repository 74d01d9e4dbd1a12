"""What a GEMM's mainloop asks of a weight's format."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import FEW_TOKENS, STRIP, VERY_FEW_TOKENS, Storage
from pallas_ops.mosaic import registers
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register

LEAST_COPY = 4
"""A copy takes rows in multiples of this many 32-bit words."""

RUN = 128
"""A format reorders or quantises this many columns of a token together."""

type Window = Sequence[Any]
"""A `pl.Slice` or an index for each axis of an array."""


STATIC = {"static": True}


class Tiling(Protocol):
    """A stage has `tile_k` rows of `block_strips` strips, and a consumer takes `consumer_k`."""

    @property
    def tile_k(self) -> int: ...

    @property
    def consumer_k(self) -> int: ...

    @property
    def block_strips(self) -> int: ...


class Tokens(NamedTuple):
    """The activations as a format wants them. In FP8 they have `scales`, `[chunks, tokens]`."""

    values: Ref
    scales: Ref | None = None


class TokenWords(NamedTuple):
    """A thread's 8 of a `RUN` of a token's columns, as a format wants them.

    Attributes:
      words: Lists of adjacent words, each after the index of its first among the run's.
      scale: That of the run, in FP8.
    """

    words: Sequence[tuple[Register, Sequence[Register]]]
    scale: Register | None = None


class Strip(NamedTuple):
    """One consumer's part of a stage.

    Attributes:
      stage: The shared memory that holds each of the format's windows.
      first_k, first_column: Where the stage begins in the weight.
      row, number: Where the part begins in the stage, in rows and in strips.
      looked_up: What the format's `look_up` gave for it.
    """

    stage: Sequence[Ref]
    first_k: Array | int
    first_column: Array
    row: Array | int
    number: Array
    looked_up: Any = None


@dataclass(frozen=True)
class Format(ABC):
    """A `[K, N]` weight as a kernel reads it, or a stack of them. There its arrays are refs.

    Attributes:
      arrays: These pass through shared memory, a stage at a time.
      tables: These are small, and each thread reads what it needs from global memory.
      dtype: That of the activations.
    """

    arrays: Sequence[Ref]
    tables: Sequence[Ref]
    dtype: Any = field(metadata=STATIC)

    kernel_name: ClassVar[str] = "linear"
    token_bytes: ClassVar[int] = 2

    @classmethod
    @abstractmethod
    def of(cls, weight: Any, dtype: Any) -> Self: ...

    @staticmethod
    def refuses(weight: Any, dtype: Any) -> str | None:
        return None

    @staticmethod
    def can_share(weights: Sequence[Any], is_joined: bool) -> bool:
        """Whether one launch can take these weights, or the gate and the up of a joined one."""
        return True

    @staticmethod
    def tokens(x: Array, weight: Any) -> Tokens:
        """Returns a matrix of tokens with its columns in the order and the type of the operands."""
        return Tokens(x)

    @staticmethod
    def most_raw_tokens(weight: Any, has_norm: bool) -> int:
        """Up to this many, a producer's threads norm and `pack` tokens faster than a launch."""
        return FEW_TOKENS * has_norm

    def pack(self, values: Sequence[Register], piece: Register) -> TokenWords:
        """Does what `tokens` does, for the `piece`th 8 values of a run that 16 lanes share."""
        pairs = (registers.pair_of(*x, dtype=self.dtype) for x in itertools.batched(values, 2))
        return TokenWords([(4 * piece, list(pairs))])

    def in_order(self) -> Self:
        """Returns the form whose `column_of` changes nothing."""
        return self

    @property
    @abstractmethod
    def storage(self) -> Storage: ...

    @property
    def columns(self) -> int:
        return self.arrays[0].shape[-2]

    @property
    def windows_overlap(self) -> bool:
        """Whether the next stage reads some of the same bytes, which L2 should keep."""
        return False

    @abstractmethod
    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        """Returns the copies that fill the stage which starts at `row` and `column`."""

    def smem(self, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
        """Returns a window's scratch type by one name or two: to copy to, and to read."""
        return [plgpu.SMEM(shape, dtype)]

    def look_up(self, tiling: Tiling, strip: Strip) -> Any:
        """Reads from the tables what a strip will need, even one that lies past the end of K."""
        return None

    @abstractmethod
    def operands(self, tiling: Tiling, strip: Strip) -> Iterator[Array | Ref]:
        """Yields the strip's transposed `[STRIP, STRIP]` chunks, in registers or shared memory."""

    def column_of(self, row: Array) -> Array:
        """Returns the column of a strip that is in `row` of its operands."""
        return row

    def scale(self, by_column: Callable[[Ref], Array]) -> Array | float:
        """Returns the epilogue's factor. `by_column` reads a table of 1 or N values."""
        return 1.0


@dataclass(frozen=True)
class Packed(Format):
    """A format whose threads dequantise its codes into their registers."""

    @staticmethod
    def most_raw_tokens(weight: Any, has_norm: bool) -> int:
        return VERY_FEW_TOKENS * has_norm

    @abstractmethod
    def fragments(self, tiling: Tiling, strip: Strip) -> Iterator[Sequence[Register]]:
        """Yields the strip's rows 16 at a time, as `registers.as_operand` takes them."""

    def operands(self, tiling: Tiling, strip: Strip) -> Iterator[Array]:
        for chunk in itertools.batched(self.fragments(tiling, strip), STRIP // 16):
            yield registers.as_operand(chunk, self.dtype)


def own_column(strip: Strip) -> Register:
    """Returns the thread's first column of a stage. Its other one is 8 further on."""
    thread = registers.thread_index()
    return strip.number * STRIP + (thread >> 5) * 16 + (thread >> 2 & 7)


def load_by_column(
    ref: Ref, strip: Strip, index: Array, offset: int, count: int = 1
) -> list[Register]:
    """Loads `count` words for each of the thread's columns, from a stage with a row for each."""
    width = ref.shape[-1]
    offsets = [offset, offset + 8 * width]
    return registers.load(ref, own_column(strip) * width + index, offsets, count)


def padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % multiple)])


def as_words(x: Array) -> Array:
    """Returns rows of bytes as rows of words that a copy can take."""
    whole = padded(lax.bitcast_convert_type(x, jnp.uint8), 4 * LEAST_COPY)
    return lax.bitcast_convert_type(whole.reshape(*x.shape[:-1], -1, 4), jnp.int32)
