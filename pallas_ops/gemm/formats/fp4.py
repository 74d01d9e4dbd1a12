"""What NVFP4 and MXFP4 share: unpacking E2M1 codes, on GPUs that have no instruction for it.

A thread reads 32 codes in a row, and the pairs that come cheapest are four apart in a word. That is
not the order of a `wgmma`, so the activations are reordered to match.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, VERY_FEW_TOKENS
from pallas_ops.gemm.formats import base
from pallas_ops.gemm.formats.base import RUN, Packed, Strip, Tiling, Tokens, TokenWords, Window
from pallas_ops.mosaic import registers
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register

_PER_WORD = 8

type Scale = Callable[[Register, int, int], Register]
"""This scales a pair of codes, given which of the thread's columns and words they are from."""


@dataclass(frozen=True)
class FP4(Packed):
    """The first array has the words of the codes, with a row for each column."""

    @staticmethod
    def tokens(x: Array, weight: Any) -> Tokens:
        runs = base.padded(x, RUN).reshape(len(x), -1, 4, 4, 2, 4)
        return Tokens(runs.transpose(0, 1, 3, 5, 2, 4).reshape(len(x), -1))

    @staticmethod
    def most_raw_tokens(weight: Any, has_norm: bool) -> int:
        return VERY_FEW_TOKENS

    def pack(self, values: Sequence[Register], piece: Register) -> TokenWords:
        first = 16 * (piece & 3) + (piece >> 2)
        pairs = (registers.pair_of(*values[i::4], dtype=self.dtype) for i in range(4))
        return TokenWords([(first + 4 * i, [pair]) for i, pair in enumerate(pairs)])

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        words = pl.ds(lax.div(row, _PER_WORD), tiling.tile_k // _PER_WORD)
        return [(self.arrays[0], (pl.ds(column, tiling.block_strips * STRIP), words))]

    def fragments(self, tiling: Tiling, strip: Strip) -> Iterator[list[Register]]:
        index = lax.div(strip.row, _PER_WORD) + 4 * (registers.thread_index() & 3)
        for k in range(0, tiling.consumer_k, RUN):
            words = base.load_by_column(strip.stage[0], strip, index, k // _PER_WORD, 4)
            scale = self.scale_of_run(strip, k)
            for word, half in np.ndindex(4, 2):
                yield [
                    scale(self._codes(words[4 * s + word], 2 * half + h), s, word)
                    for s, h in np.ndindex(2, 2)
                ]

    @abstractmethod
    def scale_of_run(self, strip: Strip, k: int) -> Scale:
        """Returns what scales the thread's codes of the run that is `k` rows into the strip."""

    @property
    def shortfall(self) -> float:
        """A code's bits, laid into a float, are its value over this."""
        return 2.0**126 if self.dtype == jnp.bfloat16 else 2.0**14

    def times(self, a: Register, b: Register) -> Register:
        return registers.multiply_add(a, b, None, self.dtype)

    def _codes(self, word: Register, i: int) -> Register:
        """Returns codes `i` and `i + 4` as a pair.

        In bf16, the two codes of a byte have their signs moved away from the rest together.
        """
        if self.dtype == jnp.bfloat16:
            signs, rests = (word << 8, word << 2) if i < 2 else (word, word >> 6)
            both = registers.select_bits(signs, rests, 0x88008800)
            return both << 4 * (1 - i % 2) & _int32(0x81C081C0)
        magnitudes = word << 9 - 4 * i if i < 3 else word >> 3
        return word << 12 - 4 * i & _int32(0x80008000) | magnitudes & 0x0E000E00


def _int32(bits: int) -> np.int32:
    return np.uint32(bits).astype(np.int32)
