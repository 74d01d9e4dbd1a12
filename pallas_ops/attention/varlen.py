"""Attention over packed sequences, on Hopper.

A block stays on its multiprocessor and takes tile after tile. Two of its warpgroups attend, with 64
queries each. One fetches, a warp for each of q, k and v. The last prepares what has landed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention import preparing
from pallas_ops.attention.softmax import Softmax, masked
from pallas_ops.attention.tiles import Tile, tiles_of
from pallas_ops.mosaic import hopper, indexed
from pallas_ops.mosaic.hopper import ROWS, RUN, Ring, Sum, filled, spread, with_sum
from pallas_ops.mosaic.launch import split_index
from pallas_ops.references.attention import Window
from pallas_ops.runtime import gpu

_WORKERS = 2
_QUERIES = _WORKERS * ROWS
KNOBS = {}


def refuses(q: Array, k: Array, v: Array, cu_seqlens: Array, table: Any, **_: Any) -> str | None:
    if any(x.shape[-1] % 8 or x.shape[-1] > 256 for x in (q, v)):
        return "the Pallas kernel takes head sizes that are multiples of 8, up to 256"
    if table is not None and table.shape[1] % preparing.ROTARY_MULTIPLE:
        return f"the Pallas kernel takes a multiple of {preparing.ROTARY_MULTIPLE} rotary channels"
    return hopper.refuses(q)


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    rope_cache: Array | None,
    *,
    window: Window,
    scale: float,
    out_dtype: DTypeLike,
    return_lse: bool,
) -> list[Array]:
    *batch, tokens, heads, dim = q.shape
    tiles = tiles_of(cu_seqlens.reshape(math.prod(batch), -1), tokens, _QUERIES)
    chunks, value_chunks = pl.cdiv(dim, RUN), pl.cdiv(v.shape[-1], RUN)
    plan = _Plan(
        heads=heads,
        group=heads // k.shape[-2],
        window=window,
        scale=scale,
        keys=KNOBS.get("keys") or (128 if max(chunks, value_chunks) <= 2 else 64),
        items=len(tiles) * heads,
        blocks=min(len(tiles) * heads, 2 if gpu.is_simulated.value else gpu.multiprocessors()),
    )
    table = None if rope_cache is None else preparing.padded_table(rope_cache, tokens, _QUERIES)

    def kernel(tiles: Any, sources: Any, table: Any, *refs: Any, shared: _Shared) -> None:
        block, role = _Block(plan, tiles, shared), lax.axis_index("role")
        spare = 0 if table is None else 8

        @pl.when(role < _WORKERS)
        def _() -> None:
            plgpu.set_max_registers(216 - spare, action="increase")
            block.attend(role, *refs)

        @pl.when(role == _WORKERS)
        def _() -> None:
            plgpu.set_max_registers(40 - spare, action="decrease")
            plgpu.warp_map(partial(block.fetch, sources))

        @pl.when(role == _WORKERS + 1)
        def _() -> None:
            plgpu.set_max_registers(40 + 3 * spare, action="decrease")
            block.prepare(table)

    rows = math.prod(q.shape[:-1])
    types = [jax.ShapeDtypeStruct((rows, v.shape[-1]), out_dtype)]
    types += [jax.ShapeDtypeStruct((rows,), jnp.float32)] * return_lse
    results = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types={
            "shared": _Shared.types(plan.keys, chunks, value_chunks, q.dtype, table is not None)
        },
        grid=(plan.blocks,),
        grid_names=("block",),
        num_threads=_WORKERS + 2,
        thread_name="role",
        kernel_name="varlen_attention",
        compiler_params=hopper.COMPILER_PARAMS,
    )(tiles, [x.reshape(-1, *x.shape[-2:]) for x in (q, k, v)], table)
    return [x.reshape(*q.shape[:-1], *x.shape[1:]) for x in results]


@dataclass(frozen=True)
class _Plan:
    """An item is one head of one tile. `keys` are taken at a time."""

    heads: int
    group: int
    window: Window
    scale: float
    keys: int
    items: int
    blocks: int


class _Stream(NamedTuple):
    """A ring, and where its slots need preparing, the barrier that says when they have been."""

    ring: Ring
    is_ready: Any

    def wait(self, turn: Array) -> None:
        barriers = self.ring.is_full if self.is_ready is None else self.is_ready
        plgpu.barrier_wait(barriers.at[self.ring.slot(turn)])

    def block(self, turn: Array) -> Any:
        return self.ring.slots[-1].at[self.ring.slot(turn)]

    def prepare(self, turn: Array, change: Callable[[Any], None]) -> None:
        if self.is_ready is not None:
            slot = self.ring.wait(turn)
            change(self.block(turn))
            plgpu.barrier_arrive(self.is_ready.at[slot])


class _Shared(NamedTuple):
    """A slot of q or k is `[chunks, rows, RUN]`, and one of v is a matrix."""

    q: _Stream
    k: _Stream
    v: _Stream
    has_turn: Any

    @classmethod
    def types(cls, keys: int, chunks: int, value_chunks: int, dtype: Any, rotates: bool) -> Any:
        def stream(slots: Any, count: int, copies: int, is_prepared: bool) -> _Stream:
            ring = Ring.of(slots, count, copies=copies, consumers=_WORKERS)
            return _Stream(ring, plgpu.Barrier(num_barriers=count) if is_prepared else None)

        def in_chunks(count: int, rows: int) -> _Stream:
            shape, tiles = (count, chunks, rows, RUN), hopper.swizzled(RUN, dtype)
            slots = hopper.landing_for(plgpu.SMEM(shape, dtype, transforms=tiles))
            return stream(slots, count, chunks, rotates)

        count, pieces = 4 if chunks + value_chunks == 2 else 2, (keys // RUN, value_chunks)
        squares = hopper.swizzled(RUN, dtype, rows=RUN)
        values = plgpu.SMEM((count, keys, value_chunks * RUN), dtype, transforms=squares)
        slots = hopper.landing_for(values, (count, *pieces, RUN, RUN))
        return cls(
            q=in_chunks(2 if chunks <= 2 else 1, _QUERIES),
            k=in_chunks(count, keys),
            v=stream(slots, count, math.prod(pieces), True),
            has_turn=plgpu.Barrier(num_barriers=_WORKERS),
        )


class _Item(NamedTuple):
    """It takes `steps` blocks of keys from `key` on, which are the rings' turns from `turn` on."""

    tile: Tile
    head: Array
    key: Array
    steps: Array
    turn: Array
    query_turn: Array


