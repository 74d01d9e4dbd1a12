"""A stable counting sort of the tokens' choices, by expert.

Each warp takes a run of the ids and counts them. The counts say where the warp's part of each
expert begins, and it then places its ids in order. With several blocks, a launch before this one
tells each what the others have counted. Only sums are atomic, so no order is left to chance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.moe.topk import too_many
from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import launch, split_index
from pallas_ops.mosaic.registers import THREADS, Register, thread_index
from pallas_ops.mosaic.threads import LANES, WARPS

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
    blocks, owned = pl.cdiv(count, steps * batch * THREADS), pl.cdiv(experts, THREADS)
    counters = plgpu.SMEM((WARPS, owned * THREADS), jnp.int32)

    def block_at(index: Array, inputs: Any, counters: Any) -> _Block:
        item, number = split_index(index, blocks)
        ids, first = inputs[0].at[item], 0 if inputs[1] is None else inputs[1][0]
        return _Block(ids, first, experts, counters, item, number, steps, batch)

    def count_ids(index: Array, inputs: Any, table: Any, counters: Any) -> None:
        block = block_at(index, inputs, counters)
        for expert, by_warp in zip(block.own_experts, block.count(), strict=True):
            threads.write(table, [block.item, block.number, expert], sum(by_warp))

    def place_ids(index: Array, inputs: Any, result: Sorted, counters: Any, scratch: Any) -> None:
        block_at(index, inputs, counters).sort(inputs[2], fields, result, scratch)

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
        table = run("count_by_expert", count_ids, None, ints(blocks, owned * THREADS), counters)
    types = Sorted(
        ints(experts), ints(experts + 1), [ints(count) for _ in jax.eval_shape(fields, 0, 0)]
    )
    return run("sort_by_expert", place_ids, table, types, counters, plgpu.SMEM((WARPS,), jnp.int32))


@dataclass(frozen=True)
class _Block:
    """Block `number` of row `item`. Its threads take `batch` ids each in each of `steps`."""

    ids: Any
    first_expert: Array | int
    experts: int
    counters: Any
    item: Array
    number: Array
    steps: int
    batch: int

    @property
    def own_experts(self) -> list[Register]:
        """The experts whose counters this thread adds up."""
        count = self.counters.shape[1] // THREADS
        return [thread_index() * count + i for i in range(count)]

    def each_id(self, visit: Callable[[Register, Register, Register], None]) -> None:
        """Calls `visit(index, expert, whether it is one)` on the warp's run, in order."""
        run = self.number * WARPS + threads.warp_index()

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            first = (run * self.steps + step) * (self.batch * LANES) + threads.lane_index()
            indices, last = [first + i * LANES for i in range(self.batch)], self.ids.size - 1
            ids = [threads.read(self.ids, [jnp.minimum(index, last)]) for index in indices]
            for index, given in zip(indices, ids, strict=True):
                expert = given - self.first_expert
                visit(index, expert, (index <= last) & (expert >= 0) & (expert < self.experts))

    def count(self) -> list[tuple[Register, ...]]:
        """Counts the ids in each warp's run, for each of the thread's own experts."""
        counters, warp, own = self.counters, threads.warp_index(), self.own_experts
        for expert in own:
            for other in range(WARPS):
                threads.write(counters, [other, expert], 0)
        threads.synchronize()
        self.each_id(lambda _, expert, is_one: threads.add(counters, [warp, expert], 1, is_one))
        threads.synchronize()
        by_warp = (threads.read_run(counters, [i, own[0]], len(own)) for i in range(WARPS))
        return list(zip(*by_warp, strict=True))

    def sort(self, table: Any, fields: Callable[..., Any], result: Sorted, scratch: Any) -> None:
        own, counted = self.own_experts, self.count()
        if table is None:
            totals, earlier = list(map(threads.total, counted)), [0] * len(own)
        else:
            totals, earlier = self._add_up(table.at[self.item])
        offsets = threads.running_sums(totals, scratch)
        for i, expert in enumerate(own):
            place = offsets[i] + earlier[i]
            for warp, count in enumerate(counted[i]):
                threads.write(self.counters, [warp, expert], place)
                place += count
        threads.synchronize()
        self._place(fields, result.lists, kept=threads.total(threads.read_run(scratch, [0], WARPS)))

        @pl.when(self.number == 0)
        def _() -> None:
            threads.write(result.offsets, [self.item, 0], 0, where=own[0] == 0)
            for expert, total, end in zip(own, totals, offsets[1:], strict=True):
                threads.write(result.counts, [self.item, expert], total, expert < self.experts)
                threads.write(result.offsets, [self.item, expert + 1], end, expert < self.experts)

    def _add_up(self, table: Any) -> Any:
        """Counts the ids of the thread's own experts in all blocks, and in the earlier ones."""
        own, blocks = self.own_experts, table.shape[0]
        at_once = min(blocks, max(_TABLE_BATCH // len(own), 1))

        def step(i: Array, sums: Any) -> Any:
            for other in (i * at_once + j for j in range(at_once)):
                counts = threads.read_run(table, [jnp.minimum(other, blocks - 1), own[0]], len(own))
                factors = ((other < stop).astype(jnp.int32) for stop in (blocks, self.number))
                sums = [
                    [total + count * factor for total, count in zip(totals, counts, strict=True)]
                    for totals, factor in zip(sums, factors, strict=True)
                ]
            return sums

        return lax.fori_loop(0, pl.cdiv(blocks, at_once), step, [[threads.each(0)] * len(own)] * 2)

    def _place(self, fields: Callable[..., Any], lists: Sequence[Any], kept: Register) -> None:
        def visit(index: Register, expert: Register, is_one: Register) -> None:
            rank, count = threads.matches(jnp.where(is_one, expert, -1))
            counter = [threads.warp_index(), jnp.where(is_one, expert, 0)]
            first = threads.read(self.counters, counter)
            threads.synchronize_warp()
            threads.write(self.counters, counter, first + count, where=is_one & (rank == 0))
            threads.synchronize_warp()
            is_spare = (index >= kept) & (index < self.ids.size)
            for ref, value in zip(lists, fields(index, expert), strict=True):
                threads.write(ref, [self.item, first + rank], value, where=is_one)
                threads.write(ref, [self.item, index], -1, where=is_spare)

        self.each_id(visit)
