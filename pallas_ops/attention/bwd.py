"""Attention's backward kernel: the persistent kernel, on `wgmma` or on `mma.sync`.

It is launched for each side. A work tile keeps some rows of its own side in shared memory, while a
producer warpgroup streams those of the other side past them. For dq its own side is (q, d_out), and
for dk and dv it is (k, v). Each launch computes the scores again, but adds nothing atomically, so
every run gives the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention import query_tiles, tile_queue
from pallas_ops.attention.config import Config
from pallas_ops.attention.kv.stream import Helper
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.attention.persistent import PersistentKernel
from pallas_ops.attention.query_tiles import Offsets, QueryTile, token_of
from pallas_ops.attention.scheduler import TileScheduler, WorkTile, heads_in_l2
from pallas_ops.attention.tile_queue import TileQueue
from pallas_ops.attention.variant import LOG2_E, Variant
from pallas_ops.mosaic import gather, indexed, sm90, tma
from pallas_ops.mosaic.cores import Cores
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import thread_index
from pallas_ops.mosaic.sm90 import MMA_M
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.attention import Window

_MOST_CHUNKS = 4  # Of the results, in a consumer's registers.


class _Saved(NamedTuple):
    """What the launch for dq works out the queries' statistics from, by rows as in a `_Side`."""

    out: Ref
    lse: Ref
    d_lse: Ref | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Side:
    """The pair (q, d_out) or (k, v), as `[rows, D]`, whose heads are packed as `gqa` says.

    Attributes:
      stats: For the queries, `[2, kv_heads, packed rows]`: the base-2 log-sum-exp, and -delta.
        The launch for dq writes them, and has `_Saved` in their place.
    """

    arrays: Sequence[Ref]
    stats: Any
    gqa: PackGQA = field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Sequence[Array], kv_heads: int, stats: _Saved | None = None) -> Self:
        gqa = PackGQA.of(arrays[0].reshape(-1, *arrays[0].shape[-2:]), kv_heads)
        return cls(list(map(_by_rows, arrays)), stats, gqa)

    @property
    def chunks(self) -> list[int]:
        return [pl.cdiv(x.shape[1], ATOM) for x in self.arrays]

    def index(self, head: Array, row: Array, stop: Array) -> Array:
        return jnp.where(row < stop, self.gqa.flat_index(0, head, row), -1)

    @property
    def streams_in_reverse(self) -> bool:
        """Under a causal mask all tiles see the last queries, which go first to meet in L2."""
        return self.stats is not None


def _by_rows(x: Array) -> Array:
    return jnp.pad(x.reshape(-1, x.shape[-1]), [(0, 0), (0, -x.shape[-1] % 8)])


def attention_backward(
    has_wgmma: bool,
    *arrays: Array,
    window: Window,
    aligns_ends: bool,
    scale: float,
    softcap: float | None,
) -> list[Array]:
    q, k, v, d_out, out, lse, d_lse, cu_seqlens, cu_seqlens_k = arrays
    saved = _Saved(_by_rows(out), *jax.tree.map(jnp.ravel, (lse, d_lse)))
    queries, keys = _Side.of([q, d_out], k.shape[-2], saved), _Side.of([k, v], k.shape[-2])
    batch = math.prod(q.shape[:-3])
    of_q, of_k = (
        (cu_seqlens.reshape(batch, -1), q.shape[-3]),
        (cu_seqlens_k.reshape(batch, -1), k.shape[-3]),
    )

    def sequences(own: Any, other: Any) -> QueryTile:
        found = Offsets(*own, *other).sequences()
        return found if aligns_ends else found._replace(shift=found.key_start - found.row)

    run = partial(_launch, has_wgmma, Variant(scale, softcap))
    launches = [[0, 1]] if sum(keys.chunks) <= _MOST_CHUNKS else [[0], [1]]
    dq, stats, *counters = run(queries, keys, sequences(of_q, of_k), Mask(*window), [0])
    queries = replace(queries, stats=stats.reshape(2, k.shape[-2], -1))
    results, mask = [dq], Mask(*window[::-1])
    for wanted, counter in zip(launches, counters, strict=False):
        results += run(keys, queries, sequences(of_k, of_q), mask, wanted, counter)
    pairs = zip(results, (q, k, v), strict=True)
    return [x[:, : like.shape[-1]].reshape(like.shape) for x, like in pairs]


