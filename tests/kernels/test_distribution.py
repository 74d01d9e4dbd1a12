"""Seeded chi-square tests: the tokens follow the target's distribution."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import chi2

import pallas_ops as po
from pallas_ops import ffi
from pallas_ops.references import sampling as references
from pallas_ops.sampling import kernels

KERNEL = "cuda"
DRAWS = 8000
FITS, FAILS = 1e-3, 1e-9
SIZE = 2100
WORDS = np.array([0, 5, 1023, 1024, 2099])  # The tokens with mass, in three segments.


def p_value(outcomes, probs):
    counts, expected = np.bincount(outcomes, minlength=len(probs)), len(outcomes) * probs
    assert not counts[probs == 0].any()
    statistic = np.square(counts - expected)[probs > 0] / expected[probs > 0]
    return chi2.sf(statistic.sum(), len(statistic) - 1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 30, "top_p": 0.9}, {"top_k": 300}, {"top_p": 0.5, "min_p": 0.1}],
    ids=str,
)
def test_sample(settings, implementation):
    logits = np.random.default_rng(0).normal(0, 0.5, 1100).astype(np.float32)
    rows = jnp.broadcast_to(logits, (DRAWS // 2, len(logits)))
    tokens = po.sample(jax.random.key(1), rows, **settings, implementation=implementation)
    probs = np.float64(po.sampling_probs(logits, **settings, implementation="xla"))
    # Pooled in order of likelihood, so that every bin expects enough.
    bins = np.argsort(np.argsort(-probs)) * 20 // np.count_nonzero(probs)
    assert p_value(bins[tokens], np.bincount(bins, probs)) > FITS
    if not settings:
        hotter = np.float64(po.sampling_probs(logits, temperature=1.5, implementation="xla"))
        assert p_value(bins[tokens], np.bincount(bins, hotter)) < FAILS


def speculative_p_value(implementation):
    """For the first three tokens of a Markov chain, made by steps of two drafts from another."""
    rng = np.random.default_rng(0)
    target, draft = (rng.dirichlet([spread] * len(WORDS), len(WORDS)) for spread in (6, 0.5))
    table = jnp.zeros((len(WORDS), SIZE)).at[:, WORDS].set(target)
    texts = [[0] for _ in range(DRAWS)]
    for _ in range(3):
        chain = [np.array([text[-1] for text in texts])]
        for _ in range(2):
            chain.append((draft[chain[-1]].cumsum(1) < rng.random((DRAWS, 1))).sum(1))
        words = np.stack(chain, 1)
        verified = po.verify_chain_sampling(
            WORDS[words],
            table[words],
            rng.random(words.shape, np.float32),
            rng.random(DRAWS, np.float32),
            implementation=implementation,
        )
        for text, tokens in zip(texts, np.asarray(verified.tokens), strict=True):
            text.extend(np.searchsorted(WORDS, tokens[tokens >= 0]))
    joint = np.einsum("a,ab,bc->abc", target[0], target, target)
    outcomes = np.ravel_multi_index(np.array([text[1:4] for text in texts]).T, joint.shape)
    return p_value(outcomes, joint.ravel())


def test_speculative_sampling(implementation, record_property):
    p = float(speculative_p_value(implementation))
    record_property("p_value", p)
    assert p > FITS


@pytest.fixture
def _fresh_programs():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.reference
@pytest.mark.usefixtures("_fresh_programs")
def test_a_reference_that_keeps_the_rejected_token_fails(monkeypatch):
    monkeypatch.setattr(references, "_without", lambda weights, token: weights)
    assert speculative_p_value("xla") < FAILS


@pytest.mark.gpu
@pytest.mark.usefixtures("_fresh_programs")
def test_a_kernel_that_keeps_the_rejected_token_fails(monkeypatch, tmp_path):
    source = shutil.copytree(ffi.SOURCES, tmp_path / "cuda") / "speculative.cu"
    before, after = source.read_text().split("offset_of(i) == rejected - first")
    source.write_text(f"{before}false{after}")
    monkeypatch.setattr(kernels, "_SPECULATIVE", ffi.Library(source))
    assert speculative_p_value("cuda") < FAILS
