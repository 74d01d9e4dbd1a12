"""Hard inputs for the norms."""

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.norm import kernels
from tests.support import assert_agree, assert_same_bits, random


def test_spare_threads_add_nothing_to_a_reduction(implementation):
    y = po.layer_norm(jnp.array([1.0, 2, 3]), jnp.ones(3), eps=1e-12, implementation=implementation)
    np.testing.assert_allclose(y, [-1.2247449, 0, 1.2247449], atol=1e-6)


@pytest.mark.parametrize("width", [96, 200, 1024])
def test_a_large_mean_costs_no_accuracy(width, implementation):
    x = np.random.default_rng(0).uniform(9, 15, (13, width)).astype(np.float32)
    centred = x.astype(np.float64) - x.astype(np.float64).mean(-1, keepdims=True)
    want = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
    y = po.layer_norm(x, jnp.ones(width), implementation=implementation)
    np.testing.assert_allclose(y, want, atol=1e-5, rtol=1e-5)


def test_squares_that_overflow_f16(implementation):
    x = jnp.full((2, 64), 60000, jnp.float16)
    np.testing.assert_array_equal(po.rms_norm(x, jnp.ones(64), implementation=implementation), 1)


def test_eps_and_the_weight_offset(implementation):
    y = po.rms_norm(
        jnp.ones(4), jnp.arange(4.0), eps=3, weight_offset=1, implementation=implementation
    )
    np.testing.assert_allclose(y, [0.5, 1, 1.5, 2], rtol=1e-6)


def test_a_nan_row_leaves_its_neighbours_alone(implementation):
    x = np.ones((8, 128), np.float32)
    x[3] = np.nan
    y = po.rms_norm(x, jnp.ones(128), eps=0, implementation=implementation)
    np.testing.assert_allclose(y, x, rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 576, 4096])
def test_a_row_has_the_same_bits_in_any_batch(width):
    x, weight = random(4099, width), random(width)
    whole, part = (po.rms_norm(rows, weight, implementation="pallas") for rows in (x, x[:1]))
    assert_same_bits(part, whole[:1])


@pytest.mark.parametrize("width", [200, 2880])
def test_layer_norm_as_it_runs_on_large_arrays(width, kernel, monkeypatch):
    monkeypatch.setattr(kernels, "is_small", lambda x: False)
    arrays = random(11, width), random(width, seed=1), random(width, seed=2)
    options = {"num_rows": 7, "out": random(11, width, seed=3)}
    assert_agree(
        *(po.layer_norm(*arrays, **options, implementation=name) for name in (kernel, "xla"))
    )


def test_layer_norm_sees_a_sum_before_it_is_rounded(implementation):
    x, residual = jnp.array([1, 3], jnp.bfloat16), jnp.full(2, 1024, jnp.bfloat16)
    y, total = po.add_layer_norm(x, residual, jnp.ones(2), implementation=implementation)
    np.testing.assert_array_equal(np.float32([y, total]), [[-1, 1], [1024, 1024]])
