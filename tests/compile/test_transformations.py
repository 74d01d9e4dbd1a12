"""What `vmap`, sharding, loops and `grad` make of a kernel, read from the compiled program."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import pallas_ops as po
from pallas_ops.check.cases import CASES
from tests.support import (
    FIRST_CASES,
    QUANTIZERS,
    TARGETS,
    collectives,
    each,
    has_independent_rows,
    instructions,
    launches,
    row_count,
    shared,
    sweep,
    writes_caches,
)

pytestmark = pytest.mark.compile

each_mesh = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(devices, axis_type):
    return Mesh(np.array(devices).reshape(2, 2), ("data", "model"), axis_types=(axis_type,) * 2)


def sharded(types, mesh, spec_of):
    return {
        name: t.update(sharding=NamedSharding(mesh, spec_of(name, t))) for name, t in types.items()
    }


def assert_local_kernel(function, *types, kernel="pallas", count=1):
    program = jax.jit(function).lower(*types).compile()
    assert not collectives(program)
    assert instructions(program)[kernel] == count


@sweep()
def test_nested_vmap_is_one_launch(case, h100s):
    types = case.types(8, make_single_device_sharding(h100s[0]))
    common = {name: types.pop(name) for name in shared(case) & types.keys()}
    rows = {name: t.update(shape=(3, 5, *t.shape)) for name, t in types.items()}

    def nested(rows, common):
        return jax.vmap(jax.vmap(lambda rows: case.function(case.kernel)(rows | common)))(rows)

    program = (
        jax.jit(nested, donate_argnums=0 if case.in_place else ()).lower(rows, common).compile()
    )
    assert instructions(program)[case.kernel] == launches(case, 8)
    assert "while" not in instructions(program)


@sweep(lambda case: has_independent_rows(case) and "qkv" not in case.arguments(1))
def test_sharded_rows_or_heads_stay_local(case, h100s):
    def spec_of(name, t):
        tokens = None if case.op is po.apply_rope_and_cache else "data"
        if name in ("k_cache", "v_cache"):
            return P(None, None, "model")
        return (
            P()
            if name in shared(case)
            else P(tokens, "model")
            if name in "qkv" and t.ndim == 3
            else P(tokens)
        )

    types = sharded(case.types(64), mesh_of(h100s, AxisType.Auto), spec_of)
    assert_local_kernel(
        case.function(case.kernel), types, kernel=case.kernel, count=launches(case, 32)
    )


@each_mesh
def test_sharded_sequences_with_a_row_count_stay_local(axis_type, h100s):
    mesh = mesh_of(h100s, axis_type)
    assert_local_kernel(
        lambda x, n: po.silu_and_mul_fp8(x, num_rows=n, transpose_scales=True),
        jax.ShapeDtypeStruct(
            (4, 64, 512), jnp.bfloat16, sharding=NamedSharding(mesh, P("data", "model"))
        ),
        jax.ShapeDtypeStruct((), jnp.int32, sharding=NamedSharding(mesh, P())),
    )


@each_mesh
def test_a_tensor_parallel_activation_stays_local(axis_type, h100s):
    sharding = NamedSharding(mesh_of(h100s, axis_type), P("data", "model"))
    x = jax.ShapeDtypeStruct((64, 4096), jnp.bfloat16, sharding=sharding)
    assert_local_kernel(lambda x: po.silu_and_mul(x, x, implementation="pallas"), x)


@each(FIRST_CASES, lambda case: case.op.__name__.endswith("attention"))
def test_attention_over_sharded_heads_stays_local(case, h100s):
    def spec_of(name, t):
        has_heads = t.ndim > 2 and name != "cache"
        return P(*[None] * (t.ndim - 2 + (name == "key_scales")), "model") if has_heads else P()

    types = sharded(case.types(64), mesh_of(h100s, AxisType.Auto), spec_of)
    assert_local_kernel(case.function("pallas"), types)


@each_mesh
def test_a_tensor_parallel_mlp_has_one_all_reduce(axis_type, h100s):
    mesh = mesh_of(h100s, axis_type)

    def weight(shape, **axes):
        types = jax.eval_shape(po.MarlinWeight.quantize, jax.ShapeDtypeStruct(shape, "bfloat16"))
        return jax.tree.map(
            lambda t, spec: t.update(sharding=NamedSharding(mesh, spec)),
            types,
            types.partition_specs(**axes),
        )

    x = jax.ShapeDtypeStruct((16, 4096), jnp.bfloat16, sharding=NamedSharding(mesh, P("data")))
    up, down = weight((4096, 14336), columns="model"), weight((14336, 4096), rows="model")
    mlp = jax.jit(lambda x, up, down: po.marlin_matmul(po.marlin_matmul(x, up), down))
    program = mlp.lower(x, up, down).compile()
    assert collectives(program) == {"all-reduce"}
    assert instructions(program)["pallas"] == 2
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def test_the_gradient_of_sharded_tokens_and_experts_gathers_nothing(h100s):
    def loss(floats, ids):
        return jnp.square(po.fused_moe(ids=ids, **floats)).sum()

    case = next(case for case in CASES if case.op is po.fused_moe)
    mesh = mesh_of(h100s, AxisType.Auto)
    types = sharded(case.types(16), mesh, lambda x, _: P("model" if x in shared(case) else "data"))
    ids = types.pop("ids")
    program = jax.jit(jax.grad(loss)).lower(types, ids).compile()
    assert collectives(program) == {"all-reduce"}
    assert "grouped_matmul_backward" in program.as_text()


@each_mesh
def test_sharded_experts_stay_where_they_are(axis_type, h100s):
    case = next(case for case in CASES if case.op is po.fused_moe)
    types = sharded(
        case.types(16),
        mesh_of(h100s, axis_type),
        lambda name, _: P("model" if name in shared(case) else "data"),
    )
    program = jax.jit(case.function(None)).lower(types).compile()
    assert collectives(program) == {"all-reduce"}
    assert instructions(program)["pallas"] == launches(case, 8)


@each_mesh
@each(FIRST_CASES, writes_caches)
def test_a_batch_of_caches_stays_local_under_vmap(case, axis_type, h100s):
    types = {
        name: t if name in shared(case) else t.update(shape=(4, *t.shape))
        for name, t in case.types(8).items()
    }
    types = sharded(
        types, mesh_of(h100s, axis_type), lambda name, _: P() if name in shared(case) else P("data")
    )
    in_axes = {name: None if name in shared(case) else 0 for name in types}
    assert_local_kernel(jax.vmap(case.function(case.kernel), in_axes=(in_axes,)), types)


@each_mesh
@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["all", "some"])
def test_shard_map(manual, axis_type, h100s):
    mesh = mesh_of(h100s, axis_type)
    x = jax.ShapeDtypeStruct(
        (8, 64, 512), jnp.bfloat16, sharding=NamedSharding(mesh, P("data", "model"))
    )
    spec = P("data", "model" if "model" in manual else None)

    def local(x):
        return po.rms_norm(x, jnp.ones(512), implementation="pallas")

    mapped = jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=manual)
    program = jax.jit(mapped).lower(x).compile()
    assert instructions(program)["pallas"] == 1
    if "model" in manual or axis_type == AxisType.Explicit:
        assert not collectives(program)


@each_mesh
def test_a_sharded_width_is_gathered_for_the_kernel(axis_type, h100s):
    sharding = NamedSharding(mesh_of(h100s, axis_type), P(None, "model"))
    x = jax.ShapeDtypeStruct((64, 512), jnp.bfloat16, sharding=sharding)
    program = (
        jax.jit(lambda x: po.rms_norm(x, jnp.ones(512), implementation="pallas")).lower(x).compile()
    )
    assert collectives(program)
    assert instructions(program)["pallas"] == 1


def test_grad_keeps_the_kernel_for_the_values(h100s):
    x = jax.ShapeDtypeStruct((64, 512), jnp.float32, sharding=make_single_device_sharding(h100s[0]))
    loss = jax.value_and_grad(lambda x: po.silu_and_mul(x, implementation="pallas").sum())
    assert instructions(jax.jit(loss).lower(x).compile())["pallas"] == 1


@each(FIRST_CASES, writes_caches)
def test_a_cache_carried_by_a_loop_is_not_copied(case, h100s):
    types = case.types(1, make_single_device_sharding(h100s[0]))
    caches = {
        name: t.update(shape=(4096, *t.shape[1:])) for name, t in types.items() if "_cache" in name
    }

    def loop(caches, rest):
        def step(i, caches):
            results = case.function(None)(rest | caches | {"slots": i[None]})
            return dict(zip(caches, results[-2:], strict=True))

        return jax.lax.fori_loop(0, 100, step, caches)

    program = jax.jit(loop, donate_argnums=0).lower(caches, types).compile()
    assert "mosaic_gpu" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 2**20


@sweep()
def test_a_loop_does_not_point_a_kernel_at_a_slice_to_write(case, h100s):
    types = case.types(64, make_single_device_sharding(h100s[0]))
    stacked = {name: t.update(shape=(3, *t.shape)) for name, t in types.items()}
    text = (
        jax.jit(lambda xs: jax.lax.map(case.function(case.kernel), xs))
        .lower(stacked)
        .compile()
        .as_text()
    )
    computations = [part for part in text.split("\n\n") if TARGETS[case.kernel] in part]
    assert computations
    for computation in (c for c in computations if c.startswith("%dynamic-slice-fusion")):
        assert "dynamic-update-slice" not in computation
        assert "output_to_operand_aliasing" not in computation


@sweep()
def test_x64_mode(case, h100s):
    with jax.enable_x64(True):
        types = case.types(8, make_single_device_sharding(h100s[0]))
        function = case.function(case.kernel)
        program = (
            jax.jit(lambda inputs: function(inputs | row_count(case, jnp.int64(5))))
            .lower(types)
            .compile()
        )
    assert instructions(program)[case.kernel] == launches(case, 8)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_with_a_scalar_setting_is_one_launch(in_axes, h100s):
    sharding = make_single_device_sharding(h100s[0])
    types = [
        jax.ShapeDtypeStruct(shape if axis is None else (3, *shape), "float32", sharding=sharding)
        for shape, axis in zip([(4, 512), ()], in_axes, strict=True)
    ]
    mapped = jax.vmap(lambda x, t: po.sampling_probs(x, temperature=t, top_k=5), in_axes)
    found = instructions(jax.jit(mapped).lower(*types).compile())
    assert found["cuda"] == 1
    assert "while" not in found


@each_mesh
def test_a_speculative_step_under_shard_map(axis_type, h100s):
    def step(key, candidates, logits):
        probs = po.sampling_probs(logits, top_k=50)
        uniform = jnp.full(candidates.shape, 0.5)
        verified = po.verify_chain_sampling(
            candidates, probs, uniform, uniform[:, 0], draft_probs=jnp.zeros(probs.shape)
        )
        return verified, po.sample(key, logits, top_p=0.9)

    mesh, specs = mesh_of(h100s, axis_type), (P(), P("data"), P("data"))
    types = [((2,), jnp.uint32), ((8, 5), jnp.int32), ((8, 5, 4096), jnp.bfloat16)]
    arguments = (
        jax.ShapeDtypeStruct(*t, sharding=NamedSharding(mesh, spec))
        for t, spec in zip(types, specs, strict=True)
    )
    mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P("data"))
    program = jax.jit(mapped).lower(*arguments).compile()
    assert not collectives(program)
    assert instructions(program)["cuda"] == 3


@pytest.mark.parametrize("kind", ["bf16", "int4", "nvfp4"])
def test_the_gradient_of_a_half_matmul_has_only_half_gemms(kind, h100s):
    def loss(x, weight):
        return jnp.square(po.linear(x, weight, gated=True)).sum()

    x = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    weight = x if kind == "bf16" else jax.eval_shape(QUANTIZERS[kind], x)
    sharding = make_single_device_sharding(h100s[0])
    types = jax.tree.map(lambda t: t.update(sharding=sharding), (x, weight))
    text = jax.jit(jax.grad(loss, (0, 1) if kind == "bf16" else 0)).lower(*types).as_text()
    operands = re.findall(r"dot_general.* : \(tensor<.*x(\w+)>, tensor<.*x(\w+)>\) ->", text)
    assert len(operands) >= 2
    assert set(operands) == {("bf16", "bf16")}
