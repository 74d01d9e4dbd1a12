"""Sharded calls on four CPU devices."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops as po
from tests.support import (
    FIRST_CASES,
    QUANTIZERS,
    assert_agree,
    collectives,
    each,
    has_independent_rows,
    random,
    row_count,
    shared,
    sweep,
    writes_caches,
)


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


may_gather = pytest.mark.filterwarnings("ignore::pallas_ops.GatherWarning")


@may_gather
@sweep(has_independent_rows)
@pytest.mark.parametrize(
    ("split", "mesh", "shard_shapes"),
    [
        ("rows", AxisType.Explicit, False),
        ("rows", AxisType.Auto, True),
        ("width", AxisType.Auto, True),
        ("first argument only", AxisType.Explicit, True),
    ],
    indirect=["mesh", "shard_shapes"],
    ids=str,
)
def test_any_sharding_is_right(case, split, mesh, shard_shapes):
    inputs = case.draw(32) | row_count(case, np.int32(21))
    first = next(name for name in case.arguments(1) if name not in shared(case))

    def spec(name, x):
        if split == "width" and name != "key":
            return [None] * (x.ndim - 1) + ["model"] * (x.ndim > 0 and x.shape[-1] % 2 == 0)
        is_split = name == first or (split == "rows" and x.ndim and "cache" not in name)
        return [("data", "model")] if is_split and name not in shared(case) else []

    placed = {name: put(x, mesh, *spec(name, x)) for name, x in inputs.items()}
    program = jax.jit(case.function(None)).lower(placed).compile()
    is_summed = split == "width" and case.op.__name__.endswith(("matmul", "linear"))
    agree = assert_close_in_bf16 if is_summed else assert_agree
    agree(program(placed), case.function("xla")(inputs))
    if split == "rows" and not writes_caches(case):
        assert not collectives(program)
        assert shard_shapes is None or shard_shapes[-1][0] == 8


@may_gather
@each(FIRST_CASES, lambda case: not has_independent_rows(case))
@pytest.mark.parametrize("shard_shapes", [True], indirect=True)
def test_ops_across_rows_with_tokens_and_heads_split(case, mesh, shard_shapes):
    inputs = case.draw(32)
    specs = {
        name: [None, None, "model"] if x.ndim == 4 else ["data", "model"] if x.ndim > 1 else []
        for name, x in inputs.items()
    } | {"table": [], "page_table": ["data"], "weights": [None, "model"]}
    placed = {name: put(x, mesh, *specs[name]) for name, x in inputs.items()}
    agree = assert_close_in_bf16 if case.op is po.grouped_matmul else assert_agree
    agree(jax.jit(case.function(None))(placed), case.function("xla")(inputs))
    if case.op is po.paged_attention:
        assert shard_shapes[-1] == (16, 1, 2, 64)


@pytest.mark.parametrize("num_rows", [0, 5, 14, 24, [6, 0, 4, 2]])
def test_row_counts_across_two_sharded_axes(num_rows, mesh, shard_shapes):
    x, options = random(4, 6, 256), {"num_rows": np.array(num_rows), "transpose_scales": True}
    got = po.silu_and_mul_fp8(put(x, mesh, "data", "model"), **options)
    assert_agree(got, po.silu_and_mul_fp8(x, **options, implementation="xla"))
    assert got[1].sharding.is_equivalent_to(NamedSharding(mesh, P("data", None, "model")), 3)


def test_sharded_heads_and_a_single_key_head(mesh, shard_shapes):
    q, k, table = random(4, 4, 8), random(4, 1, 8), random(9, 8)
    placed = put(q, mesh, "data", "model"), put(k, mesh, "data")
    got = jax.jit(lambda q, k: po.apply_rope(q, k, jnp.arange(4), table))(*placed)
    assert_agree(got, po.apply_rope(q, k, jnp.arange(4), table, implementation="xla"))
    assert shard_shapes is None or shard_shapes[-1] == (2, 2, 8)


@pytest.mark.parametrize("wrap", ["jit", "vmap", "shard_map"])
def test_gradients(wrap, mesh, shard_shapes):
    x, weight = random(8, 64), random(64)
    norm = {
        "jit": po.rms_norm,
        "vmap": jax.vmap(po.rms_norm, in_axes=(0, None)),
        "shard_map": jax.shard_map(
            po.rms_norm, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data")
        ),
    }[wrap]

    def gradients(norm):
        return jax.jit(jax.grad(lambda x, w: jnp.sin(norm(x, w)).sum(), (0, 1)))

    want = gradients(po.references.norm.rms_norm)(x, weight)
    with jax.default_device(None), jax.set_mesh(mesh):
        assert_agree(gradients(norm)(put(x, mesh, "data"), put(weight, mesh)), want)


@may_gather
def test_sharded_sequences_and_pages_of_a_kv_cache(mesh, shard_shapes):
    q, pages, slots = random(2, 4, 2, 8), random(4, 2, 2, 8, seed=1), np.arange(8).reshape(2, 4)

    def write(q, pages, slots, **options):
        return po.apply_rope_and_cache(
            q, q, q, slots, random(8, 8), pages, pages, slots, num_rows=np.array([3, 1]), **options
        )

    got = jax.jit(write)(*(put(x, mesh, "data", "model") for x in (q, pages, slots)))
    assert_agree(got, write(q, pages, slots, implementation="xla"))


def test_vmap_over_sharded_weights(mesh, shard_shapes):
    x, weights = random(4, 2, 64), random(4, 64)
    got = jax.jit(jax.vmap(po.rms_norm))(put(x, mesh, "data", "model"), put(weights, mesh, "data"))
    assert_agree(got, jax.vmap(po.references.norm.rms_norm)(x, weights))


@pytest.mark.interpret
def test_the_interpreted_kernel(mesh):
    x, weight = random(8, 64), random(64)
    got = po.rms_norm(put(x, mesh, "data"), weight, num_rows=5, implementation="interpret")
    assert_agree(got, po.rms_norm(x, weight, num_rows=5))


def test_vmap_over_a_sharded_scalar_setting(mesh, shard_shapes):
    logits, temperatures = random(4, 2, 64), np.float32([0, 0.5, 1, 2])
    mapped = jax.vmap(lambda x, t: po.sampling_probs(x, temperature=t, top_k=5))
    got = jax.jit(mapped)(put(logits, mesh, "data", "model"), put(temperatures, mesh, "data"))
    want = po.sampling_probs(
        logits, temperature=temperatures[:, None], top_k=5, implementation="xla"
    )
    assert_agree(got, want)


def _marlin(rows=256, columns=256, **options):
    weight = po.MarlinWeight.quantize(random(rows, columns), **options)
    return po.marlin_matmul, weight, weight.partition_specs


def _nvfp4():
    def specs(rows=None, columns=None):
        return po.NVFP4Array(P(columns, rows), P(columns, rows), P())

    return po.nvfp4_matmul, po.quantize_nvfp4(random(256, 256)), specs


def _floats():
    weight = random(256, 256, dtype=jnp.bfloat16)
    return po.linear, weight, lambda rows=None, columns=None: P(columns, rows)


WEIGHTS = {
    "groups": _marlin,
    "one group": partial(_marlin, group_size=None),
    "nvfp4": _nvfp4,
    "floats": _floats,
}


def place(weight, mesh, specs):
    return jax.device_put(weight, jax.tree.map(partial(NamedSharding, mesh), specs))


def assert_close_in_bf16(got, want):
    """Each shard's part is rounded before the parts are added."""
    got, want = np.float32(got), np.float32(want)
    assert np.linalg.norm(got - want) < 0.005 * np.linalg.norm(want)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("shard_shapes", [True], indirect=True)
