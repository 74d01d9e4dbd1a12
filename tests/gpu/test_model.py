"""Real weights through the kernels, against transformers.

PALLAS_OPS_TEST_MODEL names another model or a folder, for a machine that cannot download.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from examples import checkpoint, llama
from tests import transformers_oracle as oracle

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("implementation", [None, "pallas"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-4), (jnp.bfloat16, 3e-2)])
def test_hidden_states_match_transformers(implementation, dtype, tolerance, record_property):
    pytest.importorskip("transformers")
    folder = checkpoint.locate(os.environ.get("PALLAS_OPS_TEST_MODEL", oracle.MODEL))
    ids = checkpoint.load_tokenizer(folder).encode(oracle.PROMPTS[2]).ids
    want, _ = oracle.run(oracle.load(folder), ids)

    def prefill_then_decode(model, tokens):
        prefix, cache = llama.forward(model, tokens[:-1], 0, llama.empty_cache(model, len(tokens)))
        return jnp.concatenate([prefix, llama.forward(model, tokens[-1:], len(prefix), cache)[0]])

    arguments = checkpoint.load_model(folder, dtype), jnp.array(ids)
    with po.implementation(implementation), jax.default_matmul_precision("highest"):
        got = np.float32(jax.jit(prefill_then_decode)(*arguments))
        decisions = po.explain(prefill_then_decode, *arguments)
    relative_error = np.linalg.norm(got - want) / np.linalg.norm(want)
    record_property("relative_error", float(relative_error))
    assert relative_error < tolerance
    assert not any(decision.is_fallback for decision in decisions)
    on_kernels = {decision.op for decision in decisions if decision.implementation == "pallas"}
    assert on_kernels >= {"rms_norm", "add_rms_norm", "apply_rope_and_cache"}
    assert implementation is None or all(d.implementation == "pallas" for d in decisions)
