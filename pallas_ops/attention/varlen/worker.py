"""A warpgroup that attends with 64 of each tile's queries."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.varlen.plan import Item, Plan
from pallas_ops.attention.varlen.shared import Shared
from pallas_ops.mosaic import hopper, indexed
from pallas_ops.mosaic.attending import Step, weighted_values
from pallas_ops.mosaic.hopper import ROWS, RUN, Sum, chunk, filled
from pallas_ops.mosaic.launch import ceil_div
from pallas_ops.mosaic.softmax import Softmax, mask_before, mask_from


@dataclass(frozen=True)
class Worker:
    index: Array
    plan: Plan
    shared: Shared
    out_ref: Any
    lse_ref: Any = None

    def run(self, tiles: Any) -> None:
        self.plan.each_item(tiles, self._attend, self._pad)
        plgpu.wait_smem_to_gmem(0)

    def _attend(self, item: Item) -> None:
        """It takes only the steps that its own queries see."""
        top, keys = item.tile.row + self.index * ROWS, self.plan.shape.keys
        first, last = self.plan.keys_seen(item.tile, top, ROWS)
        stop = lax.select(top < item.tile.stop, ceil_div(last - item.key, keys), 0)
        start = jnp.minimum(lax.div(first - item.key, keys), stop)
        own = item._replace(key=item.key + start * keys, steps=stop - start, turn=item.turn + start)
        self._pass_over(item, 0, start)
        self.shared.q.wait(item.query_turn)
        lax.cond(
            stop > 0,
            lambda: self._write(own, *self._weighted_values(own)),
            lambda: self.shared.q.ring.release(item.query_turn),
        )
        self._pass_over(item, stop, item.steps)

    def _pad(self, item: Item) -> None:
        @pl.when(item.tile.row < item.tile.stop)
        def _() -> None:
            width = self.plan.shape.value_chunks * RUN
            self._write(item, Softmax.empty(), filled((ROWS, width), 0))

    def _pass_over(self, item: Item, start: Array | int, stop: Array) -> None:
        @pl.loop(item.turn + start, item.turn + stop)
        def _(turn: Array) -> None:
            for stream in self.shared.k, self.shared.v:
                stream.wait(turn)
                stream.ring.release(turn)

    def _weighted_values(self, item: Item) -> tuple[Softmax, Array]:
        steps, shape = _Steps(self.index, self.plan, self.shared, item), self.plan.shape
        return weighted_values(steps, item.steps, shape.keys, shape.value_chunks * RUN)

    def _write(self, item: Item, softmax: Softmax, values: Array) -> None:
        top, stop = item.tile.row + self.index * ROWS, item.tile.stop
        values = softmax.normalised(values)
        token = top + hopper.row_index()
        rows = jnp.where(token < stop, token * self.plan.heads + item.head, -1)
        if self.lse_ref is not None:
            indexed.store_rows(self.lse_ref, rows, softmax.log_sum_exp())
        by_row = partial(indexed.store_rows, self.out_ref, rows, values)
        if self.shared.out is None:
            return by_row()
        whole = self.out_ref.at[pl.ds(top, ROWS), item.head]
        lax.cond(top + ROWS <= stop, partial(self._copy_out, values, whole), by_row)

    def _copy_out(self, values: Array, ref: Any) -> None:
        """Through shared memory, which takes a fraction of the time of storing row by row."""
        landing, tiled, own = self.shared.out[0], self.shared.out[-1], self.index
        for chunks in itertools.batched(range(self.plan.shape.value_chunks), tiled.shape[1]):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for slot, i in enumerate(chunks):
                tiled[own, slot] = values[:, i * RUN : (i + 1) * RUN].astype(ref.dtype)
            plgpu.commit_smem()
            for slot, i in enumerate(chunks):
                plgpu.copy_smem_to_gmem(landing.at[own, slot], ref.at[:, chunk(i, own)])


@dataclass(frozen=True)
class _Steps:
    """Those of one worker through one item."""

    index: Array
    plan: Plan
    shared: Shared
    item: Item

    def wait_for_keys(self, step: Step) -> None:
        self.shared.k.wait(self.item.turn + step)

    def start_scores(self, step: Step, scores: Sum) -> None:
        queries = self.shared.q.block(self.item.query_turn)
        keys = self.shared.k.block(self.item.turn + step)
        for i in range(keys.shape[0]):
            own = queries.at[i, pl.ds(self.index * ROWS, ROWS)]
            scores.add(own, keys.at[i].transpose((1, 0)))

    def weigh(self, step: Step, softmax: Softmax, scores: Sum, pending: int) -> Any:
        raw = scores.read(pending)
        self.shared.k.ring.release(self.item.turn + step)
        return softmax.add(self._masked(step, raw), self.plan.scale)

    def as_operand(self, weights: Array) -> Array:
        return weights.astype(self.shared.v.ring.slots[0].dtype)

    def start_values(self, step: Step, operand: Array, values: Sum) -> int:
        """One instruction may name no more registers than a thread starts with."""
        turn, width = self.item.turn + step, self.plan.shape.value_chunks * RUN
        halves = [slice(i, min(i + 128, width)) for i in range(0, width, 128)]
        self.shared.v.wait(turn)
        for columns in halves:
            values.add(operand, self.shared.v.block(turn).at[:, columns], columns)
        return len(halves)

    def release_values(self, step: Step) -> None:
        self.shared.v.ring.release(self.item.turn + step)

    def release_queries(self) -> None:
        self.shared.q.ring.release(self.item.query_turn)

    def _masked(self, step: Step, scores: Array) -> Array:
        """Most blocks of a long sequence need no mask, and skip it."""
        item = self.item
        (left, right), key = self.plan.window, item.key + step * self.plan.shape.keys
        top, stop = item.tile.row + self.index * ROWS - key, item.tile.stop - key

        def stops(rows: Array) -> Array:
            return rows * 0 + stop if right is None else jnp.minimum(rows + right + 1, stop)

        rows = top + hopper.row_index()
        if left is not None:
            cuts = top + ROWS - 1 > left
            scores = lax.cond(cuts, lambda x: mask_before(x, rows - left), lambda x: x, scores)
        cuts = stops(top) < self.plan.shape.keys
        return lax.cond(cuts, lambda x: mask_from(x, stops(rows)), lambda x: x, scores)
