"""A whole layer of experts: a sort, two grouped matmuls and a weighted sum.

The first matmul gathers its tokens as it reads them, and gates its results as it writes them. The
second writes a token's results side by side, where they are added in the order of its slots. A few
tokens' slots are sorted inside each matmul. A lone token's have different experts, so each is a
dense product, with no sort.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.gemm import grouped
from pallas_ops.gemm.epilogue import Fusion
from pallas_ops.gemm.rows import MOST_UNSORTED, LoneRows, SortedRows, UnsortedRows
from pallas_ops.moe.sort import sort
from pallas_ops.moe.topk import too_many
from pallas_ops.mosaic.rowwise import Block, Columns, RowMap, Rows, map_rows
from pallas_ops.mosaic.tile import THREADS, Tile, vector_length
from pallas_ops.references.moe import is_joined
from pallas_ops.runtime import Padding

_FEW_ROWS = 512


def refuses(
    x: Array, weights: Array, ids: Array, gate_up: Sequence[Any], down: Any, *_: Any, **options: Any
) -> str | None:
    if ids.size >= 2**30:
        return "the kernel takes fewer than 2**30 ids"
    refusal = grouped.refuses_experts(x, [*gate_up, down], options["quantize_input"])
    return refusal or too_many(down.shape[0])


def fused_moe(
    has_wgmma: bool,
    x: Array,
    weights: Array,
    ids: Array,
    gate_up: Sequence[Any],
    down: Any,
    experts: Array,
    gate_up_bias: Any,
    down_bias: Array | None,
    residual: Array | None,
    *,
    activation: str,
    limit: float | None,
    quantize_input: bool,
    return_products: bool = False,
) -> Any:
    keeps = return_products and is_joined(gate_up, activation)
    is_lone = x.size == x.shape[-1] and not keeps
    is_lone &= all(grouped.takes_lone_rows(has_wgmma, w, quantize_input) for w in (*gate_up, down))
    tokens, rows = x.reshape(-1, x.shape[-1]), _rows(ids, experts, is_lone, keeps)
    gemm = partial(grouped.gemm, has_wgmma, quantize_input=quantize_input)
    gated, may_round = activation != "relu2", quantize_input and not (is_lone or keeps)
    to_fp8 = may_round and grouped.can_round_between(x, gate_up, gated, down)
    fusion = Fusion(gate_up_bias, None, gated, activation, limit, to_fp8)
    hidden = gemm("moe_gate_up", tokens, gate_up, rows[0], fusion)
    hidden, products = hidden if keeps else (hidden, None)
    project_down = partial(gemm, "moe_down", stacks=[down], rows=rows[1])
    if x.dtype != jnp.float16:
        y = project_down(hidden, fusion=Fusion(None if down_bias is None else [down_bias]))
    else:
        early, slots = _early_part(weights), getattr(rows[1], "targets", jnp.arange(ids.size))
        hidden = (hidden * early.ravel().take(slots, mode="clip")[:, None]).astype(x.dtype)
        y, weights = project_down(hidden, fusion=Fusion()), weights / early
        if down_bias is not None:
            bias = down_bias.take(ids.ravel() - experts[0, 0], axis=0, mode="clip")
            y = (y.astype(jnp.float32) + bias * early.reshape(-1, 1)).astype(x.dtype)
    y = _combine(Rows.like(x), y, weights, ids, experts, residual)
    return y if products is None else (y, *_of_local_slots(products, ids, experts))


def _rows(
    ids: Array, experts: Array, is_lone: bool, keeps: bool
) -> Sequence[SortedRows | UnsortedRows]:
    """Returns the rows of each matmul. A static first expert is a constant, and takes no launch."""
    k, first = ids.shape[-1], experts[0]
    if is_lone or (max(ids.size, len(experts)) <= MOST_UNSORTED and not keeps):
        kind = LoneRows if is_lone else UnsortedRows
        return [kind(ids.ravel(), first, repeats, ids.size // k) for repeats in (k, 1)]
    sizes, _, (sources, targets) = sort(
        ids.reshape(1, -1), len(experts), lambda index, _: (lax.div(index, k), index), first
    )
    kept = targets[0] if keeps else None
    return SortedRows(sizes, sources=sources[0], kept=kept), SortedRows(sizes, targets=targets[0])


def _of_local_slots(arrays: Sequence[Array], ids: Array, experts: Array) -> list[Array]:
    """Gives each slot its row of the arrays, or zeros if its expert is elsewhere."""
    local = ids[..., None] - experts.ravel()[0]
    is_here = (local >= 0) & (local < len(experts))
    return [jnp.where(is_here, x.reshape(*ids.shape, -1), 0) for x in arrays]


def _early_part(weights: Array) -> Array:
    """The power of two, up to 1, that is just below each routing weight's magnitude.

    An expert's result may fit f16 only once it is weighted, so its activations take this factor
    beforehand, which rounds nothing.
    """
    magnitudes = jnp.abs(weights).astype(jnp.float32).clip(2.0**-24, 1)
    exponents = lax.bitcast_convert_type(magnitudes, jnp.int32) & 0x7F800000
    return lax.bitcast_convert_type(exponents, jnp.float32)


def _combine(
    result: Rows, y: Array, weights: Array, ids: Array, experts: Array, residual: Array | None
) -> Array:
    """Nothing has written the row of a slot whose expert is elsewhere, so row 0 is read instead.

    A few rows are read regardless, as they would otherwise wait for their ids.
    """
    k, width = ids.shape[-1], y.shape[1]
    vector = math.gcd(vector_length(y), width)

    def body(
        block: Block, y: Rows, weights: Rows, ids: Rows, first: Columns, *added: Rows
    ) -> Array:
        def term(slot: int) -> Array:
            expert = ids.data[block.row, slot] - first.data[0]
            is_here = (expert >= 0) & (expert < len(experts))
            row = block.row * k + slot
            row = row if len(y.data) <= _FEW_ROWS else lax.select(is_here, row, 0)
            weight = weights.data[block.row, slot].astype(jnp.float32)
            value = replace(block, row=row).load(y) * weight
            return jnp.where(lax.broadcast(is_here, value.shape), value, 0)

        return reduce(jnp.add, [*map(term, range(k)), *map(block.load, added)])

    def tile(rows: int) -> Tile:
        return Tile.fit(1, min(width, THREADS * vector), vector=vector, lanes=THREADS)

    inputs = [Rows(y), Rows(weights), Rows(ids), Columns(experts[0])]
    job = RowMap(body, inputs + ([] if residual is None else [Rows(residual)]), [result], tile)
    return map_rows("moe_combine", Padding(None, (None,)), job)[0]
