"""The `wgmma` kernel for a paged cache, for many packed rows or wide heads.

A block is one warpgroup with up to 64 rows. It is its own producer: after each step of its
mainloop it refills that stage of K and V by TMA. Several blocks on an SM hide each other's waits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention import epilogue, paged, split_kv
from pallas_ops.attention.kv import fixups
from pallas_ops.attention.kv.paged import TILE_N, PageTable, TmaLoader
from pallas_ops.attention.paged import Problem
from pallas_ops.attention.seqlen import KeyRange
from pallas_ops.attention.softmax import WarpgroupSoftmax
from pallas_ops.mosaic import indexed, sm90, tma
from pallas_ops.mosaic.launch import ceil_div, launch, split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import MMA_M, Accumulator, with_accumulator


def refuses(q: Array, k_cache: Array, v_cache: Array, *others: Any, **_: Any) -> str | None:
    page_size = k_cache.shape[-3]
    if refusal := paged.refuses_dtypes(q, k_cache, v_cache):
        return refusal
    if any(x.shape[-1] not in (64, 128, 192, 256) for x in (q, v_cache)):
        return "the sm90 kernel takes head sizes of 64, 128, 192 and 256"
    if page_size % TILE_N and page_size not in (8, 16, 32):
        return "the sm90 kernel takes pages of 8, 16, 32 or a multiple of 64 tokens"
    return None


def _query_tiles(problem: Problem) -> int:
    return problem.gqa.sequences * problem.gqa.kv_heads * pl.cdiv(problem.gqa.rows, MMA_M)


def _num_splits(problem: Problem) -> int:
    return split_kv.num_splits(_query_tiles(problem), problem.most_keys)


def _run(problem: Problem, inputs: Any, result_types: Any) -> list[Array]:
    (q, caches, *_), gqa, splits = inputs, problem.gqa, _num_splits(problem)

    def kernel(
        block: Array, inputs: Any, results: Any, loaders: Sequence[TmaLoader], q_smem: Ref
    ) -> None:
        q, caches, page_table, lengths = inputs
        index, kv_head = split_index(block, gqa.kv_heads)
        index, row_tile = split_index(index, pl.cdiv(gqa.rows, MMA_M))
        sequence, split = split_index(index, splits)
        keys = problem.key_range(lengths[sequence])
        first, steps = _own_tiles(problem, keys, split, splits)
        table = PageTable(problem.layout, page_table.at[sequence], sequence)
        stages = loaders[0].pipeline.stages

        def page_slots(step: Array) -> list[Array]:
            return TmaLoader.page_slots(table, first + step * TILE_N, keys.stop, caches[0].shape[0])

        def load(step: Array, slots: Sequence[Array]) -> None:
            for cache, loader in zip(caches, loaders, strict=True):
                loader.load(cache, slots, kv_head, step)

        pl.loop(0, jnp.minimum(steps, stages))(lambda step: load(step, page_slots(step)))
        row = row_tile * MMA_M + sm90.row_index()
        is_row, flat_row = row < gqa.rows, gqa.flat_index(sequence, kv_head, row)
        # Not in registers, where the assembler has been seen to overwrite them with P.
        q_smem[...] = indexed.load_rows(q, jnp.where(is_row, flat_row, -1))
        plgpu.commit_smem()

        def mainloop_step(step: Array, carry: Any) -> tuple[WarpgroupSoftmax, Array]:
            (softmax, acc), key = carry, first + step * TILE_N
            later = page_slots(step + stages)  # Now, since the table may be far away.

            def position(row: Array) -> Array:
                return problem.position(keys, gqa.query(row_tile * MMA_M + row)) - key

            k = loaders[0].wait(step).transpose((1, 0))
            scores = with_accumulator((MMA_M, TILE_N), partial(_product, q_smem, k))
            mask = partial(problem.mask.apply_to_tile, position=position)
            softmax, probs, rescale = softmax.update(scores, problem.variant, mask)
            v = loaders[1].wait(step)
            fixups.clear_rows(v, keys.stop - key)
            acc *= sm90.spread(rescale, acc)
            acc = with_accumulator(acc, partial(_product, probs.astype(q.dtype), v))
            plgpu.commit_smem()  # Every warp is done with the stage.
            pl.when(step + stages < steps)(partial(load, step + stages, later))
            return softmax, acc

        start = WarpgroupSoftmax.empty(), sm90.filled((MMA_M, results[0].shape[1]), 0)
        softmax, acc = lax.fori_loop(0, steps, mainloop_step, start)
        rows = jnp.where(is_row, split * gqa.total_rows + flat_row, -1)
        epilogue.store_rows(results, rows, softmax, acc)

    return launch(
        "paged_attention",
        kernel,
        blocks=_query_tiles(problem) * splits,
        inputs=inputs,
        result_types=result_types,
        shared=[
            TmaLoader.scratch(problem.layout, caches, gqa.kv_heads, q.dtype),
            tma.swizzled_smem((MMA_M, q.shape[1]), q.dtype),
        ],
        gives_layouts=True,
    )


def _own_tiles(problem: Problem, keys: KeyRange, split: Array, splits: int) -> tuple[Array, Array]:
    """The first key of a split, and its number of tiles. No page's copy starts inside the page."""
    start = keys.start - lax.rem(keys.start, min(problem.layout.page_size, TILE_N))
    each = ceil_div(KeyRange(start, keys.stop).tiles(TILE_N), splits)
    first = start + split * each * TILE_N
    return first, jnp.minimum(KeyRange(first, keys.stop).tiles(TILE_N), each)


def _product(a: Array | Ref, b: Ref, acc: Accumulator) -> Array:
    acc.mma(a, b)
    return acc.read()


paged_attention = partial(paged.paged_attention, _num_splits, _run)