@dataclass(frozen=True)
class _Block:
    plan: _Plan
    tiles: Any
    shared: _Shared

    def each_item(
        self, run: Callable[[_Item], None], pad: Callable[[_Item], None] = lambda item: None
    ) -> tuple[Array, Array]:
        """Calls `run` on the block's items, or `pad` if one has no keys. Gives the turns taken."""
        plan, block = self.plan, lax.axis_index("block")
        left, right = plan.window

        def visit(lap: Array, turns: tuple[Array, Array]) -> tuple[Array, Array]:
            # Going to and fro evens out items that get shorter.
            index = lap * plan.blocks + lax.select(lap & 1 == 0, block, plan.blocks - 1 - block)
            number, head = split_index(jnp.minimum(index, plan.items - 1), plan.heads)
            row, start, stop = (self.tiles[number, i] for i in range(len(Tile._fields)))
            stop = lax.select(index < plan.items, stop, 0)
            first = start if left is None else jnp.maximum(start, row - left)
            last = stop if right is None else jnp.minimum(stop, row + _QUERIES + right)
            steps = lax.div(jnp.maximum(last - first, 0) + plan.keys - 1, plan.keys)
            item = _Item(Tile(row, start, stop), head, first, steps, *turns)
            lax.cond(steps > 0, lambda: run(item), lambda: pad(item))
            return turns[0] + steps, turns[1] + jnp.minimum(steps, 1)

        return lax.fori_loop(0, pl.cdiv(plan.items, plan.blocks), visit, (jnp.int32(0),) * 2)

    def each_step(self, item: _Item, run: Callable[[Array, Array], None]) -> None:
        """Calls `run(turn, first key)`."""
        pl.loop(0, item.steps)(lambda step: run(item.turn + step, item.key + step * self.plan.keys))

    def fetch(self, sources: Any, warp: Array) -> None:
        """The copies pad a head to whole chunks with zeros."""
        (q_ref, k_ref, v_ref), (q, k, v, _), keys = sources, self.shared, self.plan.keys

        def chunk(i: int) -> Any:  # Pallas lets a slice pass the end only if its start is traced.
            return pl.ds(warp * 0 + i * RUN, RUN)

        def chunks(ring: Ring, ref: Any, head: Array, turn: Array, row: Array) -> None:
            (slot, barrier), (_, count, rows, _) = ring.claim(turn), ring.slots[0].shape
            for i in range(count):
                source = ref.at[pl.ds(row, rows), head, chunk(i)]
                plgpu.copy_gmem_to_smem(source, ring.slots[0].at[slot, i], barrier)

        def squares(ring: Ring, ref: Any, head: Array, turn: Array, row: Array) -> None:
            slot, barrier = ring.claim(turn)
            for i, j in np.ndindex(keys // RUN, ring.slots[-1].shape[-1] // RUN):
                source = ref.at[pl.ds(row + i * RUN, RUN), head, chunk(j)]
                in_matrix = pl.ds(i * RUN, RUN), pl.ds(j * RUN, RUN)
                place = in_matrix if gpu.is_simulated.value else (i, j)
                plgpu.copy_gmem_to_smem(source, ring.slots[0].at[slot, *place], barrier)

        def queries() -> None:
            _, turns = self.each_item(
                lambda item: chunks(q.ring, q_ref, item.head, item.query_turn, item.tile.row)
            )
            q.ring.close(turns)

        def by_step(copy: Callable[..., None], ring: Ring, ref: Any) -> None:
            def run(item: _Item) -> None:
                self.each_step(item, partial(copy, ring, ref, lax.div(item.head, self.plan.group)))

            ring.close(self.each_item(run)[0])

        pl.when(warp == 0)(queries)
        pl.when(warp == 1)(partial(by_step, chunks, k.ring, k_ref))
        pl.when(warp == 2)(partial(by_step, squares, v.ring, v_ref))

    def prepare(self, table: Any) -> None:
        q, k, v, _ = self.shared

        def run(item: _Item) -> None:
            row, start, stop = item.tile

            def step(turn: Array, key: Array) -> None:
                k.prepare(turn, partial(preparing.rotate, table=table, position=key - start))
                v.prepare(turn, partial(preparing.clear_rows, first=stop - key))

            q.prepare(item.query_turn, partial(preparing.rotate, table=table, position=row - start))
            self.each_step(item, step)

        self.each_item(run)

    def attend(self, worker: Array, out_ref: Any, lse_ref: Any = None) -> None:
        width = self.shared.v.ring.slots[-1].shape[-1]

        def write(item: _Item, softmax: Softmax, values: Array) -> None:
            token = item.tile.row + worker * ROWS + hopper.row_index()
            rows = jnp.where(token < item.tile.stop, token * self.plan.heads + item.head, -1)
            indexed.store_rows(out_ref, rows, softmax.normalised(values))
            if lse_ref is not None:
                indexed.store_rows(lse_ref, rows, softmax.log_sum_exp())

        turns = KNOBS.get("turns", 1)
        if turns:
            pl.when(worker == 1)(lambda: plgpu.barrier_arrive(self.shared.has_turn.at[0]))
        self.each_item(
            lambda item: write(item, *self._weighted_values(worker, item, width)),
            lambda item: write(item, Softmax.empty(), filled((ROWS, width), 0)),
        )
        if turns:
            pl.when(worker == 0)(lambda: plgpu.barrier_wait(self.shared.has_turn.at[0]))

    def _weighted_values(self, worker: Array, item: _Item, width: int) -> tuple[Softmax, Array]:
        """While a worker weighs one block of keys, the tensor cores apply the last one's weights.

        The workers take turns to start products, so that one's run during the other's softmax.
        """
        (q, k, v, has_turn), plan = self.shared, self.plan
        q.wait(item.query_turn)
        queries, shape = q.block(item.query_turn), (ROWS, plan.keys)
        turns = KNOBS.get("turns", 1)
        # One instruction may name no more registers than a thread starts with.
        halves = [slice(i, min(i + 128, width)) for i in range(0, width, 128)]

        def start_scores(step: Array, scores: Sum) -> None:
            keys = k.block(item.turn + step)
            if turns:
                plgpu.barrier_wait(has_turn.at[worker])
            for i in range(keys.shape[0]):
                scores.add(queries.at[i, pl.ds(worker * ROWS, ROWS)], keys.at[i].transpose((1, 0)))

        def start_values(step: Array, weights: Array, values: Sum) -> None:
            v.wait(item.turn + step)
            for columns in halves:
                values.add(weights, v.block(item.turn + step).at[:, columns], columns)

        def weigh(step: Array, softmax: Softmax, scores: Sum, pending: int) -> Any:
            if turns:
                plgpu.barrier_arrive(has_turn.at[1 - worker])
            raw = scores.read(pending)
            k.ring.release(item.turn + step)
            weighed = softmax.add(self._masked(worker, item, step, raw), plan.scale)
            # Without a branch after the softmax, the assembler waits for the values before it.
            weighed = lax.optimization_barrier(weighed)
            pl.when(step + 1 < item.steps)(lambda: k.wait(item.turn + step + 1))
            return weighed

        def first(scores: Sum) -> Any:
            k.wait(item.turn)
            start_scores(0, scores)
            softmax, weights, _ = weigh(0, Softmax.empty(), scores, 0)
            return softmax, weights.astype(queries.dtype), filled((ROWS, width), 0)

        def later(step: Array, state: Any) -> Any:
            softmax, weights, values = state

            def run(values: Sum, scores: Sum) -> Any:
                start_scores(step, scores)
                start_values(step - 1, weights, values)
                return *weigh(step, softmax, scores, len(halves)), values.read()

            softmax, new, fade, values = with_sum(
                values, lambda s: with_sum(shape, partial(run, s))
            )
            v.ring.release(item.turn + step - 1)
            return softmax, new.astype(queries.dtype), values * spread(fade, values)

        softmax, weights, values = lax.fori_loop(1, item.steps, later, with_sum(shape, first))
        q.ring.release(item.query_turn)
        last = item.steps - 1
        values = with_sum(values, lambda total: start_values(last, weights, total) or total.read())
        v.ring.release(item.turn + last)
        return softmax, values

    def _masked(self, worker: Array, item: _Item, step: Array, scores: Array) -> Array:
        """Most blocks of a long sequence need no mask, and skip it."""
        (left, right), key = self.plan.window, item.key + step * self.plan.keys
        top, stop = item.tile.row + worker * ROWS - key, item.tile.stop - key

        def columns(row: Array) -> tuple[Array, Array]:
            first = row * 0 if left is None else row - left
            return first, row * 0 + stop if right is None else jnp.minimum(row + right + 1, stop)

        is_whole = (columns(top + ROWS - 1)[0] <= 0) & (columns(top)[1] >= self.plan.keys)
        return lax.cond(
            is_whole, lambda: scores, lambda: masked(scores, *columns(top + hopper.row_index()))
        )
