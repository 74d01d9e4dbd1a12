"""A team's shared memory, and the warpgroup that fills it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper, threads
from pallas_ops.mosaic.hopper import ROWS, RUN, Ring
from pallas_ops.ternary.attention.plan import TERMS, Plan
from pallas_ops.ternary.attention.source import Source, slots_for_keys, slots_for_values
from pallas_ops.ternary.attention.unpacking import KEYS, own_part, unpack

_AHEAD = 2  # Steps of packed keys. With more on its way, memory gets slower.


class Shared(NamedTuple):
    """`queries` is `[workers, terms, ROWS, dim]`.

    A slot of `keys` has `[KEYS, dim]` unpacked trits, and what their products are multiplied by.
    """

    queries: Any
    packed: list[Any]
    has_landed: Any
    keys: Ring
    values: Ring

    @classmethod
    def types(cls, plan: Plan, q: Array, v: Array, float_queries: bool) -> Self:
        (_, workers, key_slots, value_slots), dim = plan.shape, q.shape[1]
        dtype, terms = (jnp.bfloat16, TERMS) if q.dtype == jnp.float32 else (q.dtype, 1)

        def tiled(*shape: int) -> Any:
            return plgpu.SMEM(shape, dtype, transforms=hopper.swizzled(RUN, dtype))

        keys = tiled(key_slots, KEYS, dim), plgpu.SMEM((key_slots, KEYS), jnp.float32)
        values = slots_for_values(plan, v, value_slots)
        squares = len(v) // plan.items * pl.cdiv(v.shape[-1], RUN)
        return cls(
            tiled(workers, terms if float_queries else 1, ROWS, dim),
            slots_for_keys(plan, _AHEAD),
            plgpu.Barrier(num_arrivals=3, num_barriers=_AHEAD),
            Ring.of(keys, key_slots, copies=1, consumers=workers),
            Ring.of(values, value_slots, copies=squares, consumers=workers),
        )


@dataclass(frozen=True)
class Feeder:
    source: Source
    shared: Shared

    def run(self) -> None:
        steps, value_slots = self.source.task.steps, self.source.plan.shape.value_slots
        pl.loop(0, jnp.minimum(steps, _AHEAD))(self._fetch_keys)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            pl.when(step < value_slots)(lambda: self._fetch_values(step))
            self._unpack_keys(step)
            pl.when(step + _AHEAD < steps)(lambda: self._fetch_keys(step + _AHEAD))
            # Waiting for a free slot must not hold up the keys.
            pl.when(step >= value_slots)(lambda: self._fetch_values(step))

        self.shared.keys.close(steps)
        self.shared.values.close(steps)

    def _fetch_keys(self, step: Array) -> None:
        slot = lax.rem(step, _AHEAD)
        self.source.fetch_keys(step, self.shared.packed, slot, self.shared.has_landed.at[slot])

    def _fetch_values(self, step: Array) -> None:
        self.source.fetch_values(step, self.shared.values.slots, *self.shared.values.claim(step))

    def _unpack_keys(self, step: Array) -> None:
        shared, landed, (key, half) = self.shared, lax.rem(step, _AHEAD), own_part()
        (keys, factors), (*planes, scales) = shared.keys.slots, shared.packed
        plgpu.barrier_wait(shared.has_landed.at[landed])
        count = keys.shape[-1] // RUN
        plus, minus = (self.source.words(ref.at[landed], key, half, 2, count) for ref in planes)
        factor = self.source.factor(scales.at[landed], key)
        slot, is_full = shared.keys.claim(step)
        unpack(plus, minus, keys.at[slot])
        threads.write(factors.at[slot], [key], factor, where=half == 0)
        plgpu.commit_smem()
        plgpu.barrier_arrive(is_full)
