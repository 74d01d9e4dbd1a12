"""Ternary scores by counting bits. A thread holds a key, and its warp votes a query's planes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import launch, split_index
from pallas_ops.mosaic.registers import THREADS, Register, thread_index
from pallas_ops.mosaic.threads import ballot, count_bits
from pallas_ops.references.ternary import MASK_VALUE, QUERY_THRESHOLD
from pallas_ops.ternary.quantize import read_row

_ROWS = 64  # Of a block: queries, times the heads that share a key head.


def ternary_scores(
    q: Array, plus: Array, minus: Array, scales: Array, *, scale: float, causal: bool
) -> Array:
    (*batch, queries, heads, dim), (keys, key_heads, words) = q.shape, plus.shape[-3:]
    items, group, shape = math.prod(batch), heads // key_heads, (heads, queries, keys)
    row_tiles, key_tiles = pl.cdiv(queries * group, _ROWS), pl.cdiv(keys, THREADS)
    if not keys:
        return jnp.zeros((*batch, *shape), jnp.float32)

    def body(block: Array, inputs: Any, result: Any) -> None:
        q, planes, scales = inputs
        block, key_head = split_index(block, key_heads)
        block, key_tile = split_index(block, key_tiles)
        item, row_tile = split_index(block, row_tiles)
        key, first = key_tile * THREADS + thread_index(), row_tile * _ROWS
        index = [lax.rem(item, scales.shape[0]), jnp.minimum(key, keys - 1), key_head]
        plus, minus = (threads.read_run(ref, [*index, 0], words) for ref in planes)
        key_scale = threads.read(scales, index)

        @pl.loop(first, jnp.minimum(first + _ROWS, queries * group))
        def _(row: Array) -> None:
            query, in_group = split_index(row, group)
            head = key_head * group + in_group
            dot = threads.total(map(_dot, read_row(q, [item, query, head]), plus, minus))
            score = dot.astype(jnp.float32) * key_scale * scale
            score = jnp.where(key > query, score + MASK_VALUE, score) if causal else score
            threads.write(result, [item, head, query, key], score, where=key < keys)

    return launch(
        "ternary_scores",
        body,
        blocks=items * row_tiles * key_tiles * key_heads,
        inputs=(
            q.reshape(items, queries, heads, dim),
            [x.reshape(-1, keys, key_heads, words) for x in (plus, minus)],
            scales.reshape(-1, keys, key_heads),
        ),
        result_types=jax.ShapeDtypeStruct((items, *shape), jnp.float32),
        by_thread=True,
    ).reshape(*batch, *shape)


def _dot(query: Register, plus: Register, minus: Register) -> Register:
    """Counts a word's products that are not zero, less twice those that are negative."""
    nonzero = ballot(jnp.abs(query) > QUERY_THRESHOLD) & (plus ^ minus)
    return count_bits(nonzero) - 2 * count_bits(nonzero & (ballot(query < 0) ^ minus))
