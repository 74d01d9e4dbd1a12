"""A backward pass is split as its forward call is, and adds up what the devices share."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops as po
from tests.support import QUANTIZERS, assert_near, collectives, random

pytestmark = pytest.mark.parametrize("shard_shapes", [True], indirect=True, ids=["as_if_kernel"])

BOUND = 0.008  # Each shard's part is rounded before the parts are added.
IDS = np.array([[0, 1], [3, 1], [2, -1], [2, 3], [0, 3], [1, 2]])


def experts(x, weights, gate_up, down, gate_up_bias, down_bias, residual, **options):
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return po.fused_moe(x, weights, IDS, gate_up, down, **biases, residual=residual, **options)


def layer(tokens=None, stack=None, inner=None, is_joined=False):
    """Returns the op, and a shape and a spec for each of its float arguments."""
    rows = 128 if is_joined else 64
    first, bias = [(4, rows, 64), P(stack, inner)], [(4, rows), P(stack, inner)]
    return experts, {
        "x": [(6, 64), P(tokens)],
        "weights": [(6, 2), P(tokens)],
        "gate_up": first if is_joined else (first, first),
        "down": [(4, 64, 64), P(stack, None, inner)],
        "gate_up_bias": bias if is_joined else (bias, bias),
        "down_bias": [(4, 64), P(stack)],
        "residual": [(6, 64), P(tokens)],
    }


def attention(q, k, v, sinks, table, **options):
    offsets = np.array([[0, 5, 12], [0, 1, 10]])
    return po.varlen_attention(q, k, v, offsets, sinks=sinks, rope_cache=table, **options)


def groups(x, weights, **options):
    return po.grouped_matmul(x, weights, np.array([3, 0, 4]), **options)


ONE_HEAD = [(2, 12, 1, 64), P("data")]
CALLS = {
    "tokens and experts": layer(tokens="data", stack="model", is_joined=True),
    "tokens and inner width": layer(tokens="data", inner="model"),
    "experts and inner width": layer(stack="data", inner="model"),
    "buckets, and heads on one KV head": (
        attention,
        {"q": [(2, 12, 4, 64), P("data", None, "model")], "k": ONE_HEAD, "v": ONE_HEAD}
        | {"sinks": [(4,), P("model")], "table": [(12, 64), P()]},
    ),
    "N and K": (
        groups,
        {"x": [(8, 128), P(None, "model")], "weights": [(3, 128, 128), P(None, "data", "model")]},
    ),
}


def drawn(described, mesh):
    """Returns the arguments on the host, and on the mesh."""
    pairs, tree = jax.tree.flatten(described, is_leaf=lambda x: isinstance(x, list))
    arrays = [
        random(*shape, seed=i, dtype=jnp.bfloat16) / (8 if shape[-2:] > (12, 64) else 1)
        for i, (shape, _) in enumerate(pairs)
    ]
    placed = jax.device_put(arrays, [NamedSharding(mesh, spec) for _, spec in pairs])
    return tree.unflatten(arrays), tree.unflatten(placed)


def gradient_of(op, **options):
    return jax.grad(lambda given: jnp.square(op(**given, **options).astype(jnp.float32)).sum())


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_gathered(name, mesh, shard_shapes):
    op, described = CALLS[name]
    whole, placed = drawn(described, mesh)
    program = jax.jit(gradient_of(op)).lower(placed).compile()
    assert_near(program(placed), jax.jit(gradient_of(op, implementation="xla"))(whole), BOUND)
    assert collectives(program) == {"all-reduce"}
    assert not any(row.gathers for row in po.explain(gradient_of(op), placed, platform="cuda"))


@pytest.mark.parametrize("kind", ["int4", "nvfp4"])
def test_frozen_quantised_experts(kind, mesh, shard_shapes):
    def frozen(given, stack, **options):
        op = partial(po.fused_moe, ids=IDS, gate_up=(stack, stack), down=stack)
        return gradient_of(op, **options)(given)

    stack = po.stack_weights(map(QUANTIZERS[kind], random(4, 128, 128) / 12))
    specs = jax.tree.map(partial(NamedSharding, mesh), stack.partition_specs(stack="model"))
    whole, placed = drawn({"x": [(6, 128), P("data")], "weights": [(6, 2), P("data")]}, mesh)
    given = placed, jax.device_put(stack, specs)
    program = jax.jit(frozen).lower(*given).compile()
    assert_near(
        program(*given), jax.jit(partial(frozen, implementation="xla"))(whole, stack), BOUND
    )
    assert collectives(program) == {"all-reduce"}


@pytest.mark.parametrize("mesh", [AxisType.Auto], indirect=True, ids=str)
def test_outside_jit(mesh, shard_shapes):
    op, described = CALLS["tokens and experts"]
    whole, placed = drawn(described, mesh)
    with jax.default_device(None):
        got = gradient_of(op)(placed)
    assert_near(got, jax.jit(gradient_of(op, implementation="xla"))(whole), BOUND)
    assert got["down"].sharding.shard_shape((4, 64, 64)) == (2, 64, 64)
