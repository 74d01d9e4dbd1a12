"""Sizes past what 32-bit offsets and CUDA's grid axes hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import assert_agree, random

pytestmark = pytest.mark.gpu


def zeros_then_ones(*shape):
    return jax.jit(lambda: jnp.zeros(shape, jnp.bfloat16).at[-1].set(1))()


def test_norm_offsets_past_2_to_the_31():
    y = po.rms_norm(zeros_then_ones(2**22 + 1, 512), jnp.ones(512), implementation="pallas")
    np.testing.assert_array_equal(np.float32(y[-2:]), [[0] * 512, [1] * 512])


@pytest.mark.parametrize("transpose", [False, True])
def test_fp8_offsets_past_2_to_the_31(transpose):
    options = {"transpose_scales": transpose, "implementation": "pallas"}
    q, scales = po.silu_and_mul_fp8(zeros_then_ones(61682, 34816), **options)
    y = po.dequantize_fp8(q, scales, jnp.float16, **options)
    np.testing.assert_allclose(y[-1], 0.731, rtol=1e-3)
    np.testing.assert_array_equal(y[-2], 0)


def test_cache_offsets_past_2_to_the_31():
    slots, k = 2**21 + 2, jnp.ones((1, 8, 128), jnp.bfloat16)

    @jax.jit
    def last_slots():
        cache, table = jnp.zeros((slots, 8, 128), jnp.float8_e4m3fn), po.rope_cache(1, 128)
        results = po.apply_rope_and_cache(
            k, k, k, 0, table, cache, cache, [slots - 1], implementation="pallas"
        )
        return [cache[-2:].astype(jnp.float32).mean((1, 2)) for cache in results[2:]]

    np.testing.assert_array_equal(last_slots(), [[0, 1], [0, 1]])


def test_a_mapped_axis_past_65535():
    x, weight = random(4, 65536, 64), random(64)
    nested = jax.vmap(jax.vmap(lambda row: po.rms_norm(row, weight, implementation="pallas")))
    assert_agree(nested(x), po.rms_norm(x, weight, implementation="xla"))


def test_the_widest_norm():
    x, weight = random(3, 32768), random(32768)
    assert_agree(
        *(po.layer_norm(x, weight, weight, implementation=name) for name in ("pallas", "xla"))
    )


def test_sampling_offsets_past_2_to_the_31():
    rows, size = 2**11 + 1, 2**20

    @jax.jit
    def last_rows():
        logits = jnp.zeros((rows, size), jnp.bfloat16).at[:, 3].set(1).at[-1, -1].set(2)
        probs = po.sampling_probs(logits, top_k=1, implementation="cuda")[:, None]
        ids, uniform = jnp.zeros((rows, 1), jnp.int32), jnp.zeros((rows, 1))
        verified = po.verify_chain_sampling(
            ids, probs, uniform, uniform[:, 0], implementation="cuda"
        )
        return verified.tokens[-2:, 0]

    np.testing.assert_array_equal(last_rows(), [3, size - 1])


def test_nvfp4_offsets_past_2_to_the_31():
    with po.implementation("pallas"):
        y = po.dequantize_nvfp4(po.quantize_nvfp4(zeros_then_ones(2**19 + 1, 8192), 6), "bfloat16")
    np.testing.assert_array_equal(np.float32(y[-2:]), [[0] * 8192, [1] * 8192])


@pytest.mark.parametrize("perm", [None, np.arange(64)], ids=["plain", "act-order"])
def test_repack_offsets_past_2_to_the_31(perm):
    stack = jax.jit(lambda: jnp.zeros((2**15 + 1, 8, 8192), jnp.int32).at[-1].set(-1))()
    repacked = po.gptq_marlin_repack(stack, perm, bits=4, implementation="cuda")[-2:]
    assert [np.unique(x).tolist() for x in repacked] == [[0], [-1]]


def test_expert_offsets_past_2_to_the_31():
    tokens, width = 2**17 + 1, 2048
    gate_up, down = zeros_then_ones(2, 16, width) / width, zeros_then_ones(2, width, 8) / 8
    slots = jnp.full((tokens, 8), 0.125), jnp.ones((tokens, 8), int)
    y = po.fused_moe(zeros_then_ones(tokens, width), *slots, gate_up, down, implementation="pallas")
    np.testing.assert_allclose(np.float32(y[-2:]), [[0] * width, [0.731] * width], rtol=4e-3)


def test_matrices_past_2_to_the_31_elements():
    x, weights = jnp.ones((3, 4096), jnp.bfloat16), zeros_then_ones(129, 4096, 4096)
    y = po.grouped_matmul(x, weights, [1] + [0] * 127 + [2], implementation="pallas")
    np.testing.assert_array_equal(np.float32(y[:, ::4095]), [[0, 0], [4096] * 2, [4096] * 2])
