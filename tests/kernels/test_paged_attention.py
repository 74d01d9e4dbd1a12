"""`paged_attention` on what `apply_rope_and_cache` wrote, and on hard inputs."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import pallas_ops as po
from pallas_ops.attention.cases import latent, paged, ragged
from pallas_ops.check.case import BF16, E4M3, F32, Case
from pallas_ops.check.command import kernel_error
from pallas_ops.check.compare import error_of_averages
from pallas_ops.references import paged as references
from tests.support import assert_same_bits, random

KERNEL, IS_SLOW_TO_INTERPRET = "pallas and sm80", True


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("queries", [3, 5], ids=["mma.sync", "wgmma"])
def test_equals_packed_attention_on_the_same_tokens(queries, window, implementation):
    """The longer sequence is split between blocks, and all that is not written is NaN."""
    lengths, table = np.array([301, 5]), np.random.default_rng(0).permutation(40).reshape(2, 20)
    table[1, 1:] = -1
    sequence, position = np.repeat([0, 1], lengths), np.r_[:301, :5]
    slots = table[sequence, position // 16] * 16 + position % 16
    q, k, v = (random(306, heads, 64, dtype=BF16, seed=i) for i, heads in enumerate((4, 2, 2)))
    empty = np.full((40, 16, 2, 64), np.nan, BF16)
    q, k, *caches = po.apply_rope_and_cache(
        q, k, v, position, po.rope_cache(512, 64), empty, empty, slots
    )
    last = np.cumsum(lengths)[:, None] + np.arange(-queries, 0)
    got = po.paged_attention(
        q[last], *caches, table, lengths, window=window, implementation=implementation
    )
    want = po.varlen_attention(
        q, k, v, [0, 301, 306], causal=True, window=window, implementation="xla"
    )
    assert error_of_averages(got, want[last]) <= 1


@pytest.mark.parametrize("heads", [1, 5], ids=["mma.sync", "wgmma"])
def test_worked_examples(heads, implementation):
    """No keys, one with a very negative score, and a length and pages out of range."""
    values = np.full((2, 16, 1, 128), np.nan)
    values[0, 0], values[1] = 1, 3
    q, k = np.full((4, 2, heads, 128), 64, BF16), np.full(values.shape, -64, BF16)
    table, lengths = [[0, 0], [0, 9], [9, 2**31 - 1], [0, 0]], [0, 1, 2**31 - 1, -(2**31)]
    got = po.paged_attention(
        q, k, values.astype(BF16), table, lengths, implementation=implementation
    )
    np.testing.assert_allclose(np.float32(got[..., 0, 0]), [[0, 0], [0, 1], [3, 3], [0, 0]], 2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (1, {"pages": 2048}),
        (16, {"pages": 66}),
        (40, {"pages": 600, "stored": E4M3}),
        (40, {"pages": 200, "queries": 8}),
        (3, {"pages": 160, "page_size": 128, "window": 4095, "queries": 20}),
    ],
    ids=str,
)
def test_real_sizes(batch, options):
    case = Case(
        po.paged_attention, "", lambda n: paged(n, (32, 8), 128, **options), rounds_weights=True
    )
    assert kernel_error(case, "pallas", batch) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (po.paged_attention, paged(33, (64, 4), 128, pages=900)),
        (po.paged_attention, ragged(3000, (32, 8), 128, sequences=40, pages=300)),
        (po.paged_attention, ragged(700, (16, 2), 64, stored=E4M3, pages=600)),
        (po.paged_attention, ragged(300, (8, 4), 256, pages=600, return_lse=True)),
        (po.mla_attention, latent(20, 128, page_size=64, pages=90, return_lse=True)),
    ],
    ids=["16 rows", "ragged", "ragged FP8", "ragged 256", "MLA"],
)
def test_uneven_batches_match_and_give_the_same_bits_every_time(op, arguments):
    case = Case(op, "", lambda n: arguments, rounds_weights=True)
    inputs, run = jax.device_put(case.draw(1)), jax.jit(case.function("pallas"))
    first = run(inputs)
    assert case.error(first, jax.jit(case.function("xla"))(inputs)) <= 1
    for _ in range(20):
        assert_same_bits(run(inputs), first)


def test_derivatives_match_finite_differences():
    arguments = [jnp.asarray(random(2, 2, 1, 8, seed=i)) for i in range(3)]
    check_grads(
        lambda *arrays: po.paged_attention(*arrays, [[1, 0], [0, 0]], [3, 0]),
        arguments,
        order=1,
        eps=4e-3,
        atol=2e-3,
        rtol=2e-3,
    )


def oracle(q, k, v, position, window=None, softcap=None, sinks=None):
    """One query's output and log-sum-exp in NumPy, given its sequence's keys and values."""
    first = 0 if window is None else max(position - window, 0)
    k, v = (np.repeat(np.float64(x[first : position + 1]), len(q) // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("hd,khd->hk", np.float64(q), k) / np.sqrt(q.shape[-1])
    scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
    lse = np.logaddexp.reduce(
        np.c_[scores, np.full(len(q), -np.inf) if sinks is None else sinks], 1
    )
    return np.einsum("hk,khd->hd", np.exp(scores - lse[:, None]), v), lse


@pytest.mark.parametrize("heads", [2, 10], ids=["mma.sync", "wgmma"])
def test_every_option_at_once_over_several_splits(heads, implementation):
    """Tokens before the window and past the length are NaN, and share pages with live ones."""
    lengths, sinks = [1130, 0, 3], np.linspace(-2, 9, heads, dtype=np.float32)
    k, v = (random(3, 1200, 1, 64, dtype=E4M3, seed=i) for i in range(2))
    for x in k, v:
        x[0, :129], x[0, 1130:], x[1], x[2, 3:] = (np.nan,) * 4
    q, options = (
        random(3, 1, heads, 64, dtype=BF16),
        {"window": 1000, "softcap": 4.0, "sinks": sinks},
    )
    caches, table = (x.reshape(36, 100, 1, 64) for x in (k, v)), np.arange(36).reshape(3, 12)
    scales = {"k_scale": 1.7, "v_scale": 0.3, "return_lse": True}
    out, lse = po.paged_attention(
        q, *caches, table, lengths, **options, **scales, implementation=implementation
    )
    k, v = np.float32(k) * 1.7, np.float32(v) * 0.3
    want = [oracle(q[i, 0], k[i], v[i], n - 1, **options) for i, n in enumerate(lengths)]
    assert error_of_averages(out[:, 0], np.array([x[0] for x in want]).astype(BF16)) <= 1
    np.testing.assert_allclose(lse[:, 0], [x[1] for x in want], 1e-3, 1e-3)


def test_chunks_beside_decoding_equal_one_prefill(implementation):
    """The second sequence shares the first's pages, the third is empty, and two rows are spare."""
    q, k, v = (random(400, heads, 80, dtype=BF16, seed=i) for i, heads in enumerate((6, 2, 2)))
    caches, table = (x.reshape(80, 5, 2, 80) for x in (k, v)), np.tile(np.arange(80), (4, 1))
    rows, sinks = np.r_[330:400, 99, :20, 0, 0], random(6)
    options = {"sinks": sinks, "return_lse": True}
    out, lse = po.paged_attention(
        q[rows],
        *caches,
        table,
        [400, 100, 7, 20],
        cu_seqlens=[0, 70, 71, 71, 91],
        implementation=implementation,
        **options,
    )
    want = po.varlen_attention(q, k, v, [0, 400], causal=True, implementation="xla", **options)
    assert error_of_averages(out[:91], want[0][rows[:91]]) <= 1
    np.testing.assert_allclose(lse[:91], want[1][rows[:91]], 1e-3, 1e-3)
    assert not out[91:].any()
    assert (lse[91:] == -np.inf).all()


