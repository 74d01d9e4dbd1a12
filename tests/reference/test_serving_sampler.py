"""Penalties, log-probabilities, a key for each row, rejection sampling and trees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pallas_ops as po
from tests.kernels import filters
from tests.support import random

KERNEL = "cuda"


@pytest.fixture
def on_each_implementation(implementation):
    with po.implementation(implementation):
        yield


@pytest.mark.usefixtures("on_each_implementation")
def test_penalties():
    logits = np.float32([[4, -4, 4, -4, 4, -4]] * 2)
    prompt, output = [0, 0, 1, -1, 6], [[2, 3, 2, -1, 0], [-1] * 5]
    got = po.apply_penalties(logits, prompt, output, repetition=[2, 4], frequency=0.5, presence=-3)
    assert got.tolist() == [[4.5, -8, 4, -5.5, 4, -4], [1, -16, 4, -4, 4, -4]]
    assert po.apply_penalties(logits.astype(jnp.bfloat16), [], []).tolist() == logits.tolist()
    with pytest.raises(ValueError, match="repetition must be from"):
        po.apply_penalties(logits, prompt, output, repetition=0)


@pytest.mark.usefixtures("on_each_implementation")
def test_log_probabilities_of_a_large_vocabulary():
    logits, tokens = (4 * random(2, 262_208)).astype(jnp.bfloat16), np.array([7, 262_207])
    got, want = (
        po.token_logprobs(logits, tokens, top=20),
        special.log_softmax(np.float64(logits), 1),
    )
    own, best = want[[0, 1], tokens], np.argsort(-want, 1, stable=True)[:, :20]
    np.testing.assert_allclose(got.logprob, own, rtol=1e-6)
    np.testing.assert_array_equal(got.rank, (want >= own[:, None]).sum(1))
    np.testing.assert_array_equal(got.top_tokens, best)
    np.testing.assert_allclose(got.top_logprobs, np.take_along_axis(want, best, 1), rtol=1e-6)


@pytest.mark.usefixtures("on_each_implementation")
def test_log_probabilities_of_hard_rows():
    inf, half = np.inf, np.log(0.5)
    logits = np.float32([[-0.0, np.nan, 0], [inf, 1, inf], [-inf] * 3, [0, -inf, 0]])
    got = po.token_logprobs(logits, [2, 0, 1, -1], top=2)
    np.testing.assert_allclose(got.logprob, [half, half, -inf, -inf], rtol=1e-6)
    assert got.rank.tolist() == [2, 2, 3, 3]
    assert got.top_tokens.tolist() == [[0, 2], [0, 2], [0, 1], [0, 2]]
    assert po.token_logprobs(logits[0], 0).top_tokens.shape == (0,)
    with pytest.raises(ValueError, match="top must be from 0 to 3, got 4"):
        po.token_logprobs(logits[0], 0, top=4)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "top"), [(3, 3), (8193, 20), (262_208, 5)])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_kernel_s_log_probabilities_of_hard_rows(size, top, dtype):
    filters.check_log_probabilities_of_hard_rows(size, top, dtype)


@pytest.mark.reference
@pytest.mark.parametrize("kind", ["threefry2x32", "philox4x32"])
def test_a_lone_row_draws_what_the_first_of_a_batch_does(kind):
    logits, keys = random(2, 3000), jax.random.split(jax.random.key(0, impl=kind), 5)
    for key in keys:
        assert po.sample(key, logits[0]) == po.sample(key, logits)[0]


@pytest.mark.usefixtures("on_each_implementation")
def test_a_row_with_its_own_key_ignores_its_neighbours():
    logits, keys = random(40, 3000), jax.vmap(jax.random.key)(jnp.arange(40))
    got, order = po.sample(keys, logits, top_p=0.9), np.arange(40)[::-3]
    assert len(set(got.tolist())) > 35
    np.testing.assert_array_equal(po.sample(keys[order], logits[order], top_p=0.9), got[order])
    assert po.sample(keys[5], logits[5], top_p=0.9) == got[5]
    np.testing.assert_array_equal(po.sample(jax.random.key_data(keys), logits, top_p=0.9), got)
    with pytest.raises(ValueError, match="rows are independent, got rbg"):
        po.sample(jax.random.split(jax.random.key(0, impl="rbg"), 40), logits)


COUNT, SIZE = 40_000, 5
TARGET, DRAFT = np.float32(special.softmax(random(2, SIZE, SIZE), -1))
"""The probabilities of each token after each token."""
RNG = np.random.default_rng(0)


def uniforms(*shape):
    return RNG.random((COUNT, *shape), np.float32)


def assert_follows(tokens, probs):
    counts, probs = np.bincount(tokens, minlength=SIZE), np.float64(probs)
    assert stats.chisquare(counts, probs / probs.sum() * len(tokens)).pvalue > 1e-4


def assert_follows_the_target(verified):
    tokens = np.asarray(verified.tokens)
    assert_follows(tokens[:, 0], TARGET[0])
    for first in set(tokens[tokens[:, 1] >= 0, 0]):
        assert_follows(tokens[(tokens[:, 0] == first) & (tokens[:, 1] >= 0), 1], TARGET[first])


@pytest.mark.usefixtures("on_each_implementation")
def test_sampling_with_a_key_for_each_row_follows_the_logits():
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(1), jnp.arange(COUNT // 10))
    assert_follows(po.sample(keys, np.tile(np.log(TARGET[0]), (COUNT // 10, 1))), TARGET[0])


@pytest.mark.parametrize("drafts", ["drawn", "fixed", "cut short"])
@pytest.mark.usefixtures("on_each_implementation")
def test_rejection_sampling_follows_the_target(drafts):
    chain = np.zeros((COUNT, 3), int)
    for i in (1, 2):
        drawn = (uniforms(1) > DRAFT[chain[:, i - 1]].cumsum(1)[:, :-1]).sum(1)
        chain[:, i] = {"drawn": drawn, "fixed": i, "cut short": drawn if i == 1 else -1}[drafts]
    probs = None if drafts == "fixed" else DRAFT[chain[:, :2]]
    verified = po.verify_chain_rejection(chain, TARGET[chain], probs, uniforms(2), uniforms())
    assert_follows_the_target(verified)
    share = TARGET[0, 1] if drafts == "fixed" else np.minimum(TARGET[0], DRAFT[0]).sum()
    assert np.mean(np.asarray(verified.num_accepted) > 0) == pytest.approx(share, abs=0.01)


@pytest.mark.usefixtures("on_each_implementation")
def test_rejection_at_its_boundaries():
    target, draft = (
        np.float32([[[0, 1]] * 2, [[0.25, 0.75]] * 2]),
        np.float32([[[0.5, 0.5]] * 2] * 2),
    )
    uniform = np.float32([[0, 0], [0.5, 0]])
    got = po.verify_chain_rejection([[1, 0]] * 2, target, draft, uniform, uniform[:, 1], fill=-7)
    assert got.tokens.tolist() == [[1, -7]] * 2
    assert got.accept_index.tolist() == [[0, -7], [2, -7]]
    alone = po.verify_chain_rejection([1], target[0, :1], draft[0, :0], uniform[0, :0], 0.0)
    assert alone.tokens.tolist() == [1]


@pytest.mark.usefixtures("on_each_implementation")
def test_tree_sampling_follows_the_target():
    nodes, parents = np.tile([0, 1, 3, 4, 2, 0, 1], (COUNT, 1)), [-1, 0, 0, 0, 1, 1, 2]
    verified = po.verify_tree_sampling(nodes, parents, TARGET[nodes], uniforms(7), uniforms())
    assert_follows_the_target(verified)
    share = np.mean(np.asarray(verified.num_accepted) > 0)
    assert share == pytest.approx(TARGET[0, [1, 3, 4]].sum(), abs=0.01)


def walk(parents, passes):
    path = [0]
    for node, parent in enumerate(parents):
        if parent == path[-1] < node and passes(parent, node):
            path.append(node)
    return path


@pytest.mark.parametrize("count", [1, 2, 9, 64])
@pytest.mark.usefixtures("on_each_implementation")
def test_random_trees_some_of_them_malformed(count):
    rng = np.random.default_rng(count)
    parents = np.arange(count) - rng.choice(
        [1, 2, 3, 0, -2, 99], (200, count), p=[0.5, 0.3, 0.14, 0.02, 0.02, 0.02]
    )
    nodes, target = rng.integers(2, size=(2, 200, count))
    parents[0], nodes[0], target[0] = np.arange(count) - 1, 1, 1
    probs, uniform = (
        np.float32(rng.integers(5, size=(200, count, 2)) / 8),
        np.float32(rng.random((200, count))),
    )
    greedy = po.verify_tree_greedy(nodes, parents, target)
    options = {"threshold_single": 0.5, "threshold_acc": 0.5}
    sampled = po.verify_tree_sampling(nodes, parents, probs, uniform, uniform[:, 0], **options)
    greedy, sampled = jax.device_get((greedy, sampled))
    for b in range(200):

        def is_lucky(parent, node, b=b):
            p = probs[b, parent, nodes[b, parent + 1 : node + 1]] * (
                parents[b, parent + 1 : node + 1] == parent
            )
            return p[-1] > 0 and (uniform[b, parent] < p.sum() / 0.5 or p[-1] >= 0.5)

        path = walk(parents[b], lambda parent, node, b=b: nodes[b, node] == target[b, parent])
        assert greedy.tokens[b].tolist() == [*target[b, path], *[-1] * (count - len(path))]
        for got, want in (greedy, path), (sampled, walk(parents[b], is_lucky)):
            assert got.num_accepted[b] == len(want) - 1
            assert got.accept_index[b, : len(want)].tolist() == [b * count + i for i in want]
