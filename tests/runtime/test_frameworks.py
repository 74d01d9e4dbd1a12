"""A quantised layer with a KV cache, as a Flax NNX module, an Equinox module and a scan."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import assert_agree, import_nnx, random

WIDTH, LAYERS = 64, 2
X = jnp.asarray(random(2, WIDTH, dtype=jnp.bfloat16))


class Weights(NamedTuple):
    norm: jax.Array
    up: po.MarlinWeight
    down: po.NVFP4Array


def weights(key):
    norm, up, down = jax.random.normal(key, (3, WIDTH, WIDTH)) / 8
    return Weights(1 + norm[0], po.MarlinWeight.quantize(up), po.quantize_nvfp4(down))


def layer(w, x):
    h = po.marlin_matmul(po.rms_norm(x, w.norm), w.up)
    return x + po.nvfp4_matmul(po.silu_and_mul(h, x), w.down)


def in_plain_jax(norm, w, x):
    x = x.astype(jnp.float32)
    h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * norm
    h = jax.nn.silu(h @ w.up.dequantize(jnp.float32)) * x
    return x + h @ po.dequantize_nvfp4(w.down, jnp.float32, implementation="xla").T


def assert_close(got, want):
    """Each of a layer's steps rounds to bf16."""
    assert np.linalg.norm(np.float32(got) - want) < 0.007 * np.linalg.norm(want)


def nnx_layer(w):
    nnx = import_nnx()

    class Layer(nnx.Module):
        def __init__(self):
            self.norm, self.up, self.down = nnx.Param(w.norm), nnx.data(w.up), nnx.data(w.down)

        __call__ = layer

    return Layer()


class EquinoxLayer(eqx.Module):
    norm: jax.Array
    up: po.MarlinWeight
    down: po.NVFP4Array

    __call__ = layer


def nnx_scan(stack):
    nnx = import_nnx()

    def forward(layers, x):
        return nnx.scan(lambda one, x: one(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(
            layers, x
        )

    return nnx.jit(forward), nnx_layer(stack)


def equinox_scan(stack):
    def forward(layers, x):
        return jax.lax.scan(lambda x, one: (jax.checkpoint(layer)(one, x), None), x, layers)[0]

    return eqx.filter_jit(forward), EquinoxLayer(*stack)


@pytest.fixture(scope="module")
def stack():
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(
            jax.jit(jax.vmap(weights))(jax.random.split(jax.random.key(0), LAYERS))
        )


def item(stack, index):
    return jax.tree.map(lambda x: jnp.asarray(x[index]), stack)


@pytest.mark.parametrize("scan", [nnx_scan, equinox_scan])
@pytest.mark.promotes
def test_a_scan_over_stacked_modules(scan, stack, implementation):
    want = X
    for w in (item(stack, i) for i in range(LAYERS)):
        want = in_plain_jax(w.norm, w, want)
    forward, layers = scan(jax.device_put(stack))
    with po.implementation(implementation):
        assert_close(forward(layers, X), want)
        assert [d.implementation for d in po.explain(forward, layers, X)] == [implementation] * 4


def loss(module):
    return module(X).sum(dtype=jnp.float32)


def nnx_gradient(w):
    nnx = import_nnx()
    return nnx.jit(nnx.grad(loss))(nnx_layer(w)).norm[...]


def equinox_gradient(w):
    return eqx.filter_jit(eqx.filter_grad(loss))(EquinoxLayer(*w)).norm


@pytest.mark.parametrize("gradient", [nnx_gradient, equinox_gradient])
@pytest.mark.parametrize("where", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_the_gradient_of_a_module_s_norm(stack, where, gradient):
    w = item(stack, 0)
    want = jax.jit(jax.grad(lambda norm: in_plain_jax(norm, w, X).sum()))(w.norm)
    with po.implementation(where):
        assert_close(gradient(w), want)


def test_an_nnx_module_that_keeps_a_cache(implementation):
    nnx = import_nnx()

    class Cached(nnx.Module):
        def __init__(self):
            self.keys, self.values = (nnx.Cache(jnp.zeros((4, 1, WIDTH))) for _ in "kv")
            self.length = nnx.Cache(jnp.zeros(1, jnp.int32))

        def __call__(self, x):
            arguments = self.length, table, self.keys, self.values, self.length
            *_, self.keys[...], self.values[...] = po.apply_rope_and_cache(
                x, x, x, *arguments, implementation=implementation
            )
            self.length[...] += 1

    module, table, tokens = Cached(), po.rope_cache(4, WIDTH), random(3, 1, WIDTH)
    step = nnx.jit(Cached.__call__, donate_argnums=0)
    for token in tokens:
        step(module, token[None])
    assert_agree(
        module.keys[:3], po.references.rope.apply_rope(tokens, tokens, np.arange(3), table)[1]
    )
    np.testing.assert_array_equal(module.values[...], [*tokens, np.zeros((1, WIDTH))])


def test_equinox_saves_a_module_whose_fp8_scales_are_bytes(stack, tmp_path):
    w = item(stack, 0)
    module = EquinoxLayer(*w)
    module = eqx.tree_at(lambda m: m.down.scales, module, w.down.scales.view(jnp.uint8))
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", module)
    loaded = eqx.tree_deserialise_leaves(
        tmp_path / "layer.eqx", jax.tree.map(jnp.zeros_like, module)
    )
    np.testing.assert_array_equal(jax.jit(layer)(loaded, X), jax.jit(layer)(w, X))