@pytest.mark.parametrize(("axis", "traffic"), [("columns", set()), ("rows", {"all-reduce"})])
def test_tensor_parallel_matmul(kind, axis, traffic, mesh, shard_shapes):
    (matmul, weight, specs), x = WEIGHTS[kind](), random(4, 256, dtype=jnp.bfloat16)
    width = "model" if axis == "rows" else None
    placed = put(x, mesh, "data", width), place(weight, mesh, specs(**{axis: "model"}))
    program = jax.jit(matmul).lower(*placed).compile()
    assert_close_in_bf16(program(*placed), matmul(x, weight, implementation="xla"))
    assert collectives(program) == traffic
    assert shard_shapes[-1] == (2, 128 if width else 256)


def split(weight, mesh, *spec):
    """`spec` is that of the `[..., N, K]` matrix."""
    if not hasattr(weight, "partition_specs"):
        return put(weight, mesh, *spec)
    n_and_k = spec[:-3:-1] if isinstance(weight, po.MarlinWeight) else spec[-2:]
    return place(weight, mesh, weight.partition_specs(*n_and_k, stack=(None, *spec)[-3]))


TYPES = {"floats": lambda w: w.astype(jnp.bfloat16)} | QUANTIZERS
with_a_stand_in = pytest.mark.parametrize("shard_shapes", [True], indirect=True)


