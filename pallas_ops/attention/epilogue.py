"""The attention epilogues, which normalise an accumulator and store it with its log-sum-exp.

`results` is the output's ref, followed by that of the log-sum-exp if there is one.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention.softmax import WarpgroupSoftmax, WarpSoftmax
from pallas_ops.mosaic import indexed, sm80, threads, tma
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register, thread_index
from pallas_ops.mosaic.sm90 import MMA_M, row_index


def store_rows(
    results: Sequence[Ref],
    rows: Array,
    softmax: WarpgroupSoftmax,
    acc: Array,
    part: tuple[Array | int, int] = (0, 1),
) -> None:
    """Stores a warpgroup's 64 rows at any `rows` of the results. It skips one whose index is -1.

    Args:
      part: Which of how many equal parts of the columns `acc` is. The output has a row for each.
    """
    index, parts = part
    if parts > 1:
        indexed.store_rows(results[0], rows * parts + index, softmax.normalise(acc))
        return _store_lse(results, rows | -jnp.minimum(index, 1), softmax)
    indexed.store_rows(results[0], rows, softmax.normalise(acc))
    _store_lse(results, rows, softmax)


def _store_lse(results: Sequence[Ref], rows: Array, softmax: WarpgroupSoftmax) -> None:
    for lse in results[1:]:
        indexed.store_rows(lse, rows, softmax.log_sum_exp())


class TmaEpilogue(NamedTuple):
    """Stores whole tiles of a `[tokens, heads, D]` output through shared memory and TMA.

    That takes a fraction of the time of storing row by row, which is left for a sequence's last
    tile, and for f32, where `smem` is None.
    """

    smem: Ref | None

    @classmethod
    def scratch(cls, consumers: int, chunks: int, dtype: DTypeLike) -> "TmaEpilogue":
        is_staged = chunks and dtype != jnp.float32
        return cls(tma.staging(consumers, chunks, dtype) if is_staged else None)

    def store(
        self,
        results: Sequence[Ref],
        consumer: Array,
        place: tuple[Array, Array, Array],
        softmax: WarpgroupSoftmax,
        acc: Array,
    ) -> None:
        """Stores the rows for `place`: the first token, the token to stop before, and the head."""
        (first, stop, head), out = place, results[0]
        tile, token = softmax.normalise(acc), first + row_index()
        rows = jnp.where(token < stop, token * out.shape[1] + head, -1)
        _store_lse(results, rows, softmax)
        by_row = partial(indexed.store_rows, out, rows, tile)
        if self.smem is None:
            return by_row()
        whole = out.at[pl.ds(first, MMA_M), head]
        by_tma = partial(tma.store_tile, self.smem, consumer, tile, whole)
        lax.cond(first + MMA_M <= stop, by_tma, by_row)


class WarpEpilogue(NamedTuple):
    """Merges the warps of an `mma.sync` mainloop, each of which attended to keys of its own.

    `smem` is `[warpgroups, warps, rows, width + 2]`. A row has its accumulator, then its
    `row_max` and its `row_sum`.
    """

    smem: Ref

    @classmethod
    def scratch(cls, warpgroups: int, rows: int, width: int) -> "WarpEpilogue":
        return cls(plgpu.SMEM((warpgroups, threads.WARPS, rows, width + 2), jnp.float32))

    @property
    def width(self) -> int:
        return self.smem.shape[3] - 2

    def put(
        self, warpgroup: Array | int, row: Register, column: Register | int, value: Register
    ) -> None:
        """Writes one element of the warp's accumulator to shared memory."""
        index = threads.warp_index(), row, column
        threads.write(self.smem.at[warpgroup], index, value, where=row < self.smem.shape[2])

    def put_softmax(self, warpgroup: Array | int, softmax: WarpSoftmax) -> None:
        softmax, row = softmax.summed_over_quad(), sm80.lane_coordinates()[0]
        for column, value in enumerate((softmax.row_max, softmax.row_sum), self.width):
            self.put(warpgroup, row, column, value)

    def merged(self, row: Array) -> tuple[WarpSoftmax, Register]:
        """Merges `row` of all the warps, once each has put it. A thread gets one column."""
        column, warps = thread_index(), list(np.ndindex(self.smem.shape[:2]))
        accs, maxes, sums = (
            [threads.read(self.smem, [*warp, row, i]) for warp in warps]
            for i in (jnp.minimum(column, self.width - 1), self.width, self.width + 1)
        )
        row_max = reduce(jnp.maximum, maxes)
        rescales = [jnp.exp2(x - row_max) for x in maxes]
        acc, row_sum = (threads.total(map(jnp.multiply, rescales, x)) for x in (accs, sums))
        return WarpSoftmax(row_max, row_sum), acc

    @staticmethod
    def store(results: Sequence[Ref], index: Array, softmax: WarpSoftmax, acc: Register) -> None:
        """Stores a merged row at `index`."""
        column, out = thread_index(), results[0]
        threads.write(out.at[index], [column], softmax.normalise(acc), where=column < out.shape[1])
        for lse in results[1:]:
            threads.write(lse.at[pl.ds(index, 1)], [0], softmax.log_sum_exp(), where=column == 0)
