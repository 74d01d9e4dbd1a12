"""Attention over packed sequences, on Hopper.

A block stays on its multiprocessor and takes tile after tile. Its workers are warpgroups that
attend with 64 queries each. One more fetches, a warp for each of q, k and v, and the last prepares
what has landed.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention import preparing
from pallas_ops.attention.tiles import longest_first, tiles_of
from pallas_ops.attention.varlen import feeding
from pallas_ops.attention.varlen.plan import Plan, Shape
from pallas_ops.attention.varlen.shared import Shared
from pallas_ops.attention.varlen.worker import Worker
from pallas_ops.mosaic import hopper
from pallas_ops.mosaic.launch import WITH_GIVEN_LAYOUTS
from pallas_ops.references.attention import Window
from pallas_ops.runtime import gpu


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
    shape, rotates = Shape.for_heads(dim, v.shape[-1]), rope_cache is not None
    tiles = tiles_of(cu_seqlens.reshape(math.prod(batch), -1), tokens, shape.queries)
    items = len(tiles) * heads
    blocks = min(items, 2 if gpu.is_simulated.value else gpu.multiprocessors())
    if window[0] is None and cu_seqlens.size > 2 and items > blocks:
        tiles = longest_first(tiles, causal=window[1] is not None)
    plan = Plan(shape, heads, heads // k.shape[-2], window, scale, items, blocks)
    table = preparing.padded_table(rope_cache, tokens) if rope_cache is not None else None

    def kernel(tiles: Any, sources: Any, table: Any, *results: Any, shared: Shared) -> None:
        role = lax.axis_index("role")
        to_attend, to_fetch, to_prepare = shape.registers(rotates)

        @pl.when(role < shape.workers)
        def _() -> None:
            plgpu.set_max_registers(to_attend, action="increase")
            Worker(role, plan, shared, *results).run(tiles)

        @pl.when(role == shape.workers)
        def _() -> None:
            plgpu.set_max_registers(to_fetch, action="decrease")
            plgpu.warp_map(partial(feeding.fetch, plan, tiles, shared, sources))

        @pl.when(role == shape.workers + 1)
        def _() -> None:
            plgpu.set_max_registers(to_prepare, action="decrease")
            feeding.prepare(plan, tiles, shared, table)

    rows = math.prod(q.shape[:-1])
    types = [jax.ShapeDtypeStruct((rows // heads, heads, v.shape[-1]), out_dtype)]
    types += [jax.ShapeDtypeStruct((rows,), jnp.float32)] * return_lse
    results = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types={"shared": Shared.types(shape, q.dtype, out_dtype, rotates)},
        grid=(plan.blocks,),
        grid_names=("block",),
        kernel_name="varlen_attention",
        compiler_params=WITH_GIVEN_LAYOUTS,
        **hopper.roles(shape.workers + 2, "role"),
    )(tiles, [x.reshape(-1, *x.shape[-2:]) for x in (q, k, v)], table)
    return [x.reshape(*q.shape[:-1], *x.shape[2:]) for x in results]