@with_a_stand_in
@pytest.mark.parametrize("kind", TYPES)
def test_an_mlp_adds_its_bias_and_its_residual_once(kind, mesh, shard_shapes):
    def mlp(x, gate, up, down, bias, **options):
        hidden = po.linear(x, (gate, up), (bias, -bias), norm=x[0], **options)
        return po.linear(hidden, down, 3 * bias, residual=x, **options)

    x, bias = random(4, 128, dtype=jnp.bfloat16), random(128, seed=3)
    gate, up, down = (TYPES[kind](random(128, 128, seed=i) / 12) for i in range(3))
    by_row = (split(w, mesh, "model", None) for w in (gate, up))
    placed = put(x, mesh), *by_row, split(down, mesh, None, "model"), put(bias, mesh)
    program = jax.jit(mlp).lower(*placed).compile()
    assert_close_in_bf16(program(*placed), mlp(x, gate, up, down, bias, implementation="xla"))
    assert collectives(program) == {"all-reduce"}
    assert (4, 64) in shard_shapes


@with_a_stand_in
@pytest.mark.parametrize("kind", ["floats", "int4", "nvfp4", "fp8 blocks"])
def test_experts_split_by_number_and_by_inner_width(kind, mesh, shard_shapes):
    def moe(x, gate, up, down, bias, **options):
        choice = random(4, 2), np.array([[0, 1], [3, 1], [2, -1], [2, 3]])
        biases = {"gate_up_bias": (bias, -bias), "down_bias": 3 * bias}
        return po.fused_moe(x, *choice, (gate, up), down, **biases, **options)

    x, bias = random(4, 128, dtype=jnp.bfloat16), random(4, 128, seed=3)
    gate, up, down = (
        po.stack_weights(map(TYPES[kind], random(4, 128, 128, seed=i) / 12)) for i in range(3)
    )
    by_row = (split(w, mesh, "data", "model", None) for w in (gate, up))
    placed = put(x, mesh), *by_row, split(down, mesh, "data", None, "model"), put(bias, mesh)
    program = jax.jit(moe).lower(*placed).compile()
    assert_close_in_bf16(program(*placed), moe(x, gate, up, down, bias, implementation="xla"))
    assert collectives(program) == {"all-reduce"}


@with_a_stand_in
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_reshape_that_spreads_one_mesh_axis_over_heads_and_their_width(axes, shard_shapes):
    def rotate(x, **options):
        heads = x.reshape(3, 2, 8).transpose(axes)
        return po.apply_rope(heads, heads, np.arange(3), random(3, 2), **options)

    x, mesh = random(3, 16), Mesh(np.array(jax.devices("cpu")), ("model",))
    assert_agree(jax.jit(rotate)(put(x, mesh, None, "model")), rotate(x, implementation="xla"))


