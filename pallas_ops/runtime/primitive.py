"""The one JAX primitive behind every op.

It keeps a call whole through `vmap` and `grad`, and puts off the choice of implementation until
lowering, when the platform is known.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import io_callback
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from pallas_ops.runtime import choice, compat, derivatives, gpu, partitioning, sharding
from pallas_ops.runtime.backward import BackwardCall
from pallas_ops.runtime.checks import Check
from pallas_ops.runtime.op import Call, Kernel, Op, Operands
from pallas_ops.runtime.padding import padded_reference, padding_of

type Context = mlir.LoweringRuleContext

op_p = Primitive("pallas_op")
op_p.multiple_results = True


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


def _lower(
    rule: Callable[..., Any], platform: str | None, ctx: Context, *values: Any, **params: Any
) -> Any:
    """Makes the program's GPU the default device, which is where Mosaic GPU looks for it too."""
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    device = compat.target_gpu(ctx) if platform == "cuda" else None
    with jax.default_device(device) if device else contextlib.nullcontext():
        return rule(ctx, values, platform, **params)


def _choose(ctx: Context, call: Call, platform: str) -> tuple[choice.Choice, Sequence[int] | None]:
    """Returns the implementation, and the sizes of any automatic axes that split it."""
    types, context = ctx.avals_in[: call.tree.num_leaves], ctx.module_context.axis_context
    stage: choice.Stage = "export" if compat.is_exporting(ctx) else "compile"
    chosen = choice.choose(call, types, platform, stage)
    follows = partitioning.follows_signature(call, types, chosen, stage)
    return chosen, partitioning.automatic_axes(context) if follows else None


def _lower_call(ctx: Context, values: Any, platform: str, *, call: Call) -> Any:
    types: Sequence[Any] = ctx.avals_in
    chosen, sizes = _choose(ctx, call, platform)
    if chosen.is_fallback:
        choice.warn_once(call.op.name, chosen.reason)
    if chosen.kernel is None and sizes is None:
        return mlir.lower_fun(functools.partial(padded_reference, call))(ctx, *values)

    def run(*flat: Array) -> Sequence[Array]:
        if sizes is not None:
            # Each shard is lowered later, and picks the kernel of this kind that suits its shape.
            shard = replace(call, implementation=call.implementation or chosen.kind, is_shard=True)
            bind = functools.partial(op_p.bind, call=shard)
            return partitioning.over_automatic_axes(bind, call, flat, sizes)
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


def _lower_backward(
    ctx: Context, values: Any, platform: str, *, function: BackwardCall, jaxpr: Any
) -> Any:
    if (sizes := _choose(ctx, function.as_run, platform)[1]) is None:
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *values)
    split = functools.partial(partitioning.backward_over_automatic_axes, function, sizes)
    return mlir.lower_fun(split)(ctx, *values)


ad.primitive_jvps[op_p] = functools.partial(derivatives.jvp, op_p)
batching.fancy_primitive_batchers[op_p] = _vmap
for _primitive, _rule in ((op_p, _lower_call), (derivatives.backward_p, _lower_backward)):
    compat.needs_devices_to_lower(_primitive)
    for _platform in (None, "cuda"):
        mlir.register_lowering(_primitive, functools.partial(_lower, _rule, _platform), _platform)
