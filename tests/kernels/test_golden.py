"""References and kernels against vectors from other implementations."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import golden


def assert_close(got, want):
    chex.assert_trees_all_close(got, want, atol=1e-5, rtol=1e-5)


def wide(x):
    return x.astype(np.float32)


@pytest.mark.parametrize("style", ["neox", "interleaved"])
@pytest.mark.parametrize("extent", ["full", "partial"])
def test_rope(style, extent, implementation):
    g = golden("rope", f"{style}_{extent}")
    q, k, q_out, k_out = (
        wide(g[name]).reshape(5, -1, g["head_size"]) for name in ("q", "k", "q_out", "k_out")
    )
    cache = po.rope_cache(*g["cos_sin_cache"].shape, theta=g["theta"])
    assert_close(cache, g["cos_sin_cache"])
    got = po.apply_rope(
        q,
        k,
        g["positions"],
        cache,
        interleaved=style == "interleaved",
        implementation=implementation,
    )
    assert_close(got, (q_out, k_out))


def test_dual_rms_norm(implementation):
    g = golden("dual_rmsnorm")
    arrays = wide(g["x1"]), g["w1"], wide(g["x2"]), g["w2"]
    with po.implementation(implementation):
        assert_close(po.dual_rms_norm(*arrays, eps=g["eps"]), (g["y1"], g["y2"]))
        assert_close(po.rms_norm(*arrays[:2], eps=g["eps"]), g["y1"])
        halves = [wide(g["x2"]) * share for share in (0.25, 0.75)]
        assert_close(po.add_rms_norm(*halves, g["w2"], eps=g["eps"]), (g["y2"], wide(g["x2"])))


def test_layer_norm(implementation):
    g = golden("encoder_rows", "layer_norm")
    options = {"eps": g["eps"], "out_dtype": jnp.float32, "implementation": implementation}
    assert_close(po.layer_norm(g["x"], g["w"], g["b"], **options), g["y"])
    assert_close(po.layer_norm(g["x"], g["w"], **options), g["y_nobias"])


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_bias_act(activation, implementation):
    g = golden("encoder_rows", "bias_act")
    got = po.bias_act(wide(g["x"]), g["b"], activation=activation, implementation=implementation)
    assert_close(got, g[activation])


def test_gelu_and_mul(implementation):
    g = golden("encoder_rows", "geglu")
    assert_close(
        po.gelu_and_mul(g["x"], out_dtype=jnp.float32, implementation=implementation), g["y"]
    )


@pytest.mark.parametrize("name", ["dense", "experts"])
@pytest.mark.parametrize("transpose", [False, True])
def test_silu_and_mul_fp8(name, transpose, implementation):
    g = golden("silu_mul_fp8", name)
    q, scales = po.silu_and_mul_fp8(
        g["x"], counts=g.get("counts"), transpose_scales=transpose, implementation=implementation
    )
    chex.assert_trees_all_close(scales.mT if transpose else scales, g["scales"], rtol=1e-5)
    steps = np.abs(np.asarray(q).view(np.uint8).astype(int) - g["q"].view(np.uint8))
    assert steps.max() <= 1
    assert steps.mean() < 0.001
