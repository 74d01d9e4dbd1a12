"""`sampling_probs` and `sample` on worked examples and hard rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import pallas_ops as po
from tests import transformers_oracle as oracle
from tests.kernels import filters
from tests.support import assert_agree, assert_same_bits, random

KERNEL = "cuda"
KEY = jax.random.key(0)
NAN, INF = np.nan, np.inf


def check_hard_rows(size, dtype, implementation):
    rows = filters.hard_rows(size, dtype)
    pairs = [(name, settings) for name in rows for settings in filters.SETTINGS]
    logits = jnp.asarray(np.stack([rows[name] for name, _ in pairs]))
    columns = zip(*(settings for _, settings in pairs), strict=True)
    options = dict(zip(("temperature", "top_k", "top_p", "min_p"), columns, strict=True))
    probs = np.asarray(po.sampling_probs(logits, **options, implementation=implementation))
    tokens = np.asarray(po.sample(KEY, logits, **options, implementation=implementation))
    uniforms = np.asarray(jax.random.uniform(KEY, (len(pairs), 2)))
    for i, (name, settings) in enumerate(pairs):
        try:
            filters.assert_filtered(probs[i], rows[name], *settings)
            filters.assert_sampled(tokens[i], probs[i], uniforms[i])
        except AssertionError as error:
            error.add_note(f"{name}, {settings}")
            raise


@pytest.mark.parametrize("size", [1, 3, 255, 1024, 8193])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_hard_rows(size, dtype, implementation):
    check_hard_rows(size, dtype, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (32000, jnp.float16),
        (50257, jnp.bfloat16),
        (128256, jnp.float32),
        (128256, jnp.bfloat16),
        (262147, jnp.float32),
        (2**20, jnp.bfloat16),
    ],
)
def test_hard_rows_of_real_sizes(size, dtype):
    check_hard_rows(size, dtype, "cuda")


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [2, 8, 1, 4, 4, 1]),
        ({"temperature": 0.5}, [4, 64, 1, 16, 16, 1]),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 2}, [0, 8, 0, 4, 4, 0]),
        ({"top_k": -1}, [2, 8, 1, 4, 4, 1]),
        ({"top_k": 2**31 - 1}, [2, 8, 1, 4, 4, 1]),
        ({"top_p": 0.85}, [2, 8, 0, 4, 4, 0]),
        ({"top_p": 0.85, "top_k": 4}, [0, 8, 0, 4, 4, 0]),  # Top-p sees what top-k left.
        ({"top_p": 0.45, "min_p": 0.3}, [0, 8, 0, 4, 4, 0]),
        ({"top_p": 0.42, "min_p": 0.3}, [0, 8, 0, 4, 4, 0]),  # And not what min-p leaves.
        ({"top_p": 0.5, "temperature": 0.5}, [0, 1, 0, 0, 0, 0]),
        ({"min_p": 0.2}, [2, 8, 0, 4, 4, 0]),
    ],
    ids=str,
)
def test_worked_examples(settings, want, implementation):
    logits = jnp.log(jnp.array([2.0, 8, 1, 4, 4, 1]))
    probs = po.sampling_probs(logits, **settings, implementation=implementation)
    np.testing.assert_allclose(probs, np.array(want) / sum(want), rtol=1e-5)


@pytest.mark.parametrize("name", oracle.FILTERS)
def test_against_transformers(name, implementation):
    recorded = np.load(oracle.RECORDING)
    probs = po.sampling_probs(
        recorded["0.logits"], **oracle.FILTERS[name], implementation=implementation
    )
    np.testing.assert_allclose(probs, recorded[f"filters.{name}"], rtol=2e-5)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"temperature": [-1, NAN, 1e-45]}, {"temperature": 0}),
        ({"top_k": [-5, -(2**31), 0]}, {}),
        ({"top_p": [NAN, 7, INF], "min_p": [NAN, -1, -INF]}, {}),
        ({"top_p": [-1, -INF, 0]}, {"top_k": 1}),
        ({"min_p": [2, INF, 1]}, {"top_k": 1}),
    ],
    ids=str,
)
def test_run_time_settings_out_of_range(given, meant, implementation):
    probs = partial(po.sampling_probs, random(3, 2000), implementation=implementation)
    assert_agree(probs(**{name: jnp.array(x) for name, x in given.items()}), probs(**meant))


def test_logits_at_the_ends_of_f32(implementation):
    logits = jnp.array([[-3e38, 3e38, 3e38, 0], [-3.4e38, -INF, -3.4e38, NAN]])
    probs = po.sampling_probs(logits, top_k=3, top_p=0.9, implementation=implementation)
    np.testing.assert_array_equal(probs, [[0, 0.5, 0.5, 0], [0.5, 0, 0.5, 0]])


def test_a_nan_row_leaves_its_neighbour_alone(implementation):
    sample = partial(po.sample, KEY, top_k=50, top_p=0.9, implementation=implementation)
    logits = random(2, 5000)
    tokens = sample(np.where([[True], [False]], NAN, logits).astype(np.float32))
    assert tokens.tolist() == [0, sample(logits)[1]]


def test_settings_broadcast_over_leading_axes(implementation):
    logits, top_k = random(2, 3, 40), np.array([[1], [5]])
    probs = po.sampling_probs(logits, top_k=top_k, implementation=implementation)
    np.testing.assert_array_equal(np.count_nonzero(probs, -1), np.broadcast_to(top_k, (2, 3)))


def test_vmap_over_keys_and_a_scalar_setting(implementation):
    keys, logits, temperatures = jax.random.split(KEY, 3), random(4, 300), jnp.array([0, 0.5, 3])

    def sample(key, temperature, name=implementation):
        return po.sample(key, logits, temperature=temperature, top_k=40, implementation=name)

    want = [sample(*item, "xla") for item in zip(keys, temperatures, strict=True)]
    np.testing.assert_array_equal(jax.vmap(sample)(keys, temperatures), want)
    nested = jax.vmap(jax.vmap(sample, (None, 0)), (0, None))(keys, temperatures)
    np.testing.assert_array_equal(nested[np.arange(3), np.arange(3)], want)


def test_derivatives(implementation):
    def probs(logits, temperature):
        masked = jnp.where(jnp.arange(8) == 2, -INF, logits)
        return po.sampling_probs(
            masked, temperature=temperature, top_k=5, top_p=0.95, implementation=implementation
        )

    arguments = jnp.asarray(random(3, 8)), jnp.array([0.7, 1, 2])
    check_grads(probs, arguments, order=1, eps=1e-3, atol=2e-3, rtol=2e-3)
    at_zero = jax.grad(lambda *arguments: probs(*arguments)[0, 0], (0, 1))(arguments[0], 0.0)
    assert not any(np.any(x) for x in at_zero)


def test_a_sampled_token_can_be_used_under_grad(implementation):
    def loss(logits):
        return logits[po.sample(KEY, logits, temperature=0, implementation=implementation)]

    np.testing.assert_array_equal(jax.grad(loss)(jnp.array([1.0, 3, 2])), [0, 1, 0])


@pytest.mark.gpu
def test_a_row_does_not_depend_on_its_batch():
    logits = jnp.asarray(np.stack(list(filters.hard_rows(128256, jnp.float32).values())))
    for temperature, top_k, top_p, min_p in filters.SETTINGS:
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        probs = partial(po.sampling_probs, **settings, implementation="cuda")
        assert_same_bits(probs(jnp.tile(logits, (9, 1)))[-len(logits) :], probs(logits))


def test_a_vocabulary_past_the_limit_is_refused():
    logits = jax.ShapeDtypeStruct((2**20 + 1,), jnp.float32)
    [decision] = po.explain(po.sample, KEY, logits, platform="cuda")
    assert decision.is_fallback
    assert "limit is 1048576" in decision.reason
