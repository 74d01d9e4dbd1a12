"""The kernel for up to 8 rows, as in a decoding step.

Each warp loads its own keys and values straight into its operands, and keeps a softmax of its own.
So no warp waits for another until they merge at the end, and many warps hide each other's latency.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.paged.problem import Problem
from pallas_ops.mosaic import registers, threads, warp_mma, warp_softmax
from pallas_ops.mosaic.launch import ceil_div, launch, split_index
from pallas_ops.mosaic.registers import THREADS, Register, thread_index
from pallas_ops.mosaic.softmax import MOST_KEYS, MOST_PARTS, NO_KEY
from pallas_ops.mosaic.threads import WARPS, shuffle
from pallas_ops.runtime import gpu

_STEP_BYTES = 8192  # That a warp has on their way at once.
_RESIDENT = 3  # The warpgroups whose registers fit a multiprocessor.


def takes(q: Array, k_cache: Array, v_cache: Array) -> bool:
    rows = q.shape[-3] * q.shape[-2] // k_cache.shape[-2]
    fit = (x.shape[-1] % 32 == 0 and x.shape[-1] <= THREADS for x in (k_cache, v_cache))
    return rows <= warp_mma.ROWS and all(fit)


class Split(NamedTuple):
    """The warpgroups of a key head's `parts` blocks take turns, each of their warps with `keys`."""

    parts: int
    warpgroups: int
    keys: int

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        keys = 32 if 32 * problem.key_bytes <= _STEP_BYTES else 16
        steps = pl.cdiv(problem.most_seen, WARPS * keys)
        heads, multiprocessors = problem.sequences * problem.key_heads, gpu.multiprocessors()
        # Narrow keys take more arithmetic for their bytes, and so more warps.
        is_crowded = heads > multiprocessors * keys // 16
        is_tiny = heads * steps <= 2 * multiprocessors
        warpgroups = min(1 if is_crowded else 2 if is_tiny else _RESIDENT, steps)
        to_fill = min(
            _RESIDENT // warpgroups * multiprocessors // heads, pl.cdiv(steps, warpgroups)
        )
        parts = max(to_fill, pl.cdiv(problem.most_seen, MOST_KEYS))
        return cls(min(parts, MOST_PARTS), warpgroups, keys)


def parts(problem: Problem) -> int:
    return Split.fit(problem).parts


def attend(problem: Problem, inputs: Any, result_types: Any) -> list[Array]:
    split, width = Split.fit(problem), result_types[0].shape[1]

    def body(block: Array, inputs: Any, results: Any, merging: Any, are_done: Any) -> None:
        (q, caches, table, lengths), warpgroup = inputs, lax.axis_index("warpgroup")
        index, key_head = split_index(block, problem.key_heads)
        sequence, part = split_index(index, split.parts)
        (k, v), (first, stop) = caches, problem.keys_seen(lengths[sequence])
        warp = _Warp(problem, split, k, v, table.at[sequence], sequence, key_head, first, stop)
        warp.hand_over(warp.run(q, part * split.warpgroups + warpgroup), merging.at[warpgroup])
        plgpu.barrier_arrive(are_done)
        plgpu.barrier_wait(are_done)

        @pl.loop(0, ceil_div(problem.rows - warpgroup, split.warpgroups))
        def _(lap: Array) -> None:
            row = lap * split.warpgroups + warpgroup
            place = part * problem.all_rows + problem.place(sequence, key_head, row)
            warp_softmax.merge(merging, row, results, place)

    return launch(
        "paged_attention",
        body,
        blocks=problem.sequences * split.parts * problem.key_heads,
        inputs=inputs,
        result_types=result_types,
        shared=[
            warp_softmax.for_merging(split.warpgroups, problem.rows, width),
            plgpu.Barrier(num_arrivals=split.warpgroups),
        ],
        by_thread=True,
        warpgroups=split.warpgroups,
    )


