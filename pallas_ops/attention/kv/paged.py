"""The loaders for a paged cache, flattened to `[slots, kv_heads * D]` with a slot for each token.

`PagedLoader` gathers tokens into shared memory, and `RegisterLoader` straight into the
operands of `mma.sync`. Both go token by token, so they take pages of any size, and read no token
that a tile does not see.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_ops.attention.config import Config
from pallas_ops.attention.kv.stream import Helper, Stream
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.attention.scheduler import TileScheduler, WorkTile
from pallas_ops.mosaic import gather, registers, threads, tma
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register, thread_index
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import gpu


@dataclass(frozen=True)
class PagedLayout:
    """The shape of a cache. Under `vmap` it holds several pools of pages, one after another.

    Attributes:
      pages: The pages in a pool.
      capacity: The tokens that a row of the page table holds.
      token_bytes: The bytes of one token's key and value for one head.
    """

    pages: int
    page_size: int
    sequences_per_pool: int
    capacity: int
    token_bytes: int

    @classmethod
    def of(cls, caches: Sequence[Array], page_table: Array) -> Self:
        (pages, page_size), (sequences, columns) = caches[0].shape[-4:-2], page_table.shape[-2:]
        token_bytes = sum(x.shape[-1] * x.dtype.itemsize for x in caches)
        return cls(pages, page_size, sequences, columns * page_size, token_bytes)


@dataclass(frozen=True)
class PageTable:
    """One sequence's row of the page table. Keys and pages out of range are clamped."""

    layout: PagedLayout
    row: Ref
    sequence: Array

    def slot(self, key: Register) -> Register:
        """The row of the caches that holds each thread's key."""
        layout = self.layout
        column, offset = split_index(jnp.minimum(key, layout.capacity - 1), layout.page_size)
        page = jnp.clip(threads.read(self.row, [column]), 0, layout.pages - 1)
        pool = lax.div(self.sequence, layout.sequences_per_pool) * layout.pages
        return (pool + page) * layout.page_size + offset


class Sources(NamedTuple):
    """What a loader reads: q as `[rows, D]`, the caches, and `[sequences, pages]` of page ids.

    Without a page table, a key's index is its slot.
    """

    q: Ref
    caches: Sequence[Ref]
    page_table: Ref | None


