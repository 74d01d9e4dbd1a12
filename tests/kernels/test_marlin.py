"""Marlin's layout: vLLM's vectors, and the formula for every field."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import assert_same_bits, golden

KERNEL = "cuda"
VECTORS = ["b4_grouped", "b4_actorder", "b4_channel", "b8_grouped", "b8_actorder"]


def words(fields, bits):
    """Packs the last axis, lowest field first."""
    shifts = bits * np.arange(32 // bits, dtype=np.uint32)
    return (np.uint32(fields) << shifts).sum(-1, dtype=np.uint32)


def by_the_formula(codes, bits):
    rows, columns = codes.shape
    tiles = codes.reshape(rows // 16, 16, columns // 64, 64)
    fields = np.zeros((rows // 16, columns // 64, 32, 4, 8), int)
    for t, j, e in itertools.product(range(32), range(4), range(8)):
        odd, right = (e // 4, e // 2 % 2) if bits == 4 else (e % 4 // 2, e // 4)
        row, column = 2 * (t % 4) + 8 * (e % 2) + odd, 16 * j + t // 4 + 8 * right
        fields[:, :, t, j, e] = tiles[:, row, :, column]
    return words(fields.reshape(rows // 16, -1, 32 // bits), bits).view(np.int32)


@pytest.mark.parametrize("name", VECTORS)
def test_gptq_vectors(name, implementation):
    g = golden("marlin", name)
    got = po.gptq_marlin_repack(
        g["qweight"], g["perm"], bits=g["bits"].item(), implementation=implementation
    )
    assert_same_bits(got, g["marlin_qweight"])


def test_awq_vector(implementation):
    g = golden("awq")
    got = po.awq_marlin_repack(g["qweight"], implementation=implementation)
    assert_same_bits(got, g["marlin_qweight"])


@pytest.mark.reference
@pytest.mark.parametrize("name", VECTORS)
def test_scale_vectors(name):
    g = golden("marlin", name)
    assert_same_bits(po.marlin_permute_scales(g["scales"]), g["marlin_scales"])
    [decision] = po.explain(po.marlin_permute_scales, g["scales"], platform="cuda")
    assert not decision.is_fallback


@pytest.mark.parametrize(("rows", "columns"), [(16, 64), (256, 64), (48, 4160)])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_perm", [False, True])
def test_gptq_follows_the_formula(rows, columns, bits, has_perm, implementation):
    rng = np.random.default_rng(0)
    codes, perm = rng.integers(2**bits, size=(rows, columns)), rng.permutation(rows)
    unsigned = words(codes.T.reshape(columns, -1, 32 // bits), bits).T
    got = po.gptq_marlin_repack(
        unsigned, perm if has_perm else None, bits=bits, implementation=implementation
    )
    assert_same_bits(got, by_the_formula(codes[perm] if has_perm else codes, bits))


@pytest.mark.parametrize(("rows", "columns"), [(16, 64), (48, 4160)])
def test_awq_follows_the_formula(rows, columns, implementation):
    codes = np.random.default_rng(0).integers(16, size=(rows, columns))
    qweight = words(codes.reshape(rows, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]], 4)
    got = po.awq_marlin_repack(qweight, implementation=implementation)
    assert_same_bits(got, by_the_formula(codes, 4))


def test_a_stack_shares_a_perm_whose_strays_are_clamped(implementation):
    stack = jnp.arange(2 * 2 * 64, dtype=jnp.int32).reshape(2, 2, 64) * 0x01234567
    perm = np.array([-1, 16, 2**31 - 1, -(2**31), *range(12)])
    got = po.gptq_marlin_repack(stack, perm, bits=4, implementation=implementation)
    want = [po.gptq_marlin_repack(x, perm.clip(0, 15), bits=4, implementation="xla") for x in stack]
    assert_same_bits(got, jnp.stack(want))
