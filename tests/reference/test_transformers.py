"""The examples' models and the scaled rope tables against a recording of transformers."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import snapshot_download

import pallas_ops as po
from examples import checkpoint, decoder, decoding, encode, hub, modernbert, speculation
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


@pytest.fixture(scope="module")
def prompts(smollm):
    """Each prompt's tokens, and its logits from one batch of them all."""
    folder, model = smollm
    ids = [text.ids for text in hub.load_tokenizer(folder).encode_batch(oracle.PROMPTS)]
    with jax.default_device(jax.devices("cpu")[0]):
        batch, cache = decoding.Prompts.of(ids), decoder.empty_cache(model, len(ids), 32)
        hidden, _ = jax.jit(decoder.prefill)(model, *batch, cache)
        return ids, np.split(decoder.logits(model, hidden), batch.cu_seqlens[1:-1])


@pytest.mark.promotes
def test_logits_and_greedy_tokens(smollm, prompts):
    (ids, logits), model = prompts, smollm[1]
    state = decoding.prefill(model, decoding.Prompts.of(ids), max(map(len, ids)), oracle.NEW_TOKENS)
    state = decoding.decode(model, state)
    for i, length in enumerate(state.lengths):
        recorded = logits[i][:, :: oracle.VOCABULARY_STRIDE]
        np.testing.assert_allclose(recorded, RECORDED[f"{i}.logits"], atol=1e-3, rtol=0)
        np.testing.assert_array_equal(state.tokens[i, :length], RECORDED[f"{i}.tokens"])


@each_prompt
def test_every_logit_where_transformers_is_installed(index, smollm, prompts, record_property):
    pytest.importorskip("transformers")
    ids, logits = (each[index] for each in prompts)
    worst = np.abs(logits - oracle.run(oracle.load(smollm[0]), ids)[1]).max()
    record_property("worst_logit_error", float(worst))
    assert worst < 1e-3


@pytest.mark.slow
@pytest.mark.promotes
def test_greedy_speculation_gives_the_larger_model_s_own_tokens(smollm, prompts, record_property):
    model, draft = checkpoint.load_model(checkpoint.locate(oracle.LARGER), jnp.float32), smollm[1]
    batch = decoding.Prompts.of(prompts[0][:1])
    text = decoding.prefill(model, batch, len(batch.tokens), oracle.NEW_TOKENS)
    state = speculation.decode(model, draft, speculation.start(draft, batch, text), drafts=4)
    np.testing.assert_array_equal(state.text.tokens[0], RECORDED["larger.tokens"])
    record_property("accepted", f"{state.accepted} of {state.drafted}")
    assert 0 < state.accepted < state.drafted


def test_the_chat_template():
    folder = Path(snapshot_download(oracle.MIXTURE, allow_patterns=["*.json", "*.jinja"]))
    assert oracle.undated(checkpoint.as_chat(folder, oracle.CHAT_MESSAGE)) == RECORDED["chat"]


@pytest.mark.slow
def test_granite_s_logits_and_greedy_tokens(record_property):
    folder, recorded = checkpoint.locate(oracle.MIXTURE), np.load(oracle.MIXTURE_RECORDING)
    model = checkpoint.load_model(folder, jnp.float32)
    texts = [recorded[f"{i}.tokens"].tolist() for i in range(len(oracle.PROMPTS))]
    batch, cache = decoding.Prompts.of(texts), decoder.empty_cache(model, len(texts), 64)
    logits = decoder.logits(model, jax.jit(decoder.prefill)(model, *batch, cache)[0])
    for i, own in enumerate(np.split(logits, batch.cu_seqlens[1:-1])):
        want = recorded[f"{i}.logits"]
        got = own[: len(want), :: oracle.VOCABULARY_STRIDE]
        record_property("logits", error := float(np.linalg.norm(got - want) / np.linalg.norm(want)))
        assert error < 1e-4
        assert own[len(want) - 1 : -1].argmax(-1).tolist() == texts[i][len(want) :]


@pytest.mark.parametrize("name", oracle.QWENS)
def test_a_small_qwen3_s_logits(name, tmp_path):
    model = checkpoint.load_model(oracle.save_small_qwen(tmp_path, name), jnp.float32)
    batch, cache = decoding.Prompts.of([oracle.QWEN_TOKENS]), decoder.empty_cache(model, 1, 32)
    logits = decoder.logits(model, jax.jit(decoder.prefill)(model, *batch, cache)[0])
    np.testing.assert_allclose(logits, np.load(oracle.QWEN_RECORDING)[name], atol=1e-4, rtol=0)


@pytest.mark.promotes
def test_modernbert_on_packed_texts(record_property):
    folder, recorded = modernbert.locate(oracle.ENCODER), np.load(oracle.ENCODER_RECORDING)
    model, tokenizer = modernbert.load(folder, jnp.float32), hub.load_tokenizer(folder)
    texts = encode.tokenize(model, tokenizer, list(oracle.ENCODER_TEXTS))
    assert max(map(len, texts)) > 129  # Which is the window.
    hidden = jax.jit(modernbert.encode)(model, *encode.pack(texts))[: len(recorded["hidden"])]
    logits = modernbert.logits(model, hidden[-len(texts[-1]) :])
    for name, got in (
        ("hidden", hidden[:, :: oracle.CHANNEL_STRIDE]),
        ("logits", logits[:, :: oracle.VOCABULARY_STRIDE]),
    ):
        error = np.linalg.norm(got - recorded[name]) / np.linalg.norm(recorded[name])
        record_property(name, float(error))
        assert error < 1e-4
