"""Attention over packed sequences, on Hopper.

A block stays on its multiprocessor and takes tile after tile. Its workers are warpgroups that attend
with 64 queries each. One more fetches, a warp for each of q, k and v, and the last prepares what has
landed.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention import preparing
from pallas_ops.attention.softmax import Softmax, mask_before, mask_from
from pallas_ops.attention.tiles import Tile, longest_first, tiles_of
from pallas_ops.mosaic import hopper, indexed
from pallas_ops.mosaic.hopper import ROWS, RUN, Ring, Sum, filled, spread, with_sum
from pallas_ops.mosaic.launch import ceil_div, split_index
from pallas_ops.references.attention import Window
from pallas_ops.runtime import gpu


class _Shape(NamedTuple):
    """A block's workers, the keys in a step, and how many slots it has for q and for k and v."""

    workers: int
    keys: int
    query_slots: int
    slots: int

    @classmethod
    def for_chunks(cls, chunks: int) -> Self:
        """Narrow heads leave the tensor cores little to do, and need more warps to hide latency."""
        return {1: cls(3, 64, 2, 8), 2: cls(2, 128, 2, 2)}.get(chunks, cls(2, 64, 1, 2))

    @property
    def queries(self) -> int:
        return self.workers * ROWS

    def registers(self, rotates: bool) -> tuple[int, int, int]:
        """For a thread that attends, one that fetches and one that prepares."""
        warpgroups, others = self.workers + 2, (32, 64) if rotates else (32, 32)
        return (
            512 // warpgroups // 8 * 8 * warpgroups - sum(others)
        ) // self.workers // 8 * 8, *others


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
    chunks, value_chunks = pl.cdiv(dim, RUN), pl.cdiv(v.shape[-1], RUN)
    shape, rotates = _Shape.for_chunks(max(chunks, value_chunks)), rope_cache is not None
    tiles = tiles_of(cu_seqlens.reshape(math.prod(batch), -1), tokens, shape.queries)
    items = len(tiles) * heads
    blocks = min(items, 2 if gpu.is_simulated.value else gpu.multiprocessors())
    if window[0] is None and cu_seqlens.size > 2 and items > blocks:
        tiles = longest_first(tiles, causal=window[1] is not None)
    plan = _Plan(shape, heads, heads // k.shape[-2], window, scale, items, blocks)
    table = preparing.padded_table(rope_cache, tokens) if rope_cache is not None else None

    def kernel(tiles: Any, sources: Any, table: Any, *refs: Any, shared: _Shared) -> None:
        block, role = _Block(plan, tiles, shared), lax.axis_index("role")
        to_attend, to_fetch, to_prepare = shape.registers(rotates)

        @pl.when(role < shape.workers)
        def _() -> None:
            plgpu.set_max_registers(to_attend, action="increase")
            block.attend(role, *refs)

        @pl.when(role == shape.workers)
        def _() -> None:
            plgpu.set_max_registers(to_fetch, action="decrease")
            plgpu.warp_map(partial(block.fetch, sources))

        @pl.when(role == shape.workers + 1)
        def _() -> None:
            plgpu.set_max_registers(to_prepare, action="decrease")
            block.prepare(table)

    rows = math.prod(q.shape[:-1])
    types = [jax.ShapeDtypeStruct((rows // heads, heads, v.shape[-1]), out_dtype)]
    types += [jax.ShapeDtypeStruct((rows,), jnp.float32)] * return_lse
    results = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types={
            "shared": _Shared.types(shape, chunks, value_chunks, q.dtype, out_dtype, rotates)
        },
        grid=(plan.blocks,),
        grid_names=("block",),
        kernel_name="varlen_attention",
        compiler_params=hopper.COMPILER_PARAMS,
        **hopper.roles(shape.workers + 2, "role"),
    )(tiles, [x.reshape(-1, *x.shape[-2:]) for x in (q, k, v)], table)
    return [x.reshape(*q.shape[:-1], *x.shape[2:]) for x in results]


@dataclass(frozen=True)
class _Plan:
    """An item is one head of one tile."""

    shape: _Shape
    heads: int
    group: int
    window: Window
    scale: float
    items: int
    blocks: int

    def keys_seen(self, tile: Tile, row: Array, count: int) -> tuple[Array, Array]:
        """Where they start and stop, for `count` queries from `row` on."""
        left, right = self.window
        first = tile.start if left is None else jnp.maximum(tile.start, row - left)
        return first, tile.stop if right is None else jnp.minimum(tile.stop, row + count + right)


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
    out: Any

    @classmethod
    def types(
        cls,
        shape: _Shape,
        chunks: int,
        value_chunks: int,
        dtype: Any,
        out_dtype: Any,
        rotates: bool,
    ) -> Any:
        def stream(slots: Any, count: int, copies: int, is_prepared: bool) -> _Stream:
            ring = Ring.of(slots, count, copies=copies, consumers=shape.workers)
            return _Stream(ring, plgpu.Barrier(num_barriers=count) if is_prepared else None)

        def runs(leading: tuple[int, ...], dtype: Any) -> Any:
            tiles = hopper.swizzled(RUN, dtype)
            return hopper.landing_for(plgpu.SMEM((*leading, RUN), dtype, transforms=tiles))

        def in_chunks(count: int, rows: int) -> _Stream:
            return stream(runs((count, chunks, rows), dtype), count, chunks, rotates)

        pieces, squares = (shape.keys // RUN, value_chunks), hopper.swizzled(RUN, dtype, rows=RUN)
        values = plgpu.SMEM(
            (shape.slots, shape.keys, value_chunks * RUN), dtype, transforms=squares
        )
        slots = hopper.landing_for(values, (shape.slots, *pieces, RUN, RUN))
        out = shape.workers, min(value_chunks, 2), ROWS
        return cls(
            q=in_chunks(shape.query_slots, shape.queries),
            k=in_chunks(shape.slots, shape.keys),
            v=stream(slots, shape.slots, math.prod(pieces), True),
            out=None if out_dtype == jnp.float32 else runs(out, out_dtype),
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

        def visit(lap: Array, turns: tuple[Array, Array]) -> tuple[Array, Array]:
            # Going to and fro evens out items that get shorter.
            index = lap * plan.blocks + lax.select(lap & 1 == 0, block, plan.blocks - 1 - block)
            number, head = split_index(jnp.minimum(index, plan.items - 1), plan.heads)
            row, start, stop = (self.tiles[number, i] for i in range(len(Tile._fields)))
            stop = lax.select(index < plan.items, stop, 0)
            tile = Tile(row, start, stop)
            first, last = plan.keys_seen(tile, row, plan.shape.queries)
            steps = ceil_div(jnp.maximum(last - first, 0), plan.shape.keys)
            item = _Item(tile, head, first, steps, *turns)
            lax.cond(steps > 0, lambda: run(item), lambda: pad(item))
            return turns[0] + steps, turns[1] + jnp.minimum(steps, 1)

        return lax.fori_loop(0, pl.cdiv(plan.items, plan.blocks), visit, (jnp.int32(0),) * 2)

    def each_step(self, item: _Item, run: Callable[[Array, Array], None]) -> None:
        """Calls `run(turn, first key)`."""
        pl.loop(0, item.steps)(
            lambda step: run(item.turn + step, item.key + step * self.plan.shape.keys)
        )

    def fetch(self, sources: Any, warp: Array) -> None:
        """The copies pad a head to whole chunks with zeros."""
        (q_ref, k_ref, v_ref), (q, k, v, _), keys = sources, self.shared, self.plan.shape.keys

        def chunks(ring: Ring, ref: Any, head: Array, turn: Array, row: Array) -> None:
            (slot, barrier), (_, count, rows, _) = ring.claim(turn), ring.slots[0].shape
            for i in range(count):
                source = ref.at[pl.ds(row, rows), head, _chunk(i, warp)]
                plgpu.copy_gmem_to_smem(source, ring.slots[0].at[slot, i], barrier)

        def squares(ring: Ring, ref: Any, head: Array, turn: Array, row: Array) -> None:
            slot, barrier = ring.claim(turn)
            for i, j in np.ndindex(keys // RUN, ring.slots[-1].shape[-1] // RUN):
                source = ref.at[pl.ds(row + i * RUN, RUN), head, _chunk(j, warp)]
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
            top, stop, values = (
                item.tile.row + worker * ROWS,
                item.tile.stop,
                softmax.normalised(values),
            )
            token = top + hopper.row_index()
            rows = jnp.where(token < stop, token * self.plan.heads + item.head, -1)
            if lse_ref is not None:
                indexed.store_rows(lse_ref, rows, softmax.log_sum_exp())
            by_row = partial(indexed.store_rows, out_ref, rows, values)
            if out_ref.dtype == jnp.float32:
                return by_row()
            whole = out_ref.at[pl.ds(top, ROWS), item.head]
            lax.cond(top + ROWS <= stop, partial(self._copy_out, worker, values, whole), by_row)

        def pass_over(item: _Item, start: Array | int, stop: Array) -> None:
            @pl.loop(item.turn + start, item.turn + stop)
            def _(turn: Array) -> None:
                for stream in self.shared.k, self.shared.v:
                    stream.wait(turn)
                    stream.ring.release(turn)

        def run(item: _Item) -> None:
            """A worker takes only the steps that its own queries see."""
            top, keys = item.tile.row + worker * ROWS, self.plan.shape.keys
            first, last = self.plan.keys_seen(item.tile, top, ROWS)
            stop = lax.select(top < item.tile.stop, ceil_div(last - item.key, keys), 0)
            start = jnp.minimum(lax.div(first - item.key, keys), stop)
            own = item._replace(
                key=item.key + start * keys, steps=stop - start, turn=item.turn + start
            )
            pass_over(item, 0, start)
            self.shared.q.wait(item.query_turn)
            lax.cond(
                stop > 0,
                lambda: write(own, *self._weighted_values(worker, own, width)),
                lambda: self.shared.q.ring.release(item.query_turn),
            )
            pass_over(item, stop, item.steps)

        def pad(item: _Item) -> None:
            @pl.when(item.tile.row < item.tile.stop)
            def _() -> None:
                write(item, Softmax.empty(), filled((ROWS, width), 0))

        self.each_item(run, pad)
        plgpu.wait_smem_to_gmem(0)

    def _copy_out(self, worker: Array, values: Array, ref: Any) -> None:
        """Through shared memory, which takes a fraction of the time of storing row by row."""
        landing, tiled = self.shared.out[0], self.shared.out[-1]
        for chunks in itertools.batched(range(values.shape[1] // RUN), tiled.shape[1]):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for slot, i in enumerate(chunks):
                tiled[worker, slot] = values[:, i * RUN : (i + 1) * RUN].astype(ref.dtype)
            plgpu.commit_smem()
            for slot, i in enumerate(chunks):
                plgpu.copy_smem_to_gmem(landing.at[worker, slot], ref.at[:, _chunk(i, worker)])

    def _weighted_values(self, worker: Array, item: _Item, width: int) -> tuple[Softmax, Array]:
        """While a worker weighs one block of keys, the tensor cores apply the last one's weights."""
        (q, k, v, _), plan = self.shared, self.plan
        queries, shape = q.block(item.query_turn), (ROWS, plan.shape.keys)
        # One instruction may name no more registers than a thread starts with.
        halves = [slice(i, min(i + 128, width)) for i in range(0, width, 128)]

        def start_scores(step: Array | int, scores: Sum) -> None:
            keys = k.block(item.turn + step)
            for i in range(keys.shape[0]):
                scores.add(queries.at[i, pl.ds(worker * ROWS, ROWS)], keys.at[i].transpose((1, 0)))

        def start_values(step: Array, weights: Array, values: Sum) -> None:
            v.wait(item.turn + step)
            for columns in halves:
                values.add(weights, v.block(item.turn + step).at[:, columns], columns)

        def weigh(step: Array | int, softmax: Softmax, scores: Sum, pending: int) -> Any:
            raw = scores.read(pending)
            k.ring.release(item.turn + step)
            weighed = softmax.add(self._masked(worker, item, step, raw), plan.scale)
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

    def _masked(self, worker: Array, item: _Item, step: Array | int, scores: Array) -> Array:
        """Most blocks of a long sequence need no mask, and skip it."""
        (left, right), key = self.plan.window, item.key + step * self.plan.shape.keys
        top, stop = item.tile.row + worker * ROWS - key, item.tile.stop - key

        def stops(rows: Array) -> Array:
            return rows * 0 + stop if right is None else jnp.minimum(rows + right + 1, stop)

        rows = top + hopper.row_index()
        if left is not None:
            cuts = top + ROWS - 1 > left
            scores = lax.cond(cuts, lambda x: mask_before(x, rows - left), lambda x: x, scores)
        cuts = stops(top) < self.plan.shape.keys
        return lax.cond(cuts, lambda x: mask_from(x, stops(rows)), lambda x: x, scores)


def _chunk(index: int, traced: Array) -> Any:
    """Pallas lets a slice pass the end of an array only if its start is traced."""
    return pl.ds(traced * 0 + index * RUN, RUN)
