"""Unpacking NVFP4 weights, on GPUs that have no instruction for it.

A thread reads 32 codes in a row, and the pairs that come cheapest are four apart in a word. That is
not the order of a `wgmma`, so the activations are reordered to match, in a pass of their own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, Config, Problem
from pallas_ops.gemm.sm90 import gemm
from pallas_ops.mosaic import registers
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register, twice
from pallas_ops.quant.api import NVFP4Array
from pallas_ops.references.linear import finished
from pallas_ops.references.nvfp4 import BLOCK

_RUN = 128  # The codes of a row that four threads read at a time.
_PER_WORD, _PER_SCALE_WORD = 8, 4 * BLOCK
_LEAST_COPY = 4  # Words: TMA takes rows in multiples of 16 bytes.


def matmul(x: Array, weight: NVFP4Array, residual: Array | None, *, gated: bool) -> Array:
    if weight.is_by_row:
        # The epilogue divides by one scale. The largest keeps the product within the range of f16.
        largest = weight.global_scale.max()
        y = matmul(x, replace(weight, global_scale=largest), None, gated=False)
        return finished([y * (largest / weight.global_scale.ravel())], gated, residual, x.dtype)
    tokens = x.reshape(-1, x.shape[-1])
    runs = _padded(tokens, _RUN).reshape(len(tokens), -1, 4, 4, 2, 4)
    reordered = runs.transpose(0, 1, 3, 5, 2, 4).reshape(len(tokens), -1)
    words = _NVFP4([_words(weight.packed), _words(weight.scales)], x.dtype)
    bits, matrices = 4 + 8 / BLOCK, 1 + gated
    problem = Problem(
        len(tokens), reordered.shape[1], weight.shape[0] // matrices, bits, _RUN, matrices
    )
    y = gemm("nvfp4_matmul", reordered, words, problem, residual, divisor=weight.global_scale)
    return y.reshape(*x.shape[:-1], -1)


def _padded(matrix: Array, multiple: int) -> Array:
    return jnp.pad(matrix, [(0, 0), (0, -matrix.shape[1] % multiple)])


def _words(matrix: Array) -> Array:
    padded = _padded(lax.bitcast_convert_type(matrix, jnp.uint8), 4 * _LEAST_COPY)
    return lax.bitcast_convert_type(padded.reshape(len(matrix), -1, 4), jnp.int32)


@dataclass(frozen=True)
class _NVFP4:
    """`arrays` are the words of the codes and of the scales, with a row for each column.

    A code's bits, laid into a float, are its value over 2**126 in bf16 and over 2**14 in f16. Its
    scale makes up for as much of that as it can without overflowing, and the epilogue for the rest.
    """

    arrays: Sequence[Array]
    dtype: Any

    @property
    def scale(self) -> float:
        return 2.0**8 if self.dtype == jnp.bfloat16 else 2.0**7

    def windows(self, config: Config, row: Array, column: Array) -> list[list[pl.Slice]]:
        columns = pl.ds(column, config.tile_n)
        scale_words = max(config.tile_k // _PER_SCALE_WORD, _LEAST_COPY)
        return [
            [columns, pl.ds(lax.div(row, _PER_WORD), config.tile_k // _PER_WORD)],
            [columns, pl.ds(lax.div(row, _PER_SCALE_WORD) & -_LEAST_COPY, scale_words)],
        ]

    def fragments(
        self, config: Config, stage: Sequence[Ref], start: Array, row: Array, strip: Array
    ) -> Iterator[list[Register]]:
        thread = registers.thread_index()
        column, q = strip * STRIP + (thread >> 5) * 16 + (thread >> 2 & 7), thread & 3

        def load(ref: Ref, index: Register, offset: int, count: int = 1) -> list[Register]:
            """Loads from the thread's two columns."""
            width = ref.shape[-1]
            return registers.load(ref, column * width + index, [offset, offset + 8 * width], count)

        skipped = lax.div(start, _PER_SCALE_WORD) & _LEAST_COPY - 1
        scale_index = skipped + lax.div(row, _PER_SCALE_WORD) + (q >> 1)
        for first in range(0, config.consumer_k, _RUN):
            words = load(stage[0], lax.div(row, _PER_WORD) + 4 * q, first // _PER_WORD, 4)
            scale_words = load(stage[1], scale_index, first // _PER_SCALE_WORD)
            scales = [self._scales(word >> (q & 1) * 16) for word in scale_words]
            for word, half in np.ndindex(4, 2):
                yield [
                    self._times(
                        self._codes(words[4 * s + word], 2 * half + h), twice(scales[s], word // 2)
                    )
                    for s, h in np.ndindex(2, 2)
                ]

    def column_of(self, row: Array) -> Array:
        return row

    def _codes(self, word: Register, i: int) -> Register:
        """Returns codes `i` and `i + 4` as a pair."""
        if self.dtype == jnp.bfloat16:  # One product makes the two copies, as they do not overlap.
            codes = word >> 8 * (i // 2) & 0x000F000F << 4 * (i % 2)
            return codes * (2**12 + 2**6 >> 4 * (i % 2)) & _int32(0x81C081C0)
        magnitudes = word << 9 - 4 * i if i < 3 else word >> 3
        return word << 12 - 4 * i & _int32(0x80008000) | magnitudes & 0x0E000E00

    def _scales(self, two_bytes: Register) -> Register:
        shortfall = 2.0**126 if self.dtype == jnp.bfloat16 else 2.0**14
        pair = registers.convert(two_bytes, jnp.float8_e4m3fn, self.dtype)
        return self._times(pair, registers.constant(shortfall / self.scale, self.dtype))

    def _times(self, a: Register, b: Register) -> Register:
        return registers.multiply_add(a, b, None, self.dtype)


def _int32(bits: int) -> np.int32:
    return np.uint32(bits).astype(np.int32)
