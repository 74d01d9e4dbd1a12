"""Unpacking MXFP4 weights into bf16, which holds every one of them exactly."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops.gemm.config import Storage
from pallas_ops.gemm.formats import base
from pallas_ops.gemm.formats.base import RUN, Strip, Tiling
from pallas_ops.gemm.formats.fp4 import FP4, Scale
from pallas_ops.mosaic import registers, threads
from pallas_ops.mosaic.registers import Register
from pallas_ops.quant.api import MXFP4Array
from pallas_ops.references.mxfp4 import BLOCK


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MXFP4(FP4):
    """The table has the scales.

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
        return Storage(bits=4, least_k=RUN)

    def look_up(self, tiling: Tiling, strip: Strip) -> list[list[Register]]:
        """For each run, the exponents of the thread's columns. Its 32 codes are one block."""
        table, column = self.tables[0], strip.first_column + base.own_column(strip)
        columns = [jnp.minimum(column + 8 * s, table.shape[0] - 1) for s in (0, 1)]
        first = lax.div(strip.first_k + strip.row, BLOCK) + (registers.thread_index() & 3)
        blocks = (first + k // BLOCK for k in range(0, tiling.consumer_k, RUN))
        return [
            [threads.read(table, [own, jnp.minimum(block, table.shape[1] - 1)]) for own in columns]
            for block in blocks
        ]

    def scale_of_run(self, strip: Strip, k: int) -> Scale:
        # The first bit of the fraction makes 2**-127 of the exponent 0, and NaN of 255.
        exponents, factor = (
            strip.looked_up[k // RUN],
            registers.constant(self.shortfall, self.dtype),
        )
        scales = [(e << 7 | (e + 1 & 254 == 0).astype(jnp.int32) << 6) * 0x10001 for e in exponents]
        return lambda codes, s, word: self.times(scales[s], self.times(codes, factor))
