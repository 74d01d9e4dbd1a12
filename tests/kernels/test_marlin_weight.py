"""`MarlinWeight`: from checkpoints and from floats, and the tensors that it refuses."""

import hashlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.checkpoints import awq_tensors, gptq_tensors, random_layer
from tests.support import assert_same_bits, golden, random

KERNEL = "cuda"


@pytest.mark.parametrize("name", ["b4_sym", "b4_asym_actorder", "b8_asym"])
def test_gptq_matches_autogptq(name, implementation):
    g = golden("gptq", name)
    want, bits = g.pop("w"), int(g.pop("bits"))
    weight = po.MarlinWeight.from_gptq(**g, bits=bits, implementation=implementation)
    np.testing.assert_allclose(weight.dequantize(jnp.float32), want, rtol=1e-6)
    assert (weight.shape, weight.bits) == (want.shape, bits)
    assert (weight.zeros is None, weight.perm is None) == ("asym" not in name, "act" not in name)


def test_awq_matches_autoawq_and_is_stored_as_in_vllm(implementation):
    g = golden("awq")
    tensors = g["qweight"], g["scales"], g["qzeros"]
    weight = po.MarlinWeight.from_awq(*tensors, implementation=implementation)
    np.testing.assert_allclose(weight.dequantize(jnp.float32), g["w"], rtol=1e-6)
    for got, want in (weight.qweight, g["marlin_qweight"]), (weight.scales, g["marlin_scales"]):
        assert_same_bits(got.reshape(want.shape), want)


@pytest.mark.parametrize(
    ("rows", "columns", "bits", "group_size", "version", "shuffles"),
    [
        (576, 200, 4, 128, "gptq", True),
        (72, 8, 8, 32, "gptq_v2", False),
        (40, 64, 4, 40, "gptq", False),
        (512, 64, 8, 256, "gptq", True),
    ],
)
def test_gptq_of_any_shape_traced_or_not(rows, columns, bits, group_size, version, shuffles):
    layer = random_layer(rows, columns, bits, group_size, shuffles)
    tensors = gptq_tensors(layer, bits, version)
    load = partial(po.MarlinWeight.from_gptq, bits=bits, checkpoint_format=version)
    for weight in load(**tensors), jax.jit(load)(**tensors), jax.jit(lambda: load(**tensors))():
        np.testing.assert_array_equal(weight.dequantize(jnp.float32), layer.values())


def test_awq_off_the_tile():
    layer = random_layer(200, 24, 4, 64)
    weight = po.MarlinWeight.from_awq(**awq_tensors(layer))
    np.testing.assert_array_equal(weight.dequantize(jnp.float32), layer.values())


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, -1), (8, 128)])
def test_quantize_rounds_to_nearest(bits, group_size):
    w = random(300, 70)
    w[:, 3] = 0
    weight = po.MarlinWeight.quantize(w, bits=bits, group_size=group_size)
    starts = np.arange(0, 300, group_size if group_size > 0 else 300)
    largest = np.maximum.reduceat(np.abs(w), starts).repeat(np.diff([*starts, 300]), 0)
    error = np.abs(weight.dequantize(jnp.float32) - w)
    assert (error <= 1.004 * largest / (2**bits - 2)).all()


def test_quantize_keeps_a_nan_to_its_group():
    w = random(64, 64)
    w[40, 5] = np.nan
    is_nan = np.isnan(po.MarlinWeight.quantize(w, group_size=32).dequantize(jnp.float32))
    assert is_nan[32:, 5].all()
    assert is_nan.sum() == 32


@pytest.mark.parametrize(("bits", "words"), [(4, [0x7777776F]), (8, [0x07070707 - 8, 0x07070707])])
def test_a_zero_point_of_0_borrows_from_the_next_column_in_the_first_format(bits, words):
    nines = np.full((bits, 8), 9 * (2**32 - 1) // (2**bits - 1), np.uint32)
    weight = po.MarlinWeight.from_gptq(nines, np.ones((1, 8), "f2"), np.int32([words]), bits=bits)
    np.testing.assert_array_equal(weight.dequantize(jnp.float32), [[9, 1, 1, 1, 1, 1, 1, 1]] * 32)


def test_the_stored_format_is_fixed():
    """Users save these arrays. A change here needs a migration."""
    tensors = gptq_tensors(_formula_layer(), 4, "gptq_v2")
    weight = po.MarlinWeight.from_gptq(**tensors, bits=4, checkpoint_format="gptq_v2")
    assert (weight.group_size, weight.rows, weight.columns) == (32, 72, 72)
    arrays = weight.qweight, weight.scales, weight.zeros, weight.perm
    assert [x.shape for x in arrays] == [(6, 2, 128), (3, 2, 64), (3, 2, 64), (72,)]
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()
    assert digest[:16] == "f4023749aa3ab9e5"


def _formula_layer():
    k, n = np.ogrid[:72, :72]
    return random_layer(72, 72, 4, 32)._replace(
        codes=(k * k + 3 * n) % 16,
        zeros=(k[:3] + n) % 16,
        scales=np.float16((k[:3] + 1) * (n + 1) / 1024),
        groups=np.arange(72) * 5 % 72 // 32,
    )


GOOD = gptq_tensors(random_layer(256, 64, 4, 64), 4, "gptq_v2") | {"bits": 4}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "bits must be 4 or 8"),
        ({"bits": 8}, "g_idx must have K = 128 entries, as qweight does at these bits"),
        ({"bits": 8, "g_idx": None}, r"qzeros must have shape \(4, 16\), for scales .* 8 bits"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format must be one of"),
        ({"qweight": GOOD["qweight"][None]}, "qweight must be a matrix"),
        ({"scales": GOOD["scales"][:, :32]}, "scales must have N = 64 columns, as qweight does"),
        ({"scales": GOOD["scales"][:3]}, "scales must have a row for each group .* of qweight"),
        ({"scales": GOOD["scales"][:2]}, "g_idx must put 128 rows in each of the 2 groups"),
        ({"qzeros": GOOD["qzeros"][:2]}, r"qzeros must have shape \(4, 8\), for scales"),
        ({"g_idx": GOOD["g_idx"] + 1}, r"g_idx must put 64 rows .* that scales has, got .*4: 64"),
        ({"group_size": 32}, "scales must have 8 rows, for K = 256 and group_size=32"),
        ({"group_size": 48}, "group_size must be a power of two"),
    ],
)
def test_tensors_that_contradict_each_other(changes, message):
    with pytest.raises(ValueError, match=f"MarlinWeight.from_gptq: {message}"):
        po.MarlinWeight.from_gptq(**GOOD | changes)


def test_a_short_last_group_is_not_guessed():
    layer = random_layer(192, 64, 4, 128)
    with pytest.raises(ValueError, match=r"group_size must be given, .* groups of 96 and of 128"):
        po.MarlinWeight.from_awq(**awq_tensors(layer))
    weight = po.MarlinWeight.from_awq(**awq_tensors(layer), group_size=128)
    np.testing.assert_array_equal(weight.dequantize(jnp.float32), layer.values())


def test_a_traced_contradiction_gives_nan():
    load = jax.jit(lambda g_idx: po.MarlinWeight.from_gptq(**GOOD | {"g_idx": g_idx}))
    assert np.isnan(load(GOOD["g_idx"] // 2).dequantize(jnp.float32)).all()
