"""Attention to ternary keys, on Hopper.

Keys are unpacked onto the tensor cores, where trits are exact in halves and their sums in f32. A
`Decoder` takes a few rows. For more, a `Feeder` unpacks into shared memory for one or more
`Worker`s, which take an f32 query or value as three halves.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper, warp_mma
from pallas_ops.mosaic.launch import WITH_GIVEN_LAYOUTS, launch, split_index
from pallas_ops.mosaic.softmax import combined, parts_for
from pallas_ops.runtime import gpu
from pallas_ops.ternary.attention import decoding
from pallas_ops.ternary.attention.feeding import Feeder, Shared
from pallas_ops.ternary.attention.plan import Plan, Shape
from pallas_ops.ternary.attention.source import PIECE, Source, leading_rows
from pallas_ops.ternary.attention.worker import Worker, as_halves

_FEW_ROWS = 512  # With more, the results of several parts would take much memory.


def refuses(
    q: Array, plus: Array, minus: Array, scales: Array, v: Array, *_: Any, **__: Any
) -> str | None:
    widest = 128 if jnp.float32 in (q.dtype, v.dtype) else 256
    if max(q.shape[-1], v.shape[-1]) > widest:
        return "the kernel takes head sizes up to 256, or 128 in f32"
    return gpu.needs_hopper("the kernel")


def ternary_attention(
    q: Array,
    plus: Array,
    minus: Array,
    scales: Array,
    v: Array,
    offset: Array | None,
    lengths: Array | None,
    *,
    scale: float,
    float_queries: bool,
) -> Array:
    (*batch, queries, heads, dim), (keys, key_heads, value_dim) = q.shape, v.shape[-3:]
    result = jax.ShapeDtypeStruct((*q.shape[:-1], value_dim), v.dtype)
    if not keys:
        return jnp.zeros_like(result)
    items, group, words = math.prod(batch), heads // key_heads, plus.shape[-1]
    size, has_f32 = max(dim, value_dim), jnp.float32 in (q.dtype, v.dtype)
    shape = Shape.fit(queries * group, size, has_f32)
    plan = Plan(shape, items, queries, keys, key_heads, group, words)
    if plan.rows <= _FEW_ROWS:
        plan = replace(plan, parts=parts_for(plan.tasks * 2 // shape.teams, keys))

    # XLA may skip a conversion to bf16 and back, but not `reduce_precision`.
    rounded = partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    v = jnp.concatenate(as_halves(_by_key(v.reshape(items, keys, key_heads, -1), 8), rounded))
    arrays = zip((plus, minus, scales), (words, words, 1), strict=True)
    packed = [_by_key(x.reshape(-1, keys, key_heads * size), PIECE) for x, size in arrays]
    q = jnp.pad(q.reshape(-1, dim), [(0, 0), (0, -dim % hopper.RUN)])
    types = [jax.ShapeDtypeStruct((plan.parts * len(q), v.shape[-1]), result.dtype)]
    if plan.parts > 1:
        types = [jax.ShapeDtypeStruct(types[0].shape[:rank], jnp.float32) for rank in (2, 1)]
    limits = [None if x is None else x.reshape(-1) for x in (offset, lengths)]
    is_small = plan.rows <= warp_mma.ROWS and size <= decoding.WIDEST and not has_f32
    run = _decode if is_small else _in_teams
    out, *lse = run(plan, types, scale, float_queries, q, packed, v, limits)
    if plan.parts > 1:
        out = combined(out.reshape(plan.parts, len(q), -1), lse[0].reshape(plan.parts, -1, 1))
    return out[:, :value_dim].astype(result.dtype).reshape(result.shape)


def _decode(plan: Plan, types: Any, scale: float, float_queries: bool, *inputs: Any) -> Any:
    def body(block: Array, inputs: Any, results: Any, shared: decoding.Shared) -> None:
        q, packed, v, limits = inputs
        source = Source(plan, plan.task(block, *limits), packed, v, scale)
        decoding.Decoder(source, shared).run(q, results, float_queries)

    return launch(
        "ternary_decoding",
        body,
        blocks=plan.tasks,
        inputs=inputs,
        result_types=types,
        shared=[decoding.Shared.types(plan, inputs[2])],
        by_thread=True,
    )


def _in_teams(plan: Plan, types: Any, scale: float, float_queries: bool, *inputs: Any) -> Any:
    shape = plan.shape

    def kernel(q: Any, packed: Any, v: Any, limits: Any, *results: Any, shared: Any) -> None:
        own_team, role = split_index(lax.axis_index("role"), shape.workers + 1)

        def run(team: int) -> None:
            task = plan.task(lax.axis_index("block") * shape.teams + team, *limits)

            @pl.when(role < shape.workers)
            def _() -> None:
                shape.share_registers(is_worker=True)
                Worker(plan, task, shared[team], role).run(q, results, float_queries)

            @pl.when(role == shape.workers)
            def _() -> None:
                shape.share_registers(is_worker=False)
                Feeder(Source(plan, task, packed, v, scale), shared[team]).run()

        for team in range(shape.teams):
            pl.when(own_team == team)(partial(run, team))

    return plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types={
            "shared": [Shared.types(plan, inputs[0], inputs[2], float_queries)] * shape.teams
        },
        grid=(pl.cdiv(plan.tasks, shape.teams),),
        grid_names=("block",),
        kernel_name="ternary_attention",
        compiler_params=WITH_GIVEN_LAYOUTS,
        **hopper.roles(shape.teams * (shape.workers + 1), "role"),
    )(*inputs)


def _by_key(x: Array, multiple: int) -> Array:
    """`[items, keys, ...]`, as the copy engine takes it. Usual sizes need no padding."""
    between = [(0, 0)] * (x.ndim - 3)
    return jnp.pad(x, [(0, 0), (leading_rows(), 0), *between, (0, -x.shape[-1] % multiple)])
