"""The grouped GEMM's epilogue for a result that a product in W8A8 reads next.

A token has a scale for each 128 columns, which are the strips of two consumers. They meet in shared
memory, and each consumer then rounds its own to FP8.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STRIP
from pallas_ops.gemm.formats.base import Tokens
from pallas_ops.gemm.formats.w8a8 import in_pairs
from pallas_ops.mosaic import fp8, indexed, registers, sm90, tma
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.references.quant import FP8_BLOCK

_CONSUMERS = FP8_BLOCK // STRIP


def result_types(rows: int, width: int) -> list[jax.ShapeDtypeStruct]:
    """The bits of the codes, by row and strip, and the scales, by block and row."""
    codes = jax.ShapeDtypeStruct((rows, width // STRIP, STRIP), jnp.int8)
    return [codes, jax.ShapeDtypeStruct((width // FP8_BLOCK * rows,), jnp.float32)]


def as_tokens(codes: Array, scales: Array) -> Tokens:
    return Tokens(in_pairs(codes.reshape(len(codes), -1)), scales.reshape(-1, len(codes)))


class FP8Epilogue(NamedTuple):
    """`staged` is `[consumers, tokens, STRIP]`, with a name to store to and last one to load."""

    staged: Sequence[Ref]
    both_are_here: Barrier

    @classmethod
    def scratch(cls, tile_m: int) -> Self:
        staged = tma.swizzled_smem((_CONSUMERS, tile_m + -tile_m % STRIP, STRIP), jnp.bfloat16)
        return cls(tma.with_tma_view(staged), plgpu.Barrier(num_arrivals=_CONSUMERS))

    def store(
        self,
        results: Sequence[Ref],
        row_of: Callable[[Array], Array],
        column: Array,
        result: Array,
        consumer: Array,
    ) -> None:
        """Rounds a `[STRIP, tokens]` result. `row_of` gives each token's row, or -1 for none."""
        (codes, scales), (rows, strips, _) = results, results[0].shape
        strip, height = lax.div(column, STRIP), result.shape[1]

        def load(owner: Array, first: int) -> Array:
            tile = self.staged[-1].at[owner, pl.ds(first, STRIP)]
            return plgpu.load(tile, layout=sm90.MATRIX).astype(jnp.float32)

        self._meet()  # The other consumer may still be reading the last tile.
        registers.store_transposed(self.staged[0].at[consumer, :height], result, lambda i: i, False)
        self._meet()
        for first in range(0, height, STRIP):
            own, row = load(consumer, first), row_of(first + sm90.row_index())
            scale = fp8.scale_for(jnp.maximum(abs(own), abs(load(1 - consumer, first))).max(1))
            rounded = (own * sm90.spread(1 / scale, own)).astype(jnp.float8_e4m3fn)
            place = jnp.where((row >= 0) & (strip < strips), row * strips + strip, -1)
            indexed.store_rows(codes, place, lax.bitcast_convert_type(rounded, jnp.int8))
            of_scale = lax.div(strip, _CONSUMERS) * rows + row
            indexed.store_rows(
                scales, jnp.where((place >= 0) & (consumer == 0), of_scale, -1), scale
            )

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.both_are_here)
        plgpu.barrier_wait(self.both_are_here)
