"""The one JAX primitive behind every op.

It keeps a call whole through `vmap` and `grad`, and puts off the choice of implementation until
lowering, when the platform is known.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_ops.runtime import choice, compat, derivatives, gpu, sharding
from pallas_ops.runtime.checks import Check
from pallas_ops.runtime.op import Call, Kernel, Op, Operands
from pallas_ops.runtime.padding import padded_reference, padding_of

op_p = Primitive("pallas_op")
op_p.multiple_results = True
compat.needs_devices_to_lower(op_p)


def dispatch(
    op: Op,
    *arrays: Any,
    implementation: str | None,
    num_rows: Any = None,
    out: Any = None,
    **options: Any,
) -> Any:
    """Calls `op` on arrays that are already checked. Options must be hashable."""
    check = Check(op.name)
    operands = Operands(
        arrays,
        None if num_rows is None else check.integers("num_rows", num_rows),
        check.out(out, len(op.pad_with), has_num_rows=num_rows is not None),
    )
    flat, tree = jax.tree.flatten(operands)
    call = Call(op, tuple(options.items()), choice.requested(op, implementation), tree)
    if operands.num_rows is not None:
        check.counts("num_rows", operands.num_rows, flat[0].shape[: len(call.axes(flat).rows)])
    results = _bind(call, *flat)
    return results[0] if len(results) == 1 else tuple(results)


def _bind(call: Call, *flat: Array) -> Sequence[Array]:
    if sharding.explicit_mesh(flat) is not None:
        return _bind_to_shards(call, *flat)
    return op_p.bind(*flat, call=call)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _bind_to_shards(call: Call, *flat: Array) -> Sequence[Array]:
    mesh, types = sharding.explicit_mesh(flat), [jax.typeof(x) for x in flat]
    gathers = sharding.plan(call, types, [t.sharding.spec for t in types], mesh).gathers
    bind = functools.partial(op_p.bind, call=replace(call, gathers=gathers))
    return sharding.over_explicit_axes(bind, call, flat, mesh)


_bind_under_jit = jax.jit(op_p.bind, static_argnames="call")


@op_p.def_impl
def _run_eagerly(*flat: Array, call: Call) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _bind_under_jit(*flat, call=call)


@op_p.def_effectful_abstract_eval
def _result_types(*types: Any, call: Call) -> tuple[Sequence[Any], Any]:
    def trace(*flat: Array) -> Sequence[Array]:
        operands = call.operands(flat)
        if any(out is not None for out in operands.out):
            results = jax.tree.leaves(call.apply(call.op.reference, operands.arrays))
            Check(call.op.name).out_matches(operands.out, results)
        if call.is_interpreted:  # The interpreter's effect, to be declared here.
            io_callback(lambda: None, None, ordered=True)
        return padded_reference(call, *flat)

    if call.implementation is not None:
        choice.choose(call, types, "cuda", "trace")  # Refuse now what no platform would accept.
    jaxpr = jax.make_jaxpr(trace)(*types)
    return [t.update(weak_type=False) for t in jaxpr.out_avals], jaxpr.effects


def _vmap(
    axis: Any, flat: Sequence[Array], dims: Sequence[int | None], *, call: Call
) -> tuple[Sequence[Array], list[int | None]]:
    """The mapped axis becomes one more row axis. A mapped weight or table needs a loop."""
    if all(dim is None for dim in dims):
        results = op_p.bind(*flat, call=call)
        return results, [None] * len(results)

    def leading(i: int) -> Array:
        return batching.bdim_at_front(flat[i], dims[i], axis.size, axis.explicit_mesh_axis)

    items = [
        jax.ShapeDtypeStruct([size for i, size in enumerate(x.shape) if i != dim], x.dtype)
        for x, dim in zip(flat, dims, strict=True)
    ]
    axes = call.axes(items)
    shared = call.positions(flat, [not has_rows for has_rows in axes.batchable])
    scalars = call.positions(flat, axes.scalars)

    def folded(i: int) -> Array:
        if i in shared or (i in scalars and dims[i] is None):
            return flat[i]
        if i in scalars:
            rows = (axis.size, *items[0].shape[: len(axes.rows)])
            return lax.broadcast_in_dim(leading(i), rows, [0])
        return leading(i)

    if all(dims[i] is None for i in shared):
        results = _bind(call, *map(folded, range(len(flat))))
    else:
        mapped = {i: leading(i) for i, dim in enumerate(dims) if dim is not None}
        results = lax.map(
            lambda item: _bind(call, *(item.get(i, x) for i, x in enumerate(flat))),
            sharding.with_leading_axis(mapped, None) if axis.explicit_mesh_axis else mapped,
        )
        if axis.explicit_mesh_axis:
            results = sharding.with_leading_axis(results, axis.explicit_mesh_axis)
    return results, [0] * len(results)


def _run_kernel(kernel: Kernel, call: Call, *flat: Array) -> Sequence[Array]:
    operands = call.operands(flat)
    padding = {"padding": padding_of(call, operands)} if call.op.pad_with else {}
    with gpu.simulated() if call.is_interpreted else contextlib.nullcontext():
        return compat.unsliced(jax.tree.leaves(call.apply(kernel.run, operands.arrays, **padding)))


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, call: Call, platform: str | None) -> Any:
    """Makes the program's GPU the default device, which is where Mosaic GPU looks for it too."""
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    device = compat.target_gpu(ctx) if platform == "cuda" else None
    with jax.default_device(device) if device else contextlib.nullcontext():
        return _lower_choice(ctx, values, call, platform)


def _lower_choice(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], call: Call, platform: str
) -> Any:
    types: Sequence[Any] = ctx.avals_in
    stage: choice.Stage = "export" if compat.is_exporting(ctx) else "compile"
    chosen = choice.choose(call, types, platform, stage)
    if chosen.is_fallback:
        choice.warn_once(call.op.name, chosen.reason)
    context: Any = ctx.module_context.axis_context
    is_split = sharding.is_automatic(context)
    is_split &= sharding.follows_signature(call, types, chosen, stage)
    if chosen.kernel is None and not is_split:
        return mlir.lower_fun(functools.partial(padded_reference, call))(ctx, *values)

    def run(*flat: Array) -> Sequence[Array]:
        if is_split:
            # Each shard is lowered later, and picks the kernel of this kind that suits its shape.
            shard = replace(call, implementation=call.implementation or chosen.kind, is_shard=True)
            bind, sizes = functools.partial(op_p.bind, call=shard), context.abstract_mesh.axis_sizes
            return sharding.over_automatic_axes(bind, call, flat, sizes)
        assert chosen.kernel is not None
        return _run_kernel(chosen.kernel, call, *flat)

    # A kernel sees one device's arrays, and cannot take refs that are typed as varying over a mesh.
    local = ctx.replace(avals_in=[jax.core.ShapedArray(t.shape, t.dtype) for t in types])
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        results = mlir.lower_fun(run)(local, *values)
    ctx.set_tokens_out(local.tokens_out)
    return results


ad.primitive_jvps[op_p] = functools.partial(derivatives.jvp, op_p)
batching.fancy_primitive_batchers[op_p] = _vmap
mlir.register_lowering(op_p, functools.partial(_lower, platform=None))
mlir.register_lowering(op_p, functools.partial(_lower, platform="cuda"), platform="cuda")
