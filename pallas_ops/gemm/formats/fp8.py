"""Unpacking FP8 weights, for activations in bf16 or f16."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, Storage
from pallas_ops.gemm.formats import base
from pallas_ops.gemm.formats.base import STATIC, Packed, Strip, Tiling, Window
from pallas_ops.gemm.formats.half import TILE
from pallas_ops.mosaic import registers, threads, tma
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.quant.api import FP8Weight
from pallas_ops.references.fp8 import Block
from pallas_ops.runtime import gpu

_PER_WORD, _FRAGMENT = 4, 16
_TILE_ROWS, _TILE_BYTES = TILE[0], 2 * TILE[1]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FP8(Packed):
    """The array has the words of the codes, with a row for each column, and the table the scales.

    The mainloop applies a block's scale in f32. The epilogue applies a channel's or a tensor's.

    Attributes:
      is_tiled: Whether a stage is in swizzled tiles, which takes TMA and an array of whole ones.
        Otherwise its rows are skewed, and memory serves their odd lengths more slowly.
    """

    block: Block = field(metadata=STATIC)
    is_tiled: bool = field(metadata=STATIC)

    kernel_name = "fp8_matmul"

    @classmethod
    def of(cls, weight: FP8Weight, dtype: Any) -> Self:
        scales = weight.scales if weight.block else weight.scales[..., 0]
        *_, n, k = weight.codes.shape  # Of a joined pair, the up must begin on a tile too.
        is_tiled = gpu.has_tma() and n % (2 * _TILE_ROWS) == k % _TILE_BYTES == 0
        return cls([base.as_words(weight.codes)], [scales], dtype, weight.block, is_tiled)

    @staticmethod
    def refuses(weight: FP8Weight, dtype: Any) -> str | None:
        if weight.block and weight.block[1] % _FRAGMENT:
            return f"the kernel takes FP8 blocks that are a multiple of {_FRAGMENT} wide"
        return None

    @property
    def storage(self) -> Storage:
        return Storage(bits=8 if self.is_tiled else 9, least_k=_TILE_BYTES, most_k=512)

    @property
    def windows_overlap(self) -> bool:
        return not self.is_tiled

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[tuple[Ref, Window]]:
        """A skewed row has a few words to spare, which start the next in other banks."""
        words = tiling.tile_k // _PER_WORD + base.LEAST_COPY * (not self.is_tiled)
        columns = pl.ds(column, tiling.block_strips * STRIP)
        return [(self.arrays[0], (columns, pl.ds(lax.div(row, _PER_WORD), words)))]

    def smem(self, index: int, shape: tuple[int, ...], dtype: Any) -> Any:
        return tma.with_raw_view(shape) if self.is_tiled else super().smem(index, shape, dtype)

    def look_up(self, tiling: Tiling, strip: Strip) -> list[list[Register | None]]:
        """The scales of the thread's columns, for each run of rows that shares them."""
        run = math.gcd(self.block[1] if self.block else 0, tiling.consumer_k)
        return [self._block_scales(strip, k) for k in range(0, tiling.consumer_k, run)]

    def fragments(self, tiling: Tiling, strip: Strip) -> Iterator[list[Register]]:
        stage, scales = strip.stage[0], strip.looked_up
        run, pitch = tiling.consumer_k // len(scales), stage.shape[1] * _PER_WORD
        stage = tma.as_stored(stage) if self.is_tiled else stage
        for k in range(0, tiling.consumer_k, _FRAGMENT):
            byte, further = self._place(strip, pitch, k)
            offsets = [further + 8 * (s * pitch + h) for s in (0, 1) for h in (0, 1)]
            pairs = registers.load_two_bytes(stage, byte, offsets)
            yield [self._values(pair, scales[k // run][i // 2]) for i, pair in enumerate(pairs)]

    def scale(self, by_column: Callable[[Ref], Array]) -> Array | float:
        return 1.0 if self.block else by_column(self.tables[0])

    def _place(self, strip: Strip, pitch: int, k: int) -> tuple[Register, int]:
        """The byte of the thread's first code `k` rows into the strip, as a sum of two terms."""
        column, in_piece = base.own_column(strip), 2 * (registers.thread_index() & 3)
        if not self.is_tiled:
            return column * pitch + strip.row + in_piece, k
        tile, byte = divmod(k, _TILE_BYTES)
        first = (column & -_TILE_ROWS) * pitch + strip.row * _TILE_ROWS
        in_tile = tma.swizzled_offset(column & _TILE_ROWS - 1, byte // _FRAGMENT) + in_piece
        return first + in_tile, tile * _TILE_ROWS * _TILE_BYTES

    def _block_scales(self, strip: Strip, k: int) -> list[Register | None]:
        """Reads the scale of each of the thread's columns, `k` rows into the strip."""
        if self.block is None:
            return [None, None]
        table, column = self.tables[0], strip.first_column + base.own_column(strip)

        def block(place: Array | int, axis: int) -> Array:
            assert self.block is not None
            return jnp.minimum(lax.div(place, self.block[axis]), table.shape[axis] - 1)

        across = block(strip.first_k + strip.row + k, 1)
        return [threads.read(table, [block(column + 8 * s, 0), across]) for s in (0, 1)]

    def _values(self, codes: Register, scale: Register | None) -> Register:
        if scale is None:
            return registers.convert(codes, jnp.float8_e4m3fn, self.dtype)
        exact = registers.convert(codes, jnp.float8_e4m3fn, jnp.float16)
        return registers.scaled(exact, scale, self.dtype)
