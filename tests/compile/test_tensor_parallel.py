"""Whole layers with Megatron's shardings, compiled for four H100s."""

import re
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops as po
from benchmarks.models import weights
from examples import parallel
from examples.serving import step
from tests.compile.cards import cards
from tests.support import QUANTIZERS, instructions

pytestmark = pytest.mark.compile

TOKENS, WIDTH, INNER, HEADS, KV_HEADS, DIM, EXPERTS = 16, 1024, 2048, 16, 4, 128, 8
TYPES = {"bf16": jnp.asarray} | QUANTIZERS


def layer(x, w, caches, table, lengths):
    qkv = tuple(po.linear(x, w[name], norm=x[0]).reshape(TOKENS, -1, DIM) for name in "qkv")
    q, _, _, *caches = po.split_rope_and_cache(
        qkv, lengths, po.rope_cache(64, DIM), *caches, lengths
    )
    heads = po.paged_attention(q[:, None], *caches, table, lengths).reshape(TOKENS, -1)
    x = po.linear(heads, w["o"], x[1], residual=x)
    if "router" not in w:
        hidden = po.linear(x, (w["gate"], w["up"]), norm=x[0])
        return po.linear(hidden, w["down"], residual=x), caches
    choice = po.topk_softmax(po.router_gemm(x, w["router"]), 2)
    return x + po.fused_moe(x, *choice, (w["gate"], w["up"]), w["down"]), caches


def arguments(mesh, kind, has_experts=False):
    def typed(shape, *spec, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    def weight(n, k, axis, stack=()):
        spec = ("model", None) if axis == "n" else (None, "model")
        if kind == "bf16":
            return typed((*stack, n, k), *[None] * len(stack), *spec)
        quantize = jax.vmap(TYPES[kind]) if stack else TYPES[kind]
        w = jax.eval_shape(quantize, jax.ShapeDtypeStruct((*stack, n, k), jnp.bfloat16))
        specs = w.partition_specs(*spec[:: -1 if isinstance(w, po.MarlinWeight) else 1])
        return jax.tree.map(lambda t, spec: typed(t.shape, *spec, dtype=t.dtype), w, specs)

    stack = (EXPERTS,) * has_experts
    w = {name: weight(KV_HEADS * DIM, WIDTH, "n") for name in "kv"}
    w |= {"q": weight(HEADS * DIM, WIDTH, "n"), "o": weight(WIDTH, HEADS * DIM, "k")}
    w |= {name: weight(INNER, WIDTH, "n", stack) for name in ("gate", "up")}
    w |= {"down": weight(WIDTH, INNER, "k", stack)}
    w |= {"router": typed((EXPERTS, WIDTH))} if has_experts else {}
    caches = [typed((512, 16, KV_HEADS, DIM), None, None, "model")] * 2
    table, lengths = (typed(shape, dtype=jnp.int32) for shape in [(TOKENS, 4), (TOKENS,)])
    return typed((TOKENS, WIDTH)), w, caches, table, lengths


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request, h100s):
    return Mesh(np.array(h100s), ("model",), axis_types=(request.param,))


@pytest.mark.parametrize(
    ("kind", "has_experts", "mesh"),
    [
        ("bf16", False, AxisType.Auto),
        ("bf16", True, AxisType.Auto),
        ("int4", False, AxisType.Auto),
        ("nvfp4", False, AxisType.Explicit),
        ("fp8 blocks", True, AxisType.Auto),
        ("mxfp4", True, AxisType.Explicit),
    ],
    indirect=["mesh"],
    ids=str,
)
def test_a_layer_has_two_all_reduces_and_nothing_else(kind, has_experts, mesh):
    given = arguments(mesh, kind, has_experts)
    program = jax.jit(layer, donate_argnums=2).lower(*given).compile()
    pattern = r" (all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("
    assert Counter(re.findall(pattern, program.as_text())) == {"all-reduce": 2}
    assert instructions(program)["pallas"] >= 2
    assert not any(row.gathers for row in po.explain(layer, *given, platform="cuda"))


