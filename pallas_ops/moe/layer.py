"""A whole layer of experts: a sort, two grouped matmuls and a weighted sum.

The first matmul gathers its tokens as it reads them, and gates its results as it writes them. The
second writes a token's results side by side, where they are added in the order of its slots.
"""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.gemm.grouped_sm90 import grouped_gemm
from pallas_ops.moe.sort import sort
from pallas_ops.moe.topk import too_many
from pallas_ops.mosaic import sm90
from pallas_ops.mosaic.rowwise import Block, Columns, RowMap, Rows, map_rows
from pallas_ops.mosaic.tile import THREADS, Tile, vector_length
from pallas_ops.runtime import Padding


def refuses(x: Array, weights: Array, ids: Array, gate_up: Array, *_: Any) -> str | None:
    if ids.size >= 2**30:
        return "the kernel takes fewer than 2**30 ids"
    return sm90.refuses_f32(x) or too_many(gate_up.shape[0])


def fused_moe(
    x: Array, weights: Array, ids: Array, gate_up: Array, down: Array, experts: Array
) -> Array:
    k, tokens = ids.shape[-1], x.reshape(-1, x.shape[-1])
    sizes, _, (sources, targets) = sort(
        ids.reshape(1, -1), len(experts), lambda index, _: (lax.div(index, k), index), experts
    )
    hidden = grouped_gemm("moe_gate_up", tokens, gate_up, sizes, sources=sources[0], is_gated=True)
    y = grouped_gemm("moe_down", hidden, down, sizes, targets=targets[0])
    return _combine(Rows.like(x), y, weights, ids, experts)


def _combine(result: Rows, y: Array, weights: Array, ids: Array, experts: Array) -> Array:
    """Nothing has written the row of a slot whose expert is elsewhere. Row 0 is read instead."""
    k, width = ids.shape[-1], y.shape[1]
    vector = math.gcd(vector_length(y), width)

    def body(block: Block, y: Rows, weights: Rows, ids: Rows, experts: Columns) -> Array:
        def term(slot: int) -> Array:
            expert = ids.data[block.row, slot] - experts.data[0]
            is_here = (expert >= 0) & (expert < experts.data.size)
            row = lax.select(is_here, block.row * k + slot, 0)
            weight = weights.data[block.row, slot].astype(jnp.float32)
            value = replace(block, row=row).load(y) * weight
            return jnp.where(lax.broadcast(is_here, value.shape), value, 0)

        return reduce(jnp.add, map(term, range(k)))

    def tile(rows: int) -> Tile:
        return Tile.fit(1, min(width, THREADS * vector), vector=vector, lanes=THREADS)

    job = RowMap(body, [Rows(y), Rows(weights), Rows(ids), Columns(experts)], [result], tile)
    return map_rows("moe_combine", Padding(None, (None,)), job)[0]
