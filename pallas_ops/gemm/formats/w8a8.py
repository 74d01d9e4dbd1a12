"""FP8 weights times FP8 tokens, which Hopper's tensor cores read straight from shared memory.

Both travel as pairs in 16 bits, so they are tiled and copied as halves of half the depth would be.
A chunk is then 128 codes, which have one scale.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, Storage
from pallas_ops.gemm.formats.base import STATIC, Strip, Tiling, Tokens, padded
from pallas_ops.gemm.formats.half import TiledHalf
from pallas_ops.mosaic import tma
from pallas_ops.mosaic.refs import Ref
from pallas_ops.quant.api import FP8Weight
from pallas_ops.quant.fp8 import quantize_fp8
from pallas_ops.references import fp8 as references
from pallas_ops.references.quant import FP8_BLOCK
from pallas_ops.runtime import Padding, gpu


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class W8A8(TiledHalf):
    """The array has the pairs, and the table the scales. The mainloop applies those of blocks."""

    block: references.Block = field(default=None, metadata=STATIC)

    kernel_name = "w8a8_matmul"

    @classmethod
    def of(cls, weight: FP8Weight, dtype: Any) -> Self:
        scales = weight.scales if weight.block else weight.scales[..., 0]
        return cls(TiledHalf.of(_pairs(weight.codes), dtype).arrays, [scales], dtype, weight.block)

    @staticmethod
    def refuses(weight: FP8Weight, dtype: Any) -> str | None:
        if weight.block and (weight.block[0] % STRIP or weight.block[1] != FP8_BLOCK):
            return f"to quantise its input, the kernel takes blocks of {STRIP}n x {FP8_BLOCK}"
        return None

    @staticmethod
    def can_share(weights: Any, is_joined: bool) -> bool:
        """A strip may not straddle two blocks, and a pair may not each have an input scale."""
        if is_joined:
            return weights[0].shape[-2] % (2 * STRIP) == 0
        return len(weights) == 1 or weights[0].input_scale is None

    @staticmethod
    def tokens(x: Array, weight: FP8Weight) -> Tokens:
        if weight.block and weight.input_scale is None:
            no_padding = Padding(None, (None, None))
            codes, scales = quantize_fp8(
                padded(x, FP8_BLOCK), transpose_scales=True, padding=no_padding
            )
            return Tokens(_pairs(codes), scales)
        codes, scales = references.quantize_input(x, weight.input_scale, block=None)
        shape = pl.cdiv(x.shape[1], FP8_BLOCK), len(x)
        return Tokens(_pairs(codes), jnp.broadcast_to(scales.T, shape))

    @property
    def storage(self) -> Storage:
        return Storage(bits=16, most_k=256, most_sums=192)

    def smem(self, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
        return tma.with_fp8_view(tma.swizzled_smem(shape, dtype))

    def look_up(self, tiling: Tiling, strip: Strip) -> list[Array | float]:
        """The weight's scale for each chunk."""
        table, chunks = self.tables[0], range(tiling.consumer_k // STRIP)
        if self.block is None:
            return [jnp.float32(1) for _ in chunks]
        down = lax.div(strip.first_column + strip.number * STRIP, self.block[0])
        first, last = lax.div(strip.first_k + strip.row, STRIP), table.shape[1] - 1
        own = table.at[jnp.minimum(down, table.shape[0] - 1)]
        return [own[jnp.minimum(first + i, last)] for i in chunks]

    def operands(self, tiling: Tiling, strip: Strip) -> Iterator[Ref]:
        columns, each = pl.ds(strip.number * STRIP, STRIP), 1 if gpu.is_simulated.value else 2
        for first in range(0, tiling.consumer_k, STRIP):
            yield strip.stage[0].at[columns, pl.ds((strip.row + first) * each, STRIP * each)]

    def scale(self, by_column: Callable[[Ref], Array]) -> Array | float:
        return 1.0 if self.block else by_column(self.tables[0])


def _pairs(codes: Array) -> Array:
    whole = padded(lax.bitcast_convert_type(codes, jnp.uint8), FP8_BLOCK)
    return lax.bitcast_convert_type(whole.reshape(*codes.shape[:-1], -1, 2), jnp.int16)