def _launch(
    has_wgmma: bool,
    variant: Variant,
    own: _Side,
    other: _Side,
    sequences: QueryTile,
    mask: Mask,
    wanted: Sequence[int],
    counter: Array | None = None,
) -> list[Array]:
    """Returns the cotangents of the `wanted` of its own arrays. The schedule counts in tokens.

    Tiles of keys are few and uneven, so they come from a `TileQueue` on the `counter`. The launch
    for dq also returns the stats, and a counter for each launch that may follow.
    """
    gqa, group = own.gqa, other.gqa.group
    config = Config.for_gradients(own.chunks, sum(own.chunks[i] for i in wanted), has_wgmma)
    rows = sequences.with_gqa_packing(gqa.group)
    tile = QueryTile(*query_tiles.query_tiles(rows, gqa.rows, config.tile_m).T)
    start, stop = tile.keys_seen(mask, gqa.group, config.tile_m)
    tile = tile._replace(key_start=start * group, key_stop=stop * group)
    tiles = query_tiles.longest_first(tile.as_list(), Mask(), config.tile_m)
    left, right = mask.left, mask.right
    by_row = Mask(left and left * group, None if right is None else (right + 1) * group - 1)

    def consume(index: Array, scheduler: TileScheduler, *rest: Any) -> None:
        variant, loader, ((own, other), _), results, _ = rest
        consumer = _Consumer(index, config, by_row, variant, loader, own, other, wanted, results)
        if counter is None:
            pl.when((scheduler.block == 0) & (index == 0))(partial(tile_queue.clear, results[2:]))
        replace(scheduler, queue=loader.queue()).each_tile(consumer.visit, even_if_empty=True)

    head_bytes = sum(x.size * x.dtype.itemsize for x in other.arrays) // gqa.kv_heads
    kernel = PersistentKernel(
        config, gqa.kv_heads, gqa.group, heads_in_l2(gqa.kv_heads, head_bytes)
    )
    types = [jax.ShapeDtypeStruct(own.arrays[i].shape, own.arrays[i].dtype) for i in wanted]
    if own.stats:
        types.append(jax.ShapeDtypeStruct((2 * gqa.total_rows,), jnp.float32))
        types += [jax.ShapeDtypeStruct((1,), jnp.int32)] * len(other.arrays)
    return kernel.launch(
        "attention_backward_dq" if own.stats else "attention_backward_dkv",
        (tiles, Mask(), variant, ((own, other), counter)),
        types,
        _Loader.scratch(config, own),
        [Helper(40, _Loader.produce)],
        consume,
    )


