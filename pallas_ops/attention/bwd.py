"""Attention's backward kernel: the persistent kernel, on `wgmma` or on `mma.sync`.

It is launched for each side. A work tile keeps some rows of its own side in shared memory, while a
producer warpgroup streams those of the other side past them. For dq its own side is (q, d_out), and
for dk and dv it is (k, v). Each launch computes the scores again, but adds nothing atomically, so
every run gives the same bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.attention import query_tiles
from pallas_ops.attention.config import Config
from pallas_ops.attention.kv.stream import Helper
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.attention.persistent import PersistentKernel
from pallas_ops.attention.query_tiles import QueryTile, token_of
from pallas_ops.attention.scheduler import TileScheduler, WorkTile, heads_in_l2
from pallas_ops.attention.variant import LOG2_E, Variant
from pallas_ops.mosaic import gather, indexed, sm80, sm90, tma
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import MMA_M
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.attention import Window

_MOST_CHUNKS = 4  # Of the results, in a consumer's registers.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Side:
    """The pair (q, d_out) or (k, v), as `[rows, D]`, whose heads are packed as `gqa` says.

    Attributes:
      stats: For the queries, `[2, kv_heads, packed rows]`: the base-2 log-sum-exp, and delta.
    """

    arrays: Sequence[Ref]
    stats: Ref | None
    gqa: PackGQA = field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Sequence[Array], kv_heads: int, stats: Array | None = None) -> Self:
        gqa = PackGQA.of(arrays[0].reshape(-1, *arrays[0].shape[-2:]), kv_heads)
        rows = (x.reshape(gqa.total_rows, -1) for x in arrays)
        if stats is not None:
            stats = (
                stats.reshape(2, -1, kv_heads, gqa.group).swapaxes(1, 2).reshape(2, kv_heads, -1)
            )
        return cls([jnp.pad(x, [(0, 0), (0, -x.shape[1] % 8)]) for x in rows], stats, gqa)

    @property
    def chunks(self) -> list[int]:
        return [pl.cdiv(x.shape[1], ATOM) for x in self.arrays]

    def index(self, head: Array, row: Array, stop: Array) -> Array:
        return jnp.where(row < stop, self.gqa.flat_index(0, head, row), -1)


def attention_backward(
    has_wgmma: bool,
    *arrays: Array,
    window: Window,
    aligns_ends: bool,
    scale: float,
    softcap: float | None,
) -> list[Array]:
    q, k, v, d_out, lse, delta, cu_seqlens, cu_seqlens_k = arrays
    stats = jnp.stack([jnp.where(lse == -jnp.inf, 0, lse * LOG2_E), delta])
    queries, keys = _Side.of([q, d_out], k.shape[-2], stats), _Side.of([k, v], k.shape[-2])
    batch = math.prod(q.shape[:-3])
    of_q, of_k = (
        (cu_seqlens.reshape(batch, -1), q.shape[-3]),
        (cu_seqlens_k.reshape(batch, -1), k.shape[-3]),
    )

    def sequences(own: Any, other: Any) -> QueryTile:
        found = query_tiles.packed_sequences(*own, *other)
        return found if aligns_ends else found._replace(shift=found.key_start - found.row)

    run = partial(_launch, has_wgmma, Variant(scale, softcap))
    results = run(queries, keys, sequences(of_q, of_k), Mask(*window), [0])
    for wanted in [[0, 1]] if sum(keys.chunks) <= _MOST_CHUNKS else [[0], [1]]:
        results += run(keys, queries, sequences(of_k, of_q), Mask(*window[::-1]), wanted)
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
) -> list[Array]:
    """Returns the cotangents of the `wanted` of its own arrays. The schedule counts in tokens."""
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
        variant, loader, (own, other), results, _ = rest
        consumer = _Consumer(index, config, by_row, variant, loader, own, other, wanted, results)
        scheduler.each_tile(consumer.visit, even_if_empty=True)

    head_bytes = sum(x.size * x.dtype.itemsize for x in other.arrays) // gqa.kv_heads
    kernel = PersistentKernel(
        config, gqa.kv_heads, gqa.group, heads_in_l2(gqa.kv_heads, head_bytes)
    )
    return kernel.launch(
        "attention_backward",
        (tiles, Mask(), variant, (own, other)),
        [jax.ShapeDtypeStruct(own.arrays[i].shape, own.arrays[i].dtype) for i in wanted],
        _Loader.scratch(config, own),
        [Helper(56, _Loader.produce)],
        consume,
    )


class _Loader(NamedTuple):
    """A pipeline for each side. A stage has `[chunks, rows, ATOM]` of both its arrays."""

    own: Pipeline
    other: Pipeline

    @classmethod
    def scratch(cls, config: Config, side: _Side) -> Self:
        def pipeline(stages: int, rows: int) -> Pipeline:
            dtype = side.arrays[0].dtype
            smem = [tma.swizzled_smem((stages, n, rows, ATOM), dtype) for n in side.chunks]
            return Pipeline.scratch(smem, stages, arrivals=1, consumers=config.consumers)

        return cls(pipeline(1, config.tile_m), pipeline(config.kv_stages, config.tile_n))

    def produce(self, scheduler: TileScheduler, sides: Sequence[_Side]) -> None:
        def load(i: int, head: Array, stop: Array, step: Array, first: Array) -> None:
            pipeline, side = self[i], sides[i]
            tokens = gather.token_index(pipeline.smem[0].shape[2])
            rows = [side.index(head, first + token, stop) for token in tokens]
            stage, _ = pipeline.producer_acquire(step)
            for ref, smem in zip(side.arrays, pipeline.smem, strict=True):
                gather.start_head_gather(ref, rows, jnp.int32(0), ref.shape[1], smem.at[stage])
            pipeline.producer_commit_gathers(step)

        def visit(work: WorkTile) -> None:
            load(0, work.head, work.tile.row_stop, work.q_step, work.tile.row)
            scheduler.each_step(work, partial(load, 1, work.head, work.tile.key_stop))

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
        first_row, stop = work.tile.row + self.index * MMA_M, work.tile.row_stop

        @pl.when(work.steps > 0)
        def _() -> None:
            self.loader.own.consumer_wait(work.q_step)

        zeros = [sm90.filled((MMA_M, self.own.chunks[i] * ATOM), 0) for i in self.wanted]
        sums = lax.fori_loop(0, work.steps, partial(self._mainloop, work, first_row), zeros)
        pl.when(work.steps > 0)(lambda: self.loader.own.consumer_release(work.q_step))
        rows = self.own.index(work.head, first_row + sm90.row_index(), stop)
        for i, result, acc in zip(self.wanted, self.results, sums, strict=True):
            indexed.store_rows(result, rows, acc if i else acc * self.variant.scale)

    def _mainloop(
        self, work: WorkTile, first_row: Array, i: Array, sums: Sequence[Array]
    ) -> list[Array]:
        pipeline, first = self.loader.other, work.first_key + i * self.config.tile_n
        stage = pipeline.consumer_wait(work.kv_step + i)
        streamed = [smem.at[stage] for smem in pipeline.smem]

        def position(row: Array) -> Array:
            token = token_of(first_row + row, self.own.gqa.group)
            return (token + work.tile.shift) * self.other.gqa.group - first

        scores = self.variant.scores(self._products(0, streamed))
        lse, delta = self._stats(work, first_row, first, scores)
        masked = self.mask.apply_to_tile(scores, position, stop=work.tile.key_stop - first)
        probs = jnp.exp2(masked * self.variant.scale_log2 - lse)

        def added(which: int, acc: Array) -> Array:
            """The scores' cotangents weight dq and dk, and the probabilities weight dv."""
            weights = probs
            if which == 0:
                weights = self.variant.pull_back(
                    probs * (self._products(1, streamed) - delta), scores
                )
            return self._add(acc, weights.astype(streamed[which].dtype), streamed[which])

        sums = list(map(added, self.wanted, sums))
        pipeline.consumer_release(work.kv_step + i)
        return sums

    def _products(self, which: int, streamed: Sequence[Ref]) -> Array:
        own, rows = self.loader.own.smem[which], pl.ds(self.index * MMA_M, MMA_M)

        def multiply(acc: sm90.Accumulator) -> Array:
            for chunk in range(own.shape[1]):
                acc.mma(own.at[0, chunk, rows], streamed[which].at[chunk].transpose((1, 0)))
            return acc.read()

        return self._with_accumulator((MMA_M, self.config.tile_n), multiply)

    def _add(self, start: Array, weights: Array, rows: Ref) -> Array:
        def multiply(acc: sm90.Accumulator) -> Array:
            for chunk in range(rows.shape[0]):
                acc.mma(weights, rows.at[chunk], slice(chunk * ATOM, (chunk + 1) * ATOM))
            return acc.read()

        return self._with_accumulator(start, multiply)

    def _with_accumulator(self, start: Any, body: Any) -> Array:
        return (sm90 if self.config.has_wgmma else sm80).with_accumulator(start, body)

    def _stats(self, work: WorkTile, first_row: Array, first: Array, like: Array) -> list[Array]:
        """Reads the log-sum-exp and delta of each score's query, in its row or in its column."""
        if self.own.stats is not None:
            rows = jnp.minimum(first_row + sm90.row_index(), work.tile.row_stop - 1)
            values = (indexed.load_values(self.own.stats.at[i, work.head], rows) for i in (0, 1))
            return [sm90.spread(x, like) for x in values]
        assert self.other.stats is not None
        columns = jnp.minimum(first + sm90.column_index(like), work.tile.key_stop - 1)
        return [indexed.load_elements(self.other.stats.at[i, work.head], [columns]) for i in (0, 1)]