@with_a_stand_in
def test_a_joined_gated_weight_is_gathered_with_a_warning(mesh, shard_shapes):
    x, weight = random(4, 256, dtype=jnp.bfloat16), random(256, 256, dtype=jnp.bfloat16)
    with pytest.warns(po.GatherWarning, match=r"linear gathers .*axis 0 of bfloat16.256, 256."):
        got = jax.jit(partial(po.linear, gated=True))(put(x, mesh), put(weight, mesh, "model"))
    assert_agree(got, po.linear(x, weight, gated=True, implementation="xla"))


@with_a_stand_in
@pytest.mark.parametrize("is_joined", [False, True])
def test_the_fused_rope_keeps_its_caches_split(is_joined, mesh, shard_shapes):
    def write(qkv, cache, **options):
        at, table, norm = np.arange(3), random(3, 8), random(8)
        return po.split_rope_and_cache(qkv, at, table, cache, -cache, at, k_norm=norm, **options)

    qkv, cache = random(3, 8, 8), random(5, 2, 8, seed=1)
    placed = qkv if is_joined else tuple(np.split(qkv, [4, 6], 1)), cache
    got = jax.jit(write)(*place(placed, mesh, P(None, "model")))
    assert_agree(got, write(qkv, cache, implementation="xla"))
    assert got[-1].sharding.shard_shape(cache.shape) == (5, 1, 8)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_row_parallel_matmul_under_shard_map(kind, mesh):
    (matmul, weight, specs), x = WEIGHTS[kind](), random(4, 256, dtype=jnp.bfloat16)
    in_specs = P(None, "model"), specs(rows="model")
    mapped = jax.shard_map(
        lambda *shards: jax.lax.psum(matmul(*shards), "model"),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=P(),
    )
    assert_close_in_bf16(jax.jit(mapped)(*place((x, weight), mesh, in_specs)), matmul(x, weight))


@may_gather
@pytest.mark.parametrize("shard_shapes", [True], indirect=True)
@pytest.mark.parametrize("spec", [P("model"), P(None, "model")], ids=str)
def test_a_padded_weight_is_gathered_or_refused(spec, mesh, shard_shapes):
    (matmul, weight, specs), x = _marlin(448, 100), random(4, 448, dtype=jnp.bfloat16)
    placed = put(x, mesh), place(weight, mesh, spec)
    assert_agree(jax.jit(matmul)(*placed), matmul(x, weight, implementation="xla"))
    with pytest.raises(ValueError, match=r"weight\.qweight must have \(32, 2\) tiles"):
        jax.shard_map(matmul, mesh=mesh, in_specs=(P(), spec), out_specs=P("model"))(*placed)
    with pytest.raises(ValueError, match="columns must be None for a weight that is padded"):
        specs(columns="model")


def _layer():
    case = next(case for case in FIRST_CASES if case.op is po.fused_moe)
    inputs = case.draw(8)
    return inputs, {name: P("model" if name in shared(case) else "data") for name in inputs}


def test_expert_parallelism_under_shard_map(mesh, shard_shapes):
    def local(shards):
        first = jax.lax.axis_index("model") * len(shards["down"])
        return jax.lax.psum(po.fused_moe(**shards, expert_offset=first), "model")

    inputs, specs = _layer()
    mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=P("data"))
    got = jax.jit(mapped)(place(inputs, mesh, specs))
    assert_close_in_bf16(got, po.fused_moe(**inputs, implementation="xla"))


def test_expert_parallelism_under_jit(mesh, shard_shapes):
    inputs, specs = _layer()
    got = jax.jit(po.fused_moe)(**place(inputs, mesh, specs))
    assert_close_in_bf16(got, po.fused_moe(**inputs, implementation="xla"))
