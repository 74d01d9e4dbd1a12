"""Copying a task's keys and values to shared memory, a step at a time."""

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
from pallas_ops.mosaic.registers import Register
from pallas_ops.runtime import gpu
from pallas_ops.ternary.attention.plan import Plan, Task
from pallas_ops.ternary.attention.unpacking import KEYS, UNIT

PIECE = 4
"""The copy engine moves whole pieces of this many words."""


def leading_rows() -> int:
    """Those before key 0 in each array, since the interpreter cannot copy from before one."""
    return KEYS * gpu.is_simulated.value


def slots_for_keys(plan: Plan, count: int) -> list[Any]:
    """Shared memory for both planes and the scales."""

    def slots(words: int, dtype: Any) -> Any:
        width = words + PIECE - math.gcd(words, PIECE)
        return plgpu.SMEM((count, KEYS, width + -width % PIECE), dtype)

    return [*[slots(plan.words, jnp.uint32)] * 2, slots(1, jnp.float32)]


def slots_for_values(plan: Plan, v: Array, count: int) -> Any:
    """A slot is `[terms, chunks, KEYS, RUN]`."""
    shape = count, len(v) // plan.items, pl.cdiv(v.shape[-1], hopper.RUN), KEYS, hopper.RUN
    return hopper.landing_for(
        plgpu.SMEM(shape, v.dtype, transforms=hopper.swizzled(hopper.RUN, v.dtype))
    )


@dataclass(frozen=True)
class Source:
    """`packed` has the planes and the scales as `[items or 1, keys, all heads' words]`."""

    plan: Plan
    task: Task
    packed: Sequence[Any]
    v: Any
    scale: float

    def fetch_keys(self, step: Array, slots: Sequence[Any], slot: Array, barrier: Any) -> None:
        task, sizes = self.task, (self.plan.words, self.plan.words, 1)
        for ref, landing, words in zip(self.packed, slots, sizes, strict=True):
            columns = pl.ds(task.head * words & -PIECE, landing.shape[2])
            window = ref.at[lax.rem(task.item, ref.shape[0]), self._rows(step), columns]
            plgpu.copy_gmem_to_smem(window, landing.at[slot], barrier)

    def fetch_values(self, step: Array, slots: Any, slot: Array, barrier: Any) -> None:
        for term, chunk in np.ndindex(slots[0].shape[1:3]):
            item, columns = term * self.plan.items + self.task.item, hopper.chunk(chunk, step)
            window = self.v.at[item, self._rows(step), self.task.head, columns]
            plgpu.copy_gmem_to_smem(window, slots[0].at[slot, term, chunk], barrier)

    def words(
        self, plane: Any, key: Register, part: Register, parts: int, count: int
    ) -> list[Register]:
        """One of `parts` runs of a key that has landed. Past its last word, that one repeats."""
        words = self.plan.words
        first = self.task.head * words & PIECE - 1
        if words == parts * count:
            return threads.read_run(plane, [key, first + part * count], count)
        places = (jnp.minimum(part * count + i, words - 1) for i in range(count))
        return [threads.read(plane, [key, first + place]) for place in places]

    def factor(self, scales: Any, key: Register) -> Register:
        """What turns a product with the unpacked key into a score, in base 2."""
        own = threads.read(scales, [key, self.task.head & PIECE - 1])
        return own * (self.scale * math.log2(math.e) / UNIT)

    def _rows(self, step: Array) -> Any:
        return pl.ds(leading_rows() + self.task.first + step * KEYS, KEYS)
