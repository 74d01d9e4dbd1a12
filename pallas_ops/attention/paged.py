"""Attention of a few queries to a paged cache, on Hopper.

A block reads one key head of one sequence, or a part of it where there are too few of those to fill
the GPU. The rows of its `wgmma` are the queries of all the heads that share that key head.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention import preparing
from pallas_ops.mosaic import hopper, indexed
from pallas_ops.mosaic.hopper import ROWS, RUN, Sum, filled, spread, with_sum
from pallas_ops.mosaic.launch import WITH_GIVEN_LAYOUTS, ceil_div, split_index
from pallas_ops.mosaic.softmax import Softmax, combined, mask_before, mask_from, parts_for

_KEYS = 64
_RING_BYTES = 64 * 1024  # For keys and values together. With more on its way, memory gets slower.
_MOST_FP8_SLOTS = 3  # With a fourth and the widened copy, two blocks do not fit a multiprocessor.

_RUNS_OF_8 = plgpu.Layout.TILED(
    plgpu.Tiling(((16, RUN), (4, RUN), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def refuses(q: Array, k_cache: Array, v_cache: Array, *others: Any, **_: Any) -> str | None:
    page_size = k_cache.shape[-3]
    if any(x.shape[-1] not in (64, 128, 192, 256) for x in (q, v_cache)):
        return "the kernel takes head sizes of 64, 128, 192 and 256"
    if page_size % _KEYS and page_size not in (8, 16, 32):
        return "the kernel takes pages of 8, 16, 32 or a multiple of 64 tokens"
    if any(x.dtype != q.dtype and x.dtype.itemsize > 1 for x in (k_cache, v_cache)):
        return "the kernel takes caches in the dtype of q, or in FP8"
    return hopper.refuses(q)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    scale: float,
    window: int | None,
) -> Array:
    *_, queries, heads, dim = q.shape
    (pages, page_size, key_heads), value_dim = k_cache.shape[-4:-1], v_cache.shape[-1]
    group, sequences = heads // key_heads, lengths.size
    row_tiles, capacity = pl.cdiv(queries * group, ROWS), page_table.shape[-1] * page_size
    most_seen = capacity if window is None else min(capacity, window + queries)
    parts = parts_for(sequences * key_heads * row_tiles, most_seen)
    rows, sequences_in_pool = sequences * queries * heads, page_table.shape[-2]

    def kernel(
        q_ref: Any,
        caches: Any,
        page_table: Any,
        lengths: Any,
        *results: Any,
        shared: Any,
        loaded: Any,
    ) -> None:
        index, key_head = split_index(lax.axis_index("block"), key_heads)
        index, row_tile = split_index(index, row_tiles)
        sequence, part = split_index(index, parts)
        length = jnp.clip(lengths[sequence], 0, capacity)
        first = jnp.int32(0) if window is None else jnp.maximum(length - queries - window, 0)
        first -= lax.rem(first, min(page_size, _KEYS))
        steps = ceil_div(ceil_div(length - first, _KEYS), parts)
        first += part * steps * _KEYS
        steps = jnp.clip(ceil_div(length - first, _KEYS), 0, steps)

        pool = lax.div(sequence, sequences_in_pool) * pages
        source = _Pages(page_table.at[sequence], pool, pages, page_size, length, caches[0].shape[0])
        count = shared[0].slots.shape[0]

        def fetch(step: Array, rows: Sequence[Array]) -> None:
            for cache, stream in zip(caches, shared, strict=True):
                stream.fetch(cache, rows, key_head, step)

        pl.loop(0, jnp.minimum(steps, count))(lambda i: fetch(i, source.rows(first + i * _KEYS)))
        query, in_group = split_index(row_tile * ROWS + hopper.row_index(), group)
        row = (sequence * queries + query) * heads + key_head * group + in_group
        # Not in registers, where the assembler has been seen to overwrite them with the weights.
        loaded[...] = indexed.load_rows(q_ref, jnp.where(query < queries, row, -1))
        plgpu.commit_smem()

        def attend(step: Array, state: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            key = first + step * _KEYS
            later = source.rows(key + count * _KEYS)  # Now, since the table may be far away.
            stop = length - queries + query + 1 - key
            seen = None if window is None else stop - 1 - window, stop
            state = _step(shared, step, loaded, scale, seen, length - key, *state)
            plgpu.commit_smem()  # Every warp is done with the slots.
            pl.when(step + count < steps)(partial(fetch, step + count, later))
            return state

        state = Softmax.empty(), filled((ROWS, value_dim), 0)
        softmax, values = lax.fori_loop(0, steps, attend, state)
        row = jnp.where(query < queries, part * rows + row, -1)
        indexed.store_rows(results[0], row, softmax.normalised(values))
        if parts > 1:
            indexed.store_rows(results[1], row, softmax.log_sum_exp())

    types = [jax.ShapeDtypeStruct((parts * rows, value_dim), jnp.float32 if parts > 1 else q.dtype)]
    types += [jax.ShapeDtypeStruct((parts * rows,), jnp.float32)] * (parts > 1)
    out, *lse = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types={
            "shared": _Stream.types(q.dtype, page_size, k_cache, v_cache),
            "loaded": plgpu.SMEM((ROWS, dim), q.dtype, transforms=hopper.swizzled(RUN, q.dtype)),
        },
        grid=(sequences * parts * row_tiles * key_heads,),
        grid_names=("block",),
        kernel_name="paged_attention",
        compiler_params=WITH_GIVEN_LAYOUTS,
    )(
        q.reshape(rows, dim),
        [x.reshape(-1, key_heads * x.shape[-1]) for x in (k_cache, v_cache)],
        page_table.reshape(sequences, -1),
        lengths.reshape(sequences),
    )
    if parts > 1:
        out = combined(out.reshape(parts, rows, -1), lse[0].reshape(parts, rows, 1))
    return out.astype(q.dtype).reshape(*q.shape[:-1], value_dim)


class _Pages(NamedTuple):
    """One sequence. Its `table` counts from page `pool` of a cache that has `all_rows`."""

    table: Any
    pool: Array
    pages: int
    size: int
    length: Array
    all_rows: int

    def rows(self, first: Array) -> list[Array]:
        """Where each page of a block starts in the cache. A copy from past its end gives zeros."""

        def row(token: Array) -> Array:
            number, offset = split_index(token, self.size)
            page = self.table[jnp.minimum(number, self.table.shape[0] - 1)]
            row = (self.pool + jnp.clip(page, 0, self.pages - 1)) * self.size + offset
            return lax.select(token < self.length, row, jnp.int32(self.all_rows))

        return [row(first + i) for i in range(0, _KEYS, self.size)]


class _Stream(NamedTuple):
    """The shared memory for one cache. A block of FP8 is `widened` before it is multiplied."""

    slots: Any
    is_full: Any
    widened: Any

    @classmethod
    def types(cls, dtype: Any, page_size: int, *caches: Array) -> list["_Stream"]:
        step_bytes = sum(_KEYS * x.shape[-1] * x.dtype.itemsize for x in caches)
        is_widened = any(x.dtype != dtype for x in caches)
        count = min(max(_RING_BYTES // step_bytes, 2), _MOST_FP8_SLOTS if is_widened else 4)

        def blocks(shape: tuple[int, ...], dtype: Any) -> Any:
            return plgpu.SMEM(shape, dtype, transforms=hopper.swizzled(RUN, dtype))

        return [
            cls(
                blocks((count, _KEYS, x.shape[-1]), x.dtype),
                plgpu.Barrier(num_arrivals=pl.cdiv(_KEYS, page_size), num_barriers=count),
                None if x.dtype == dtype else blocks((_KEYS, x.shape[-1]), dtype),
            )
            for x in caches
        ]

    def fetch(self, cache: Any, rows: Sequence[Array], head: Array, step: Array) -> None:
        (count, _, dim), size = self.slots.shape, _KEYS // len(rows)
        slot = lax.rem(step, count)
        for i, row in enumerate(rows):
            page = cache.at[pl.ds(row, size), pl.ds(head * dim, dim)]
            place = self.slots.at[slot, pl.ds(i * size, size)]
            plgpu.copy_gmem_to_smem(page, place, self.is_full.at[slot])

    def wait(self, step: Array) -> Any:
        slot = lax.rem(step, self.slots.shape[0])
        plgpu.barrier_wait(self.is_full.at[slot])
        if self.widened is None:
            return self.slots.at[slot]
        for columns in (pl.ds(i, RUN) for i in range(0, self.slots.shape[2], RUN)):
            codes = plgpu.load(self.slots.at[slot, :, columns], layout=_RUNS_OF_8, optimized=False)
            self.widened[:, columns] = codes.astype(jnp.float32).astype(self.widened.dtype)
        plgpu.commit_smem()
        return self.widened


def _step(
    streams: Sequence[_Stream],
    step: Array,
    queries: Any,
    scale: float,
    seen: tuple[Array | None, Array],
    length: Array,
    softmax: Softmax,
    values: Array,
) -> tuple[Softmax, Array]:
    """The keys that each query has `seen`, and the `length`, count from the step's first key."""
    k, v = streams

    def times(a: Array, b: Any, total: Sum) -> Array:
        total.add(a, b)
        return total.read()

    scores = with_sum((ROWS, _KEYS), partial(times, queries, k.wait(step).transpose((1, 0))))
    first, stop = seen
    scores = mask_from(scores if first is None else mask_before(scores, first), stop)
    softmax, weights, fade = softmax.add(scores, scale)
    block = v.wait(step)
    preparing.clear_rows(block, length)
    values *= spread(fade, values)
    return softmax, with_sum(values, partial(times, weights.astype(queries.dtype), block))
