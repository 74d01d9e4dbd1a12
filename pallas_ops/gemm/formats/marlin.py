"""Unpacking integer weights from Marlin's tiles."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP, Config, Problem
from pallas_ops.gemm.sm90 import gemm
from pallas_ops.mosaic import registers
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register, twice
from pallas_ops.quant.api import MarlinWeight
from pallas_ops.references.linear import finished
from pallas_ops.references.marlin import TILE_ROWS, bits_of, in_stored_order

_ONE_GROUP = 2**30
_SUBNORMAL_STEP = 2.0**-133  # Read as a bf16, an integer below 256 is that many of these.
_F16_1024 = 0x64006400  # In an f16 this large, the lowest bit is worth 1.
_HEADROOM = 2.0**32  # Keeps `scale / _SUBNORMAL_STEP` finite, for any scale below 2**26.

_Scale = Callable[[Register, int, int], Register]
"""This turns a pair of codes that are masked but not shifted, `s` and `h`, into two weights."""


def matmul(x: Array, weight: MarlinWeight, residual: Array | None, *, gated: bool) -> Array:
    tokens = in_stored_order(x, weight.perm).reshape(-1, x.shape[-1])
    group_size, columns = weight.group_size or _ONE_GROUP, weight.columns
    by_group = [
        array.astype(x.dtype) if array.dtype == jnp.float32 else array
        for array in (weight.scales, weight.zeros)
        if array is not None
    ]
    tiles = _Marlin([weight.qweight, *by_group], group_size, x.dtype)
    bits = tiles.bits + 16 * len(by_group) / group_size
    stored = weight.qweight.shape[1] * STRIP
    problem = Problem(len(tokens), x.shape[-1], stored, bits)
    if gated and (columns or stored % (2 * STRIP)):  # A tile holds both gates and ups.
        product = gemm("marlin_matmul", tokens, tiles, problem, None)[:, :columns]
        return finished([product.reshape(*x.shape[:-1], -1)], True, residual, x.dtype)
    if gated:
        problem = replace(problem, n=stored // 2, matrices=2)
    y = gemm("marlin_matmul", tokens, tiles, problem, residual)
    return y[:, :columns].reshape(*x.shape[:-1], -1)


@dataclass(frozen=True)
class _Marlin:
    """`arrays` are the codes, the scales, and the zero points unless the weight is symmetric.

    A tile holds four fragments `j` for each lane `4g + q` of a single warp: rows `8h + 2q` and the
    next of the columns `16j + 8s + g`. Here four warps share it. Each takes a quarter of the lanes
    with all their fragments, which is 32 words in a row, one in each bank.
    """

    arrays: Sequence[Array]
    group_size: int
    dtype: Any

    @property
    def bits(self) -> int:
        return bits_of(self.arrays[0])

    @property
    def scale(self) -> float:
        return _HEADROOM if self._takes_one_step else 1.0

    def windows(self, config: Config, row: Array, column: Array) -> list[list[pl.Slice]]:
        return [
            [
                pl.ds(lax.div(row, rows), pl.cdiv(config.tile_k, rows)),
                pl.ds(lax.div(column, STRIP), config.block_strips),
                pl.ds(0, array.shape[-1]),
            ]
            for array, rows in zip(self.arrays, (TILE_ROWS, *[self.group_size] * 2), strict=False)
        ]

    def fragments(
        self, config: Config, stage: Sequence[Ref], start: Array, row: Array, strip: Array
    ) -> Iterator[list[Register]]:
        thread = registers.thread_index()
        g, j, q = (thread >> 5) * 2 + (thread >> 2 & 1), thread >> 3 & 3, thread & 3

        def load(ref: Ref, rows: int, tile: int, index: Register, count: int = 1) -> list[Register]:
            """Loads from each tile of the strip, which has `tile` words for `rows` rows."""
            first = (lax.div(row, rows) * config.block_strips + strip) * tile
            offsets = [
                i * config.block_strips * tile for i in range(pl.cdiv(config.consumer_k, rows))
            ]
            return registers.load(ref, first + index, offsets, count)

        count = self.bits // 4
        words = load(stage[0], TILE_ROWS, 128 * count, (16 * g + 4 * q + j) * count, count)
        by_group = (load(ref, self.group_size, STRIP // 2, 4 * g + j) for ref in stage[1:])
        groups = itertools.batched(itertools.batched(words, count), self.group_size // TILE_ROWS)
        for tiles, *pairs in zip(groups, *by_group, strict=True):
            dtypes = (array.dtype for array in self.arrays[1:])
            pairs = [registers.convert(*x, self.dtype) for x in zip(pairs, dtypes, strict=True)]
            scale = (self._in_one_step if self._takes_one_step else self._in_two_steps)(*pairs)
            for tile in tiles:
                yield [scale(self._codes(tile, s, h), s, h) for s in (0, 1) for h in (0, 1)]

    def column_of(self, row: Array) -> Array:
        return (row >> 1 & 3) * 16 + (row & 8) + (row >> 4) * 2 + (row & 1)

    def _codes(self, words: Sequence[Register], s: int, h: int) -> Register:
        """Returns two codes in the low bytes of a word's two parts, each times `_place(h)`."""
        if self.bits == 4:
            return words[0] >> 8 * s & 0x000F000F * self._place(h)
        return words[s] >> 8 * h & 0x00FF00FF

    def _place(self, h: int) -> int:
        return 16**h if self.bits == 4 else 1

    @property
    def _takes_one_step(self) -> bool:
        return self.dtype == jnp.bfloat16 and len(self.arrays) == 2

    def _in_one_step(self, scales: Register) -> _Scale:
        """`code * scale - zero * scale` rounds once, because `zero` is a power of two."""
        per_step = 1 / (_SUBNORMAL_STEP * _HEADROOM)
        slopes = [self._times(scales, per_step / self._place(h)) for h in (0, 1)]
        offsets = self._times(scales, -(2 ** (self.bits - 1)) / _HEADROOM)
        return lambda codes, s, h: self._fma(codes, twice(slopes[h], s), twice(offsets, s))

    def _in_two_steps(self, scales: Register, zeros: Register | None = None) -> _Scale:
        """In `(code - zero) * scale` the difference is exact, in bf16 as a multiple of 1/64."""
        constant = partial(registers.constant, dtype=self.dtype)
        if zeros is None:
            zeros = constant(2 ** (self.bits - 1))
        is_bf16 = self.dtype == jnp.bfloat16
        unit, step, base = (1 / 64, _SUBNORMAL_STEP, 0) if is_bf16 else (1, 1, 1024)
        slopes = [constant(unit / step / self._place(h)) for h in (0, 1)]
        offsets = [
            self._fma(zeros, constant(-unit), constant(-base / self._place(h))) for h in (0, 1)
        ]
        scales = self._times(scales, 1 / unit)

        def scale(codes: Register, s: int, h: int) -> Register:
            exact = codes if is_bf16 else codes | _F16_1024
            return self._fma(self._fma(exact, slopes[h], twice(offsets[h], s)), twice(scales, s))

        return scale

    def _times(self, pair: Register, factor: float) -> Register:
        return self._fma(pair, registers.constant(factor, self.dtype))

    def _fma(self, a: Register, b: Register, c: Register | None = None) -> Register:
        return registers.multiply_add(a, b, c, self.dtype)
