"""Chains and trees of drafts, on models with random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from examples import checkpoint, decoding, logits, speculation
from tests.support import GOLDEN


def load(name):
    return checkpoint.load_model(GOLDEN / "models" / name, jnp.float32)


def noisy(model):
    """A draft model that is often right, and otherwise often close."""
    noise = 0.5 * jax.random.normal(jax.random.key(0), model.final_norm.shape)
    return type(model)(**vars(model) | {"final_norm": model.final_norm + noise})


def speculate(model, prompts, count, sampling=decoding.GREEDY, **shape):
    prompts, draft = decoding.Prompts.of(prompts), noisy(model)
    text = decoding.prefill(model, prompts, 20, count, sampling)
    return speculation.decode(
        model, draft, speculation.start(draft, prompts, text), 3, sampling, **shape
    )


def test_a_greedy_tree_gives_the_model_s_own_tokens_in_fewer_steps():
    model, prompts = load("gpt_oss"), [list(range(3, 23)), [9, 8, 7], [40] * 11]
    want = decoding.decode(model, decoding.prefill(model, decoding.Prompts.of(prompts), 20, 24))
    chain, tree = (speculate(model, prompts, 24, branches=n) for n in (1, 4))
    for state in (chain, tree):
        np.testing.assert_array_equal(state.text.lengths, want.lengths)
        for got, own, length in zip(state.text.tokens, want.tokens, want.lengths, strict=True):
            np.testing.assert_array_equal(got[:length], own[:length])
    assert 0 < chain.accepted / chain.drafted < tree.accepted / tree.drafted


@pytest.mark.parametrize("branches", [1, 3])
def test_sampled_tokens_follow_the_model(branches):
    model, sampling = load("qwen2"), decoding.Sampling(1.0, top_k=4)
    tokens = np.asarray(
        speculate(model, [[5, 6]] * 800, 3, sampling, branches=branches).text.tokens
    )
    first = np.bincount(tokens[:, 2]).argmax()
    row = logits.all_logits(model, [5, 6, first])[-1]
    best, counts = np.argsort(-row)[:4], np.bincount(tokens[tokens[:, 2] == first, 3], minlength=64)
    assert counts[best].sum() == counts.sum() > 200
    assert (
        stats.chisquare(counts[best], special.softmax(np.float64(row[best])) * counts.sum()).pvalue
        > 1e-3
    )


@pytest.mark.parametrize(("name", "message"), [("qwen3_5", "linear"), ("deepseek_v3", "latent")])
def test_a_mixer_that_cannot_take_the_drafts(name, message):
    model = load(name)
    with pytest.raises(ValueError, match=f"a model with {message} attention"):
        speculation.decode(model, model, None, 2, branches=2)
