"""The kernel for many rows or wide heads, on Hopper. A block's `wgmma` has up to 64 of the rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention import preparing
from pallas_ops.attention.paged.problem import Problem
from pallas_ops.mosaic import hopper, indexed
from pallas_ops.mosaic.hopper import ROWS, RUN, Sum, filled, spread, with_sum
from pallas_ops.mosaic.launch import WITH_GIVEN_LAYOUTS, ceil_div, split_index
from pallas_ops.mosaic.softmax import Softmax, mask_before, mask_from, parts_for

_KEYS = 64
_RING_BYTES = 64 * 1024  # For keys and values together. With more on its way, memory gets slower.
_MOST_FP8_SLOTS = 3  # With a fourth and the widened copy, two blocks do not fit a multiprocessor.

_RUNS_OF_8 = plgpu.Layout.TILED(
    plgpu.Tiling(((16, RUN), (4, RUN), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def refuses(q: Array, k_cache: Array, v_cache: Array) -> str | None:
    page_size = k_cache.shape[-3]
    if any(x.shape[-1] not in (64, 128, 192, 256) for x in (q, v_cache)):
        return "the kernel takes head sizes of 64, 128, 192 and 256"
    if page_size % _KEYS and page_size not in (8, 16, 32):
        return "the kernel takes pages of 8, 16, 32 or a multiple of 64 tokens"
    return None


def parts(problem: Problem) -> int:
    return parts_for(_blocks(problem), problem.most_seen)


def _blocks(problem: Problem) -> int:
    return problem.sequences * problem.key_heads * pl.cdiv(problem.rows, ROWS)


def attend(problem: Problem, inputs: Any, result_types: Any) -> list[Array]:
    (q, caches, *_), queries, window = inputs, problem.queries, problem.window
    part_count, value_dim = parts(problem), result_types[0].shape[1]

    def kernel(
        q_ref: Any,
        caches: Any,
        page_table: Any,
        lengths: Any,
        *results: Any,
        shared: Any,
        loaded: Any,
    ) -> None:
        index, key_head = split_index(lax.axis_index("block"), problem.key_heads)
        index, row_tile = split_index(index, pl.cdiv(problem.rows, ROWS))
        sequence, part = split_index(index, part_count)
        first, length = problem.keys_seen(lengths[sequence])
        first -= lax.rem(first, min(problem.page_size, _KEYS))
        steps = ceil_div(ceil_div(length - first, _KEYS), part_count)
        first += part * steps * _KEYS
        steps = jnp.clip(ceil_div(length - first, _KEYS), 0, steps)

        source = _Pages(problem, page_table.at[sequence], sequence, length, caches[0].shape[0])
        count = shared[0].slots.shape[0]

        def fetch(step: Array, rows: Sequence[Array]) -> None:
            for cache, stream in zip(caches, shared, strict=True):
                stream.fetch(cache, rows, key_head, step)

        pl.loop(0, jnp.minimum(steps, count))(lambda i: fetch(i, source.rows(first + i * _KEYS)))
        own = row_tile * ROWS + hopper.row_index()
        query, row = lax.div(own, problem.group), problem.place(sequence, key_head, own)
        # Not in registers, where the assembler has been seen to overwrite them with the weights.
        loaded[...] = indexed.load_rows(q_ref, jnp.where(query < queries, row, -1))
        plgpu.commit_smem()

        def run_step(step: Array, state: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            key = first + step * _KEYS
            later = source.rows(key + count * _KEYS)  # Now, since the table may be far away.
            stop = length - queries + query + 1 - key
            seen = None if window is None else stop - 1 - window, stop
            state = _step(shared, step, loaded, problem.scale, seen, length - key, *state)
            plgpu.commit_smem()  # Every warp is done with the slots.
            pl.when(step + count < steps)(partial(fetch, step + count, later))
            return state

        state = Softmax.empty(), filled((ROWS, value_dim), 0)
        softmax, values = lax.fori_loop(0, steps, run_step, state)
        row = jnp.where(query < queries, part * problem.all_rows + row, -1)
        indexed.store_rows(results[0], row, softmax.normalised(values))
        if part_count > 1:
            indexed.store_rows(results[1], row, softmax.log_sum_exp())

    tiles = hopper.swizzled(RUN, q.dtype)
    return plgpu.kernel(
        kernel,
        out_type=result_types,
        scratch_types={
            "shared": _Stream.types(problem, q.dtype, caches),
            "loaded": plgpu.SMEM((ROWS, q.shape[1]), q.dtype, transforms=tiles),
        },
        grid=(_blocks(problem) * part_count,),
        grid_names=("block",),
        kernel_name="paged_attention",
        compiler_params=WITH_GIVEN_LAYOUTS,
    )(*inputs)


class _Pages(NamedTuple):
    """One sequence, in caches that have `slots` rows."""

    problem: Problem
    table: Any
    sequence: Array
    length: Array
    slots: int

    def rows(self, first: Array) -> list[Array]:
        """Where each page of a block starts in the cache. A copy from past its end gives zeros."""

        def row(token: Array) -> Array:
            number, offset = split_index(token, self.problem.page_size)
            page = self.table[jnp.minimum(number, self.table.shape[0] - 1)]
            slot = self.problem.slot(self.sequence, page, offset)
            return lax.select(token < self.length, slot, jnp.int32(self.slots))

        return [row(first + i) for i in range(0, _KEYS, self.problem.page_size)]


class _Stream(NamedTuple):
    """The shared memory for one cache. A block of FP8 is `widened` before it is multiplied."""

    slots: Any
    is_full: Any
    widened: Any

    @classmethod
    def types(cls, problem: Problem, dtype: Any, caches: Sequence[Array]) -> list["_Stream"]:
        step_bytes, heads = _KEYS * problem.key_bytes, problem.key_heads
        is_widened = any(x.dtype != dtype for x in caches)
        count = min(max(_RING_BYTES // step_bytes, 2), _MOST_FP8_SLOTS if is_widened else 4)

        def blocks(shape: tuple[int, ...], dtype: Any) -> Any:
            return plgpu.SMEM(shape, dtype, transforms=hopper.swizzled(RUN, dtype))

        return [
            cls(
                blocks((count, _KEYS, x.shape[1] // heads), x.dtype),
                plgpu.Barrier(num_arrivals=pl.cdiv(_KEYS, problem.page_size), num_barriers=count),
                None if x.dtype == dtype else blocks((_KEYS, x.shape[1] // heads), dtype),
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
