"""A stable counting sort of the tokens' choices, by expert.

With several blocks, a launch before this one tells each what the others have counted.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.moe.topk import too_many
from pallas_ops.mosaic import threads
from pallas_ops.mosaic.counting_sort import CountingSort, counters_for
from pallas_ops.mosaic.launch import launch, split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, Register
from pallas_ops.mosaic.threads import WARPS

_BATCH = 8  # The ids that a thread reads at once.
_MOST_BLOCKS = 64  # Each reads the counts of all.
_TABLE_BATCH = 32


class Sorted(NamedTuple):
    counts: Array
    offsets: Array
    lists: list[Array]


def refuses(ids: Array, *, num_experts: int) -> str | None:
    if math.prod(ids.shape[-2:]) >= 2**30:
        return "the kernel takes fewer than 2**30 ids"
    return too_many(num_experts)


def sort_by_expert(ids: Array, *, num_experts: int) -> list[Array]:
    *batch, tokens, k = ids.shape

    def fields(index: Register, expert: Register) -> list[Register]:
        return [*split_index(index, k), expert]

    result = sort(ids.reshape(-1, tokens * k), num_experts, fields)
    return [x.reshape(*batch, -1) for x in jax.tree.leaves(result)]


def sort(
    ids: Array,
    experts: int,
    fields: Callable[[Register, Register], Sequence[Register]],
    first_expert: Array | None = None,
) -> Sorted:
    """Sorts each row of `ids - first_expert[0]`, and lists the `fields(index, expert)` of each."""
    items, count = ids.shape
    batch = min(_BATCH, pl.cdiv(count, THREADS))
    steps = pl.cdiv(count, _MOST_BLOCKS * batch * THREADS)
    blocks, counters = pl.cdiv(count, steps * batch * THREADS), counters_for(experts)

    def block_at(index: Array, inputs: Any, counters: Ref) -> tuple[Array, CountingSort]:
        item, number = split_index(index, blocks)
        ids, first = inputs[0].at[item], 0 if inputs[1] is None else inputs[1][0]
        return item, CountingSort(ids, first, experts, counters, batch, steps, number)

    def count_ids(index: Array, inputs: Any, table: Ref, counters: Ref) -> None:
        item, block = block_at(index, inputs, counters)
        for expert, by_warp in zip(block.own_bins, block.count(), strict=True):
            threads.write(table, [item, block.part, expert], sum(by_warp))

    def place_ids(index: Array, inputs: Any, result: Sorted, counters: Ref, scratch: Ref) -> None:
        item, block = block_at(index, inputs, counters)
        table = None if inputs[2] is None else inputs[2].at[item]
        _sort_part(block, item, table, fields, result, scratch)

    def ints(*shape: int) -> Any:
        return jax.ShapeDtypeStruct((items, *shape), jnp.int32)

    def run(name: str, body: Any, table: Any, types: Any, *shared: Any) -> Any:
        inputs, size = (ids, first_expert, table), items * blocks
        return launch(
            name,
            body,
            blocks=size,
            inputs=inputs,
            result_types=types,
            shared=shared,
            by_thread=True,
        )

    table = None
    if blocks > 1:
        table = run("count_by_expert", count_ids, None, ints(blocks, counters.shape[1]), counters)
    types = Sorted(
        ints(experts), ints(experts + 1), [ints(count) for _ in jax.eval_shape(fields, 0, 0)]
    )
    return run("sort_by_expert", place_ids, table, types, counters, plgpu.SMEM((WARPS,), jnp.int32))


def _sort_part(
    block: CountingSort,
    item: Array,
    table: Ref | None,
    fields: Callable[..., Any],
    result: Sorted,
    scratch: Ref,
) -> None:
    """Lists a block's ids of row `item`. `table` has each block's counts, if there are several."""
    own, counts = block.own_bins, block.count()
    if table is None:
        totals, earlier = list(map(threads.total, counts)), [0] * len(own)
    else:
        totals, earlier = _add_up(block, table)
    offsets = threads.running_sums(totals, scratch)
    kept = threads.total(threads.read_run(scratch, [0], WARPS))

    def list_id(index: Register, expert: Register, is_one: Register, place: Register) -> None:
        is_spare = (index >= kept) & (index < block.keys.size)
        for ref, value in zip(result.lists, fields(index, expert), strict=True):
            threads.write(ref, [item, place], value, where=is_one)
            threads.write(ref, [item, index], -1, where=is_spare)

    block.place(counts, [offsets[i] + count for i, count in enumerate(earlier)], list_id)

    @pl.when(block.part == 0)
    def _() -> None:
        threads.write(result.offsets, [item, 0], 0, where=own[0] == 0)
        for expert, total, end in zip(own, totals, offsets[1:], strict=True):
            threads.write(result.counts, [item, expert], total, expert < block.bins)
            threads.write(result.offsets, [item, expert + 1], end, expert < block.bins)


def _add_up(block: CountingSort, table: Ref) -> Any:
    """Counts the ids of the thread's own experts in all blocks, and in the earlier ones."""
    own, blocks = block.own_bins, table.shape[0]
    at_once = min(blocks, max(_TABLE_BATCH // len(own), 1))

    def step(i: Array, sums: Any) -> Any:
        for other in (i * at_once + j for j in range(at_once)):
            counts = threads.read_run(table, [jnp.minimum(other, blocks - 1), own[0]], len(own))
            factors = ((other < stop).astype(jnp.int32) for stop in (blocks, block.part))
            sums = [
                [total + count * factor for total, count in zip(totals, counts, strict=True)]
                for totals, factor in zip(sums, factors, strict=True)
            ]
        return sums

    return lax.fori_loop(0, pl.cdiv(blocks, at_once), step, [[threads.each(0)] * len(own)] * 2)
