"""The kernels of the rows family."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic.launch import launch, split_index
from pallas_ops.mosaic.rowwise import Block, RowMap, Rows, View, map_rows
from pallas_ops.mosaic.tile import THREADS, Tile, is_small, vector_length
from pallas_ops.references.rows import FEATURES, MOST_MARKERS, SMALLEST_PROBABILITY, type_of_rows
from pallas_ops.runtime import Padding

_ROWS_AT_ONCE, _WIDEST_TILE = 4, 2048


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Ids(View):
    """`[...]`: for each row, a row of a table."""

    def flat_shape(self) -> tuple[int, ...]:
        return (self.data.size,)

    def look_up(self, block: Block, table: Rows, use: Callable[..., Array]) -> Array:
        """`use(block, row of the table, whether its id is in range)` for each row of the block."""
        one, last = block.tile.resized(1, block.tile.width), table.data.shape[0] - 1

        def row(i: int) -> Array:
            index = self.data[block.row + i]
            found = table.read(Block(one, jnp.clip(index, 0, last), block.column))
            return use(
                Block(one, block.row + i, block.column), found, (index >= 0) & (index <= last)
            )

        return lax.concatenate([row(i) for i in range(block.tile.rows)], 0)


def _either(condition: Array, tile: Array, other: Array | int) -> Array:
    """Mosaic GPU does not broadcast a scalar condition by itself."""
    return jnp.where(lax.broadcast(condition, tile.shape), tile, other)


def _across_all_threads(result: Any, table: Array) -> Callable[[int], Tile]:
    """In a tile of several rows every thread is in each, so that they can come from anywhere."""
    width, widest = table.shape[1], min(vector_length(table), vector_length(result))
    vector = math.gcd(widest, width, pl.next_power_of_2(width // THREADS + 1) // 2 or 1)

    def tile(rows: int) -> Tile:
        takes_several = THREADS <= width <= _WIDEST_TILE and not is_small(result)
        rows, columns = rows if takes_several else 1, min(width, _WIDEST_TILE)
        return Tile.fit(rows, columns, vector=vector, lanes=THREADS, row_sweeps=_ROWS_AT_ONCE)

    return tile


def gather_rows(ids: Array, table: Array, *, padding: Padding) -> tuple[Array, ...]:
    def body(block: Block, ids: _Ids, table: Rows) -> Array:
        return ids.look_up(block, table, lambda _, row, is_valid: _either(is_valid, row, 0))

    result = jax.ShapeDtypeStruct((*ids.shape, table.shape[1]), table.dtype)
    job = RowMap(body, [_Ids(ids), Rows(table)], [Rows(result)], _across_all_threads(result, table))
    return map_rows("gather_rows", padding, job)


def add_type_rows(
    x: Array, table: Array, types: Array, cu_seqlens: Array, *, padding: Padding
) -> tuple[Array, ...]:
    def body(block: Block, x: Rows, ids: _Ids, table: Rows) -> Array:
        def add(block: Block, row: Array, is_valid: Array) -> Array:
            own = x.read(block)
            added = own.astype(jnp.float32) + row.astype(jnp.float32)
            return _either(is_valid, added.astype(own.dtype), own)

        return ids.look_up(block, table, add)

    inputs = [Rows(x), _Ids(type_of_rows(types, cu_seqlens, x.shape[-2])), Rows(table)]
    job = RowMap(body, inputs, [Rows.like(x)], _across_all_threads(x, table))
    return map_rows("add_type_rows", padding, job)


def to_float16(x: Array, *, padding: Padding) -> tuple[Array, ...]:
    vector = math.gcd(vector_length(x), x.shape[-1])
    lanes = max(math.gcd(THREADS, x.shape[-1] // vector), 16)
    sweeps, width = 1 if is_small(x) else _ROWS_AT_ONCE, min(x.shape[-1], lanes * vector)
    tile = partial(Tile.fit, width=width, vector=vector, lanes=lanes, row_sweeps=sweeps)
    job = RowMap(Block.load, [Rows(x)], [Rows.like(x, jnp.float16)], tile)
    return map_rows("to_float16", padding, job)


def decision_refuses(hidden: Array, logits: Array, cu_seqlens: Array, *_: Any) -> str | None:
    if 0 in (logits.shape[-1], cu_seqlens.shape[-1] - 1):
        return "there are no markers or no sequences"
    return "the kernel takes widths up to 16,384" if hidden.shape[-1] > 2**14 else None


def decision_features(
    hidden: Array,
    logits: Array,
    cu_seqlens: Array,
    cu_markers: Array,
    num_sequences: Array | None,
    out: Array | None,
) -> Array:
    """A block for each sequence. Markers are few, so every thread goes through them all."""
    *batch, tokens, width = hidden.shape
    count, markers, sequences = math.prod(batch), logits.shape[-1], cu_seqlens.shape[-1] - 1
    tile = Tile.fit(1, width, vector=FEATURES, lanes=THREADS)

    def body(index: Array, inputs: Any, result: Any) -> None:
        hidden, logits, cu_seqlens, cu_markers, real, out = inputs
        item, sequence = split_index(index, sequences)

        def span(offsets: Any, size: int) -> list[Array]:
            return [jnp.clip(offsets[item, sequence + i], 0, size) for i in (0, 1)]

        def write(row: Array, features: Any) -> None:
            tile.store(result.at[pl.ds(index, 1), :width], row)
            for i, feature in enumerate(features):
                result[index, width + i] = feature

        def compute() -> None:
            start, stop = span(cu_seqlens, tokens)
            first = tile.load(hidden.at[item, pl.ds(jnp.minimum(start, tokens - 1), 1)])
            features = _features(logits.at[item], *span(cu_markers, markers))
            write(_either(start < stop, first, 0), features)

        def pad() -> None:
            if out is None:
                return write(jnp.zeros(tile.shape), [jnp.float32(0)] * FEATURES)
            features = [out[index, width + i] for i in range(FEATURES)]
            write(tile.load(out.at[pl.ds(index, 1), :width]), features)

        compute() if real is None else lax.cond(
            sequence < real[lax.rem(item, real.size)], compute, pad
        )

    by_item = [
        x.reshape(count, *x.shape[len(batch) :]) for x in (hidden, logits, cu_seqlens, cu_markers)
    ]
    result = jax.ShapeDtypeStruct((count * sequences, width + FEATURES), jnp.float32)
    real = None if num_sequences is None else num_sequences.reshape(-1)
    inputs = *by_item, real, None if out is None else out.reshape(result.shape)
    features = launch(
        "decision_features", body, blocks=len(result), inputs=inputs, result_types=result
    )
    return features.reshape(*batch, sequences, -1)


def _features(logits: Any, start: Array, stop: Array) -> list[Array]:
    def fold(step: Callable[[Array, Any], Any], initial: Any) -> Any:
        return lax.fori_loop(
            start, stop, lambda i, so_far: step(logits[i].astype(jnp.float32), so_far), initial
        )

    def two_best(x: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.maximum(best[0], x), jnp.maximum(best[1], jnp.minimum(best[0], x))

    def less_entropy(x: Array, entropy: Array) -> Array:
        p = jnp.exp(x - best) / total
        return entropy - p * jnp.log(jnp.maximum(p, SMALLEST_PROBABILITY))

    best, second = fold(two_best, (jnp.float32(-jnp.inf),) * 2)
    total = fold(lambda x, total: total + jnp.exp(x - best), jnp.float32(0))
    count = jnp.maximum(stop - start, 2).astype(jnp.float32)
    margins = [jnp.where(start < stop, x / total, 0) for x in (1, 1 - jnp.exp(second - best))]
    return [*margins, fold(less_entropy, jnp.float32(0)) / jnp.log(count), count / MOST_MARKERS]
