"""A norm, the router's logits and the choice of experts in one call."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pallas_ops as po
from pallas_ops.check import compare
from pallas_ops.check.case import BF16, F16
from pallas_ops.moe import route
from tests.support import random


def assert_routed(implementation, tokens, experts, width, k, dtype=BF16):
    """The choice must be that for the rounded tokens, which the experts are given."""
    x = (random(tokens, width) * np.geomspace(0.05, 100, tokens)[:, None]).astype(dtype)
    norm, bias = random(width, seed=1, dtype=dtype), random(experts, seed=2, dtype=dtype)
    weight = (random(experts, width, seed=3) * width**-0.5).astype(dtype)
    options = {"bias": bias, "norm_offset": 1, "eps": 0.01, "scale": 2}
    y, weights, ids = po.norm_and_route(
        x, norm, weight, k, **options, implementation=implementation
    )
    want = po.rms_norm(x, norm, weight_offset=1, eps=0.01, implementation="xla")
    assert compare.error(y, want) <= 1
    logits = np.float64(y) @ np.float64(weight).T + np.float64(bias)
    chosen = np.take_along_axis(logits, np.asarray(ids), 1)
    assert_allclose(chosen, -np.sort(-logits)[:, :k], atol=2e-5)
    odds = np.exp(chosen)
    assert_allclose(weights, 2 * odds / odds.sum(1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize(
    ("experts", "width", "dtype", "is_fused"),
    [(19, 1096, BF16, True), (2, 8, F16, True), (5, 100, BF16, False)],
)
def test_odd_sizes(experts, width, dtype, is_fused, implementation):
    arrays = jnp.zeros((2, width), dtype), jnp.zeros((experts, width), dtype)
    assert route._takes_one_launch(*arrays) == is_fused
    assert_routed(implementation, 2, experts, width, 2, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 13, 70])
@pytest.mark.parametrize(
    ("experts", "width", "k"),
    [(32, 2880, 4), (128, 2048, 8), (256, 2048, 8), (8, 4096, 2), (200, 1024, 40)],
)
def test_the_routers_of_real_models(tokens, experts, width, k):
    assert_routed("pallas", tokens, experts, width, k)


def test_a_token_of_nans_is_routed_with_no_weight(implementation):
    x, weight = jnp.array([[np.nan] + [1] * 7, [1] * 8]), jnp.eye(8)[:3].at[2].mul(100)
    _, weights, ids = po.norm_and_route(x, jnp.ones(8), weight, 1, implementation=implementation)
    assert_allclose(weights, [[0], [1]], rtol=1e-6)
    assert_array_equal(ids, [[0], [2]])
