"""Verifying chains: other implementations' vectors, worked examples, and a plain loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import Case
from pallas_ops.sampling.cases import chains
from tests.kernels.filters import assert_drawn
from tests.support import assert_same_bits, golden

KERNEL = "cuda"
NAN = np.nan


@pytest.fixture
def verify(implementation):
    def call(candidates, *floats, draft_probs=None, **options):
        drafts = None if draft_probs is None else np.float32(draft_probs)
        return po.verify_chain_sampling(
            np.array(candidates),
            *map(np.float32, floats),
            draft_probs=drafts,
            **options,
            implementation=implementation,
        )

    return call


def test_greedy_vectors(implementation):
    g = golden("speculative", "greedy")
    got = po.verify_chain_greedy(
        g["candidates"], g["target_predict"], implementation=implementation
    )
    tokens = np.where(g["accept_index"] < 0, -1, g["predicts"])
    assert_same_bits(got, (tokens, g["accept_index"], g["accept_num"]))


@pytest.mark.parametrize("name", ["exact", "relaxed", "with_draft"])
def test_sampling_vectors(name, verify):
    g = golden("speculative", name)
    got = verify(
        *(g[name] for name in ("candidates", "target_probs", "uniform", "uniform_final")),
        **{name: g.get(name) for name in ("draft_probs", "threshold_single", "threshold_acc")},
    )
    want = g["predicts"], g["accept_index"], g["accept_num"], g.get("draft_probs_out")
    assert_same_bits(got, want)


def test_greedy_examples(implementation):
    got = po.verify_chain_greedy(
        np.array([[23958, 1266, 9400, 61749], [10, 20, 30, 40], [100, 200, 300, 400]]),
        np.array([[1266, 9400, 61749, 6620], [20, 999, 40, 997], [999, 300, 400, 996]]),
        fill=0,
        implementation=implementation,
    )
    assert got.tokens.tolist() == [[1266, 9400, 61749, 6620], [20, 999, 0, 0], [999, 0, 0, 0]]
    assert got.accept_index.tolist() == [[0, 1, 2, 3], [4, 5, 0, 0], [8, 0, 0, 0]]
    assert got.num_accepted.tolist() == [3, 1, 0]
    assert got.draft_probs is None


@pytest.mark.parametrize("length", [1, 2, 32, 33, 65])
def test_greedy_stops_at_every_position(length, implementation):
    candidates = np.tile(np.arange(length), (length, 1))
    target = candidates + 1 + np.eye(length, dtype=int)
    got = po.verify_chain_greedy(candidates, target, implementation=implementation)
    np.testing.assert_array_equal(got.num_accepted, np.arange(length))
    np.testing.assert_array_equal(got.tokens, np.where(np.tri(length), target, -1))


@pytest.mark.parametrize(("draft", "final"), [(None, 5), (0, 5), (-1, 1)])
def test_a_rejection_and_its_write_back(draft, final, verify):
    probs = np.zeros((4, 16))
    probs[0, 11], probs[1, 12], probs[1, 5] = 0.95, 0.1, 1
    drafts = None if draft is None else np.full((4, 16), draft, np.float32)
    got = verify(
        [10, 11, 12, 13], probs, [0.5, 0.9, 0.5, 0.5], 0.1, draft_probs=drafts, threshold_single=0.9
    )
    assert got.tokens.tolist() == [11, final, -1, -1]
    assert (got.accept_index.tolist(), got.num_accepted) == ([0, 1, -1, -1], 1)
    if drafts is not None:
        drafts[1, 12] = 0.1
    assert_same_bits(got.draft_probs, drafts)


def test_a_threshold_of_zero_accepts_everything(verify):
    got = verify([5, 6, 7, 8], np.eye(9)[5:], [0.01] * 4, 0.01, threshold_single=0)
    assert got.tokens.tolist() == [6, 7, 8, 8]


@pytest.mark.parametrize(
    ("first_row", "draft", "uniform", "final", "token"),
    [
        pytest.param([0, 1], 0, 0, 0, 1, id="an impossible draft"),
        pytest.param([NAN, 0.5, NAN, 0.5], 0, 0, 0.5, 3, id="NaN has no mass"),
        pytest.param([-1, 0, 2], 0, 0, 0, 2, id="nor has a negative"),
        pytest.param([0, 0, 0], 1, 0, 0.5, 0, id="no mass at all"),
        pytest.param([0, 0.5, 0], 1, 0.9, 0.5, 1, id="only the rejected token has mass"),
        pytest.param([1, 1, 0.25, 0], 2, 0.9, 1, 1, id="the draw passes every token"),
        pytest.param([1, 0.25, 1], 1, 0.9, 0.5, 2, id="a draw on a boundary"),
        pytest.param([1, 1], -1, 0, 0, 0, id="a padded draft"),
        pytest.param([1, 1], 2**31 - 1, 0, 0.9, 1, id="a draft past the vocabulary"),
    ],
)
def test_hard_rejections(first_row, draft, uniform, final, token, verify):
    got = verify([0, draft], [first_row, np.ones(len(first_row))], [uniform] * 2, final)
    assert got.tokens.tolist() == [token, -1]


@pytest.mark.parametrize("draft", [-1, 4])
def test_a_draft_out_of_range_is_rejected_and_writes_nothing(draft, verify):
    zeros = np.zeros((2, 4), np.float32)
    got = verify([0, draft], zeros + 1, [0, 0], 0, draft_probs=zeros, threshold_single=0)
    assert got.num_accepted == 0
    assert_same_bits(got.draft_probs, zeros)


@pytest.mark.parametrize("size", [3, 8193, 128256])
def test_no_residual_mass(size, verify):
    probs = np.zeros((2, size))
    probs[:, [1, -1]] = 0.5
    got = verify([0, 0], probs, [0.5, 0.5], 0.75, draft_probs=probs)
    assert got.tokens.tolist() == [size - 1, -1]


def check_against_a_loop(verify, batch, length, size):
    rng = np.random.default_rng(batch)
    target, draft = rng.random((2, batch, length, size), np.float32) ** 8
    candidates = rng.integers(size, size=(batch, length))
    uniform, final = rng.random((batch, length), np.float32), rng.random(batch, np.float32)
    got = jax.device_get(
        verify(candidates, target, uniform, final, draft_probs=draft, threshold_acc=2**-10)
    )
    for b, (chain, n) in enumerate(zip(candidates, got.num_accepted, strict=True)):
        passes = uniform[b, :-1] <= target[b, np.arange(length - 1), chain[1:]] * 2**10
        assert n == [*passes, False].index(False)
        weights = target[b, n]
        if n < length - 1:
            weights = np.maximum(weights - draft[b, n], 0) * (np.arange(size) != chain[n + 1])
            draft[b, n, chain[n + 1]] = target[b, n, chain[n + 1]]
        assert_drawn(got.tokens[b, n], weights if weights.any() else target[b, n], final[b])
        unused = [-1] * (length - 1 - n)
        assert np.delete(got.tokens[b], n).tolist() == [*chain[1 : n + 1], *unused]
        assert got.accept_index[b].tolist() == [*range(b * length, b * length + n + 1), *unused]
    assert_same_bits(got.draft_probs, draft)


@pytest.mark.parametrize("batch", [1, 2, 4, 8, 32, 64, 127])
@pytest.mark.parametrize(("length", "size"), [(1, 1), (5, 37), (3, 8193)])
def test_against_a_loop(batch, length, size, verify):
    check_against_a_loop(verify, batch, length, size)


@pytest.mark.parametrize(
    ("batch", "size"), [(1, 128256), (9, 128256), (40, 50257), (3, 262147), (2, 2**20), (70000, 5)]
)
def test_against_a_loop_at_real_sizes(batch, size, kernel):
    check_against_a_loop(partial(po.verify_chain_sampling, implementation=kernel), batch, 3, size)


def test_accept_index_counts_over_leading_axes_but_not_a_mapped_one(implementation):
    verify = partial(po.verify_chain_greedy, implementation=implementation)
    ids, index = jnp.zeros((2, 3, 4), jnp.int32), np.arange(24).reshape(2, 3, 4)
    np.testing.assert_array_equal(verify(ids, ids).accept_index, index)
    np.testing.assert_array_equal(jax.vmap(verify)(ids, ids).accept_index, index % 12)


def test_write_backs_to_slices_of_a_carried_buffer(implementation):
    case = Case(po.verify_chain_sampling, "", lambda n: chains(n, 3, 40, has_draft=True))
    inputs = case.draw(4)
    want = case.function("xla")(inputs).draft_probs

    def step(i, stack):
        result = case.function(implementation)(inputs | {"draft_probs": stack[i]})
        return stack.at[i].set(result.draft_probs)

    got = jax.lax.fori_loop(0, 8, step, jnp.stack([inputs["draft_probs"]] * 8))
    assert not np.array_equal(want, inputs["draft_probs"])
    assert_same_bits(got, np.stack([want] * 8))


def test_draft_probs_that_are_not_donated_stay_as_they_were(implementation):
    probs = jnp.full((2, 4), 0.25)
    drafts = jnp.zeros_like(probs)
    got = po.verify_chain_sampling(
        [0, 1], probs, [0.9, 0.9], 0.5, draft_probs=drafts, implementation=implementation
    )
    assert got.draft_probs[0, 1] == 0.25
    assert not drafts.any()
