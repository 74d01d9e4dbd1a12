"""The ternary quantiser and scores, on golden vectors, worked examples and hard inputs."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pallas_ops as po
from tests.support import assert_agree, golden, random


@pytest.fixture(autouse=True)
def _every_op_on(implementation):
    with po.implementation(implementation):
        yield


@pytest.mark.parametrize("calibration", ["absmax", "percentile", "meanstd", "manual"])
def test_golden_planes(calibration):
    x, want = golden("ternary", "quantize")["x"], golden("ternary", calibration)
    param = None if calibration == "absmax" else want["param"]
    got = po.quantize_ternary(x, calibration=calibration, param=param)
    assert_agree(
        (got.plus, got.minus, got.scales, got.sparsity()),
        [want[name] for name in ("plus", "minus", "scales", "sparsity")],
    )
    trits = np.sign(x) * (np.abs(x) > want["thresholds"][:, None])
    assert_agree(got.dequantize(), trits * want["scales"][:, None])


def test_the_threshold_is_strict_and_a_row_may_be_empty_or_not_finite():
    x = np.float32([[1, -1, 2, -4], [0, -0.0, 1, 0], [np.nan, 2, 0, 0], [2, -np.inf, 0, 0]])
    got = po.quantize_ternary(x, calibration="manual", param=1)
    assert (got.plus.ravel().tolist(), got.minus.ravel().tolist()) == ([4, 0, 0, 0], [8, 0, 0, 0])
    assert_allclose(got.scales, [3, 1, np.nan, np.nan], rtol=1e-6)


@pytest.mark.parametrize(("percentile", "kept"), [(0, 4), (49, 2), (50, 2), (100, 0)])
def test_percentiles_at_the_ends_and_on_a_tie(percentile, kept):
    got = po.quantize_ternary(
        jnp.array([2.0, 1, -2, 5, 3]), calibration="percentile", param=percentile
    )
    assert got.nonzeros() == kept


def test_a_negative_threshold_sets_no_bit_in_both_planes():
    got = po.quantize_ternary(jnp.array([0.0, 1, -9]), calibration="meanstd", param=-5)
    assert (got.plus.tolist(), got.minus.tolist()) == ([2], [4])


def test_golden_scores():
    v = golden("ternary", "attention")
    keys = po.TernaryArray(
        *(v[name].swapaxes(0, 1) for name in ("plus", "minus", "key_scales")), 64
    )
    assert_agree(po.ternary_scores(v["q"].swapaxes(1, 2), keys, scale=v["scale"]), v["scores"])


def test_the_worked_scores_and_the_causal_mask():
    e = np.eye(32, dtype=np.float32)
    key = po.TernaryArray(np.uint32([[[1]]]), np.uint32([[[4]]]), np.float32([[1]]), 32)
    assert po.ternary_scores((e[0] - e[2])[None, None], key, scale=1) == 2
    q, keys = (e[:2] - e[2:4])[:, None], po.quantize_ternary(e[:2, None])
    assert_array_equal(po.ternary_scores(q, keys, scale=1, causal=True), [[[1, -1e9], [0, 1]]])


@pytest.mark.parametrize("dim", [8, 33, 256])
def test_the_product_is_an_exact_integer(dim):
    q, trits = random(2, 4, dim), np.sign(random(3, 2, dim, seed=1).round())
    q[0, 0, :4] = 0.5, -0.5, np.nan, -np.inf
    queries = np.float32(q > 0.5) - (q < -0.5)
    want = np.einsum("qhd,khd->hqk", queries, trits.repeat(2, 1))
    keys = po.quantize_ternary(trits)
    keys = po.TernaryArray(keys.plus, keys.minus, np.ones((3, 2), np.float32), dim)
    assert_array_equal(po.ternary_scores(q, keys, scale=1), want)