def test_a_soft_cap_holds_huge_scores_and_unmasks_nothing(implementation):
    k = np.array([900, -900, 900], BF16)[None, :, None, None] * np.ones(64, BF16)
    v = np.array([1, 2, 4], BF16)[None, :, None, None] * np.ones(64, BF16)
    q = np.full((1, 3, 1, 64), 50, BF16)
    got = po.paged_attention(q, k, v, [[0]], [3], softcap=0.5, implementation=implementation)
    want = [1, (np.e + 2) / (np.e + 1), (5 * np.e + 2) / (2 * np.e + 1)]
    np.testing.assert_allclose(np.float32(got[0, :, 0, 0]), want, 2**-7)


@pytest.mark.parametrize("heads", [1, 4], ids=["mma.sync", "wgmma"])
@pytest.mark.parametrize("window", [None, 1, 5])
def test_each_node_of_a_tree_equals_its_path_as_a_chain(heads, window, implementation):
    paths, old = [[0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4], [0, 2, 3, 5], [0, 6]], 125
    q = random(1, 7, heads, 64, dtype=BF16)
    k, v = (random(old + 7, 1, 1, 64, dtype=BF16, seed=i) for i in (1, 2))
    if window:
        v[: old - window] = np.nan
    mask, table = np.array([[np.isin(range(7), path) for path in paths]]), [np.arange(old + 7)]
    got = po.paged_attention(
        q, k, v, table, [old + 7], tree_mask=mask, window=window, implementation=implementation
    )
    chains = [np.r_[:old, old + np.array(path)] for path in paths]
    want = [
        oracle(x, k[c, 0], v[c, 0], len(c) - 1, window)[0]
        for x, c in zip(q[0], chains, strict=True)
    ]
    assert error_of_averages(got[0], np.array(want).astype(BF16)) <= 1


