"""NVFP4 bit for bit: FlashInfer's vectors, ties, and the ends of the range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, E4M3, F16, F32, Case
from pallas_ops.check.command import kernel_error
from pallas_ops.quant import cases
from pallas_ops.references.nvfp4 import divide
from tests.support import assert_same_bits, golden, random

each_vector = pytest.mark.parametrize("name", ["aligned", "ragged", "edges"])


def codes_of(array):
    return np.stack([array.packed & 15, array.packed >> 4], -1).reshape(array.shape)


@each_vector
@pytest.mark.parametrize("swizzle", [False, True])
def test_vectors(name, swizzle, implementation):
    g = golden("nvfp4", name)
    array = po.quantize_nvfp4(
        g["x"], g["global_scale"], swizzle=swizzle, implementation=implementation
    )
    scales = g["scales_swizzled" if swizzle else "scales"]
    assert_same_bits(array, (g["packed"], scales, g["global_scale"]))
    stored = po.NVFP4Array(
        g["packed"], scales.view(np.uint8), g["global_scale"][None], is_swizzled=swizzle
    )
    assert_same_bits(po.dequantize_nvfp4(stored, F32, implementation=implementation), g["dequant"])


@pytest.mark.reference
@each_vector
@pytest.mark.parametrize("dtype", [E4M3, np.uint8])
def test_swizzle_vectors(name, dtype):
    linear, swizzled = (
        golden("nvfp4", name)[key].view(dtype) for key in ("scales", "scales_swizzled")
    )
    assert_same_bits(po.swizzle_scales(linear), swizzled)
    assert_same_bits(po.swizzle_scales(np.stack([linear] * 2)), np.stack([swizzled] * 2))
    for form in swizzled, swizzled.ravel():
        assert_same_bits(po.unswizzle_scales(form, *linear.shape), linear)


@pytest.mark.reference
def test_swizzle_pads_with_zeros():
    array = po.quantize_nvfp4(jnp.ones((1, 16)), swizzle=True)
    assert np.float32(array.scales).ravel().tolist() == [448] + [0] * 511


def test_ties_go_to_the_even_code_and_signs_survive(implementation):
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    rows = [np.nextafter(ties, 0), ties, np.nextafter(ties, 9)]
    x = np.float32([[*row, 6, *-row, -0.0] for row in rows])
    got = codes_of(po.quantize_nvfp4(x, 1, implementation=implementation))
    want = np.array([range(7), [0, 2, 2, 4, 4, 6, 6], range(1, 8)])
    np.testing.assert_array_equal(got, [[*row, 7, *row + 8, 8] for row in want])


def test_a_global_scale_too_large_saturates(implementation):
    x = np.float32([[1e3, -np.inf, 3e38, 0] * 4])
    array = po.quantize_nvfp4(x, 1e3, implementation=implementation)
    assert np.float32(array.scales).item() == 448
    assert codes_of(array).tolist() == [[7, 15, 7, 0] * 4]


def test_a_nan_spoils_only_its_block(implementation):
    x = np.ones((2, 16), np.float32)
    x[0, 3] = np.nan
    with po.implementation(implementation):
        y = po.dequantize_nvfp4(po.quantize_nvfp4(x, 6), F32)
    np.testing.assert_array_equal(y, [[np.nan] * 16, [1] * 16])


@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
def test_the_default_scale_fits_the_largest_value(size, implementation):
    x = random(3, 32) * np.float32(size)
    with po.implementation(implementation):
        array = po.quantize_nvfp4(x)
        y = po.dequantize_nvfp4(array, F32)
    assert array.global_scale == (np.float32(448 * 6) / np.abs(x).max() if size else 1)
    assert np.abs(y - x).max() <= np.abs(x).max() / 6


@pytest.mark.reference
def test_shards_share_the_default_scale():
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    x = random(8, 32) * np.arange(8, dtype=np.float32)[:, None]
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    assert_same_bits(jax.jit(po.quantize_nvfp4)(sharded), po.quantize_nvfp4(x))


def test_vmap_gives_each_matrix_its_own_scale(implementation):
    x = random(2, 3, 32) * np.float32([1, 100])[:, None, None]

    def round_trip(x):
        return po.dequantize_nvfp4(po.quantize_nvfp4(x, swizzle=True), F32)

    want = np.stack([round_trip(matrix) for matrix in x])
    with po.implementation(implementation):
        assert_same_bits(jax.vmap(round_trip)(x), want)


@pytest.mark.reference
def test_the_derivative_by_the_global_scale():
    array = po.quantize_nvfp4(random(2, 16), 100)

    def total(scale):
        return po.dequantize_nvfp4(po.NVFP4Array(array.packed, array.scales, scale), F32).sum()

    np.testing.assert_allclose(jax.grad(total)(100.0), -total(100.0) / 100, rtol=1e-5)


@pytest.mark.parametrize("place", [pytest.param("gpu", marks=pytest.mark.gpu), "cpu"])
def test_divide_is_correctly_rounded(place):
    a, b = np.exp(5 * random(2, 10000))
    assert_same_bits(jax.jit(divide)(a, b), a / b)
    assert_same_bits(jax.jit(divide)(a, b[0]), a / b[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_an_array_large_enough_to_be_prefetched(dtype):
    case = Case(cases.quantize_nvfp4, "", lambda n: cases.scaled(n, 8208, dtype))
    assert kernel_error(case, "pallas", 4099) == 0
