"""Unpacking NVFP4 weights, on GPUs that have no instruction for it.

A thread reads 32 codes in a row, and the pairs that come cheapest are four apart in a word. That is
not the order of a `wgmma`, so the activations are reordered to match, in a pass of their own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, Storage
from pallas_ops.gemm.formats import base
from pallas_ops.gemm.formats.base import LEAST_COPY, Packed, Strip, Tiling, Window
from pallas_ops.mosaic import registers
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register, twice
from pallas_ops.quant.api import NVFP4Array
from pallas_ops.references.nvfp4 import BLOCK

BF16_SHORTFALL = 2.0**126
"""An E2M1 code's bits, laid into a bf16, are its value over this."""

_RUN = 128  # The codes of a row that four threads read at a time.
_PER_WORD, _PER_SCALE_WORD = 8, 4 * BLOCK


def laid_into_bf16(codes: Register, shift: int = 0) -> Register:
    """Takes a pair with nothing but a code in each half, `shift` bits up.

    One product makes a copy for the sign and one for the rest, as they do not overlap.
    """
    return codes * (2**12 + 2**6 >> shift) & _int32(0x81C081C0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NVFP4(Packed):
    """`arrays` are the words of the codes and of the scales, and the table has the global scale.

    A code's bits, laid into a float, are its value over 2**126 in bf16 and over 2**14 in f16. Its
    scale makes up for as much of that as it can without overflowing, and the epilogue for the rest.
    """

    kernel_name = "nvfp4_matmul"

    @classmethod
    def of(cls, weight: NVFP4Array, dtype: Any) -> Self:
        divisors = weight.global_scale.reshape(*weight.shape[:-2], -1)
        return cls([base.as_words(weight.packed), base.as_words(weight.scales)], [divisors], dtype)

    @staticmethod
    def reordered(x: Array, weight: NVFP4Array) -> Array:
        runs = base.padded(x, _RUN).reshape(len(x), -1, 4, 4, 2, 4)
        return runs.transpose(0, 1, 3, 5, 2, 4).reshape(len(x), -1)

    @property
    def storage(self) -> Storage:
        return Storage(bits=4 + 8 / BLOCK, least_k=_RUN)

    def scale(self, by_column: Callable[[Ref], Array]) -> Array:
        return self._rest / by_column(self.tables[0])

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        columns = pl.ds(column, tiling.block_strips * STRIP)
        scale_words = max(tiling.tile_k // _PER_SCALE_WORD, LEAST_COPY)
        codes = pl.ds(lax.div(row, _PER_WORD), tiling.tile_k // _PER_WORD)
        scales = pl.ds(lax.div(row, _PER_SCALE_WORD) & -LEAST_COPY, scale_words)
        return [(self.arrays[0], (columns, codes)), (self.arrays[1], (columns, scales))]

    def fragments(self, tiling: Tiling, strip: Strip) -> Iterator[list[Register]]:
        q, (codes, scale_stage) = registers.thread_index() & 3, strip.stage
        skipped = lax.div(strip.first_k, _PER_SCALE_WORD) & LEAST_COPY - 1
        scale_index = skipped + lax.div(strip.row, _PER_SCALE_WORD) + (q >> 1)
        index = lax.div(strip.row, _PER_WORD) + 4 * q
        for k in range(0, tiling.consumer_k, _RUN):
            words = base.load_by_column(codes, strip, index, k // _PER_WORD, 4)
            scale_words = base.load_by_column(scale_stage, strip, scale_index, k // _PER_SCALE_WORD)
            scales = [self._scales(word >> (q & 1) * 16) for word in scale_words]
            for word, half in np.ndindex(4, 2):
                yield [
                    self._times(
                        self._codes(words[4 * s + word], 2 * half + h), twice(scales[s], word // 2)
                    )
                    for s, h in np.ndindex(2, 2)
                ]

    @property
    def _rest(self) -> float:
        return 2.0**8 if self.dtype == jnp.bfloat16 else 2.0**7

    def _codes(self, word: Register, i: int) -> Register:
        """Returns codes `i` and `i + 4` as a pair."""
        if self.dtype == jnp.bfloat16:
            return laid_into_bf16(word >> 8 * (i // 2) & 0x000F000F << 4 * (i % 2), 4 * (i % 2))
        magnitudes = word << 9 - 4 * i if i < 3 else word >> 3
        return word << 12 - 4 * i & _int32(0x80008000) | magnitudes & 0x0E000E00

    def _scales(self, two_bytes: Register) -> Register:
        shortfall = BF16_SHORTFALL if self.dtype == jnp.bfloat16 else 2.0**14
        pair = registers.convert(two_bytes, jnp.float8_e4m3fn, self.dtype)
        return self._times(pair, registers.constant(shortfall / self._rest, self.dtype))

    def _times(self, a: Register, b: Register) -> Register:
        return registers.multiply_add(a, b, None, self.dtype)


def _int32(bits: int) -> np.int32:
    return np.uint32(bits).astype(np.int32)