def test_a_node_that_sees_no_node_keeps_to_its_window():
    zeros, v = np.zeros((1, 8, 1, 8), F32), np.eye(8, dtype=F32).reshape(1, 8, 1, 8)
    nothing = np.zeros((1, 1, 1), bool)
    got = po.paged_attention(zeros[:, :1], zeros, v, [[0]], [8], tree_mask=nothing, window=2)
    np.testing.assert_array_equal(got[0, 0, 0], [0, 0, 0, 0, 0, 0.5, 0.5, 0])


def test_scanned_layers_equal_a_cache_for_each():
    x, table, slots = random(3, 2, 2, 8), np.array([[1, 0], [9, -1]]), np.array([1, -1])
    caches, angles = (
        (random(3, 3, 4, 2, 8, seed=1), random(3, 3, 4, 2, 8, seed=2)),
        po.rope_cache(9, 8),
    )

    def attend(caches, x, **layer):
        q, _, *caches = po.apply_rope_and_cache(x, x, x, [5, 2], angles, *caches, slots, **layer)
        return tuple(caches), po.paged_attention(q[:, None], *caches, table, [6, 7], **layer)

    got = jax.lax.scan(lambda c, i: attend(c, jnp.asarray(x)[i], layer=i), caches, jnp.arange(3))
    chex.assert_trees_all_close(got, jax.vmap(attend)(caches, x), atol=1e-6)


def test_the_reference_needs_little_memory_whatever_the_table_could_hold():
    q, cache = (
        jax.ShapeDtypeStruct((256, 4, 32, 128), F32),
        jax.ShapeDtypeStruct((9999, 16, 8, 128), F32),
    )
    table, lengths = (
        jax.ShapeDtypeStruct((256, 2048), "int32"),
        jax.ShapeDtypeStruct((256,), "int32"),
    )
    lowered = jax.jit(partial(po.paged_attention, implementation="xla")).lower(
        q, cache, cache, table, lengths
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**28


def test_the_reference_takes_only_the_steps_that_the_lengths_need(monkeypatch):
    steps, step = [], references._step

    def counted(*arguments):
        jax.debug.callback(lambda: steps.append(1))
        return step(*arguments)

    monkeypatch.setattr(references, "_step", counted)
    cache, table = jnp.ones((4, 16, 1, 8)), jnp.zeros((16, 8192), "int32")
    arrays = jnp.ones((16, 1, 1, 8)), cache, cache, table, jnp.array([600, 20] * 8)
    jax.block_until_ready(references.paged_attention(*arrays, scale=1, window=None))
    jax.effects_barrier()
    assert len(steps) == 3 + 1
