"""Kernels that map rows to rows, one tile to a block.

Such a kernel supplies its arithmetic and the shape of its tile. This module walks the arrays,
whatever their leading axes, and fills the padding rows without reading their inputs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_ops.mosaic import streaming
from pallas_ops.mosaic.launch import launch, real_rows_from, share_blocks, split_index
from pallas_ops.mosaic.tile import Tile
from pallas_ops.runtime import Padding


@dataclass(frozen=True)
class Block:
    """A tile at its place in the arrays."""

    tile: Tile
    row: Array
    column: Array

    def load(self, view: "View") -> Array:
        """This block's part of an input, in f32."""
        return view.read(self).astype(jnp.float32)


@dataclass(frozen=True)
class View:
    """How a kernel sees an array. `data` is the array, a result's type, or in the kernel a ref."""

    data: Any

    def flat_shape(self) -> tuple[int, ...]:
        return math.prod(self.data.shape[:-1]), self.data.shape[-1]

    def extent(self) -> tuple[int, ...]:
        """The rows and the columns that tiles cover, when this is the first result."""
        return self.flat_shape()

    def read(self, block: Block) -> Array:
        raise NotImplementedError

    def write(self, block: Block, value: Array) -> None:
        raise NotImplementedError

    def holding(self, data: Any) -> Self:
        return dataclasses.replace(self, data=data)

    def flattened(self) -> Self:
        if isinstance(self.data, jax.ShapeDtypeStruct):
            return self.holding(self.data.update(shape=self.flat_shape()))
        return self.holding(self.data.reshape(self.flat_shape()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows(View):
    """`[..., width]`, from column `start` on."""

    start: int = field(default=0, metadata={"static": True})

    @classmethod
    def like(cls, x: Array, dtype: DTypeLike | None = None, *, width: int | None = None) -> Self:
        """A result with the rows of `x`."""
        shape = (*x.shape[:-1], width or x.shape[-1])
        return cls(jax.ShapeDtypeStruct(shape, x.dtype if dtype is None else dtype))

    def read(self, block: Block) -> Array:
        return block.tile.read(self._window(block))

    def write(self, block: Block, value: Array) -> None:
        block.tile.store(self._window(block), value)

    def prefetch(self, block: Block, bytes_ahead: int) -> None:
        """Prefetches for a later block, which pays when a kernel computes for long."""
        rows, width = self.data.shape
        row = block.row + bytes_ahead // (width * self.data.dtype.itemsize)
        later = dataclasses.replace(block, row=jnp.minimum(row, rows - block.tile.rows))
        block.tile.prefetch(self._window(later))

    def _window(self, block: Block) -> Any:
        columns = pl.ds(self.start + block.column, block.tile.width)
        return self.data.at[pl.ds(block.row, block.tile.rows), columns]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Columns(View):
    """`[width]`, the same for every row."""

    def flat_shape(self) -> tuple[int, ...]:
        return self.data.shape

    def read(self, block: Block) -> Array:
        return block.tile.read(self.data.at[pl.ds(block.column, block.tile.width)])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scalar(View):
    """`[]`, read as the same value for each row."""

    def flat_shape(self) -> tuple[int, ...]:
        return (1,)

    def read(self, block: Block) -> Array:
        return block.tile.per_row(self.data[0])


_MAX_PARTS = 8  # The time to infer layouts grows faster than the number of parts.


@dataclass(frozen=True)
class BySweep:
    """A body's one result, as `finish(part, value)` for a few sweeps of the block at a time.

    What `finish` loads then takes up the registers of two parts, not of the whole row.
    """

    value: Array
    finish: Callable[[Block, Array], Array]

    def parts(self, block: Block) -> Iterator[tuple[Block, Array]]:
        def finished(start: int, width: int, value: Array) -> tuple[Block, Array]:
            part = Block(
                block.tile.resized(block.tile.rows, width), block.row, block.column + start
            )
            return part, self.finish(part, value)

        # Looking one ahead puts the next part's loads before this one's store.
        parts = itertools.starmap(finished, block.tile.split(self.value, _MAX_PARTS))
        return (part for part, _ in itertools.pairwise(itertools.chain(parts, [None])) if part)


@dataclass(frozen=True)
class RowMap:
    """`results = body(block, *inputs)`, over every tile of the first result.

    Attributes:
      tile: The tile to use, given the most rows that it may span.
      run: Tiles stay inside runs of this many rows. By default all the rows are one run.
    """

    body: Callable[..., Any]
    inputs: Sequence[View | None]
    results: Sequence[View]
    tile: Callable[[int], Tile]
    run: int | None = None


def too_few_elements(count: int) -> str | None:
    """`Kernel.loses` for an elementwise op that XLA also does in one launch.

    The bounds are from timings on an H200. Between them the kernel is up to 1.5x ahead, until XLA
    catches up somewhere past 2**18 results: about as many as the card has threads.
    """
    if count < 100_000:
        return "XLA is faster on under 100,000 results"
    return "XLA is as fast at this size" if 270_000 < count <= 2**19 else None


def map_rows(name: str, padding: Padding, *maps: RowMap) -> tuple[Array, ...]:
    """Runs the maps side by side in one launch, and returns their results in order."""
    counts = None if padding.counts is None else padding.counts.ravel()
    regions = [(i, region) for i, m in enumerate(maps) for region in _regions(m, counts)]
    fills = iter(padding.fills)

    def flat(view: View | None) -> View | None:
        return None if view is None or view.data is None else view.flattened()

    def body(index: Array, refs: Any, results: Any) -> None:
        counts, inputs, fills = refs

        def run(i: int, region: _Region, index: Array) -> None:
            block = region.block(index)
            real = None if counts is None else real_rows_from(block.row, counts, region.total_rows)
            _run_block(block, real, maps[i].body, inputs[i], results[i], fills[i])

        share_blocks(index, [(r.blocks, functools.partial(run, i, r)) for i, r in regions])

    flat_results = launch(
        name,
        body,
        blocks=sum(region.blocks for _, region in regions),
        inputs=(
            counts,
            [[flat(view) for view in m.inputs] for m in maps],
            [[flat(view.holding(next(fills))) for view in m.results] for m in maps],
        ),
        result_types=[[flat(view) for view in m.results] for m in maps],
    )
    types = jax.tree.leaves([m.results for m in maps])
    return tuple(
        x.reshape(t.shape) for x, t in zip(jax.tree.leaves(flat_results), types, strict=True)
    )


@dataclass(frozen=True)
class _Region:
    """A part of every run that one shape of tile covers. The ranges are where tiles start."""

    tile: Tile
    rows: range
    columns: range
    run: int
    total_rows: int

    @property
    def blocks(self) -> int:
        return self.total_rows // self.run * len(self.rows) * len(self.columns)

    def block(self, index: Array) -> Block:
        """Consecutive blocks go along a row, so that they read consecutive memory."""
        index, across = split_index(index, len(self.columns))
        run, down = (
            (0, index) if self.run == self.total_rows else split_index(index, len(self.rows))
        )
        row = run * self.run + self.rows.start + down * self.rows.step
        return Block(self.tile, row, self.columns.start + across * self.columns.step)


def _regions(row_map: RowMap, counts: Array | None) -> Iterator[_Region]:
    """Whole tiles, narrower ones for the columns left over, and single rows for the rows."""
    total_rows, width = row_map.results[0].extent()
    run = math.gcd(row_map.run or 0, total_rows // (1 if counts is None else counts.size))
    is_streamed = streaming.is_streamed(jax.tree.leaves(row_map.inputs)[0])
    tile = dataclasses.replace(row_map.tile(run), is_streamed=is_streamed)
    last_row, last_column = run - run % tile.rows, width - width % tile.width
    for rows in range(0, last_row, tile.rows), range(last_row, run):
        for columns in range(0, last_column, tile.width), range(last_column, width, tile.width):
            if rows and columns:
                fitted = tile.resized(rows.step, min(tile.width, width - columns.start))
                yield _Region(fitted, rows, columns, run, total_rows)


def _run_block(
    block: Block,
    real: Array | None,
    body: Callable[..., Any],
    inputs: Sequence[View | None],
    results: Sequence[View],
    fills: Sequence[View | None],
) -> None:
    """`real` counts the real rows from the block's first on, unless all rows are real."""

    def compute() -> None:
        outcome = body(block, *inputs)
        for part, values in (
            outcome.parts(block) if isinstance(outcome, BySweep) else [(block, outcome)]
        ):
            for result, value, fill in zip(results, jax.tree.leaves(values), fills, strict=True):
                if real is not None and part.tile.rows > 1:
                    value = _padded(part, real, value, result.data.dtype, fill)
                result.write(part, value)

    def pad() -> None:
        for result, fill in zip(results, fills, strict=True):
            shape = block.tile.shape if isinstance(result, Rows) else (block.tile.rows,)
            result.write(block, jnp.zeros(shape, jnp.float32) if fill is None else fill.read(block))

    if real is None:
        compute()
    else:
        lax.cond(real > 0, compute, pad)


def _padded(block: Block, real: Array, value: Array, dtype: Any, fill: View | None) -> Array:
    """`value` in its first `real` rows, and the padding in the others."""
    # Mosaic GPU cannot select between 8-bit floats. f32 holds them exactly.
    if dtype.itemsize == 1:
        dtype = jnp.float32
    row = block.tile.row_index()
    is_real = (row if value.ndim == 1 else block.tile.spread(row)) < real
    return jnp.where(
        is_real, value.astype(dtype), 0 if fill is None else fill.read(block).astype(dtype)
    )
