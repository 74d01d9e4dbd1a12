"""Biases, activations and clamps, for every type of weight, dense and as experts."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import QUANTIZERS, golden_in_f32, random, relative_error, values

BF16 = jnp.bfloat16
TYPES = {"bf16": lambda w: w.astype(BF16)} | QUANTIZERS
QUICK = "bf16", "int4", "nvfp4", "fp8 by channel"
KERNEL = "pallas and sm80"


def activated(y, activation="silu", limit=None):
    if activation == "relu2":
        return np.maximum(y, 0) ** 2
    gate, up = np.split(y, 2, -1)
    if limit := limit or 7 * (activation == "gpt_oss"):
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit)
    if activation == "gelu":
        return gate * (1 + np.vectorize(math.erf)(gate / 2**0.5)) / 2 * up
    if activation == "gelu_tanh":
        return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    alpha, offset = (1.702, 1) if activation == "gpt_oss" else (1, 0)
    return gate / (1 + np.exp(-alpha * gate)) * (up + offset)


ACTIVATIONS = [
    {"activation": "silu", "limit": 2.0},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"activation": "gpt_oss"},
    {"activation": "relu2"},
]


@pytest.mark.reference
@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
def test_each_activation_in_f32(options):
    x, w, bias = random(5, 64), random(32, 64, seed=1) / 2, random(32, seed=2)
    got = po.linear(x, w, bias, gated=options["activation"] != "relu2", **options)
    assert relative_error(got, activated(x @ w.T + bias, **options)) < 1e-6


@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
def test_each_activation_in_the_epilogue(options, kernel):
    x, w, bias = random(5, 64, dtype=BF16), random(36, 64, dtype=BF16, seed=1), random(36, seed=2)
    gated = options["activation"] != "relu2"
    got = po.linear(x / BF16(2), w, bias, gated=gated, **options, implementation=kernel)
    assert relative_error(got, activated(np.float32(x) / 2 @ values(w).T + bias, **options)) < 0.004


@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=[pytest.mark.slow_to_interpret] * (x not in QUICK)) for x in TYPES],
)
@pytest.mark.parametrize("is_pair", [False, True], ids=["joined", "pair"])
def test_a_whole_epilogue(kind, is_pair, implementation):
    x, norm, residual = (random(*s, dtype=BF16, seed=3) for s in [(3, 128), [128], (3, 64)])
    pair = tuple(TYPES[kind](random(64, 128, seed=i) / (2 + 3 * i)) for i in (0, 1))
    bias, joined = random(128, seed=2), po.concatenate_weights(pair)
    got = po.linear(
        x,
        pair if is_pair else joined,
        bias,
        norm=norm,
        norm_offset=1.0,
        gated=True,
        activation="gpt_oss",
        residual=residual,
        implementation=implementation,
    )
    normed = np.float32(po.rms_norm(x, norm, weight_offset=1.0, implementation="xla"))
    want = activated(normed @ values(joined).T + bias, "gpt_oss") + np.float32(residual)
    assert relative_error(got, want) < 0.006


def test_f16_parts_whose_global_scales_are_far_apart(implementation):
    parts = [po.quantize_nvfp4(random(64, 128, seed=i) * s) for i, s in enumerate([1e-3, 100])]
    x, joined = random(2, 128, dtype=np.float16), po.concatenate_weights(parts)
    got, want = (
        po.linear(x, joined, implementation=implementation),
        np.float32(x) @ values(joined).T,
    )
    assert max(map(relative_error, np.split(got, 2, 1), np.split(want, 2, 1))) < 0.002


def experts(x, weights, ids, gate_up, down, gate_up_bias, down_bias, **options):
    x, gate_up, down = np.float32(x), values(gate_up), values(down)
    hidden = activated(np.einsum("th,tsih->tsi", x, gate_up[ids]) + gate_up_bias[ids], **options)
    y = np.einsum("tsi,tshi->tsh", hidden, down[ids]) + down_bias[ids]
    return np.einsum("ts,tsh->th", np.where(ids < 0, 0, weights), y)


def layer(quantize, dtype=BF16, is_gated=True):
    def stack(rows, columns, seed):
        return po.stack_weights(quantize(w / 3) for w in random(3, rows, columns, seed=seed))

    return {
        "x": random(5, 128, dtype=dtype),
        "weights": random(5, 2, seed=1),
        "ids": np.array([[0, 2], [2, 1], [-1, 0], [1, 1], [2, -1]]),
        "gate_up": stack(64 * (1 + is_gated), 128, 2),
        "down": stack(128, 64, 3),
        "gate_up_bias": random(3, 64 * (1 + is_gated), seed=4),
        "down_bias": 20 * random(3, 128, seed=5),
    }


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_quantised_experts_past_the_clamp(kind, implementation):
    inputs = layer(QUANTIZERS[kind])
    got = po.fused_moe(**inputs, activation="gpt_oss", implementation=implementation)
    assert relative_error(got, experts(**inputs, activation="gpt_oss")) < 0.006
    x, stack = inputs["x"], inputs["gate_up"]
    want = np.einsum("th,tnh->tn", np.float32(x), values(stack)[[0, 0, 2, 2, 2]])
    assert relative_error(po.grouped_matmul(x, stack, np.array([2, 0, 3])), want) < 0.004


@pytest.mark.reference
def test_experts_quantise_their_inputs_as_linear_does():
    inputs = layer(QUANTIZERS["fp8 blocks"], np.float32)
    x, first = inputs["x"], jax.tree.map(lambda w: w[0], (inputs["gate_up"], inputs["down"]))
    hidden = po.linear(x, first[0], gated=True, quantize_input=True)
    choice = np.ones((5, 1), np.float32), np.zeros((5, 1), int)
    got = po.fused_moe(x, *choice, inputs["gate_up"], inputs["down"], quantize_input=True)
    assert relative_error(got, po.linear(hidden, first[1], quantize_input=True)) < 1e-3
    got = po.grouped_matmul(x, inputs["gate_up"], np.array([5, 0, 0]), quantize_input=True)
    assert relative_error(got, po.linear(x, first[0], quantize_input=True)) < 1e-5


@pytest.mark.parametrize(
    ("activation", "dtype", "is_pair"), [("gpt_oss", np.float16, True), ("relu2", BF16, False)]
)
def test_float_experts_with_biases(activation, dtype, is_pair, implementation):
    inputs = layer(lambda w: w.astype(dtype), dtype, activation != "relu2")
    pair = {"gate_up": tuple(jnp.split(inputs["gate_up"], 2, 1))} if is_pair else {}
    shifted = inputs | pair | {"ids": inputs["ids"] + 4, "expert_offset": 4}
    got = po.fused_moe(**shifted, activation=activation, implementation=implementation)
    assert relative_error(got, experts(**inputs, activation=activation)) < 0.006


def test_an_f16_result_that_fits_only_once_it_is_weighted(implementation):
    """Each expert's activation is 32 * 32, and its results are 131,072 and 1,024."""
    x, gate_up, down = (np.zeros(s, np.float16) for s in [(1, 64), (2, 128, 64), (2, 64, 64)])
    x[0, 0], gate_up[:, ::64, 0], down[:, :, 0] = 1, 32, [[128], [1]]
    choice = np.float32([[1 / 8, 7 / 8]]), np.array([[0, 1]])
    got = po.fused_moe(x, *choice, gate_up, down, implementation=implementation)
    assert got.tolist() == [[17280] * 64]


