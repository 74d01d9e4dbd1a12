"""SmolLM2 and the scaled rope tables against a recording of transformers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from examples import checkpoint, decoding, llama, speculation
from tests import transformers_oracle as oracle

pytestmark = pytest.mark.reference

each_prompt = pytest.mark.parametrize("index", range(len(oracle.PROMPTS)))
RECORDED = np.load(oracle.RECORDING)


@pytest.mark.parametrize("name", oracle.ROPE_SCALINGS)
def test_scaled_rope_tables(name):
    table = po.rope_cache(
        5001, oracle.ROPE_DIM, theta=oracle.ROPE_THETA, scaling=oracle.ROPE_SCALINGS[name]
    )
    # A frequency that differs in its last bit moves the angle in proportion to the position.
    allowed = 1e-6 + 3e-7 * oracle.ROPE_POSITIONS[:, None]
    assert (np.abs(table[oracle.ROPE_POSITIONS] - RECORDED[f"rope.{name}"]) <= allowed).all()


@pytest.fixture(scope="module")
def smollm():
    with jax.default_device(jax.devices("cpu")[0]):
        folder = checkpoint.locate(oracle.MODEL)
        return folder, checkpoint.load_model(folder, jnp.float32)


def prompt_logits(smollm, index):
    folder, model = smollm
    ids = checkpoint.load_tokenizer(folder).encode(oracle.PROMPTS[index]).ids
    hidden, _ = jax.jit(llama.forward)(model, jnp.array(ids), 0, llama.empty_cache(model, len(ids)))
    return ids, llama.logits(model, hidden)


@each_prompt
def test_logits_and_greedy_tokens(index, smollm):
    ids, logits = prompt_logits(smollm, index)
    np.testing.assert_allclose(
        logits[:, :: oracle.VOCABULARY_STRIDE], RECORDED[f"{index}.logits"], atol=1e-3, rtol=0
    )
    state = decoding.decode(
        smollm[1], decoding.prefill(smollm[1], jnp.array(ids), oracle.NEW_TOKENS)
    )
    np.testing.assert_array_equal(state.tokens, RECORDED[f"{index}.tokens"])


@each_prompt
def test_every_logit_where_transformers_is_installed(index, smollm, record_property):
    pytest.importorskip("transformers")
    ids, logits = prompt_logits(smollm, index)
    worst = np.abs(logits - oracle.run(oracle.load(smollm[0]), ids)[1]).max()
    record_property("worst_logit_error", float(worst))
    assert worst < 1e-3


def test_greedy_speculation_gives_the_larger_model_s_own_tokens(smollm, record_property):
    model, draft = checkpoint.load_model(checkpoint.locate(oracle.LARGER), jnp.float32), smollm[1]
    prompt = jnp.array(checkpoint.load_tokenizer(smollm[0]).encode(oracle.PROMPTS[0]).ids)
    prefill = partial(decoding.prefill, model, prompt, oracle.NEW_TOKENS)
    state = speculation.decode(model, draft, speculation.start(draft, prompt, prefill()), drafts=4)
    np.testing.assert_array_equal(state.text.tokens, decoding.decode(model, prefill()).tokens)
    np.testing.assert_array_equal(state.text.tokens, RECORDED["larger.tokens"])
    record_property("accepted", f"{state.accepted} of {state.drafted}")
    assert 0 < state.accepted < state.drafted


def test_the_chat_template(smollm):
    assert checkpoint.as_chat(smollm[0], oracle.CHAT_MESSAGE) == RECORDED["chat"]
