"""`linear`, and the gate and the residual that it shares with the quantised matmuls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, F16, Case, normal
from pallas_ops.gemm import config, dense_config
from pallas_ops.gemm.cases import linear_product
from pallas_ops.runtime import gpu
from tests.support import assert_same_bits, random

KERNEL = "pallas and sm80"


def exactly(x, weight, norm=None, residual=0, gated=False, eps=1e-6):
    x = np.float64(x)
    if norm is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * np.float64(norm)
    y = x @ np.float64(weight).T
    if gated:
        gate, up = np.split(y, 2, -1)
        y = gate / (1 + np.exp(-gate)) * up
    return y + np.float64(residual)


def assert_close(got, want, tolerance=0.004):
    assert np.linalg.norm(np.float64(got) - want) < tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("tokens", [19, 33])
def test_a_norm_a_gate_and_a_residual(tokens, implementation):
    """Each token has a size of its own. The smallest are where `eps` counts."""
    arrays = Case(po.linear, "", partial(linear_product, k=576, n=144, has_norm=True)).draw(tokens)
    arrays["x"] = (arrays["x"] * np.geomspace(0.01, 1e6, tokens)[:, None]).astype(BF16)
    arrays |= {"residual": random(tokens, 72, dtype=BF16), "gated": True, "eps": 0.01}
    assert_close(po.linear(**arrays, implementation=implementation), exactly(**arrays))


def test_a_gate_in_wide_blocks_of_which_the_last_overhangs(kernel, monkeypatch):
    monkeypatch.setattr(gpu, "sm_count", lambda: 3)
    assert dense_config.choose(config.Problem(3, 320, 264, bits=16, matrices=2)).strips == 2
    arrays = Case(po.linear, "", partial(linear_product, k=320, n=528, has_norm=True)).draw(3)
    arrays |= {"residual": random(3, 264, dtype=BF16), "gated": True}
    assert_close(po.linear(**arrays, implementation=kernel), exactly(**arrays))


def test_a_gain_that_would_overflow_f16(implementation):
    x, weight, norm = np.full((2, 64), 60000, F16), random(8, 64, dtype=F16), np.full(64, 4, F16)
    got = po.linear(x, weight, norm=norm, implementation=implementation)
    np.testing.assert_allclose(got, exactly(x, weight, norm), rtol=1e-3)


@pytest.mark.parametrize(
    ("matmul", "weight"),
    [
        (po.linear, lambda w: w.astype(BF16)),
        (po.marlin_matmul, lambda w: po.MarlinWeight.quantize(w.T)),
        (po.nvfp4_matmul, lambda w: po.quantize_nvfp4(w, 1.0)),
    ],
    ids=["linear", "marlin", "nvfp4"],
)
def test_a_residual_is_added_before_rounding(matmul, weight, implementation):
    """The product is `w * (1 + 2**-10)`, which would round to `w`."""
    w, x = weight(np.full((100, 64), 6, np.float32)), np.zeros((2, 3, 64), BF16)
    x[..., 0] = 1
    product = matmul(x, w, implementation="xla")
    x[..., 1] = 2**-10
    got = matmul(x, w, residual=-product, implementation=implementation)
    np.testing.assert_array_equal(np.float32(got), np.float32(product) * 2**-10)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("tokens", [1, 19, 70])
def test_a_result_in_f32(tokens, gated, implementation):
    arrays = Case(po.linear, "", partial(linear_product, k=320, n=272)).draw(tokens)
    got = po.linear(**arrays, gated=gated, out_dtype=jnp.float32, implementation=implementation)
    assert_close(got, exactly(**arrays, gated=gated), 1e-5)


def test_a_nan_stays_in_its_token(kernel):
    x, weight = random(3, 192, dtype=BF16), random(64, 192, dtype=BF16)
    x[1, 100] = np.nan
    y = po.linear(x, weight, norm=weight[0], implementation=kernel)
    assert np.isnan(np.float32(y)).sum(1).tolist() == [0, 64, 0]


@pytest.mark.parametrize(
    ("tokens", "shape", "dtype", "name"),
    [
        (16, (4096, 4096), BF16, "pallas"),
        (128, (4096, 4096), BF16, "xla"),
        (4096, (4096, 4096), BF16, "pallas"),
        (1, (4096, 4096), BF16, "pallas"),
        (1, (128256, 4096), BF16, "xla"),
        (2, (128256, 4096), BF16, "pallas"),
        (16, (576, 576), BF16, "xla"),
        (16, (4096, 4100), BF16, "xla"),
        (16, (4096, 4096), jnp.float32, "xla"),
    ],
)
def test_the_default_leaves_the_rest_to_xla_without_a_warning(tokens, shape, dtype, name):
    x, weight = (jax.ShapeDtypeStruct(s, dtype) for s in ((tokens, shape[1]), shape))
    [decision] = po.explain(po.linear, x, weight, platform="cuda")
    assert (decision.implementation, decision.is_fallback) == (name, False)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 29, 300])
@pytest.mark.parametrize(
    ("k", "n", "options"),
    [
        (4096, 6144, {"has_norm": True}),
        (4096, 28672, {"has_norm": True, "gated": True}),
        (14336, 4096, {"residual": True}),
    ],
    ids=["qkv", "gate and up", "down"],
)
def test_a_layer_of_llama(tokens, k, n, options):
    options = options | ({"residual": normal(tokens, n)} if "residual" in options else {})
    case = Case(po.linear, "", partial(linear_product, k=k, n=n, **options))
    inputs, function = case.draw(tokens), jax.jit(case.function("pallas"))
    want, inputs = exactly(**inputs, **case.options), jax.device_put(inputs)
    assert_close(first := function(inputs), want)
    for _ in range(10):
        assert_same_bits(function(inputs), first)
