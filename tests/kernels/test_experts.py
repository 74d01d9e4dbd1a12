"""Grouped matmuls and whole layers, against loops in f64, golden vectors and hard inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pallas_ops as po
from pallas_ops.check.case import BF16, F16, Case
from pallas_ops.check.compare import error_of_averages
from pallas_ops.moe import cases
from tests.support import assert_agree, assert_same_bits, golden, random

KERNEL, IS_SLOW_TO_INTERPRET = "pallas and sm80", True


def by_loop(x, weights, sizes):
    y, start = np.zeros((len(x), weights.shape[1])), 0
    for matrix, size in zip(weights, sizes, strict=True):
        rows, start = slice(start, start + max(size, 0)), start + max(size, 0)
        y[rows] = np.float64(x[rows]) @ np.float64(matrix).T
    return y.astype(x.dtype)


def layer_by_loop(x, weights, ids, gate_up, down):
    y = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(ids):
        if 0 <= expert < len(down):
            gate, up = np.split(np.float64(gate_up[expert]) @ np.float64(x[token]), 2)
            hidden = gate / (1 + np.exp(-gate)) * up
            y[token] += weights[token, slot] * (np.float64(down[expert]) @ hidden)
    return y.astype(x.dtype)


def layer(tokens, **options):
    sizes = {"experts": 6, "k": 2, "width": 64, "inner": 40, "dtype": F16} | options
    return Case(po.fused_moe, "", lambda n: cases.routed(n, **sizes)).draw(tokens)


SIZES = {
    "unaligned": (130, [1, 0, 129]),
    "rows left over": (20, [0, 3, 2]),
    "none": (3, [0, 0, 0]),
    "negative": (7, [-5, 4, 3]),
    "too many": (9, [4, 2**31 - 1, 2**31 - 1]),
    "several tiles": (400, [65, 335, 0]),
}


@pytest.mark.parametrize("name", SIZES)
def test_groups_read_only_their_own_rows_and_matrix(name, implementation):
    rows, sizes = SIZES[name]
    x, weights = random(rows, 72, dtype=BF16), random(3, 24, 72, dtype=BF16, seed=1)
    x[sum(size for size in sizes if size > 0) :], weights[np.array(sizes) <= 0] = np.nan, np.nan
    got = po.grouped_matmul(x, weights, sizes, implementation=implementation)
    assert_agree(got, by_loop(x, weights, sizes))


def test_widths_that_are_no_multiple_of_eight(implementation):
    x, weights = random(5, 13, dtype=F16), random(2, 7, 13, dtype=F16, seed=1)
    got = po.grouped_matmul(x, weights, [2, 3], implementation=implementation)
    assert_agree(got, by_loop(x, weights, [2, 3]))


def test_the_last_of_2048_groups(implementation):
    x, weights = random(4, 8, dtype=F16), random(2048, 8, 8, dtype=F16, seed=1)
    sizes = np.bincount([0, 1000, 2047], minlength=2048)
    got = po.grouped_matmul(x, weights, sizes, implementation=implementation)
    assert_agree(got, by_loop(x, weights, sizes))


def test_the_golden_block(implementation):
    v = golden("moe_block")
    x, gate_up, down = (v[name].astype(F16) for name in ("x", "gate_up_w", "down_w"))
    with po.implementation(implementation):
        weights, ids = po.topk_softmax(po.router_gemm(v["x"], v["router_w"]), 2)
        routed = po.fused_moe(x, weights, ids, gate_up, down)
        shared = po.shared_expert_gate(v["shared_out"], v["x"], v["shared_gate_w"])
    assert_array_equal(ids, v["ids"])
    assert_agree((weights, v["routed_out"] + shared), (v["weights"], v["out"]))
    assert np.linalg.norm(np.float32(routed) - v["routed_out"]) < 1e-3 * np.linalg.norm(
        v["routed_out"]
    )


@pytest.mark.reference
def test_the_golden_block_in_f32():
    v = golden("moe_block")
    x, gate_up, down = (np.float32(v[name]) for name in ("x", "gate_up_w", "down_w"))
    assert_agree(po.fused_moe(x, v["weights"], v["ids"], gate_up, down), v["routed_out"])


def test_a_shared_expert_s_gate_is_exact_to_f32(implementation):
    x, weight = random(5, 2048), random(2048, seed=1) / 45
    got = po.shared_expert_gate(np.ones_like(x), x, weight, implementation=implementation)
    assert_allclose(got[:, 7], 1 / (1 + np.exp(-np.float64(x) @ weight)), atol=5e-7, rtol=0)


def test_what_is_not_in_use_may_hold_anything(implementation):
    inputs = layer(5)
    inputs["ids"] = np.array([[-1, 6], [4, 4], [1, -(2**31)], [2**31 - 1, 1], [4, 1]], np.int32)
    inputs["weights"][(inputs["ids"] < 0) | (inputs["ids"] > 5)] = inputs["x"][0] = np.nan
    inputs["gate_up"][[0, 2, 3, 5]] = inputs["down"][[0, 2, 3, 5]] = np.nan
    got = po.fused_moe(**inputs, implementation=implementation)
    assert error_of_averages(got, layer_by_loop(**inputs)) <= 0.3
    assert_array_equal(got[0], 0)


def test_a_nan_token_leaves_the_others_alone(implementation):
    inputs = layer(4, inner=13, width=20)
    inputs["x"][0], inputs["ids"][0] = np.nan, [0, 1]
    got = po.fused_moe(**inputs, implementation=implementation)
    assert error_of_averages(got, layer_by_loop(**inputs)) <= 0.3


def test_shards_of_the_experts_add_up(implementation):
    inputs = layer(6)

    @jax.jit
    def part(first):
        own = {n: jax.lax.dynamic_slice_in_dim(inputs[n], first, 3) for n in ("gate_up", "down")}
        return po.fused_moe(**inputs | own, expert_offset=first, implementation=implementation)

    assert error_of_averages(part(0) + part(3), layer_by_loop(**inputs)) <= 0.3


@pytest.mark.reference
def test_gradients_equal_those_of_a_dense_layer():
    inputs = layer(9, dtype=jnp.float32)
    ids = inputs.pop("ids")

    def dense(x, weights, ids, gate_up, down):
        hidden = po.silu_and_mul(jnp.einsum("th,egh->teg", x, gate_up))
        return jnp.einsum("tk,tke,tei,ehi->th", weights, jax.nn.one_hot(ids, 6), hidden, down)

    def gradients(function):
        return jax.jit(jax.grad(lambda inputs: jnp.sin(function(**inputs, ids=ids)).sum()))(inputs)

    assert_agree(gradients(po.fused_moe), gradients(dense))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 300, 4096])
@pytest.mark.parametrize("skew", [1, 4], ids=["even", "skewed"])
def test_a_real_layer(tokens, skew):
    inputs = layer(tokens, experts=128, k=8, width=2048, inner=768, dtype=BF16)
    inputs["ids"] = np.int32(128 * np.random.default_rng(0).random((tokens, 8)) ** skew)
    inputs = jax.device_put(inputs)
    got = po.fused_moe(**inputs, implementation="pallas")
    # The kernel rounds each expert's result to bf16, and the reference only their sum.
    assert error_of_averages(got, po.fused_moe(**inputs, implementation="xla")) <= 0.8
    for _ in range(20):
        assert_same_bits(po.fused_moe(**inputs, implementation="pallas"), got)
