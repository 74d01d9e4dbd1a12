"""The kernel for up to 8 rows, as in a decoding step.

A `wgmma` would spend its time on 56 idle rows. Here each warp takes 16 of a step's keys, unpacks
them straight into its operand, and keeps a softmax of its own. The four are merged at the end.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import registers, threads, warp_mma
from pallas_ops.mosaic.hopper import RUN
from pallas_ops.mosaic.registers import Register, thread_index
from pallas_ops.mosaic.softmax import NO_KEY
from pallas_ops.mosaic.threads import WARPS, shuffle
from pallas_ops.mosaic.warp_mma import ROWS
from pallas_ops.references.ternary import BITS
from pallas_ops.ternary.attention.plan import Plan
from pallas_ops.ternary.attention.source import Source, slots_for_keys, slots_for_values
from pallas_ops.ternary.attention.unpacking import KEYS, as_pairs, as_trits

WIDEST = 128
"""Each of four lanes has a word of a key, and each thread a column of the result."""

_SLOTS = 2  # With more on its way, memory gets slower.


class Shared(NamedTuple):
    """`merging` is `[WARPS, ROWS, _]`: each softmax's values, then its peak and its total."""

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
            plgpu.SMEM((WARPS, ROWS, chunks * RUN + 2), jnp.float32),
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
        return self.shared.merging.shape[2] - 2

    def _fetch(self, step: Array) -> None:
        shared, slot = self.shared, lax.rem(step, _SLOTS)
        self.source.fetch_keys(step, shared.keys, slot, shared.is_full.at[slot])
        self.source.fetch_values(step, shared.values, slot, shared.is_full.at[slot])

    def _queries(self, q: Any, float_queries: bool) -> list[Register]:
        """In pairs, the channels of the lane's word. Any order will do if the keys' is the same."""
        (row, word), plan = _place(), self.source.plan
        row = plan.row_of(self.source.task, jnp.minimum(row, plan.rows - 1))
        values = threads.read_run(q, [row, jnp.minimum(word * BITS, q.shape[1] - BITS)], BITS)
        values = values if float_queries else list(map(as_trits, values))
        pairs = (registers.pair_of(*pair, dtype=q.dtype) for pair in itertools.batched(values, 2))
        return [jnp.where(word < plan.words, pair, 0) for pair in pairs]

    def _attend(
        self, queries: Sequence[Register], dtype: Any, step: Array, state: _State
    ) -> _State:
        shared, slot, lane = self.shared, lax.rem(step, _SLOTS), threads.lane_index()
        plgpu.barrier_wait(shared.is_full.at[slot])
        scores = [x for half in (0, 8) for x in self._scores(queries, dtype, step, slot, half)]
        peak = functools.reduce(jnp.maximum, scores, state.peak)
        for other in lane ^ 1, lane ^ 2:
            peak = jnp.maximum(peak, shuffle(peak, other))
        weights, fade = [jnp.exp2(score - peak) for score in scores], jnp.exp2(state.peak - peak)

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
        (row, word), source, task = _place(), self.source, self.source.task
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
        (row, quarter), merging, width = _place(), self.shared.merging, self._width
        own, total, lane = [threads.warp_index(), row], state.total, threads.lane_index()
        for other in lane ^ 1, lane ^ 2:
            total += shuffle(total, other)
        for tile, pair in enumerate(state.values):
            for i, value in enumerate(pair):
                threads.write(merging, [*own, 8 * tile + 2 * quarter + i], value)
        for i, value in enumerate((state.peak, total)):
            threads.write(merging, [*own, width + i], value, where=quarter == 0)
        threads.synchronize()
        pl.loop(0, self.source.plan.rows)(functools.partial(self._write, results))

    def _write(self, results: Sequence[Any], row: Array) -> None:
        (plan, task), column = (self.source.plan, self.source.task), thread_index()
        values, peaks, totals = (
            [threads.read(self.shared.merging, [warp, row, i]) for warp in range(WARPS)]
            for i in (jnp.minimum(column, self._width - 1), self._width, self._width + 1)
        )
        peak = functools.reduce(jnp.maximum, peaks)
        shares = [jnp.exp2(x - peak) for x in peaks]
        value, total = (threads.total(map(jnp.multiply, shares, x)) for x in (values, totals))
        place = plan.row_of(task, row, task.part)
        out = jnp.where(total == 0, 0.0, value / total)
        threads.write(results[0], [place, column], out, where=column < results[0].shape[1])
        if plan.parts > 1:
            threads.write(
                results[1], [place], peak * math.log(2) + jnp.log(total), where=column == 0
            )


def _place() -> tuple[Register, Register]:
    """The lane's row, and which of the row's four lanes it is."""
    return threads.lane_index() >> 2, threads.lane_index() & 3
