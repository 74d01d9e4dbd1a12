"""The kernel for up to 8 rows, as in a decoding step.

A `wgmma` would spend its time on 56 idle rows. Here each warp takes 16 of a step's keys, unpacks
them straight into its operand, and keeps a softmax of its own. The four are merged at the end.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import registers, threads, warp_mma, warp_softmax
from pallas_ops.mosaic.hopper import RUN
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.softmax import NO_KEY
from pallas_ops.mosaic.warp_mma import ROWS
from pallas_ops.references.ternary import BITS
from pallas_ops.ternary.attention.plan import Plan
from pallas_ops.ternary.attention.source import Source, slots_for_keys, slots_for_values
from pallas_ops.ternary.attention.unpacking import KEYS, as_pairs, as_trits

WIDEST = 128
"""Each of four lanes has a word of a key, and each thread a column of the result."""

_SLOTS = 2  # With more on its way, memory gets slower.


class Shared(NamedTuple):
    keys: list[Any]
    values: Any
    is_full: Any
    merging: Any

    @classmethod
    def types(cls, plan: Plan, v: Array) -> Self:
        chunks = pl.cdiv(v.shape[-1], RUN)
        return cls(
            slots_for_keys(plan, _SLOTS),
            slots_for_values(plan, v, _SLOTS),
            plgpu.Barrier(num_arrivals=3 + chunks, num_barriers=_SLOTS),
            warp_softmax.for_merging(1, ROWS, chunks * RUN),
        )


class _State(NamedTuple):
    """Of a lane's row. The total is over its own keys, and the values are its own columns."""

    peak: Register
    total: Register
    values: list[Sequence[Register]]


@dataclass(frozen=True)
class Decoder:
    source: Source
    shared: Shared

    def run(self, q: Any, results: Sequence[Any], float_queries: bool) -> None:
        steps, zero = self.source.task.steps, threads.each(0.0)
        pl.loop(0, jnp.minimum(steps, _SLOTS))(self._fetch)
        attend = functools.partial(self._attend, self._queries(q, float_queries), q.dtype)
        state = _State(threads.each(NO_KEY), zero, [[zero, zero]] * (self._width // 8))
        self._merge(lax.fori_loop(0, steps, attend, state), results)

    @property
    def _width(self) -> int:
        return self.shared.merging.shape[-1] - 2

    def _fetch(self, step: Array) -> None:
        shared, slot = self.shared, lax.rem(step, _SLOTS)
        self.source.fetch_keys(step, shared.keys, slot, shared.is_full.at[slot])
        self.source.fetch_values(step, shared.values, slot, shared.is_full.at[slot])

    def _queries(self, q: Any, float_queries: bool) -> list[Register]:
        """In pairs, the channels of the lane's word. Any order will do if the keys' is the same."""
        (row, word), plan = warp_mma.place(), self.source.plan
        row = plan.row_of(self.source.task, jnp.minimum(row, plan.rows - 1))
        values = threads.read_run(q, [row, jnp.minimum(word * BITS, q.shape[1] - BITS)], BITS)
        values = values if float_queries else list(map(as_trits, values))
        pairs = (registers.pair_of(*pair, dtype=q.dtype) for pair in itertools.batched(values, 2))
        return [jnp.where(word < plan.words, pair, 0) for pair in pairs]

    def _attend(
        self, queries: Sequence[Register], dtype: Any, step: Array, state: _State
    ) -> _State:
        shared, slot = self.shared, lax.rem(step, _SLOTS)
        plgpu.barrier_wait(shared.is_full.at[slot])
        scores = [x for half in (0, 8) for x in self._scores(queries, dtype, step, slot, half)]
        peak, weights, fade = warp_softmax.weigh(scores, state.peak)

        squares, half = shared.values[-1].at[slot, 0], shared.values[-1].dtype
        left = [registers.pair_of(*pair, dtype=half) for pair in itertools.batched(weights, 2)]
        rights = [
            x for i in range(squares.shape[0]) for x in warp_mma.right_operands(squares.at[i])
        ]
        values: list[Sequence[Register]] = [
            warp_mma.multiply_add(left, right, [x * fade for x in old], half)
            for right, old in zip(rights, state.values, strict=True)
        ]
        plgpu.commit_smem()  # Every warp is done with the slot.
        pl.when(step + _SLOTS < self.source.task.steps)(lambda: self._fetch(step + _SLOTS))
        return _State(peak, state.total * fade + threads.total(weights), values)

    def _scores(
        self, queries: Sequence[Register], dtype: Any, step: Array, slot: Array, first: int
    ) -> list[Register]:
        """For 8 keys from the warp's `first` on, masked and in base 2."""
        (row, word), source, task = warp_mma.place(), self.source, self.source.task
        top, (*planes, scales) = 16 * threads.warp_index() + first, self.shared.keys
        [plus], [minus] = (source.words(ref.at[slot], top + row, word, 4, 1) for ref in planes)
        pairs, products = as_pairs(plus, minus), [threads.each(0.0)] * 2
        for i in range(0, len(pairs), 2):
            products = warp_mma.multiply_add(queries[i : i + 2], pairs[i : i + 2], products, dtype)

        def score(own: Register, product: Register) -> Register:
            key = task.first + step * KEYS + own
            is_seen = key >= 0
            if task.offset is not None:
                is_seen &= key <= lax.div(row, source.plan.group) + task.offset
            return jnp.where(is_seen, product * source.factor(scales.at[slot], own), -jnp.inf)

        return [score(top + 2 * word + i, product) for i, product in enumerate(products)]

    def _merge(self, state: _State, results: Sequence[Any]) -> None:
        (row, quarter), merging = warp_mma.place(), self.shared.merging
        for tile, pair in enumerate(state.values):
            for i, value in enumerate(pair):
                warp_softmax.hand_over(merging.at[0], row, 8 * tile + 2 * quarter + i, value)
        warp_softmax.hand_over_softmax(merging.at[0], state.peak, state.total)
        threads.synchronize()
        plan, task = self.source.plan, self.source.task

        @pl.loop(0, plan.rows)
        def _(row: Array) -> None:
            warp_softmax.merge(merging, row, results, plan.row_of(task, row, task.part))
