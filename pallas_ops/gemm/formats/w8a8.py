"""FP8 weights times FP8 tokens, which Hopper's tensor cores read straight from shared memory.

Both travel as pairs in 16 bits, so they are tiled and copied as halves of half the depth would be.
A chunk is then 128 codes, which have one scale.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, Storage
from pallas_ops.gemm.formats.base import STATIC, Strip, Tiling, Tokens, TokenWords, padded
from pallas_ops.gemm.formats.half import TiledHalf
from pallas_ops.mosaic import fp8, threads, tma
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.quant.api import FP8Weight
from pallas_ops.quant.fp8 import can_norm_to_fp8, quantize_fp8, rms_norm_to_fp8
from pallas_ops.references import fp8 as references
from pallas_ops.references.quant import FP8_BLOCK
from pallas_ops.runtime import Padding, gpu


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class W8A8(TiledHalf):
    """The array has the pairs, and the table the scales. The mainloop applies those of blocks."""

    block: references.Block = field(default=None, metadata=STATIC)

    kernel_name = "w8a8_matmul"
    token_bytes = 1

    @classmethod
    def of(cls, weight: FP8Weight, dtype: Any) -> Self:
        scales = weight.scales if weight.block else weight.scales[..., 0]
        return cls(
            TiledHalf.of(in_pairs(weight.codes), dtype).arrays, [scales], dtype, weight.block
        )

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
            return _by_blocks(x)
        codes, scales = references.quantize_input(x, weight.input_scale, block=None)
        shape = pl.cdiv(x.shape[1], FP8_BLOCK), len(x)
        return Tokens(in_pairs(codes), jnp.broadcast_to(scales.T, shape))

    @staticmethod
    def most_raw_tokens(weight: FP8Weight, has_norm: bool) -> int:
        """A norm's factor is known too late for the rounding to follow it."""
        return 2 if weight.block and weight.input_scale is None and not has_norm else 0

    def pack(self, values: Sequence[Register], piece: Register) -> TokenWords:
        words, scale = fp8.quantize_among_lanes(values)
        return TokenWords([(2 * piece, words)], scale)

    @staticmethod
    def normed_tokens(x: Array, weight: FP8Weight, norm: Array, **options: float) -> Tokens | None:
        """Does an RMSNorm and `tokens` in one launch, or returns None if that cannot."""
        if not weight.block or weight.input_scale is not None or not can_norm_to_fp8(x):
            return None
        return Tokens(*rms_norm_to_fp8(x, norm, **options))

    @property
    def storage(self) -> Storage:
        return Storage(bits=16, most_k=256, promotes=True)

    def smem(self, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
        """In the second name, a stage's slots are one matrix."""
        stages, slots, columns, depth = shape
        joined = stages, slots * columns, depth
        return tma.with_fp8_view(tma.swizzled_smem(shape, dtype), shapes=[joined])

    def look_up(self, tiling: Tiling, strip: Strip) -> Register:
        """Lane `i` gets the weight's scale for the `i`th chunk from the strip's first on."""
        if self.block is None:
            return threads.each(1.0)
        table, down = self.tables[0], strip.first_column + strip.number * STRIP
        chunk = lax.div(strip.first_k + strip.row, STRIP) + threads.lane_index()
        place = lax.div(down, self.block[0]), chunk
        return threads.read(
            table, [jnp.minimum(i, n - 1) for i, n in zip(place, table.shape, strict=True)]
        )

    def operands(self, tiling: Tiling, strip: Strip) -> Iterator[Ref]:
        columns, each = pl.ds(strip.number * STRIP, STRIP), 1 if gpu.is_simulated.value else 2
        for first in range(0, tiling.consumer_k, STRIP):
            yield strip.stage[0].at[columns, pl.ds((strip.row + first) * each, STRIP * each)]

    def scale(self, by_column: Callable[[Ref], Array]) -> Array | float:
        return 1.0 if self.block else by_column(self.tables[0])


@jax.jit  # All calls then have the very same kernel, so XLA merges those on the same tokens.
def _by_blocks(x: Array) -> Tokens:
    no_padding = Padding(None, (None, None))
    codes, scales = quantize_fp8(padded(x, FP8_BLOCK), transpose_scales=True, padding=no_padding)
    return Tokens(in_pairs(codes), scales)


def in_pairs(codes: Array) -> Array:
    whole = padded(lax.bitcast_convert_type(codes, jnp.uint8), FP8_BLOCK)
    return lax.bitcast_convert_type(whole.reshape(*codes.shape[:-1], -1, 2), jnp.int16)
