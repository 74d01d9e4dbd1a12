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

from pallas_ops.attention import paged
from pallas_ops.attention.epilogue import WarpEpilogue
from pallas_ops.attention.kv.paged import PageTable, RegisterLoader
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.paged import Problem
from pallas_ops.attention.query_tiles import QueryTile, token_of
from pallas_ops.attention.seqlen import KeyRange
from pallas_ops.attention.softmax import WarpSoftmax
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic import registers, sm80, threads
from pallas_ops.mosaic.launch import ceil_div, launch, split_index, warpgroup_index
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import THREADS, Register, thread_index
from pallas_ops.mosaic.threads import WARPS, shuffle
from pallas_ops.runtime import gpu

_STEP_BYTES = 8192  # That a warp has in flight at once.
_RESIDENT = 3  # The warpgroups whose registers fit an SM.
_CROWDED_WAVES = 2  # Of blocks, so that the last to finish are short.

type _Acc = list[Sequence[Register]]
"""The transposed output: an `mma.sync` accumulator for each 16 channels of the 8 rows."""


def refuses(
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    cu_seqlens: Any,
    *rest: Any,
    **_: Any,
) -> str | None:
    if refusal := paged.refuses_arrays(q, [k, v], table, rest[-1]):
        return refusal
    if cu_seqlens is not None or q.shape[-3] * q.shape[-2] // k.shape[-2] > sm80.MMA_ROWS:
        return (
            f"the decoding kernel takes a fixed number of up to {sm80.MMA_ROWS} rows for a key head"
        )
    if any(x.shape[-1] % 32 or x.shape[-1] > THREADS for x in (k, v)):
        return "the decoding kernel takes head sizes of 32, 64, 96 and 128"
    return None


@dataclass(frozen=True)
class Config:
    """The warps of a block take turns at its keys, `tile_n` at a time.

    Attributes:
      shares: The equal blocks that would keep the GPU busy to the end.
    """

    warpgroups: int
    tile_n: int
    shares: int

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        tile_n = 32 if 32 * problem.layout.token_bytes <= _STEP_BYTES else 16
        steps = pl.cdiv(problem.most_keys, WARPS * tile_n)
        heads, sms = problem.gqa.sequences * problem.gqa.kv_heads, gpu.sm_count()
        # Narrow keys take more arithmetic for their bytes, and so more warps.
        is_crowded, is_busy = heads > sms * tile_n // 16, tile_n > 16 and heads > sms // 4
        warpgroups = min(1 if is_crowded else _RESIDENT if is_busy else 2, steps)
        waves = _CROWDED_WAVES if is_crowded else 1
        return cls(warpgroups, tile_n, waves * (_RESIDENT // warpgroups) * sms)

    @property
    def stride(self) -> int:
        """The keys that a block takes in one step."""
        return self.warpgroups * WARPS * self.tile_n


def attend(problem: Problem) -> list[Array]:
    """A block takes one tile and KV head. The GPU starts them in order, and so longest first."""
    config, gqa = Config.fit(problem), problem.gqa
    split = problem.split(gqa.rows, config.stride, config.shares)
    (tiles, slots), width = problem.schedule(split), problem.value_dim

    def kernel(
        block: Array, inputs: Any, results: Any, epilogue: WarpEpilogue, are_done: Barrier
    ) -> None:
        (tiles, mask, variant, (q, caches, page_table)), warpgroup = inputs, warpgroup_index()
        number, kv_head = split_index(block, gqa.kv_heads)
        tile, variant = QueryTile.read(tiles, number), variant.loaded()

        def store(i: Array) -> None:
            row, sink = i * config.warpgroups + warpgroup, None
            if variant.sinks is not None:
                head = kv_head * gqa.group + lax.rem(row, gqa.group)
                sink = threads.each(tile.sink(variant.sinks[head]))
            softmax, acc = epilogue.merged(row)
            merged = softmax.finish(acc, variant, sink)
            index = gqa.flat_index(0, kv_head, tile.row + row)
            whole = partial(epilogue.store, results[0], index, *merged)
            partly = partial(epilogue.store, results[1], split.partial_index(number, kv_head, row))
            lax.cond(tile.splits > 1, partial(partly, *merged), whole) if slots else whole()

        @pl.when(tile.row < tile.row_stop)
        def _() -> None:
            k, v = (
                RegisterLoader(cache, kv_head, cache.shape[1] // gqa.kv_heads, lanes)
                for cache, lanes in zip(caches, (4, 8), strict=True)
            )
            table = PageTable(problem.layout, page_table.at[tile.sequence], tile.sequence)
            warp = _Warp(problem, config, mask, variant, k, v, table, tile)
            warp.hand_over(*warp.mainloop(q, warpgroup), epilogue, warpgroup)
            plgpu.barrier_arrive(are_done)
            plgpu.barrier_wait(are_done)
            pl.loop(0, ceil_div(gqa.rows - warpgroup, config.warpgroups))(store)

    results, partials = launch(
        "paged_attention",
        kernel,
        blocks=len(tiles) * gqa.kv_heads,
        inputs=(tiles, problem.mask, problem.variant, problem.sources),
        result_types=(problem.result_types(width), split.partial_types(slots, width)),
        shared=[
            WarpEpilogue.scratch(config.warpgroups, gqa.rows, width),
            plgpu.Barrier(num_arrivals=config.warpgroups),
        ],
        by_thread=True,
        warpgroups=config.warpgroups,
    )
    return split.combine(tiles, partials, results)


@dataclass(frozen=True)
class _Warp:
    """Lane `4g + q` holds query `g`. Of each 8 tokens it loads key `g` and values `2q, 2q + 1`."""

    problem: Problem
    config: Config
    mask: Mask
    variant: Variant
    k: RegisterLoader
    v: RegisterLoader
    table: PageTable
    tile: QueryTile

    def mainloop(self, q: Ref, turn: Array) -> tuple[WarpSoftmax, _Acc]:
        """Attends to the warp's tiles, as one of the warpgroup that has place `turn` in a round."""
        gqa, config, quarter = self.problem.gqa, self.config, sm80.lane_coordinates()[1]
        index = gqa.flat_index(0, self.k.kv_head, self._row)
        queries, keys, stride = self.k.load_like(q, index, quarter), self.tile.keys, config.stride
        start = keys.start + turn * WARPS * config.tile_n
        first = start + threads.warp_index() * config.tile_n
        in_tile = thread_index() & config.tile_n - 1
        any_seen = self.table.slot(threads.each(keys.start))  # Past the end may be NaN.

        def step(i: Array, carry: Any) -> Any:
            key = first + i * stride
            slots = jnp.where(key + in_tile < keys.stop, carry[0], any_seen)
            later = self.table.slot(key + in_tile + stride)
            return later, *self._attend(queries, q.dtype, key, slots, *carry[1:])

        acc = [[threads.each(0.0)] * 4] * (self.v.dim // 16)
        carry = self.table.slot(first + in_tile), WarpSoftmax.empty(), acc
        return lax.fori_loop(0, KeyRange(start, keys.stop).tiles(stride), step, carry)[1:]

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
        softmax, probs, rescale = softmax.update(scores, self.variant, mask)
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
        token = token_of(self._row, self.problem.gqa.group)
        mask = partial(self.mask.apply_to_key, position=token + self.tile.shift, token=token)
        return list(map(mask, scores, keys))

    @property
    def _row(self) -> Register:
        """The lane's packed row. Lanes past the last repeat it."""
        return self.tile.row + jnp.minimum(sm80.lane_coordinates()[0], self.problem.gqa.rows - 1)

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
