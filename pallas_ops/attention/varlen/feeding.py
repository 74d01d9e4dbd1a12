"""The two warpgroups that fill shared memory for the workers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention import preparing
from pallas_ops.attention.varlen.plan import Item, Plan
from pallas_ops.attention.varlen.shared import Shared
from pallas_ops.mosaic.hopper import RUN, Ring, chunk
from pallas_ops.runtime import gpu


def fetch(plan: Plan, tiles: Any, shared: Shared, sources: Any, warp: Array) -> None:
    """The copies pad a head to whole chunks with zeros."""
    (q_ref, k_ref, v_ref), (q, k, v, _), shape = sources, shared, plan.shape

    def chunks(ring: Ring, ref: Any, head: Array, turn: Array, row: Array) -> None:
        slot, barrier = ring.claim(turn)
        for i in range(shape.chunks):
            source = ref.at[pl.ds(row, ring.slots[0].shape[2]), head, chunk(i, warp)]
            plgpu.copy_gmem_to_smem(source, ring.slots[0].at[slot, i], barrier)

    def squares(ring: Ring, ref: Any, head: Array, turn: Array, row: Array) -> None:
        slot, barrier = ring.claim(turn)
        for i, j in np.ndindex(shape.keys // RUN, shape.value_chunks):
            source = ref.at[pl.ds(row + i * RUN, RUN), head, chunk(j, warp)]
            in_matrix = pl.ds(i * RUN, RUN), pl.ds(j * RUN, RUN)
            place = in_matrix if gpu.is_simulated.value else (i, j)
            plgpu.copy_gmem_to_smem(source, ring.slots[0].at[slot, *place], barrier)

    def queries() -> None:
        def run(item: Item) -> None:
            chunks(q.ring, q_ref, item.head, item.query_turn, item.tile.row)

        q.ring.close(plan.each_item(tiles, run)[1])

    def by_step(copy: Callable[..., None], ring: Ring, ref: Any) -> None:
        def run(item: Item) -> None:
            plan.each_step(item, partial(copy, ring, ref, lax.div(item.head, plan.group)))

        ring.close(plan.each_item(tiles, run)[0])

    pl.when(warp == 0)(queries)
    pl.when(warp == 1)(partial(by_step, chunks, k.ring, k_ref))
    pl.when(warp == 2)(partial(by_step, squares, v.ring, v_ref))


def prepare(plan: Plan, tiles: Any, shared: Shared, table: Any) -> None:
    """Rotates q and k if there is a `table`, and clears the values past a sequence's end."""
    q, k, v, _ = shared

    def run(item: Item) -> None:
        row, start, stop = item.tile

        def step(turn: Array, key: Array) -> None:
            k.prepare(turn, partial(preparing.rotate, table=table, position=key - start))
            v.prepare(turn, partial(preparing.clear_rows, first=stop - key))

        q.prepare(item.query_turn, partial(preparing.rotate, table=table, position=row - start))
        plan.each_step(item, step)

    plan.each_item(tiles, run)