wide = partial(golden_in_f32, "expert_variants")


@pytest.mark.reference
@pytest.mark.parametrize(
    ("case", "activation"), [("gelu", "gelu_tanh"), ("clamped", "silu"), ("relu2", "relu2")]
)
def test_against_transformers(case, activation):
    g = wide(case)
    matrices = g.get("gate_up_proj", g.get("up_proj")), g["down_proj"]
    got = po.fused_moe(
        g["x"], g["weights"], g["ids"], *matrices, activation=activation, limit=g.get("limit")
    )
    np.testing.assert_allclose(got, g["out"], rtol=1e-5, atol=1e-5 * np.abs(g["out"]).max())


@pytest.mark.reference
def test_gpt_oss_against_transformers():
    g = wide("gpt_oss")
    weights, ids = po.topk_softmax(
        po.linear(g["x"], g["router_weight"], g["router_bias"]), g["ids"].shape[1]
    )
    pair, biases = ((x[:, ::2], x[:, 1::2]) for x in (g["gate_up_proj"].mT, g["gate_up_proj_bias"]))
    options = {"gate_up_bias": biases, "down_bias": g["down_proj_bias"], "activation": "gpt_oss"}
    got = po.fused_moe(g["x"], weights, ids, pair, g["down_proj"].mT, **options)
    np.testing.assert_allclose(got, g["out"], rtol=1e-5, atol=1e-5 * np.abs(g["out"]).max())


@pytest.mark.parametrize("case", ["sigmoid", "sigmoid_plain"])
def test_sigmoid_routing_with_and_without_renormalising(case, implementation):
    g = wide(case)
    options = {
        "num_groups": 1,
        "top_groups": 1,
        "scale": g["scale"],
        "renormalize": case == "sigmoid",
    }
    weights, ids = po.grouped_topk(
        g["logits"], g["ids"].shape[1], bias=g["bias"], **options, implementation=implementation
    )
    np.testing.assert_array_equal(ids, g["ids"])
    np.testing.assert_allclose(weights, g["weights"], atol=2e-6)


X = random(4, 64)
REFUSED = {
    "activation must come with gated=True": {"activation": "gelu"},
    "activation must have a gate": {"activation": "relu2", "gated": True},
    "activation must be one of": {"activation": "tanh", "gated": True},
    "limit must come with a gate": {"limit": 7},
    "norm_offset must come with norm": {"norm_offset": 1},
    "quantize_input must come with FP8Weights": {"quantize_input": True},
    r"bias must have shape \(4,\)": {"bias": X[0]},
    r"weight\[1\] must have the shape of weight\[0\]": {"weight": (X, X[:2])},
    "weight must be one weight or a pair": {"weight": (X, X, X)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_option_that_would_be_dropped_is_refused(message):
    with pytest.raises(ValueError, match=f"linear: {message}"):
        po.linear(**{"x": X, "weight": X} | REFUSED[message])


@pytest.mark.reference
@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
def test_a_skipped_expert_has_no_gradient(kind):
    inputs = layer(TYPES[kind]) | {"ids": np.array([[0, 3], [-1, 7], [2, 0], [0, -1], [2, 2]])}
    inputs["x"][1] = inputs["down_bias"][1] = inputs["gate_up_bias"][1] = np.nan
    moving = {name: inputs.pop(name) for name in ("x", "weights", "gate_up_bias", "down_bias")}
    got = jax.grad(lambda moving: po.fused_moe(**moving, **inputs).sum(dtype=jnp.float32))(moving)
    np.testing.assert_array_equal(got["weights"] != 0, np.isin(inputs["ids"], [0, 2]))
    for name in ("x", "gate_up_bias", "down_bias"):
        assert np.isfinite(np.float32(got[name])).all()
        assert not got[name][1].any()
