"""Real weights through the kernels.

PALLAS_OPS_TEST_MODEL names another model or a folder, for a machine that cannot download.
"""

import dataclasses
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from examples import checkpoint, decoder, decoding, hub, speculation
from tests import transformers_oracle as oracle

pytestmark = pytest.mark.gpu

MODEL = os.environ.get("PALLAS_OPS_TEST_MODEL", oracle.MODEL)


IN_F32 = pytest.mark.filterwarnings("ignore:paged_attention runs on its XLA reference")


def prefill_then_decode(model, tokens):
    count, cache = len(tokens) - 2, decoder.empty_cache(model, 1, len(tokens))
    prefix, cache = decoder.prefill(model, tokens[:count], jnp.array([0, count]), cache)
    rest, _ = decoder.extend(model, tokens[None, count:], jnp.array([count]), cache)
    return jnp.concatenate([prefix, rest[0]])


@pytest.mark.parametrize(
    ("implementation", "dtype", "tolerance"),
    [
        pytest.param(None, jnp.float32, 1e-4, marks=IN_F32),
        (None, jnp.bfloat16, 3e-2),
        ("pallas", jnp.bfloat16, 3e-2),
    ],
)
def test_hidden_states_match_transformers(implementation, dtype, tolerance, record_property):
    pytest.importorskip("transformers")
    folder = checkpoint.locate(MODEL)
    ids = hub.load_tokenizer(folder).encode(oracle.PROMPTS[2]).ids
    want, _ = oracle.run(oracle.load(folder), ids)

    arguments = checkpoint.load_model(folder, dtype), jnp.array(ids)
    with po.implementation(implementation), jax.default_matmul_precision("highest"):
        got = np.float32(jax.jit(prefill_then_decode)(*arguments))
        decisions = po.explain(prefill_then_decode, *arguments)
    relative_error = np.linalg.norm(got - want) / np.linalg.norm(want)
    record_property("relative_error", float(relative_error))
    assert relative_error < tolerance
    fallbacks = {decision.op for decision in decisions if decision.is_fallback}
    assert fallbacks == ({"paged_attention"} if dtype == jnp.float32 else set())
    on_kernels = {decision.op for decision in decisions if decision.implementation == "pallas"}
    assert "split_rope_and_cache" in on_kernels
    assert dtype == jnp.float32 or on_kernels >= {"varlen_attention", "paged_attention"}
    assert implementation is None or all(d.implementation == "pallas" for d in decisions)


def test_a_mixture_of_experts_matches_transformers(tmp_path, record_property):
    pytest.importorskip("transformers")
    oracle.save_small_mixture(tmp_path)
    ids, model = list(range(200)), checkpoint.load_model(tmp_path, jnp.bfloat16)
    _, want = oracle.run(oracle.load(tmp_path), ids)
    with po.implementation("pallas"):
        got = decoder.logits(model, jax.jit(prefill_then_decode)(model, jnp.array(ids)))
    record_property(
        "relative_error", error := float(np.linalg.norm(got - want) / np.linalg.norm(want))
    )
    assert error < 1e-2


@IN_F32
def test_greedy_speculation_gives_the_model_s_own_tokens(record_property):
    folder = checkpoint.locate(MODEL)
    model = checkpoint.load_model(folder, jnp.float32)
    draft = dataclasses.replace(model, layers=model.layers[:-1])
    ids = [text.ids for text in hub.load_tokenizer(folder).encode_batch(oracle.PROMPTS)]
    prompts = decoding.Prompts.of(ids)
    prefill = partial(decoding.prefill, model, prompts, max(map(len, ids)), 64)
    with jax.default_matmul_precision("highest"):
        want = decoding.decode(model, prefill()).tokens
        state = speculation.start(draft, prompts, prefill())
        decisions = po.explain(speculation.decode, model, draft, state, drafts=4)
        state = speculation.decode(model, draft, state, drafts=4)
    np.testing.assert_array_equal(state.text.tokens, want)
    record_property("accepted", f"{state.accepted} of {state.drafted}")
    assert 0 < state.accepted < state.drafted
    assert [d.op for d in decisions if d.implementation == "cuda"] == ["verify_chain_greedy"]