class PagedLoader(NamedTuple):
    """The pipelines of Q and of each cache, all with stages of `[chunks, rows, ATOM]`.

    A producer warpgroup fills them by `cp.async`. For a cache in FP8, a second warpgroup then
    widens each stage in place.
    """

    q: Stream
    caches: Sequence[Stream]

    @classmethod
    def scratch(cls, config: Config, sources: Sources) -> Self:
        def stream(source: Array, stages: int, chunks: int, rows: int) -> Stream:
            smem = tma.swizzled_smem((stages, chunks, rows, ATOM), sources.q.dtype)
            return Stream.scratch(config, [smem], stages, 1, source.dtype != sources.q.dtype)

        widths = zip(sources.caches, (config.qk_chunks, config.v_chunks), strict=False)
        caches = [stream(x, config.kv_stages, chunks, config.tile_n) for x, chunks in widths]
        return cls(stream(sources.q, config.q_stages, config.qk_chunks, config.tile_m), caches)

    @classmethod
    def helpers(cls, gqa: PackGQA, layout: PagedLayout, sources: Sources) -> list[Helper]:
        widens = any(x.dtype != sources.q.dtype for x in sources.caches)
        producer = Helper(56, partial(cls._produce, gqa=gqa, layout=layout))
        return [producer, Helper(40, cls._widen)] if widens else [producer]

    @property
    def k(self) -> Stream:
        return self.caches[0]

    @property
    def v(self) -> Stream:
        return self.caches[1]

    def values(self, config: Config, step: Array, consumer: Array, live: Array) -> list[Ref]:
        chunks = config.width // ATOM
        first = consumer * chunks if config.splits_columns else 0
        return [self.v.tile(step).at[first + i] for i in range(chunks)]

    def _produce(
        self, scheduler: TileScheduler, sources: Sources, *, gqa: PackGQA, layout: PagedLayout
    ) -> None:
        tile_m, tile_n = scheduler.config.tile_m, scheduler.config.tile_n

        def load(stream: Stream, step: Array, ref: Ref, rows: Any, head: Any, dim: int) -> None:
            stream.pipeline.producer_acquire(step)
            once = gqa.rows <= tile_m and gpu.has_tma()  # No other tile of queries wants them.
            gather.start_head_gather(ref, rows, head * dim, dim, stream.tile(step), once=once)
            stream.pipeline.producer_commit_gathers(step)

        def visit(work: WorkTile) -> None:
            tile = work.tile

            def slot(key: Register) -> Register:
                if sources.page_table is None:
                    return key
                row = sources.page_table.at[tile.sequence]
                return PageTable(layout, row, tile.sequence).slot(key)

            def look_up(step: Array | int) -> Register:
                """Each of the eight threads of a token finds its slot in one of the passes."""
                in_tile = (thread_index() & 7) * gather.PASS + (thread_index() >> 3)
                key = work.first_key + step * tile_n + in_tile
                return jnp.where(key < tile.key_stop, slot(key), -1)

            def step(i: Array, own: Register) -> Register:
                later = look_up(i + 1)  # Now, since the table may be far away.
                lanes = (threads.lane_index() & 24 | j for j in range(tile_n // gather.PASS))
                slots = [threads.shuffle(own, lane) for lane in lanes]
                for stream, cache in zip(self.caches, sources.caches, strict=True):
                    dim = cache.shape[1] // gqa.kv_heads
                    load(stream, work.kv_step + i, cache, slots, work.head, dim)
                return later

            first, packed = look_up(0), (tile.row + i for i in gather.token_index(tile_m))
            rows = [
                jnp.where(i < tile.row_stop, gqa.flat_index(0, work.head, i), -1) for i in packed
            ]
            load(self.q, work.q_step, sources.q, rows, 0, sources.q.shape[1])
            lax.fori_loop(0, work.steps, step, first)

        kv_steps, q_steps = scheduler.each_tile(visit)
        gather.finish_gathers(0)  # A thread must outlive its copies.
        self.q.pipeline.producer_tail(q_steps)
        for stream in self.caches:
            stream.pipeline.producer_tail(kv_steps)

    def _widen(self, scheduler: TileScheduler, sources: Sources) -> None:
        def each_step(step: Array, key: Array) -> None:
            for stream, cache in zip(self.caches, sources.caches, strict=True):
                stream.fix_up(step, partial(gather.widen, stored=cache.dtype))

        scheduler.each_tile(lambda work: scheduler.each_step(work, each_step))


@dataclass(frozen=True)
class RegisterLoader:
    """Reads one head of a cache, whose `dim` channels go to `lanes` lanes in runs of `run`."""

    cache: Ref
    kv_head: Array
    dim: int
    lanes: int

    @property
    def run(self) -> int:
        return math.gcd(self.dim // self.lanes, 16 // self.cache.dtype.itemsize)

    @property
    def starts(self) -> range:
        """The channels at which the first lane's runs begin."""
        return range(0, self.dim, self.lanes * self.run)

    def load(self, slot: Register, lane: Register) -> list[Register]:
        """The lane's channels of the token at `slot`, as 32-bit words."""
        index = slot, self.kv_head * self.dim + lane * self.run
        return threads.read_words(self.cache, index, self.starts, self.run)

    def load_like(self, ref: Ref, row: Register, lane: Register) -> list[Register]:
        """Loads the lane's channels from a row of another array, `[rows, dim]`."""
        return threads.read_words(ref, (row, lane * self.run), self.starts, self.run)

    def as_pairs(self, words: Sequence[Register], dtype: DTypeLike) -> list[Register]:
        stored = self.cache.dtype
        shifts = (0,) if stored.itemsize == 2 else (0, 16)
        return [registers.convert(word >> i, stored, dtype) for word in words for i in shifts]
