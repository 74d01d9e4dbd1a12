"""Unpacking MXFP4 weights into bf16, which holds every one of them exactly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.gemm.config import Storage
from pallas_ops.gemm.formats import base, nvfp4
from pallas_ops.gemm.formats.base import Packed, Strip, Tiling, Window
from pallas_ops.mosaic import registers, threads
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.quant.api import MXFP4Array
from pallas_ops.references.mxfp4 import BLOCK

_PER_WORD = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MXFP4(Packed):
    """The array has the words of the codes, with a row for each column, and the table the scales.

    The scales are not staged, since a copy could not take rows such as gpt-oss's, of 90 bytes.
    """

    kernel_name = "mxfp4_matmul"

    @classmethod
    def of(cls, weight: MXFP4Array, dtype: Any) -> Self:
        return cls([base.as_words(weight.packed)], [weight.scales], dtype)

    @staticmethod
    def refuses(weight: MXFP4Array, dtype: Any) -> str | None:
        return "f16 lacks the range of MXFP4's scales" if dtype == jnp.float16 else None

    @property
    def storage(self) -> Storage:
        return Storage(bits=5, least_k=128, most_k=1024)

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        return [(self.arrays[0], base.skewed_window(tiling, row, column, _PER_WORD))]

    def fragments(self, tiling: Tiling, strip: Strip) -> Iterator[list[Register]]:
        """The four threads of a column all load a block's words, and each takes one byte."""
        shift, index = (registers.thread_index() & 3) * 8, lax.div(strip.row, _PER_WORD)
        firsts = range(0, tiling.consumer_k, BLOCK)
        for k, scales in zip(firsts, [self._scales(strip, k) for k in firsts], strict=True):
            words = base.load_by_column(strip.stage[0], strip, index, k // _PER_WORD, 4)
            for word in 0, 2:
                yield [
                    self._values(words[4 * s + word + h] >> shift, scales[s])
                    for s in (0, 1)
                    for h in (0, 1)
                ]

    def _scales(self, strip: Strip, k: int) -> list[Register]:
        """Returns a pair for each of the thread's columns, `k` rows into the strip."""
        table, column = self.tables[0], strip.first_column + base.own_column(strip)
        block = jnp.minimum(lax.div(strip.first_k + strip.row + k, BLOCK), table.shape[1] - 1)
        columns = (jnp.minimum(column + 8 * s, table.shape[0] - 1) for s in (0, 1))
        exponents = (threads.read(table, [own, block]) for own in columns)
        # The first bit of the fraction makes 2**-127 of the exponent 0, and NaN of 255.
        return [(e << 7 | (e + 1 & 254 == 0).astype(jnp.int32) << 6) * 0x10001 for e in exponents]

    def _values(self, byte: Register, scales: Register) -> Register:
        tiny = nvfp4.laid_into_bf16(byte & 0xF | byte << 12 & 0xF0000)
        shortfall = registers.constant(nvfp4.BF16_SHORTFALL, self.dtype)
        codes = registers.multiply_add(tiny, shortfall, None, self.dtype)
        return registers.multiply_add(scales, codes, None, self.dtype)
