"""A program that was written against a release keeps working."""

import inspect
import pkgutil

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from examples import checkpoint, llama
from pallas_ops.mosaic.tile import Tile
from tests.support import GOLDEN, random, relative_error

RELEASED = dict(line[:-1].split("(") for line in (GOLDEN / "released.txt").read_text().splitlines())


@pytest.mark.parametrize("name", RELEASED)
def test_a_name_takes_the_arguments_that_it_took(name):
    value = pkgutil.resolve_name(name)
    assert callable(value)
    if not RELEASED[name]:
        return
    before, _, after = RELEASED[name].partition("*")
    positional = [x for x in before.split(", ") if x not in ("", "/")]
    keywords = [x for x in after.split(", ")[1:] if not x.startswith("*")]
    bound = inspect.signature(value).bind(*positional, **{x: x for x in keywords})
    assert [bound.arguments[x] for x in positional + keywords] == positional + keywords


@pytest.mark.reference
@pytest.mark.parametrize("experts", [0, 2])
def test_a_llama_that_is_put_together_by_hand(experts):
    """Two stacked experts must not be taken for a gate and an up."""

    def matrix(*shape):
        return jnp.asarray(random(*shape)) / 4

    ones, embedding, rope = jnp.ones(16), matrix(5, 16), po.rope_cache(16, 8)
    qkv, out, q_norm, k_norm = matrix(32, 16), matrix(16, 16), 1 + matrix(8), 1 - matrix(8)
    stack = [experts] * bool(experts)
    router, gate_up, down = matrix(2, 16), matrix(*stack, 48, 16), matrix(*stack, 16, 24)
    mlp = llama.Experts(router, gate_up, down) if experts else llama.Dense([gate_up], down)
    layer = llama.Layer(ones, [qkv], out, ones, mlp, q_norm, k_norm)
    config = llama.Config(1, 8, 1e-6, 16, (), experts)
    model = llama.Model(embedding, [layer], ones, embedding, rope, config)
    tokens, cu_seqlens = jnp.arange(5), jnp.array([0, 5])
    got, _ = llama.prefill(model, tokens, cu_seqlens, llama.empty_cache(model, 1, 5))

    q, k, v = jnp.split(llama.linear(embedding, qkv, ones, 1e-6).reshape(5, 4, 8), [2, 3], 1)
    q, k = po.apply_rope(po.rms_norm(q, q_norm), po.rms_norm(k, k_norm), tokens, rope)
    x = embedding + po.varlen_attention(q, k, v, cu_seqlens, causal=True).reshape(5, 16) @ out.T
    normed = po.rms_norm(x, ones)
    if experts:
        x += po.fused_moe(normed, *po.topk_softmax(normed @ router.T, 2), gate_up, down)
    else:
        x += po.silu_and_mul(normed @ gate_up.T) @ down.T
    assert relative_error(got, po.rms_norm(x, ones)) < 1e-5


@pytest.mark.parametrize("model", ["qwen2", "qwen3_5_moe"])
def test_a_loaded_layer_is_used_as_a_named_tuple(model):
    layer = checkpoint.load_model(GOLDEN / "models" / model, jnp.float32).layers[-1]
    assert isinstance(layer, llama.Layer)
    _, qkv, _, _, mlp, q_norm, _ = layer
    assert qkv is layer.qkv is layer[1]
    assert len(layer) == 7
    assert q_norm is layer.q_norm is layer.mixer.q_norm
    *_, gate_up, down = mlp
    assert gate_up is mlp.gate_up
    assert down is mlp._asdict()["down"]
    joined = gate_up[0] if isinstance(mlp, llama.Dense) else gate_up
    assert joined.shape == (*down.shape[:-2], 2 * down.shape[-1], down.shape[-2])

    ones = jnp.ones(8)
    new = layer._replace(k_norm=ones, mlp=mlp._replace(down=-down))
    assert new.mixer.k_norm is ones
    assert new.q_norm is q_norm
    assert new.qkv_bias is layer.qkv_bias
    np.testing.assert_array_equal(new.mlp.down, -down)


def test_a_tile_s_last_sweep_steps_back():
    tile, value = Tile(rows=1, width=10, lanes=2, vector=2), np.arange(12)[None]
    got = [(first, part[0].tolist()) for first, part in tile.sweeps(value)]
    assert got == [(0, [0, 1, 2, 3]), (4, [4, 5, 6, 7]), (6, [8, 9, 10, 11])]
