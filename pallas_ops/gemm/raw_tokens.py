"""A few tokens that a GEMM's producer loads with its threads, where a copy could change nothing.

On their way to a stage they take an RMSNorm's weight, and the order and type that the format wants.
The epilogue divides each token's sums by its root mean square. That saves the launches before it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STRIP, VERY_FEW_TOKENS, Config
from pallas_ops.gemm.formats.base import RUN, STATIC, Format, Packed, Tiling, Tokens
from pallas_ops.mosaic import gather, sm90, threads
from pallas_ops.mosaic.gather import PIECE
from pallas_ops.mosaic.launch import ceil_div, split_index
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import THREADS, Register, thread_index

_LANES = RUN // PIECE
_TEAMS = THREADS // _LANES  # Each takes a run of a token at a time.
_AT_ONCE = 4  # Loads in flight for a thread.
_SECTOR, _PREFETCHED = 16, 8192  # Columns.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RawTokens:
    """`values` is `[M, K]`, and `norm` has no `offset` added yet."""

    values: Ref
    norm: Ref | None
    eps: float = field(metadata=STATIC)
    offset: float = field(metadata=STATIC)

    @property
    def rows(self) -> int:
        """The teams take this many tokens in turn, so that each keeps meeting the same ones."""
        return pl.next_power_of_2(self.values.shape[0])

    def staged(self, format: Format) -> Tokens:
        """Returns the types that TMA would find in global memory."""
        m, k = self.values.shape
        if format.token_bytes == 2:
            return Tokens(jax.ShapeDtypeStruct((m, k), self.values.dtype))
        runs = pl.cdiv(k, RUN)
        scales = jax.ShapeDtypeStruct((runs, m), jnp.float32)
        return Tokens(jax.ShapeDtypeStruct((m, runs * STRIP), jnp.int16), scales)


class Squares(NamedTuple):
    """Shared memory with each token's sum of squares, in a part for each team that met it."""

    parts: Ref
    are_known: Barrier

    @classmethod
    def scratch(cls, x: RawTokens, config: Config) -> Self:
        shape = max(_TEAMS // x.rows, 1), config.tile_m
        return cls(plgpu.SMEM(shape, jnp.float32), plgpu.Barrier())

    def inverse_rms(self, width: int, eps: float) -> Array:
        """Returns each token's factor, laid out as an accumulator."""
        plgpu.barrier_wait(self.are_known)
        parts = (sm90.load_per_column(self.parts.at[i]) for i in range(self.parts.shape[0]))
        return lax.rsqrt(threads.total(parts) * (1 / width) + eps)


class _Piece(NamedTuple):
    """A thread's values from one `run` of a stage, which are zeros where `x` has none."""

    token: Register
    run: Register
    is_staged: Register
    values: list[Register]
    weights: list[Register] | None


@dataclass(frozen=True)
class TokenLoader:
    """The producer's threads. Its methods carry their sums of squares, one for each token met."""

    x: RawTokens
    format: Format
    tiling: Tiling

    def no_squares(self) -> list[Register]:
        return [threads.each(0.0)] * pl.cdiv(self.x.rows, _TEAMS)

    def prefetch(self) -> None:
        """Each stage waits for its own loads, which shows with as many stages as halves take."""
        (m, k), norm = self.x.values.shape, self.x.norm
        if norm is None or isinstance(self.format, Packed):
            return
        for first in range(0, min(k, _PREFETCHED), THREADS * _SECTOR):
            column = jnp.minimum(first + thread_index() * _SECTOR, k - 1)
            threads.prefetch(norm, [column])
            for token in range(m if m <= VERY_FEW_TOKENS else 0):
                threads.prefetch(self.x.values, [token, column])

    def load(self, first_k: Array, stage: Tokens | None, squares: list[Register]) -> list[Register]:
        """Fills the stage that starts at `first_k`. With none, it only adds to the squares."""
        squares = list(squares)
        for i, piece in enumerate(self._pieces(first_k)):
            values = piece.values
            if piece.weights is not None:
                squares[i % len(squares)] += threads.total(x * x for x in values)
                weights = (w + self.x.offset if self.x.offset else w for w in piece.weights)
                values = list(map(jnp.multiply, values, weights))
            if stage is not None:
                self._store(stage, piece, values)
        return squares

    def gather(
        self, first_k: Array, stage: Tokens, tokens: Array, row_of: Callable[[Register], Register]
    ) -> None:
        """Fills a stage's first `tokens` from any rows, in only as many passes as they need."""
        assert self.x.norm is None

        @pl.loop(0, ceil_div(tokens * self._runs, _TEAMS))
        def _(i: Array) -> None:
            token, run = split_index(i * _TEAMS + (thread_index() >> 4), self._runs)
            piece = self._read(first_k, row_of(token), token, run, token < tokens)
            self._store(stage, piece, piece.values)

    def publish(self, squares: Sequence[Register], target: Squares) -> None:
        for i, own in enumerate(squares):
            part, token = split_index(i * _TEAMS + (thread_index() >> 4), self.x.rows)
            is_first = (thread_index() & _LANES - 1 == 0) & (token < self.x.values.shape[0])
            total = threads.across_lanes(jnp.add, own, 1, _LANES)
            threads.write(target.parts, [part, token], total, is_first)
        plgpu.barrier_arrive(target.are_known)

    @property
    def _per_k(self) -> int:
        """A step along K, which counts FP8 in pairs, is this many columns."""
        return 2 // self.format.token_bytes

    @property
    def _runs(self) -> int:
        """A token has this many in a stage."""
        assert self.tiling.tile_k * self._per_k % RUN == 0
        return self.tiling.tile_k * self._per_k // RUN

    def _pieces(self, first_k: Array) -> Iterator[_Piece]:
        m, runs = self.x.values.shape[0], self._runs

        def read(first: int) -> _Piece:
            run, token = split_index(first + (thread_index() >> 4), self.x.rows)
            is_staged = (token < m) & (run < runs)
            return self._read(first_k, jnp.minimum(token, m - 1), token, run, is_staged)

        for firsts in itertools.batched(range(0, self.x.rows * runs, _TEAMS), _AT_ONCE):
            yield from list(map(read, firsts))

    def _read(
        self, first_k: Array, row: Register, token: Register, run: Register, is_staged: Register
    ) -> _Piece:
        k, in_run = self.x.values.shape[1], (thread_index() & _LANES - 1) * PIECE
        column = first_k * self._per_k + run * RUN + in_run
        place, is_real = jnp.minimum(column, k - PIECE), is_staged & (column < k)
        values = threads.read_run(self.x.values, [row, place], PIECE)
        weights = None if self.x.norm is None else threads.read_run(self.x.norm, [place], PIECE)
        return _Piece(token, run, is_staged, [jnp.where(is_real, x, 0) for x in values], weights)

    def _store(self, stage: Tokens, piece: _Piece, values: Sequence[Register]) -> None:
        lane, each = thread_index() & _LANES - 1, RUN * self.format.token_bytes // 4
        packed = self.format.pack(values, lane)
        for first, words in packed.words:
            word = piece.run * each + first
            gather.store_words(stage.values, piece.token, word, words, piece.is_staged)
        if packed.scale is not None:
            place = piece.run, piece.token
            threads.write(stage.scales, place, packed.scale, piece.is_staged & (lane == 0))
