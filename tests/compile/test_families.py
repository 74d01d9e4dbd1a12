"""The examples' families of model, compiled for an H100."""

import jax
import jax.numpy as jnp
import pytest

import pallas_ops as po
from examples import checkpoint, decoder
from tests.support import GOLDEN, instructions

pytestmark = pytest.mark.compile


def in_a_mixed_batch(model, tokens, cu_seqlens, cache):
    batch = decoder.packed(len(tokens), cu_seqlens, cu_seqlens[1:], cache)
    return decoder.forward(model, tokens, batch, cache)


@pytest.mark.parametrize(
    "step", [in_a_mixed_batch, pytest.param(decoder.prefill, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3",
        "gpt_oss",
        "qwen3_next",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("gemma2", "gemma3_text", "qwen2", "qwen3_5")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*takes keys of 64 or 128:pallas_ops.FallbackWarning")
def test_in_bf16_no_op_falls_back(name, step, h100s):
    model = checkpoint.load_model(GOLDEN / "models" / name, jnp.bfloat16)
    given = model, jnp.arange(64), jnp.arange(5), decoder.empty_cache(model, 4, 64)
    sharding = jax.sharding.make_single_device_sharding(h100s[0])
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), given)
    for row in po.explain(step, *types, platform="cuda"):
        # The tiny checkpoints' linear attention has heads of 32, where the real ones have 128.
        assert not row.is_fallback or "takes keys of 64 or 128" in row.reason
    assert instructions(jax.jit(step).lower(*types).compile())["pallas"] >= 2
