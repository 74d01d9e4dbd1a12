"""The `mma.sync` kernel for a paged cache, for up to 8 packed rows, as in a decoding step.

There is no producer and no pipeline in shared memory. Each warp loads its own keys and values
straight into its operands, and keeps a softmax of its own. So no warp waits for another until the
epilogue merges them, and many warps hide each other's latency.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention import paged, split_kv
from pallas_ops.attention.epilogue import WarpEpilogue
from pallas_ops.attention.kv.paged import PageTable, RegisterLoader
from pallas_ops.attention.paged import Problem
from pallas_ops.attention.seqlen import KeyRange
from pallas_ops.attention.softmax import WarpSoftmax
from pallas_ops.mosaic import registers, sm80, threads
from pallas_ops.mosaic.launch import ceil_div, launch, split_index, warpgroup_index
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import THREADS, Register, thread_index
from pallas_ops.mosaic.threads import WARPS, shuffle
from pallas_ops.runtime import gpu

_STEP_BYTES = 8192  # That a warp has in flight at once.
_RESIDENT = 3  # The warpgroups whose registers fit an SM.

type _Acc = list[Sequence[Register]]
"""The transposed output: an `mma.sync` accumulator for each 16 channels of the 8 rows."""


def refuses(q: Array, k_cache: Array, v_cache: Array, *others: Any, **_: Any) -> str | None:
    if refusal := paged.refuses_dtypes(q, k_cache, v_cache):
        return refusal
    if q.shape[-3] * q.shape[-2] // k_cache.shape[-2] > sm80.MMA_ROWS:
        return f"the decoding kernel takes up to {sm80.MMA_ROWS} query rows for a key head"
    if any(x.shape[-1] % 32 or x.shape[-1] > THREADS for x in (k_cache, v_cache)):
        return "the decoding kernel takes head sizes of 32, 64, 96 and 128"
    return None


@dataclass(frozen=True)
class Config:
    """The warps of a KV head's `splits` blocks take turns at its keys, `tile_n` at a time."""

    splits: int
    warpgroups: int
    tile_n: int

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        tile_n = 32 if 32 * problem.layout.token_bytes <= _STEP_BYTES else 16
        steps = pl.cdiv(problem.most_keys, WARPS * tile_n)
        heads, sms = problem.gqa.sequences * problem.gqa.kv_heads, gpu.sm_count()
        # Narrow keys take more arithmetic for their bytes, and so more warps.
        is_crowded, is_tiny = heads > sms * tile_n // 16, heads * steps <= 2 * sms
        warpgroups = min(1 if is_crowded else 2 if is_tiny else _RESIDENT, steps)
        to_fill = min(_RESIDENT // warpgroups * sms // heads, pl.cdiv(steps, warpgroups))
        return cls(split_kv.within_limits(to_fill, problem.most_keys), warpgroups, tile_n)


def _run(problem: Problem, inputs: Any, result_types: Any) -> list[Array]:
    config, gqa = Config.fit(problem), problem.gqa

    def kernel(
        block: Array, inputs: Any, results: Any, epilogue: WarpEpilogue, are_done: Barrier
    ) -> None:
        (q, caches, page_table, lengths), warpgroup = inputs, warpgroup_index()
        index, kv_head = split_index(block, gqa.kv_heads)
        sequence, split = split_index(index, config.splits)
        k, v = (
            RegisterLoader(cache, kv_head, cache.shape[1] // gqa.kv_heads, lanes)
            for cache, lanes in zip(caches, (4, 8), strict=True)
        )
        table = PageTable(problem.layout, page_table.at[sequence], sequence)
        warp = _Warp(problem, config, k, v, table, problem.key_range(lengths[sequence]))
        softmax, acc = warp.mainloop(q, split * config.warpgroups + warpgroup)
        warp.hand_over(softmax, acc, epilogue, warpgroup)
        plgpu.barrier_arrive(are_done)
        plgpu.barrier_wait(are_done)

        @pl.loop(0, ceil_div(gqa.rows - warpgroup, config.warpgroups))
        def _(i: Array) -> None:
            row = i * config.warpgroups + warpgroup
            index = split * gqa.total_rows + gqa.flat_index(sequence, kv_head, row)
            epilogue.store(results, index, row)

    return launch(
        "paged_attention",
        kernel,
        blocks=gqa.sequences * config.splits * gqa.kv_heads,
        inputs=inputs,
        result_types=result_types,
        shared=[
            WarpEpilogue.scratch(config.warpgroups, gqa.rows, result_types[0].shape[1]),
            plgpu.Barrier(num_arrivals=config.warpgroups),
        ],
        by_thread=True,
        warpgroups=config.warpgroups,
    )


@dataclass(frozen=True)
class _Warp:
    """Lane `4g + q` holds query `g`. Of each 8 tokens it loads key `g` and values `2q, 2q + 1`."""

    problem: Problem
    config: Config
    k: RegisterLoader
    v: RegisterLoader
    table: PageTable
    keys: KeyRange

    def mainloop(self, q: Ref, turn: Array) -> tuple[WarpSoftmax, _Acc]:
        """Attends to the warp's tiles, as one of the warpgroup that has place `turn` in a round."""
        gqa, config, (row, quarter) = self.problem.gqa, self.config, sm80.lane_coordinates()
        index = gqa.flat_index(self.table.sequence, self.k.kv_head, jnp.minimum(row, gqa.rows - 1))
        queries = self.k.load_like(q, index, quarter)
        start = self.keys.start + turn * WARPS * config.tile_n
        stride = config.splits * config.warpgroups * WARPS * config.tile_n
        first = start + threads.warp_index() * config.tile_n
        in_tile = thread_index() & config.tile_n - 1
        any_seen = self.table.slot(threads.each(self.keys.start))  # Past the end may be NaN.

        def step(i: Array, carry: Any) -> Any:
            key = first + i * stride
            slots = jnp.where(key + in_tile < self.keys.stop, carry[0], any_seen)
            later = self.table.slot(key + in_tile + stride)
            return later, *self._attend(queries, q.dtype, key, slots, *carry[1:])

        acc = [[threads.each(0.0)] * 4] * (self.v.dim // 16)
        carry = self.table.slot(first + in_tile), WarpSoftmax.empty(), acc
        return lax.fori_loop(0, KeyRange(start, self.keys.stop).tiles(stride), step, carry)[1:]

    def hand_over(
        self, softmax: WarpSoftmax, acc: _Acc, epilogue: WarpEpilogue, warpgroup: Array
    ) -> None:
        """Gives the warp's results to the epilogue, with their channels back in order."""
        (eighth, quarter), v = sm80.lane_coordinates(), self.v
        pairs = [start + i for start in v.starts for i in range(0, v.run, 2)]
        for pair, values in zip(pairs, acc, strict=True):
            for (channel, row), x in zip(itertools.product((0, 1), repeat=2), values, strict=True):
                epilogue.put(warpgroup, 2 * quarter + row, eighth * v.run + pair + channel, x)
        epilogue.put_softmax(warpgroup, softmax)

    def _attend(
        self,
        queries: Sequence[Register],
        dtype: DTypeLike,
        first: Register,
        slots: Register,
        softmax: WarpSoftmax,
        acc: _Acc,
    ) -> tuple[WarpSoftmax, _Acc]:
        """Takes one step over the keys from `first` on, each of whose `slots` is in a lane."""
        (row, quarter), eights = sm80.lane_coordinates(), range(0, self.config.tile_n, 8)
        own = [eight + 2 * quarter + i for eight in eights for i in (0, 1)]
        keys = [self.k.load(shuffle(slots, eight + row), quarter) for eight in eights]
        values = [self.v.load(shuffle(slots, i), row) for i in own]
        scores = [x for words in keys for x in self._qk(queries, words, dtype)]
        mask = partial(self._mask, [first + i for i in own])
        softmax, probs, rescale = softmax.update(scores, self.problem.variant, mask)
        rescales = [shuffle(rescale, 8 * quarter + 4 * i) for i in (0, 1)] * 2
        acc = [list(map(jnp.multiply, x, rescales)) for x in acc]
        for sixteen in itertools.batched(zip(probs, values, strict=True), 4):
            acc = self._pv(acc, *zip(*sixteen, strict=True))
        return softmax, acc

    def _qk(self, queries: Sequence[Register], words: Any, dtype: DTypeLike) -> list[Register]:
        """Scores 8 keys. Rows 8 to 15 hold further channels, as zeros would take registers."""
        pairs = self.k.as_pairs(words, dtype)
        upper = lower = [threads.each(0.0)] * 4
        for i in range(0, len(pairs), 4):
            left = [queries[i + j] for j in (0, 2, 1, 3)]
            upper = sm80.mma(left, pairs[i : i + 2], upper, dtype)
            lower = sm80.mma(left, pairs[i + 2 : i + 4], lower, dtype)
        return list(map(jnp.add, upper[:2], lower[2:]))

    def _mask(self, keys: Sequence[Register], scores: Sequence[Register]) -> list[Register]:
        problem, gqa = self.problem, self.problem.gqa
        query = jnp.minimum(gqa.query(sm80.lane_coordinates()[0]), gqa.queries - 1)
        mask = partial(problem.mask.apply_to_key, position=problem.position(self.keys, query))
        return list(map(mask, scores, keys))

    def _pv(self, acc: _Acc, probs: Any, values: Any) -> _Acc:
        """Adds 16 values. FP8 widens to f16 in one instruction, whatever the queries' dtype."""
        stored = self.v.cache.dtype
        dtype = stored if stored.itemsize == 2 else jnp.float16
        right = [registers.pair_of(*pair, dtype=dtype) for pair in itertools.batched(probs, 2)]
        by_channel = zip(*(self.v.as_pairs(words, dtype) for words in values), strict=True)
        lefts = (
            registers.transposed(a, b) + registers.transposed(c, d) for a, b, c, d in by_channel
        )
        return [sm80.mma(left, right, x, dtype) for left, x in zip(lefts, acc, strict=True)]


paged_attention = partial(paged.paged_attention, lambda problem: Config.fit(problem).splits, _run)
