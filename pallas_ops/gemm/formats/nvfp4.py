"""Unpacking NVFP4 weights, which have an FP8 scale for each 16 codes, and a global one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import Storage
from pallas_ops.gemm.formats import base
from pallas_ops.gemm.formats.base import LEAST_COPY, RUN, Strip, Tiling, Window
from pallas_ops.gemm.formats.fp4 import FP4, Scale
from pallas_ops.mosaic import registers
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import twice
from pallas_ops.quant.api import NVFP4Array
from pallas_ops.references.nvfp4 import BLOCK

_PER_SCALE_WORD = 4 * BLOCK


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NVFP4(FP4):
    """`arrays` are the words of the codes and of the scales, and the table has the global scale.

    A code's scale makes up for as much of the `shortfall` as it can without overflowing, and the
    epilogue for the rest.
    """

    kernel_name = "nvfp4_matmul"

    @classmethod
    def of(cls, weight: NVFP4Array, dtype: Any) -> Self:
        divisors = weight.global_scale.reshape(*weight.shape[:-2], -1)
        return cls([base.as_words(weight.packed), base.as_words(weight.scales)], [divisors], dtype)

    @property
    def storage(self) -> Storage:
        return Storage(bits=4 + 8 / BLOCK, least_k=RUN)

    def scale(self, by_column: Callable[[Ref], Array]) -> Array:
        return self._rest / by_column(self.tables[0])

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        [codes], words = super().windows(tiling, row, column), tiling.tile_k // _PER_SCALE_WORD
        scales = pl.ds(lax.div(row, _PER_SCALE_WORD) & -LEAST_COPY, max(words, LEAST_COPY))
        return [codes, (self.arrays[1], (codes[1][0], scales))]

    def scale_of_run(self, strip: Strip, k: int) -> Scale:
        q = registers.thread_index() & 3
        skipped = lax.div(strip.first_k, _PER_SCALE_WORD) & LEAST_COPY - 1
        index = skipped + lax.div(strip.row, _PER_SCALE_WORD) + (q >> 1)
        words = base.load_by_column(strip.stage[1], strip, index, k // _PER_SCALE_WORD)
        pairs = (registers.convert(x >> (q & 1) * 16, jnp.float8_e4m3fn, self.dtype) for x in words)
        factor = registers.constant(self.shortfall / self._rest, self.dtype)
        scales = [self.times(pair, factor) for pair in pairs]
        return lambda codes, s, word: self.times(codes, twice(scales[s], word // 2))

    @property
    def _rest(self) -> float:
        return 2.0**8 if self.dtype == jnp.bfloat16 else 2.0**7
