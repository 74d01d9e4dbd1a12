"""Ternary and hybrid attention, against a plain softmax in f64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pallas_ops as po
from pallas_ops.check.case import BF16, F16, Case
from pallas_ops.check.compare import error_of_averages
from pallas_ops.ternary import cases
from tests.support import assert_agree, golden, random

IS_SLOW_TO_INTERPRET = True

Policy = po.HybridPolicy


def plain(q, k, v, is_seen=True):
    q, k, v = np.float64(q), *(np.float64(x).repeat(q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    odds = np.exp(np.einsum("...qhd,...khd->...hqk", q, k) / np.sqrt(q.shape[-1])) * is_seen
    weights = odds / np.maximum(odds.sum(-1, keepdims=True), 1e-300)
    return np.einsum("...hqk,...khd->...qhd", weights, v)


def inputs(batch, queries, keys, dim=64, dtype=F16, key_heads=2):
    shapes = (batch, queries, 4, dim), *[(batch, keys, key_heads, dim)] * 2
    q, k, v = (random(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes))
    return q, po.quantize_ternary(k, calibration="percentile", param=40, implementation="xla"), k, v


def trits(q):
    return np.sign(q) * (np.abs(q) > 0.5)


def assert_close(got, want):
    assert error_of_averages(got, want.astype(got.dtype)) <= 1


@pytest.mark.parametrize("causal", [False, True])
def test_golden_attention(causal, implementation):
    g = golden("ternary", "attention")
    keys = po.TernaryArray(
        *(g[name].swapaxes(0, 1) for name in ("plus", "minus", "key_scales")), 64
    )
    q, v = (np.float32(g[name]).swapaxes(1, 2) for name in "qv")
    got = po.ternary_attention(q, keys, v, causal=causal, implementation=implementation)
    assert_agree(got.swapaxes(1, 2), g["out_causal" if causal else "out"])


def test_the_worked_example(implementation):
    e = np.eye(32, dtype=np.float32)[:, None]
    keys = po.quantize_ternary(e[:3] * np.float32([1, 1, 0])[:, None, None])
    got = po.ternary_attention(e[:1], keys, e[:3], scale=1, implementation=implementation)
    assert_allclose(got[0, 0, :4], [0.5761, 0.2119, 0.2119, 0], atol=5e-5)


@pytest.mark.parametrize(("queries", "float_queries"), [(2, False), (2, True), (3, False)])
def test_a_cache_with_anything_past_its_lengths(queries, float_queries, implementation):
    q, keys, _, v = inputs(5, queries, 140, dim=40, key_heads=1 + float_queries)
    lengths, offset = (
        np.array([0, 1, 65, 2**31 - 1, 70]),
        np.array([0, -1, 63, 2**31 - 1, -(2**31)]),
    )
    is_real = np.arange(140) < lengths[:, None]
    is_seen = is_real[:, None] & (
        np.arange(140) <= np.arange(queries)[:, None] + offset[:, None, None]
    )
    want = plain(q if float_queries else trits(q), keys.dequantize(), v, is_seen[:, None])
    v[~is_real] = np.nan
    keys = po.TernaryArray(keys.plus, keys.minus, keys.scales.at[~is_real].set(np.nan), 40)
    options = {"offset": offset, "lengths": lengths, "float_queries": float_queries}
    got = po.ternary_attention(q, keys, v, causal=True, **options, implementation=implementation)
    assert_close(got, want)
    assert_array_equal(got[::4], 0)


@pytest.mark.parametrize("queries", [1, 5])
def test_a_long_sequence_in_parts(queries, implementation):
    q, keys, _, v = inputs(1, queries, 400, dim=8, dtype=BF16)
    got = po.ternary_attention(q, keys, v, lengths=130, implementation=implementation)
    assert_close(got, plain(trits(q), keys.dequantize(), v, np.arange(400) < 130))


def test_large_scores_are_finite(implementation):
    q, keys, _, v = inputs(1, 1, 9)
    options = {"scale": 10, "float_queries": True, "implementation": implementation}
    best = keys.dequantize().sum(-1).argmax(1)[0]
    got = po.ternary_attention(np.full_like(q, 100), keys, v, **options)
    assert_close(got[0, 0], v[0, best, [0, 1]].repeat(2, 0))


def test_no_keys(implementation):
    q, keys, _, v = inputs(1, 2, 0)
    assert_array_equal(po.ternary_attention(q, keys, v, implementation=implementation), 0 * q)
    assert po.ternary_scores(q, keys, implementation=implementation).shape == (1, 4, 2, 0)


@pytest.mark.reference
def test_gradients_are_those_of_attention_to_the_dequantised_keys():
    q, _, k, v = inputs(2, 5, 5, dim=8, dtype=np.float32)

    def gradients(attend):
        def loss(q, k, v):
            return jnp.sin(attend(q, po.quantize_ternary(k), v)).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(q, k, v)

    got = gradients(lambda *arrays: po.ternary_attention(*arrays, float_queries=True))
    want = gradients(lambda q, keys, v: jax.nn.dot_product_attention(q, keys.dequantize(), v))
    assert_agree(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "dtype"),
    [(32, 1, 4096, BF16), (1, 1, 65536, BF16), (2, 4001, 4001, BF16), (1, 200, 9000, np.float32)],
)
@pytest.mark.parametrize("float_queries", [False, True])
def test_real_sizes(batch, queries, keys, dtype, float_queries):
    options = {"causal": True, "offset": keys - queries, "float_queries": float_queries}
    case = Case(
        cases.ternary_attention,
        "",
        lambda n: cases.attended(n, queries, keys, (32, 8), 128, dtype, **options),
        rounds_weights=dtype == BF16,
    )
    arrays, kernel = jax.device_put(case.draw(batch)), jax.jit(case.function("pallas"))
    got = kernel(arrays)
    long_sums = 1 if dtype == BF16 else 3
    assert case.error(got, jax.jit(case.function("xla"))(arrays)) <= long_sums
    assert all(jnp.array_equal(kernel(arrays), got) for _ in range(10))


@pytest.mark.gpu
def test_a_prefill_of_65536_tokens():
    q, keys, _, v = inputs(1, 65536, 65536, dim=128)
    got = po.ternary_attention(q, keys, v, causal=True, implementation="pallas")
    want = po.ternary_attention(
        q[:, -99:], keys, v, causal=True, offset=65437, implementation="xla"
    )
    assert_close(got[:, -99:], want)


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(9, 9, False), (3, 70, False), (3, 70, True), (9, 4, True)]
)
def test_the_full_precision_side(queries, keys, causal, implementation):
    q, ternary, k, v = inputs(1, queries, keys, dim=36)
    options = {"policy": Policy.force_full_precision(), "implementation": implementation}
    got, decision = po.hybrid_attention(q, ternary, k, v, causal=causal, **options)
    assert_close(got, plain(q, k, v, np.tri(queries, keys) if causal else True))
    assert decision.reason.startswith("full precision, forced")


def test_both_sides_from_one_program(implementation):
    q, dense, k, v = inputs(1, 5, 5)
    sparse = po.quantize_ternary(k, implementation="xla")
    attend = jax.jit(lambda keys: po.hybrid_attention(q, keys, k, v, implementation=implementation))
    (full, refused), (ternary, accepted) = attend(dense), attend(sparse)
    assert_close(full, plain(q, k, v))
    assert_close(ternary, plain(trits(q), sparse.dequantize(), v))
    assert (refused.mode, accepted.mode) == ("full_precision", "ternary")
    assert refused.reason == "full precision: 5 keys are 40.6% sparse, and ternary needs 80.0%"
    assert attend._cache_size() == 1


@pytest.mark.reference
@pytest.mark.parametrize(
    ("policy", "percent", "length", "mode"),
    [
        (Policy.balanced(), 80, 16, "ternary"),
        (Policy.balanced(), 79, 1023, "full_precision"),
        (Policy.balanced(), 50, 1024, "ternary"),
        (Policy.balanced(), 49, 1024, "full_precision"),
        (Policy.speed(), 70, 16, "ternary"),
        (Policy.speed(), 50, 512, "ternary"),
        (Policy.accuracy(), 90, 16, "ternary"),
        (Policy.accuracy(), 89, 2047, "full_precision"),
        (Policy.force_ternary(), 0, 16, "ternary"),
    ],
)
def test_decisions_at_their_thresholds(policy, percent, length, mode):
    k = jnp.broadcast_to(jnp.float32(np.arange(100) >= percent), (length, 1, 100))
    attend = jax.jit(
        lambda k: po.hybrid_attention(k[:1], po.quantize_ternary(k), k, k, policy=policy)[1]
    )
    decision = attend(k)
    assert (decision.mode, decision.length) == (mode, length)
    assert decision.sparsity == pytest.approx(percent / 100, abs=1e-6)
    assert ("forced" in decision.reason) == (policy.mode != "auto")
