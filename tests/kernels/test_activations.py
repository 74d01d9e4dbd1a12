"""Hard inputs for the activations and for FP8."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import assert_same_bits, random

EXACT = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


@pytest.mark.parametrize("name", EXACT)
def test_accuracy_over_the_whole_range(name, implementation):
    extremes = np.geomspace(1e-30, 1e30, 256)
    x = np.concatenate([np.linspace(-12, 12, 3584), extremes, -extremes]).astype(np.float32)
    with po.implementation(implementation):
        up = jnp.ones_like(x)
        y = (
            po.silu_and_mul(x, up)
            if name == "silu"
            else po.gelu_and_mul(x, up, approximate=name == "tanh")
        )
    np.testing.assert_allclose(y, EXACT[name](x.astype(np.float64)), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("activation", ["identity", "gelu", "relu", "silu"])
def test_nan_and_infinity_pass_through(activation, implementation):
    x = jnp.array([np.nan, np.inf])
    np.testing.assert_array_equal(
        po.bias_act(x, activation=activation, implementation=implementation), x
    )


@pytest.mark.parametrize("width", [1, 12, 3420])
def test_odd_widths(width, implementation):
    y = po.silu_and_mul(jnp.ones((3, 2 * width)), implementation=implementation)
    np.testing.assert_allclose(y, np.full((3, width), 0.7310586), rtol=1e-6)


@pytest.mark.parametrize("op", [po.silu_and_mul_fp8, po.quantize_fp8])
def test_a_zero_block_has_zero_codes_and_a_finite_scale(op, implementation):
    q, scales = op(jnp.zeros((1, 256), jnp.bfloat16), implementation=implementation)
    assert not np.asarray(q).view(np.uint8).any()
    np.testing.assert_allclose(scales, 1e-10 / 448, rtol=1e-6)


@pytest.mark.parametrize("transpose", [False, True])
def test_fp8_round_trip_at_any_magnitude(transpose, implementation):
    x = random(8, 256) * np.geomspace(1e-8, 1e37, 8, dtype=np.float32)[:, None]
    options = {"transpose_scales": transpose, "implementation": implementation}
    q, scales = po.quantize_fp8(x, **options)
    np.testing.assert_array_equal(np.abs(np.float32(q)).reshape(16, 128).max(-1), 448)
    back = po.dequantize_fp8(q, scales, jnp.float32, **options)
    half_a_step = np.maximum(np.abs(x) / 16, np.abs(x).max(-1, keepdims=True) / 448 / 1024)
    assert (np.abs(back - x) <= half_a_step).all()


def test_expert_rows_past_the_count_are_zero_whatever_they_hold(implementation):
    x, counts = random(4, 8, 512, dtype=jnp.bfloat16), np.array([0, 3, 8, 5])
    is_real = (np.arange(8) < counts[:, None])[..., None]
    dense = po.silu_and_mul_fp8(x, implementation=implementation)
    poisoned = jnp.where(is_real, x, jnp.nan)
    got = po.silu_and_mul_fp8(poisoned, counts=counts, implementation=implementation)
    assert_same_bits(got, [jnp.where(is_real, y, jnp.zeros_like(y)) for y in dense])
