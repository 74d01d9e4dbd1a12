"""The loaders for a paged cache, flattened to `[slots, kv_heads * D]` with a slot for each token.

`TmaLoader` brings whole pages to shared memory for `wgmma`. `RegisterLoader` reads any slots
straight into the operands of `mma.sync`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.mosaic import registers, threads, tma
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.tma import ATOM

TILE_N = 64
"""The keys in one stage of a `TmaLoader`."""

_PIPELINE_BYTES = 64 * 1024  # For K and V together. With more in flight, memory gets slower.
_MOST_FP8_STAGES = 3  # With a fourth and the widened copy, two blocks do not fit an SM.

_RUNS_OF_8 = plgpu.Layout.TILED(
    plgpu.Tiling(((16, ATOM), (4, ATOM), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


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
    def of(cls, k_cache: Array, v_cache: Array, page_table: Array) -> Self:
        (pages, page_size), (sequences, columns) = k_cache.shape[-4:-2], page_table.shape[-2:]
        token_bytes = sum(x.shape[-1] * x.dtype.itemsize for x in (k_cache, v_cache))
        return cls(pages, page_size, sequences, columns * page_size, token_bytes)


@dataclass(frozen=True)
class PageTable:
    """One sequence's row of the page table. Keys and pages out of range are clamped."""

    layout: PagedLayout
    row: Ref
    sequence: Array

    def slot(self, key: Array | Register) -> Array | Register:
        """The row of the caches that holds a key, or that holds each thread's key."""
        layout = self.layout
        column, offset = split_index(jnp.minimum(key, layout.capacity - 1), layout.page_size)
        page = threads.read(self.row, [column]) if key.ndim else self.row[column]
        pool = lax.div(self.sequence, layout.sequences_per_pool) * layout.pages
        return (pool + jnp.clip(page, 0, layout.pages - 1)) * layout.page_size + offset


class TmaLoader(NamedTuple):
    """The pipeline of one cache. A tile in FP8 is `widened` before it is multiplied."""

    pipeline: Pipeline
    widened: Ref | None

    @classmethod
    def scratch(
        cls, layout: PagedLayout, caches: Sequence[Array], kv_heads: int, dtype: DTypeLike
    ) -> list[Self]:
        most = _MOST_FP8_STAGES if any(x.dtype != dtype for x in caches) else 4
        stages = min(max(_PIPELINE_BYTES // (TILE_N * layout.token_bytes), 2), most)

        def loader(cache: Array) -> Any:
            tile = TILE_N, cache.shape[1] // kv_heads
            smem = tma.swizzled_smem((stages, *tile), cache.dtype)
            pipeline = Pipeline.scratch(smem, stages, arrivals=pl.cdiv(TILE_N, layout.page_size))
            return cls(pipeline, None if cache.dtype == dtype else tma.swizzled_smem(tile, dtype))

        return list(map(loader, caches))

    @staticmethod
    def page_slots(table: PageTable, first: Array, stop: Array, slots: int) -> list[Array]:
        """Finds each page's first slot. From `stop` on that is `slots`, which reads zeros."""
        keys = (first + i for i in range(0, TILE_N, table.layout.page_size))
        return [lax.select(key < stop, table.slot(key), jnp.int32(slots)) for key in keys]

    def load(self, cache: Ref, slots: Sequence[Array], kv_head: Array, step: Array) -> None:
        smem, size = self.pipeline.smem, TILE_N // len(slots)
        stage, barrier = self.pipeline.producer_acquire(step)
        for i, slot in enumerate(slots):
            page = cache.at[pl.ds(slot, size), pl.ds(kv_head * smem.shape[2], smem.shape[2])]
            plgpu.copy_gmem_to_smem(page, smem.at[stage, pl.ds(i * size, size)], barrier)

    def wait(self, step: Array) -> Ref:
        """The step's tile in the dtype of the queries, once it has arrived."""
        tile = self.pipeline.smem.at[self.pipeline.consumer_wait(step)]
        if self.widened is None:
            return tile
        for columns in (pl.ds(i, ATOM) for i in range(0, tile.shape[1], ATOM)):
            codes = plgpu.load(tile.at[:, columns], layout=_RUNS_OF_8, optimized=False)
            self.widened[:, columns] = codes.astype(jnp.float32).astype(self.widened.dtype)
        plgpu.commit_smem()
        return self.widened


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
