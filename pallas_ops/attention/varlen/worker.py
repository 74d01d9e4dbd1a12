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
from pallas_ops.mosaic.hopper import ROWS, RUN, Sum, chunk, filled, spread, with_sum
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
        """While it weighs one block of keys, the tensor cores apply the last one's weights."""
        (q, k, v, _), plan = self.shared, self.plan
        queries, shape = q.block(item.query_turn), (ROWS, plan.shape.keys)
        width = plan.shape.value_chunks * RUN
        # One instruction may name no more registers than a thread starts with.
        halves = [slice(i, min(i + 128, width)) for i in range(0, width, 128)]

        def start_scores(step: Array | int, scores: Sum) -> None:
            keys = k.block(item.turn + step)
            for i in range(keys.shape[0]):
                own = queries.at[i, pl.ds(self.index * ROWS, ROWS)]
                scores.add(own, keys.at[i].transpose((1, 0)))

        def start_values(step: Array, weights: Array, values: Sum) -> None:
            v.wait(item.turn + step)
            for columns in halves:
                values.add(weights, v.block(item.turn + step).at[:, columns], columns)

        def weigh(step: Array | int, softmax: Softmax, scores: Sum, pending: int) -> Any:
            raw = scores.read(pending)
            k.ring.release(item.turn + step)
            weighed = softmax.add(self._masked(item, step, raw), plan.scale)
            # Without a branch after the softmax, the assembler waits for the values before it.
            weighed = lax.optimization_barrier(weighed)
            pl.when(step + 1 < item.steps)(lambda: k.wait(item.turn + step + 1))
            return weighed

        def first(scores: Sum) -> Any:
            start_scores(0, scores)
            softmax, weights, _ = weigh(0, Softmax.empty(), scores, 0)
            return softmax, weights.astype(queries.dtype), filled((ROWS, width), 0)

        def later(step: Array, state: Any) -> Any:
            softmax, weights, values = state

            def with_scores(scores: Sum) -> Any:
                def with_values(values: Sum) -> Any:
                    start_values(step - 1, weights, values)
                    return *weigh(step, softmax, scores, len(halves)), values.read()

                start_scores(step, scores)
                return with_sum(values, with_values)

            softmax, new, fade, values = with_sum(shape, with_scores)
            v.ring.release(item.turn + step - 1)
            return softmax, new.astype(queries.dtype), values * spread(fade, values)

        def last(weights: Array, values: Sum) -> Array:
            start_values(item.steps - 1, weights, values)
            return values.read()

        k.wait(item.turn)
        softmax, weights, values = lax.fori_loop(1, item.steps, later, with_sum(shape, first))
        q.ring.release(item.query_turn)
        values = with_sum(values, partial(last, weights))
        v.ring.release(item.turn + item.steps - 1)
        return softmax, values

    def _masked(self, item: Item, step: Array | int, scores: Array) -> Array:
        """Most blocks of a long sequence need no mask, and skip it."""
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