class _Loader(NamedTuple):
    """A pipeline for each side. A stage has `[chunks, rows, ATOM]` of both its arrays.

    Attributes:
      words: If the queries are streamed, their stats for each stage, as `[stages + 1, 2, rows]`.
      indices: Then also the `TileQueue`'s pipeline. It has the last of the `words`, since shared
        memory is given out by the KiB and none is left.
    """

    own: Pipeline
    other: Pipeline
    words: Ref | None
    indices: Pipeline | None

    @classmethod
    def scratch(cls, config: Config, side: _Side) -> Self:
        dtype, stages = side.arrays[0].dtype, config.kv_stages

        def pipeline(stages: int, rows: int, has_wgmma: bool) -> Pipeline:
            smem = [
                tma.in_squares(stages, n, dtype, has_wgmma)
                if has_wgmma
                else [tma.swizzled_smem((stages, n, rows, ATOM), dtype)]
                for n in side.chunks
            ]
            return Pipeline.scratch(smem, stages, arrivals=1, consumers=config.consumers)

        own = pipeline(config.q_stages, config.tile_m, False)
        other = pipeline(stages, config.tile_n, config.has_wgmma)
        if side.stats:
            return cls(own, other, None, None)
        indices = Pipeline.scratch(None, tile_queue.STAGES, arrivals=1, consumers=config.consumers)
        return cls(own, other, plgpu.SMEM((stages + 1, 2, config.tile_n), jnp.float32), indices)

    def queue(self, counter: Ref | None = None) -> TileQueue | None:
        if self.words is None or self.indices is None:
            return None
        return TileQueue(self.indices._replace(smem=self.words.at[self.other.stages, 0]), counter)

    def produce(self, scheduler: TileScheduler, sources: tuple[Sequence[_Side], Ref]) -> None:
        sides, scheduler = sources[0], replace(scheduler, queue=self.queue(sources[1]))

        def load(i: int, head: Array, stop: Array, step: Array, first: Array) -> None:
            pipeline, side = (self.own, self.other)[i], sides[i]
            count = pipeline.smem[0][0].shape[2]
            rows = [side.index(head, first + token, stop) for token in gather.token_index(count)]
            stage, _ = pipeline.producer_acquire(step)
            for ref, views in zip(side.arrays, pipeline.smem, strict=True):
                gather.start_head_gather(ref, rows, jnp.int32(0), ref.shape[1], views[0].at[stage])
            if i and self.words is not None:
                which, row = split_index(thread_index() & 2 * count - 1, count)
                place = which, head, jnp.minimum(first + row, stop - 1)
                gather.start_word_gather(side.stats, place, self.words.at[stage])
            pipeline.producer_commit_gathers(step)

        def visit(work: WorkTile) -> None:
            load(0, work.head, work.tile.row_stop, work.q_step, work.tile.row)
            stream = partial(load, 1, work.head, work.tile.key_stop)
            scheduler.each_step(work, stream, reverse=sides[1].streams_in_reverse)

        other_steps, own_steps = scheduler.each_tile(visit)
        gather.finish_gathers(0)  # A thread must outlive its copies.
        self.own.producer_tail(own_steps)
        self.other.producer_tail(other_steps)


