"""FP8 in a row kernel: a tile is one block of 128 columns wide, with a scale for each row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import batched
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.registers import Register, four_in_fp8
from pallas_ops.mosaic.rowwise import Block, RowMap, Rows, View
from pallas_ops.mosaic.tile import Tile, is_small
from pallas_ops.references.quant import E4M3_MAX, FP8_BLOCK, SMALLEST_MAGNITUDE


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scales(View):
    """`[..., blocks]`, or `[..., blocks, rows]` when transposed."""

    is_transposed: bool = field(metadata={"static": True})

    @property
    def run(self) -> int | None:
        """The rows whose scales lie a fixed stride apart."""
        return self.data.shape[-1] if self.is_transposed else None

    def flat_shape(self) -> tuple[int, ...]:
        kept = 2 if self.is_transposed else 1
        return math.prod(self.data.shape[:-kept]), *self.data.shape[-kept:]

    def read(self, block: Block) -> Array:
        return block.tile.read_per_row(self._window(block))

    def write(self, block: Block, value: Array) -> None:
        block.tile.store_per_row(self._window(block), value)

    def _window(self, block: Block) -> Any:
        column = lax.div(block.column, FP8_BLOCK)
        if self.run is None:
            return self.data.at[pl.ds(block.row, block.tile.rows), column]
        matrix, row = split_index(block.row, self.run)
        return self.data.at[matrix, column, pl.ds(row, block.tile.rows)]


def scales_shape(codes: tuple[int, ...], is_transposed: bool) -> tuple[int, ...]:
    """The shape of the scales for codes of the given shape."""
    blocks = codes[-1] // FP8_BLOCK
    return (*codes[:-2], blocks, codes[-2]) if is_transposed else (*codes[:-1], blocks)


def block_tile(x: Array) -> Callable[[int], Tile]:
    sweeps = 1 if is_small(x) else 2
    return lambda rows: Tile.fit(rows, FP8_BLOCK, vector=8, lanes=16, row_sweeps=sweeps)


def scale_for(largest: Array) -> Array:
    """Values over this need no clamp: the largest is 448 to within an f32 rounding."""
    return jnp.maximum(largest, SMALLEST_MAGNITUDE) / E4M3_MAX


def quantize_among_lanes(values: Sequence[Register]) -> tuple[list[Register], Register]:
    """The words of codes for a thread's 8 values of a block that 16 lanes share, and its scale."""
    largest = reduce(jnp.maximum, map(jnp.abs, values))
    scale = scale_for(threads.across_lanes(jnp.maximum, largest, 1, 16))
    return [four_in_fp8(*x) for x in batched((x * (1 / scale) for x in values), 4)], scale


def quantizing(
    body: Callable[..., Array], inputs: Sequence[Rows], *, width: int, transpose_scales: bool
) -> RowMap:
    """The map from `inputs` to the codes and the scales of `body`'s result."""
    x = inputs[0].data
    codes = Rows.like(x, jnp.float8_e4m3fn, width=width)
    shape = scales_shape(codes.data.shape, transpose_scales)
    scales = Scales(jax.ShapeDtypeStruct(shape, jnp.float32), transpose_scales)

    def quantize(block: Block, *views: View) -> tuple[Array, Array]:
        y = body(block, *views)
        scale = scale_for(jnp.abs(y).max(axis=1))
        return y * block.tile.spread(1 / scale), scale

    return RowMap(quantize, inputs, [codes, scales], block_tile(x), scales.run)
