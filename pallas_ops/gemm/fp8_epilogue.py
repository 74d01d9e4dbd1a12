"""The grouped GEMM's epilogue for a result that a product in W8A8 reads next.

A token has a scale for each 128 columns, which are the strips of two consumers. They meet in shared
memory, and each consumer then rounds 64 tokens to FP8.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    """The bits of the codes, by row and block, and the scales, by block and row."""
    codes = jax.ShapeDtypeStruct((rows, width // FP8_BLOCK, FP8_BLOCK), jnp.int8)
    return [codes, jax.ShapeDtypeStruct((width // FP8_BLOCK * rows,), jnp.float32)]


def as_tokens(codes: Array, scales: Array) -> Tokens:
    return Tokens(in_pairs(codes.reshape(len(codes), -1)), scales.reshape(-1, len(codes)))


class FP8Epilogue(NamedTuple):
    """`staged` is `[consumers, tokens, STRIP]`, with a name to store to and last one to load."""

    staged: Sequence[Ref]
    is_full: Barrier
    is_free: Barrier

    @classmethod
    def scratch(cls, tile_m: int) -> Self:
        staged = tma.swizzled_smem((_CONSUMERS, tile_m + -tile_m % STRIP, STRIP), jnp.bfloat16)
        barrier = plgpu.Barrier(num_arrivals=_CONSUMERS)
        return cls(tma.with_tma_view(staged), barrier, barrier)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A consumer stores all its tiles inside this."""
        plgpu.barrier_arrive(self.is_free)
        yield
        plgpu.barrier_wait(self.is_free)

    def store(
        self,
        results: Sequence[Ref],
        row_of: Callable[[Array], Array],
        column: Array,
        result: Array,
        consumer: Array,
    ) -> None:
        """Rounds a `[STRIP, tokens]` result. `row_of` gives each token's row, or -1 for none."""
        (codes, scales), (rows, blocks) = results, results[0].shape[:2]
        block, first, height = lax.div(column, FP8_BLOCK), consumer * STRIP, result.shape[1]
        plgpu.barrier_wait(self.is_free)
        registers.store_transposed(self.staged[0].at[consumer, :height], result, lambda i: i, False)
        plgpu.barrier_arrive(self.is_full)
        plgpu.barrier_wait(self.is_full)

        @pl.when((first < height) & (block < blocks))
        def _() -> None:
            strips = (self.staged[-1].at[i, pl.ds(first, STRIP)] for i in range(_CONSUMERS))
            y = jnp.concatenate([plgpu.load(x, layout=sm90.MATRIX) for x in strips], 1)
            y, row = y.astype(jnp.float32), row_of(first + sm90.row_index())
            scale = fp8.scale_for(abs(y).max(1))
            rounded = (y * sm90.spread(1 / scale, y)).astype(jnp.float8_e4m3fn)
            bits = lax.bitcast_convert_type(rounded, jnp.int8)
            indexed.store_rows(codes, jnp.where(row >= 0, row * blocks + block, -1), bits)
            indexed.store_rows(scales, jnp.where(row >= 0, block * rows + row, -1), scale)

        plgpu.barrier_arrive(self.is_free)
