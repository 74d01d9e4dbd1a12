"""A rectangle of any size, held in the registers of one warpgroup.

Mosaic GPU has no masked loads. So where the threads do not divide a row evenly, their last sweep
steps back to end on the last column. The columns that it covers again are computed and stored twice
with the same value, and counted once by `Tile.mean`. So a tile cannot be updated in place.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import streaming
from pallas_ops.mosaic.refs import Ref
from pallas_ops.runtime import compat

THREADS = 128
WARP = 32
_WIDEST_ACCESS = 16  # Bytes, for one thread.


def vector_length(x: Any) -> int:
    """How many elements of `x` a thread can move with one instruction."""
    return _WIDEST_ACCESS // x.dtype.itemsize


def is_small(x: Any) -> bool:
    """Whether `x` is too small to fill a GPU, so that latency counts for more than bandwidth."""
    return x.size <= 2**20


def _floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


@dataclass(frozen=True)
class Tile:
    """`rows` by `width` elements, with `lanes` threads along a row and `vector` columns to each.

    All but `width` are powers of two. Threads left over repeat the work of others.
    """

    rows: int
    width: int
    lanes: int
    vector: int
    is_paired: bool = False
    """Whether it can also move `[rows, width, 2]`, with each pair in one thread."""
    is_streamed: bool = False
    """Whether its rows come from an array much larger than L2. See `streaming`."""

    @classmethod
    def fit(cls, rows: int, width: int, *, vector: int, lanes: int, row_sweeps: int = 1) -> Self:
        """The nearest tile to the one asked for that fits in `rows` rows of `width` columns.

        Args:
          row_sweeps: How many rows each thread works on.
        """
        vector = math.gcd(vector, width)
        lanes = _floor_power_of_two(min(lanes, THREADS, width // vector))
        rows = _floor_power_of_two(min(rows, THREADS // lanes * row_sweeps))
        return cls(rows, width, lanes, vector)

    def resized(self, rows: int, width: int) -> Self:
        """Keeps this tile's arrangement of threads, as far as the new size allows."""
        fitted = self.fit(rows, width, vector=self.vector, lanes=self.lanes)
        return replace(self, rows=rows, width=width, lanes=fitted.lanes, vector=fitted.vector)

    @property
    def sweep(self) -> int:
        """The columns that the threads along a row cover at once."""
        return self.lanes * self.vector

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a value in registers, repeated columns included."""
        return self.rows, pl.cdiv(self.width, self.sweep) * self.sweep

    def read(self, ref: Ref) -> Array:
        """Loads `[rows, width]`, `[rows, width, 2]`, or `[width]` for every row."""
        if ref.ndim == 1:
            layout = self._layout(2).reduce(0)
            parts = [_load(ref.at[columns], layout) for columns in self._spans]
            return self._broadcast(lax.concatenate(parts, 0), self.shape, (1,))
        is_wide = not self.is_paired and self.vector * ref.dtype.itemsize in (8, 16)
        load = streaming.load if self.is_streamed and is_wide else _load
        parts = [load(ref.at[:, columns], self._layout(ref.ndim)) for columns in self._spans]
        return lax.concatenate(parts, 1)

    def prefetch(self, ref: Ref) -> None:
        """Starts the first sweep of `[rows, width]` on its way to L2, if the tile is streamed."""
        if self.is_streamed:
            streaming.prefetch(ref.at[:, : self.sweep], self._layout(2))

    def load(self, ref: Ref) -> Array:
        """Reads the tile, and widens it to f32."""
        return self.read(ref).astype(jnp.float32)

    def store(self, ref: Ref, value: Array) -> None:
        """Stores `[rows, width]` or `[rows, width, 2]`, rounded to the dtype of `ref`."""
        value, start = plgpu.layout_cast(value.astype(ref.dtype), self._layout(ref.ndim)), 0
        for columns in self._spans:
            compat.store(ref.at[:, columns], value[:, start : start + columns.size])
            start += columns.size

    def split(self, value: Array, most: int) -> Iterator[tuple[int, int, Array]]:
        """Yields up to `most` parts of `value`, each with its first column and its width."""
        step = self.sweep * pl.cdiv(self.shape[1] // self.sweep, most)
        for start in range(0, self.shape[1], step):
            first = min(start, self.width - self.sweep)
            yield first, min(step, self.width - first), value[:, start : start + step]

    def sweeps(self, value: Array) -> Iterator[tuple[int, Array]]:
        """Yields the first column of each sweep, and its part of `value`."""
        return ((first, part) for first, _, part in self.split(value, self.shape[1] // self.sweep))

    def read_per_row(self, ref: Ref) -> Array:
        return _load(ref, self._layout(2).reduce(1))

    def store_per_row(self, ref: Ref, value: Array) -> None:
        compat.store(ref, plgpu.layout_cast(value, self._layout(2).reduce(1)))

    def per_row(self, scalar: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast(scalar, (self.rows,)), self._layout(2).reduce(1))

    def row_index(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.rows,), 0, layout=self._layout(2).reduce(1))

    def column_index(self) -> Array:
        """Numbers the columns in registers, so the repeated ones of a last sweep count on."""
        return plgpu.broadcasted_iota(jnp.int32, self.shape, 1, layout=self._layout(2))

    def spread(self, per_row: Array) -> Array:
        """Repeats `[rows]` along each row."""
        return self._broadcast(per_row, self.shape, (0,))

    def mean(self, x: Array) -> Array:
        """The mean of each row, `[rows]`."""
        if repeated := self.shape[1] - self.width:
            whole, last = x[:, : -self.sweep], x[:, -self.sweep :]
            column = plgpu.broadcasted_iota(jnp.int32, last.shape, 1, layout=self._layout(2))
            x = lax.concatenate([whole, jnp.where(column < repeated, 0, last)], 1)
        return x.sum(axis=1) * (1 / self.width)

    def columns(self, x: Array) -> Iterator[Array]:
        """Each column of integers, `[rows]`. With one thread to a row, this compiles to nothing."""
        index = self.column_index()
        return (jnp.where(index == i, x, 0).sum(1) for i in range(self.width))

    def unzip(self, pairs: Array) -> tuple[Array, Array]:
        """The two members of each pair. Adding -0 changes nothing, so this compiles to nothing."""
        is_first = self._is_first_of_pair()
        return jnp.where(is_first, pairs, -0.0).sum(2), jnp.where(is_first, -0.0, pairs).sum(2)

    def zip(self, first: Array, second: Array) -> Array:
        members = (self._broadcast(x, (*self.shape, 2), (0, 1)) for x in (first, second))
        return lax.select(self._is_first_of_pair(), *members)

    def _is_first_of_pair(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (*self.shape, 2), 2, layout=self._layout(3)) == 0

    def _broadcast(self, x: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), self._layout(len(shape)))

    @property
    def _spans(self) -> list[Any]:
        """The columns of the whole sweeps, then those of the one that steps back, if any."""
        rest = self.width % self.sweep
        whole = pl.ds(0, self.width - rest)
        return [whole, pl.ds(self.width - self.sweep, self.sweep)] if rest else [whole]

    def _layout(self, rank: int) -> Any:
        rows = min(self.rows, THREADS // self.lanes)
        layout = _layout(rows, self.lanes, self.vector, self.is_paired)
        return layout.reduce(2) if self.is_paired and rank == 2 else layout


def _load(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


@functools.cache
def _layout(rows: int, lanes: int, vector: int, is_paired: bool) -> Any:
    """Deals one sweep out to the warps, then each warp's share to its threads."""
    warp_lanes = min(lanes, WARP)
    warp_rows = min(rows, WARP // warp_lanes)
    warps = (rows // warp_rows) * (lanes // warp_lanes)
    tiles: list[tuple[int, ...]] = [
        (rows, lanes * vector),
        (warp_rows, warp_lanes * vector),
        (vector,),
    ]
    warp_dims, lane_dims = (-5, -4), (-3, -2)
    if is_paired:
        tiles = [(*tile, 2) for tile in tiles] + [(2,)]
        warp_dims, lane_dims = (-9, -8), (-6, -5)
    return compat.tiled_layout(
        plgpu.Tiling(tuple(tiles)),
        warp_dims=(*_replicated(THREADS // WARP // warps), *warp_dims),
        lane_dims=(*_replicated(WARP // (warp_rows * warp_lanes)), *lane_dims),
    )


def _replicated(times: int) -> list[Any]:
    """Avoids `Replicated(1)`, which among the warp dims makes a sum silently skip two warps."""
    return [plgpu.Replicated(times)] if times > 1 else []