def test_quantised_experts_stay_split_on_their_kernel(h100s):
    given = arguments(Mesh(np.array(h100s), ("model",)), "mxfp4", True)
    with po.implementation("pallas"):
        text = jax.jit(layer, donate_argnums=2).lower(*given).compile().as_text()
    assert "moe_gate_up" in text
    assert re.findall(r" (all-\w+)(?:-start)?\(", text) == ["all-reduce"] * 2


def test_fewer_key_heads_than_devices_leave_the_cache_alone(h100s):
    def attend(q, cache, table, lengths):
        cache = po.write_cache(cache, jnp.ones_like(cache[0]), lengths)
        return po.paged_attention(q, cache, cache, table, lengths), cache

    mesh = Mesh(np.array(h100s), ("model",))
    _, _, (cache, _), *rest = arguments(mesh, "bf16")
    q = cache.update(shape=(TOKENS, 1, HEADS, DIM))
    cache = cache.update(shape=(512, 16, 2, DIM), sharding=NamedSharding(mesh, P()))
    program = jax.jit(attend, donate_argnums=1).lower(q, cache, *rest).compile()
    assert program.output_shardings[1].is_fully_replicated
    assert "all-reduce" not in program.as_text()


def test_a_gathered_cache_warns_and_is_explained(mesh):
    def attend(x, caches, table, lengths):
        def step(x, _):
            return po.paged_attention(
                x.reshape(TOKENS, 1, -1, DIM), *caches, table, lengths
            ).reshape(x.shape), None

        return jax.lax.scan(step, x, length=2)[0]

    x, _, caches, *rest = arguments(mesh, "bf16")
    given = x, [t.update(sharding=NamedSharding(mesh, P("model"))) for t in caches], *rest
    with pytest.warns(po.GatherWarning, match="paged_attention gathers"):  # noqa: PT031
        explained = po.explain(attend, *given, platform="cuda")
        assert "all-gather" in jax.jit(attend).lower(*given).compile().as_text()
    assert explained[0].gathers == ("axis 0 of bfloat16[512, 16, 4, 128] over 'model'",)
    assert "gathers axis 0" in repr(explained)


@pytest.mark.parametrize("experts", [0, 8])
def test_the_example_s_serving_step_on_eight_h100s(experts, h100s):
    mesh = Mesh(np.array(cards(9, 0, count=8)), (parallel.AXIS,))

    def unjoined():
        model = weights.decoder(weights.Shape(1, 1024, 2048, 16, 8, 128, 1024, experts, 2))
        [layer] = model.layers
        [joined] = jax.tree.leaves(layer.mlp.gate_up)
        mlp = replace(layer.mlp, gate_up=jnp.split(joined, 2, -2))
        layer = replace(layer, qkv=jnp.split(layer.qkv[0], [2048, 3072]), mlp=mlp)
        return replace(model, layers=[layer], config=replace(model.config, mesh=mesh))

    def typed(*shape, dtype="int32", spec=()):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    model = jax.eval_shape(unjoined)
    model = jax.tree.map(
        lambda t, own: t.update(sharding=own), model, parallel.shardings(model, mesh)
    )
    each, real = typed(16), typed(16, dtype="float32")
    settings = each, real, each, real, real, typed(16, dtype="uint32"), real, real, real
    rows = step.Rows(typed(16, 1024), typed(16, 64), *settings)
    states = [(typed(1024, 16, 8, 128, dtype="bfloat16", spec=[None, None, parallel.AXIS]),) * 2]
    options = {"bucket": 64, "penalises": True, "top": 2}
    program = step.advance.lower(model, rows, states, each, each, **options).compile()
    found = re.findall(
        r"(\w+\[[\d,]*\])\S*\)? (all-\w+|collective-permute)(?:-start)?\(", program.as_text()
    )
    assert sorted(kind for _, kind in found) == ["all-gather", "all-reduce", "all-reduce"]
    assert ("f32[16,1024]", "all-gather") in found  # The logits.
    assert program.memory_analysis().alias_size_in_bytes > 2 * 1024 * 16 * 128 * 2  # The caches.
