"""The warpgroup that fetches a team's keys and values, and unpacks the keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper, threads
from pallas_ops.runtime import gpu
from pallas_ops.ternary.attention.plan import PIECE, Plan, Shared, Task
from pallas_ops.ternary.attention.unpacking import KEYS, UNIT, own_part, own_words, unpack


def leading_rows() -> int:
    """Those before key 0 in each array, since the interpreter cannot copy from before one."""
    return KEYS * gpu.is_simulated.value


@dataclass(frozen=True)
class Feeder:
    """`packed` has the planes and the scales as `[items or 1, keys, all heads' words]`."""

    plan: Plan
    task: Task
    shared: Shared
    packed: Sequence[Any]
    v: Any
    scale: float

    def run(self) -> None:
        shared, steps, ahead = self.shared, self.task.steps, self.shared.has_landed.shape[0]
        pl.loop(0, jnp.minimum(steps, ahead))(self._fetch_keys)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            pl.when(step < shared.values.is_full.shape[0])(lambda: self._fetch_values(step))
            self._unpack_keys(step)
            pl.when(step + ahead < steps)(lambda: self._fetch_keys(step + ahead))
            pl.when(step >= shared.values.is_full.shape[0])(lambda: self._fetch_values(step))

        shared.keys.close(steps)
        shared.values.close(steps)

    def _fetch_keys(self, step: Array) -> None:
        shared, task, sizes = self.shared, self.task, (self.plan.words, self.plan.words, 1)
        slot = lax.rem(step, shared.has_landed.shape[0])
        for ref, landing, words in zip(self.packed, shared.packed, sizes, strict=True):
            columns = pl.ds(task.head * words & -PIECE, landing.shape[2])
            window = ref.at[lax.rem(task.item, ref.shape[0]), self._rows(step), columns]
            plgpu.copy_gmem_to_smem(window, landing.at[slot], shared.has_landed.at[slot])

    def _unpack_keys(self, step: Array) -> None:
        shared, head, words = self.shared, self.task.head, self.plan.words
        (keys, factors), landed = shared.keys.slots, lax.rem(step, shared.has_landed.shape[0])
        plgpu.barrier_wait(shared.has_landed.at[landed])
        (key, half), count = own_part(), keys.shape[-1] // hopper.RUN
        plus, minus = (
            own_words(ref.at[landed], head * words & PIECE - 1, words, count)
            for ref in shared.packed[:2]
        )
        scale = threads.read(shared.packed[2].at[landed], [key, head & PIECE - 1])
        slot, is_full = shared.keys.claim(step)
        unpack(plus, minus, keys.at[slot])
        factor = scale * (self.scale * math.log2(math.e) / UNIT)
        threads.write(factors.at[slot], [key], factor, where=half == 0)
        plgpu.commit_smem()
        plgpu.barrier_arrive(is_full)

    def _fetch_values(self, step: Array) -> None:
        (slot, barrier), landing = self.shared.values.claim(step), self.shared.values.slots[0]
        for term, chunk in np.ndindex(landing.shape[1:3]):
            item, columns = term * self.plan.items + self.task.item, hopper.chunk(chunk, step)
            window = self.v.at[item, self._rows(step), self.task.head, columns]
            plgpu.copy_gmem_to_smem(window, landing.at[slot, term, chunk], barrier)

    def _rows(self, step: Array) -> Any:
        return pl.ds(leading_rows() + self.task.first + step * KEYS, KEYS)
