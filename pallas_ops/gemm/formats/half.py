"""A bf16 or f16 weight, which the tensor cores read straight from shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, Storage
from pallas_ops.gemm.formats.base import Format, Strip, Tiling, Window, padded
from pallas_ops.mosaic import tma
from pallas_ops.mosaic.gather import PIECE
from pallas_ops.mosaic.refs import Ref

TILE = 8, tma.ATOM
"""One copy can fill a whole stage if it moves whole tiles of this shape."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Half(Format):
    """The array has a row for each column. A stage is copied a chunk at a time, from any row."""

    @classmethod
    def of(cls, weight: Any, dtype: Any) -> Self:
        return cls([padded(weight, PIECE)], [], dtype)

    @property
    def storage(self) -> Storage:
        return Storage(bits=16)

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        columns, firsts = pl.ds(column, tiling.block_strips * STRIP), range(0, tiling.tile_k, STRIP)
        return [(self.arrays[0], (columns, pl.ds(row + first, STRIP))) for first in firsts]

    def smem(self, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
        return tma.with_tma_view(tma.swizzled_smem(shape, dtype))

    def operands(self, tiling: Tiling, strip: Strip) -> Iterator[Ref]:
        return (chunk.at[pl.ds(strip.number * STRIP, STRIP)] for chunk in strip.stage)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TiledHalf(Half):
    """The array is made of whole `TILE`s."""

    @classmethod
    def of(cls, weight: Any, dtype: Any) -> Self:
        padding = [(0, -size % n) for size, n in zip(weight.shape[-2:], TILE, strict=True)]
        return cls([jnp.pad(weight, [(0, 0)] * (weight.ndim - 2) + padding)], [], dtype)

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        columns, rows = pl.ds(column, tiling.block_strips * STRIP), pl.ds(row, tiling.tile_k)
        return [(self.arrays[0], (columns, rows))]

    def smem(self, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
        return [tma.swizzled_smem(shape, dtype)]

    def operands(self, tiling: Tiling, strip: Strip) -> Iterator[Ref]:
        columns = pl.ds(strip.number * STRIP, STRIP)
        for first in range(0, tiling.consumer_k, STRIP):
            yield strip.stage[0].at[columns, pl.ds(strip.row + first, STRIP)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transposed(TiledHalf):
    """The array is `[K, N]`, as a backward pass meets a weight. It is a type of weight too."""

    @classmethod
    def of(cls, weight: Any, dtype: Any) -> Self:
        return super().of(weight.arrays[0], dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.arrays[0].shape
        return *stack, columns, rows

    @property
    def columns(self) -> int:
        return self.arrays[0].shape[-1]

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        return [(ref, window[::-1]) for ref, window in super().windows(tiling, row, column)]

    def operands(self, tiling: Tiling, strip: Strip) -> Iterator[Ref]:
        columns = pl.ds(strip.number * STRIP, STRIP)
        for first in range(0, tiling.consumer_k, STRIP):
            yield strip.stage[0].at[pl.ds(strip.row + first, STRIP), columns].transpose((1, 0))