@dataclass(frozen=True)
class _Channels:
    """A head of a cache, dealt to `lanes` lanes in runs of up to 16 bytes."""

    count: int
    run: int
    lanes: int

    @classmethod
    def of(cls, cache: Any, key_heads: int, lanes: int) -> Self:
        count = cache.shape[1] // key_heads
        return cls(count, math.gcd(count // lanes, 16 // cache.dtype.itemsize), lanes)

    @property
    def starts(self) -> range:
        """Of the first lane's runs."""
        return range(0, self.count, self.lanes * self.run)

    def read(self, ref: Any, row: Register, lane: Register, head: Any = 0) -> list[Register]:
        index = row, head * self.count + lane * self.run
        return threads.read_words(ref, index, self.starts, self.run)


class _State(NamedTuple):
    """The peak and the total are of the lane's row. The values are transposed, 16 channels each."""

    peak: Register
    total: Register
    values: list[Sequence[Register]]


@dataclass(frozen=True)
class _Warp:
    """Lane `4g + q` holds query `g`. Of every 8 it loads key `g`, and values `2q` and `2q + 1`."""

    problem: Problem
    split: Split
    k_cache: Any
    v_cache: Any
    table: Any
    sequence: Array
    key_head: Array
    first: Array
    stop: Array

    def run(self, q: Any, turn: Array) -> _State:
        problem, split, (row, quarter) = self.problem, self.split, warp_mma.place()
        place = problem.place(self.sequence, self.key_head, jnp.minimum(row, problem.rows - 1))
        queries = self._key_channels.read(q, place, quarter)
        start = self.first + turn * WARPS * split.keys
        stride = split.parts * split.warpgroups * WARPS * split.keys
        top, in_step = start + threads.warp_index() * split.keys, thread_index() & split.keys - 1
        any_seen = self._slot(threads.each(self.first))  # What lies past the end may be NaN.

        def step(i: Array, carry: tuple[Register, _State]) -> tuple[Register, _State]:
            key = top + i * stride
            slots = jnp.where(key + in_step < self.stop, carry[0], any_seen)
            later = self._slot(key + in_step + stride)
            return later, self._attend(queries, q.dtype, key, slots, carry[1])

        zero, steps = threads.each(0.0), ceil_div(jnp.maximum(self.stop - start, 0), stride)
        state = _State(
            threads.each(NO_KEY), zero, [[zero] * 4] * (self._value_channels.count // 16)
        )
        return lax.fori_loop(0, steps, step, (self._slot(top + in_step), state))[1]

    def hand_over(self, state: _State, merging: Any) -> None:
        (eighth, quarter), channels = warp_mma.place(), self._value_channels
        pairs = [start + i for start in channels.starts for i in range(0, channels.run, 2)]
        for pair, values in zip(pairs, state.values, strict=True):
            for (channel, row), value in zip(
                itertools.product((0, 1), repeat=2), values, strict=True
            ):
                warp_softmax.hand_over(
                    merging, 2 * quarter + row, eighth * channels.run + pair + channel, value
                )
        warp_softmax.hand_over_softmax(merging, state.peak, state.total)

    @property
    def _key_channels(self) -> _Channels:
        return _Channels.of(self.k_cache, self.problem.key_heads, 4)

    @property
    def _value_channels(self) -> _Channels:
        return _Channels.of(self.v_cache, self.problem.key_heads, 8)

    def _slot(self, key: Register) -> Register:
        number, offset = split_index(
            jnp.minimum(key, self.problem.capacity - 1), self.problem.page_size
        )
        return self.problem.slot(self.sequence, threads.read(self.table, [number]), offset)

    def _attend(
        self, queries: Sequence[Register], dtype: Any, top: Register, slots: Register, state: _State
    ) -> _State:
        """To the keys from `top` on, each of whose `slots` is in a lane."""
        (row, quarter), eights = warp_mma.place(), range(0, self.split.keys, 8)
        own = [first + 2 * quarter + i for first in eights for i in (0, 1)]
        keys = [
            self._key_channels.read(
                self.k_cache, shuffle(slots, first + row), quarter, self.key_head
            )
            for first in eights
        ]
        values = [
            self._value_channels.read(self.v_cache, shuffle(slots, i), row, self.key_head)
            for i in own
        ]
        products = (x for words in keys for x in self._products(queries, words, dtype))
        scores = [self._score(top + i, x) for i, x in zip(own, products, strict=True)]
        peak, weights, fade = warp_softmax.weigh(scores, state.peak)
        fades = [shuffle(fade, 8 * quarter + 4 * i) for i in (0, 1)] * 2
        sums: list[Sequence[Register]] = [list(map(jnp.multiply, x, fades)) for x in state.values]
        for sixteen in itertools.batched(zip(weights, values, strict=True), 4):
            sums = self._with_values(sums, *zip(*sixteen, strict=True))
        return _State(peak, state.total * fade + threads.total(weights), sums)

    def _products(self, queries: Sequence[Register], words: Any, dtype: Any) -> list[Register]:
        """The operand's other 8 rows hold further channels, where zeros would take up registers."""
        pairs, zero = _pairs(words, self.k_cache.dtype, dtype), threads.each(0.0)
        upper = lower = [zero] * 4
        for i in range(0, len(pairs), 4):
            left = [queries[i + j] for j in (0, 2, 1, 3)]
            upper = warp_mma.multiply_add(left, pairs[i : i + 2], upper, dtype)
            lower = warp_mma.multiply_add(left, pairs[i + 2 : i + 4], lower, dtype)
        return list(map(jnp.add, upper[:2], lower[2:]))

    def _score(self, key: Register, product: Register) -> Register:
        """Masked, and in base 2."""
        problem = self.problem
        query = jnp.minimum(lax.div(warp_mma.place()[0], problem.group), problem.queries - 1)
        behind = self.stop - problem.queries + query - key
        is_seen = (
            behind >= 0 if problem.window is None else (behind >= 0) & (behind <= problem.window)
        )
        return jnp.where(is_seen, product * (problem.scale * math.log2(math.e)), -jnp.inf)

    def _with_values(self, sums: Any, weights: Any, values: Any) -> list[Sequence[Register]]:
        """FP8 widens to f16 in one instruction, whatever the dtype of the queries."""
        stored = self.v_cache.dtype
        half = stored if stored.itemsize == 2 else jnp.float16
        right = [registers.pair_of(*pair, dtype=half) for pair in itertools.batched(weights, 2)]
        by_channel = zip(*map(partial(_pairs, stored=stored, dtype=half), values), strict=True)
        lefts = (
            registers.transposed(a, b) + registers.transposed(c, d) for a, b, c, d in by_channel
        )
        return [
            warp_mma.multiply_add(left, right, total, half)
            for left, total in zip(lefts, sums, strict=True)
        ]


def _pairs(words: Sequence[Register], stored: Any, dtype: Any) -> list[Register]:
    shifts = (0,) if stored.itemsize == 2 else (0, 16)
    return [registers.convert(word >> shift, stored, dtype) for word in words for shift in shifts]
