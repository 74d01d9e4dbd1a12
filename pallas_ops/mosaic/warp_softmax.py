"""A softmax in each warp, with its rows where `warp_mma` has them, and merging those of a block.

They meet in shared memory, `[warpgroups, WARPS, rows, _]`: a row's values, its peak and its total.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import threads, warp_mma
from pallas_ops.mosaic.registers import Register, thread_index
from pallas_ops.mosaic.threads import WARPS


def weigh(scores: Sequence[Register], peak: Register) -> tuple[Register, list[Register], Register]:
    """For scores in base 2: the new peak, their weights, and the factor for earlier weights."""
    new = _across_row(jnp.maximum, reduce(jnp.maximum, scores, peak))
    return new, [jnp.exp2(score - new) for score in scores], jnp.exp2(peak - new)


def for_merging(warpgroups: int, rows: int, width: int) -> Any:
    return plgpu.SMEM((warpgroups, WARPS, rows, width + 2), jnp.float32)


def hand_over(own: Any, row: Register, column: Register | int, value: Register) -> None:
    """`own` is the warpgroup's part of the shared memory."""
    threads.write(own, [threads.warp_index(), row, column], value, where=row < own.shape[1])


def hand_over_softmax(own: Any, peak: Register, total: Register) -> None:
    """`total` is over the lane's own keys."""
    for column, value in enumerate((peak, _across_row(jnp.add, total)), own.shape[2] - 2):
        hand_over(own, warp_mma.place()[0], column, value)


def merge(merging: Any, row: Array, results: Sequence[Any], place: Array) -> None:
    """Writes `row` at `place` in the first of the results, and its log-sum-exp in any second."""
    column, width = thread_index(), merging.shape[3] - 2
    values, peaks, totals = (
        [threads.read(merging, [*warp, row, i]) for warp in np.ndindex(merging.shape[:2])]
        for i in (jnp.minimum(column, width - 1), width, width + 1)
    )
    peak = reduce(jnp.maximum, peaks)
    shares = [jnp.exp2(x - peak) for x in peaks]
    value, total = (threads.total(map(jnp.multiply, shares, x)) for x in (values, totals))
    out = jnp.where(total == 0, 0.0, value / total)
    threads.write(results[0].at[place], [column], out, where=column < results[0].shape[1])
    for lse in results[1:]:
        log_total = peak * math.log(2) + jnp.log(total)
        threads.write(lse.at[pl.ds(place, 1)], [0], log_total, where=column == 0)


def _across_row(combine: Any, x: Register) -> Register:
    for distance in 1, 2:
        x = combine(x, threads.shuffle(x, threads.lane_index() ^ distance))
    return x