@dataclass(frozen=True)
class _Consumer:
    """Consumer warpgroup `index`, which has 64 rows of a tile. `mask` counts the other's rows."""

    index: Array
    config: Config
    mask: Mask
    variant: Variant
    loader: _Loader
    own: _Side
    other: _Side
    wanted: Sequence[int]
    results: Sequence[Ref]

    def visit(self, work: WorkTile) -> None:
        row, stop = work.tile.row + self.index * MMA_M, work.tile.row_stop
        rows, pipeline = self.own.index(work.head, row + sm90.row_index(), stop), self.loader.own
        zeros = [sm90.filled((MMA_M, self.own.chunks[i] * ATOM), 0) for i in self.wanted]
        stats = self.own.stats and self._write_stats(work.head, row, rows)

        def add_up() -> list[Array]:
            stage, own_rows = pipeline.consumer_wait(work.q_step), pl.ds(self.index * MMA_M, MMA_M)
            lefts = [[x.at[stage, i, own_rows] for i in range(x.shape[1])] for [x] in pipeline.smem]
            if self.config.holds_q:
                lefts = [list(map(sm90.Held.load, chunks)) for chunks in lefts]
                pipeline.consumer_release(work.q_step)
            step = partial(self._mainloop, work, row, lefts, stats)
            sums = lax.fori_loop(0, work.steps, step, zeros)
            if not self.config.holds_q:
                pipeline.consumer_release(work.q_step)
            return sums

        sums = lax.cond(work.steps > 0, add_up, lambda: zeros)
        for i, result, acc in zip(self.wanted, self.results, sums, strict=False):
            indexed.store_rows(result, rows, acc if i else acc * self.variant.scale)

    def _write_stats(self, head: Array, first_row: Array, rows: Array) -> list[Array]:
        """Returns the stats of its queries, which it also leaves for the launch for dk and dv."""
        (out, lse, d_lse), gqa = self.own.stats, self.own.gqa
        load = partial(indexed.load_rows, rows=rows, in_any_order=True)
        products = load(out).astype(jnp.float32) * load(self.own.arrays[1]).astype(jnp.float32)
        delta, own = products.sum(1), indexed.load_values(lse, jnp.maximum(rows, 0))
        if d_lse is not None:
            delta -= indexed.load_values(d_lse, jnp.maximum(rows, 0))
        stats = [jnp.where(own == -jnp.inf, 0, x) for x in (own * LOG2_E, -delta)]
        for i, values in enumerate(stats):
            index = (i * gqa.kv_heads + head) * gqa.rows + first_row + sm90.row_index()
            indexed.store_rows(self.results[1], jnp.where(rows >= 0, index, -1), values)
        return stats

    def _mainloop(
        self, work: WorkTile, row: Array, lefts: Any, stats: Any, i: Array, sums: Sequence[Array]
    ) -> list[Array]:
        """Takes one step. The softmax overlaps the second product, and its cotangent the third."""
        pipeline = self.loader.other
        first = work.key_at(i, self.config.tile_n, reverse=self.other.streams_in_reverse)
        stage = pipeline.consumer_wait(work.kv_step + i)
        zeros = sm90.filled((MMA_M, self.config.tile_n), 0)

        def stat(which: int) -> Array:
            """The log-sum-exp or -delta of each score's query, in its row or in its column."""
            if self.loader.words is None:
                return sm90.spread(stats[which], zeros)
            return sm90.load_per_column(self.loader.words.at[stage, which])

        def position(own_row: Array) -> Array:
            token = token_of(row + own_row, self.own.gqa.group)
            return (token + work.tile.shift) * self.other.gqa.group - first

        def start_products(which: int, acc: sm90.Accumulator) -> int:
            streamed = pipeline.smem[which][0].at[stage]
            for chunk, left in enumerate(lefts[which]):
                acc.mma(left, streamed.at[chunk].transpose((1, 0)))
            return len(lefts[which])

        def start_sum(which: int, weights: Array, acc: sm90.Accumulator) -> int:
            """The scores' cotangents weight dq and dk, and the probabilities weight dv."""
            parts = list(tma.side_by_side(pipeline.smem[which], stage, _MOST_CHUNKS))
            rounded = weights.astype(parts[0][1].dtype)
            for columns, part in parts:
                acc.mma(rounded, part, columns)
            return len(parts)

        def step(products: sm90.Accumulator, *others: sm90.Accumulator) -> list[Array]:
            totals = dict(zip(self.wanted, others, strict=False))
            start_products(0, products)
            pending = start_products(1, others[-1]) if 0 in totals else 0
            scores = self.variant.scores(products.read(pending))
            masked = self.mask.apply_to_tile(scores, position, stop=work.tile.key_stop - first)
            probs = jnp.exp2(masked * self.variant.scale_log2 - stat(0))
            pending = start_sum(1, probs, totals[1]) if 1 in totals else 0
            if 0 in totals:
                d_logits = probs * others[-1].read(pending)
                start_sum(0, self.variant.pull_back(d_logits, scores), totals[0])
            return [acc.read() for acc in totals.values()]

        starts: list[Any] = [zeros.shape, *sums, *([stat(1)] if 0 in self.wanted else [])]
        sums = Cores(self.config.has_wgmma).with_accumulators(starts, step)
        pipeline.consumer_release(work.kv_step + i)
        return sums
