"""A warpgroup's part in a stable counting sort.

Each warp takes a run of the keys and counts them. The counts say where the warp's part of each bin
begins, and it then places its keys in order. Only sums are atomic, so no order is left to chance.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, Register
from pallas_ops.mosaic.threads import LANES, WARPS

type Counts = Sequence[Sequence[Register]]
"""For each of a thread's own bins, the keys that each warp has for it."""


def counters_for(bins: int) -> Any:
    """The scratch type of a sort's `counters`."""
    return plgpu.SMEM((WARPS, bins + -bins % THREADS), jnp.int32)


@dataclass(frozen=True)
class CountingSort:
    """Sorts `keys - first_key` into `bins`, and passes over those that have none.

    The warpgroup takes the `part`th run of the keys, and its threads `batch` in each of `steps`.
    """

    keys: Ref
    first_key: Array | int
    bins: int
    counters: Ref
    batch: int
    steps: int = 1
    part: Array | int = 0

    @property
    def own_bins(self) -> list[Register]:
        """The bins whose counters this thread adds up."""
        return threads.in_runs(self.bins)

    def count(self) -> Counts:
        counters, warp, own = self.counters, threads.warp_index(), self.own_bins
        for bin in own:
            for other in range(WARPS):
                threads.write(counters, [other, bin], 0)
        threads.synchronize()
        self._each_key(lambda _, bin, has_bin: threads.add(counters, [warp, bin], 1, has_bin))
        threads.synchronize()
        by_warp = (threads.read_run(counters, [i, own[0]], len(own)) for i in range(WARPS))
        return list(zip(*by_warp, strict=True))

    def place(
        self,
        counts: Counts,
        firsts: Sequence[Register],
        visit: Callable[[Register, Register, Register, Register], None],
    ) -> None:
        """Calls `visit(index, bin, whether it has one, place)` on each key.

        Args:
          firsts: For each of the thread's own bins, the place of the warpgroup's first key in it.
        """
        for bin, by_warp, place in zip(self.own_bins, counts, firsts, strict=True):
            for warp, count in enumerate(by_warp):
                threads.write(self.counters, [warp, bin], place)
                place += count
        threads.synchronize()

        def take_place(index: Register, bin: Register, has_bin: Register) -> None:
            rank, count = threads.matches(jnp.where(has_bin, bin, -1))
            counter = [threads.warp_index(), jnp.where(has_bin, bin, 0)]
            first = threads.read(self.counters, counter)
            threads.synchronize_warp()
            threads.write(self.counters, counter, first + count, where=has_bin & (rank == 0))
            threads.synchronize_warp()
            visit(index, bin, has_bin, first + rank)

        self._each_key(take_place)

    def _each_key(self, visit: Callable[[Register, Register, Register], None]) -> None:
        """Calls `visit(index, bin, whether it has one)` on the warp's run, in order."""
        run = self.part * WARPS + threads.warp_index()

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            first = (run * self.steps + step) * (self.batch * LANES) + threads.lane_index()
            indices, last = [first + i * LANES for i in range(self.batch)], self.keys.size - 1
            keys = [threads.read(self.keys, [jnp.minimum(index, last)]) for index in indices]
            for index, key in zip(indices, keys, strict=True):
                bin = key - self.first_key
                visit(index, bin, (index <= last) & (bin >= 0) & (bin < self.bins))
