"""The kernels that convert to and from NVFP4, on GPUs that have no instruction for it.

Each block of 16 is a row of its own, and its codes are two 32-bit words.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_ops.mosaic.fp8 import Scales
from pallas_ops.mosaic.rowwise import Block, RowMap, Rows, Scalar, View, map_rows
from pallas_ops.mosaic.tile import Tile, is_small
from pallas_ops.references.nvfp4 import BLOCK, E2M1_MAX, divide
from pallas_ops.references.quant import E4M3_MAX
from pallas_ops.runtime import Padding, gpu

_PER_WORD = 8
_PREFETCH_BYTES = 2**22  # About as much as all the blocks on the GPU are reading.
_ONES_PLACE = 2.0**23  # In an f32 this large, the lowest bit is worth 1.
_ONES_PLACE_BITS = 0x4B000000

_to_bits = functools.partial(lax.bitcast_convert_type, new_dtype=jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Words(View):
    """`[blocks, 2]`. It is read as the word of each of a block's 16 columns."""

    def extent(self) -> tuple[int, ...]:
        return self.data.shape[0], BLOCK

    def read(self, block: Block) -> Array:
        tile = block.tile
        low, high = (tile.spread(tile.read_per_row(self._window(block).at[:, i])) for i in (0, 1))
        return jnp.where(tile.column_index() & _PER_WORD == 0, low, high)

    def write(self, block: Block, value: Array) -> None:
        _pair_of(block.tile).store(self._window(block), value)

    def _window(self, block: Block) -> Any:
        return self.data.at[pl.ds(block.row, block.tile.rows)]


def _pair_of(tile: Tile) -> Tile:
    return tile.resized(tile.rows, 2)


def _reciprocal(x: Array) -> Array:
    """Correctly rounded, since the step of Newton's method compiles to fused multiply-adds.

    On a CPU it may not, and there the division is correctly rounded already.
    """
    guess = 1 / x
    return guess if gpu.is_simulated.value else guess + guess * (1 - x * guess)


def _magnitude_code(x: Array) -> Array:
    """The least of three lines in the magnitude, and of 7.

    Adding `_ONES_PLACE` rounds each line to an integer, and a tie to the even one.
    """
    lines = (2.0, 0.0), (1.0, 2.0), (0.5, 4.0)
    codes = (_to_bits(jnp.abs(x) * slope + (start + _ONES_PLACE)) for slope, start in lines)
    least = functools.reduce(jnp.minimum, codes)
    return jnp.minimum(least, _ONES_PLACE_BITS + 7) - _ONES_PLACE_BITS


def _word_of(columns: Sequence[Array]) -> Array:
    """The codes of eight columns of f32 bits. Gathering a sign takes a single funnel shift."""
    magnitudes = signs = jnp.zeros((), jnp.int32)
    for bits in reversed(columns):
        magnitudes = magnitudes * 16 + _magnitude_code(lax.bitcast_convert_type(bits, jnp.float32))
        signs = signs << 4 | lax.shift_right_logical(bits, 28)
    return magnitudes | signs & np.uint32(0x88888888).astype(np.int32)


def _from_e2m1(top: Array) -> Array:
    """The code in the top four bits. Given three more exponent bits, it is a scaled f16."""
    sign_and_code = 0x8E00 - 2**16
    half = lax.bitcast_convert_type((top >> 19 & sign_and_code).astype(jnp.int16), jnp.float16)
    return half.astype(jnp.float32) * 2.0**14


def refuses(x: Array, *others: Any, **options: Any) -> str | None:
    """`x` is the values or their packed bytes. Blocks are counted in 32 bits."""
    return "an array has 2**33 or more elements" if x.size >= 2**33 else None


def quantize_nvfp4(x: Array, global_scale: Array) -> tuple[Array, Array]:
    def body(block: Block, x: Rows, global_scale: Scalar) -> tuple[Array, Array]:
        tile, y, whole = block.tile, block.load(x), block.load(global_scale)
        x.prefetch(block, _PREFETCH_BYTES)
        wanted = whole * (jnp.abs(y).max(axis=1) * (1 / E2M1_MAX))
        scale = jnp.minimum(wanted, E4M3_MAX).astype(jnp.float8_e4m3fn)
        rounded = scale.astype(jnp.float32)
        scaled = y * tile.spread(_reciprocal(rounded * _reciprocal(whole)))
        words = map(_word_of, itertools.batched(tile.columns(_to_bits(scaled)), _PER_WORD))
        pair = _pair_of(tile)
        low, high = (pair.spread(jnp.where(rounded > 0, word, 0)) for word in words)
        return jnp.where(pair.column_index() == 0, low, high), scale

    blocks = x.reshape(-1, BLOCK)
    words = _Words(jax.ShapeDtypeStruct((len(blocks), 2), jnp.int32))
    scales = Scales(jax.ShapeDtypeStruct((len(blocks), 1), jnp.float8_e4m3fn), False)
    sweeps = 1 if is_small(x) else 2
    tile = functools.partial(Tile.fit, width=BLOCK, vector=_PER_WORD, lanes=1, row_sweeps=sweeps)
    job = RowMap(body, [Rows(blocks), Scalar(global_scale)], [words, scales], tile)
    codes, block_scales = map_rows("quantize_nvfp4", Padding(None, (None, None)), job)
    packed = lax.bitcast_convert_type(codes, jnp.uint8)
    return packed.reshape(*x.shape[:-1], -1), block_scales.reshape(*x.shape[:-1], -1)


def dequantize_nvfp4(
    packed: Array, scales: Array, global_scale: Array, *, dtype: DTypeLike
) -> Array:
    def body(block: Block, words: _Words, scales: Scales, global_scale: Scalar) -> Array:
        scale = divide(block.load(scales), block.load(global_scale))
        above = 28 - 4 * (block.tile.column_index() & _PER_WORD - 1)
        return _from_e2m1(words.read(block) << above) * block.tile.spread(scale)

    words = _to_bits(packed.reshape(-1, 2, 4))
    inputs = [_Words(words), Scales(scales.reshape(-1, 1), False), Scalar(global_scale)]
    sweeps = 1 if is_small(packed) else 2
    vector = 16 // jnp.dtype(dtype).itemsize
    tile = functools.partial(Tile.fit, width=BLOCK, vector=vector, lanes=BLOCK, row_sweeps=sweeps)
    job = RowMap(body, inputs, [Rows.like(words, dtype, width=BLOCK)], tile)
    [y] = map_rows("dequantize_nvfp4", Padding(None, (None,)), job)
    return y.reshape(*packed.shape[:-1], -1)
