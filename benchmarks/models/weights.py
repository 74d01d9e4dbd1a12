"""The examples' models at published shapes, with random weights."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_ops as po
from examples import modernbert
from examples.blocks.attention import Attention
from examples.blocks.common import Config
from examples.blocks.mlp import Dense, Experts
from examples.decoder import Layer, Model

_POSITIONS = 8192


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 0
    experts_per_token: int = 0
    has_head_norms: bool = False
    window: int | None = None
    dtype: DTypeLike = jnp.bfloat16


LLAMA_3_8B = Shape(32, 4096, 14336, 32, 8, 128, 128256)
QWEN3_30B_A3B = Shape(12, 2048, 768, 32, 4, 128, 151936, 128, 8, has_head_norms=True)
"""A quarter of its layers, which leaves room for plain JAX's temporaries."""
MODERNBERT_BASE = Shape(22, 768, 1152, 12, 12, 64, 50368, window=64)


class Draw:
    """Arrays drawn on the device, so that a large model takes seconds."""

    def __init__(self, dtype: DTypeLike, seed: int = 0) -> None:
        self._dtype, self._key = dtype, jax.random.key(seed)

    def normal(self, *shape: int, mean: float = 0, std: float = 1) -> Array:
        self._key, values = _normal(self._key, mean, std, shape, self._dtype)
        return values

    def matrix(self, *shape: int) -> Array:
        """`[..., out, in]`, which keeps the size of its input."""
        return self.normal(*shape, std=shape[-1] ** -0.5)

    def norm_weight(self, width: int) -> Array:
        return self.normal(width, mean=1, std=0.1)


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(key: Array, mean: float, std: float, shape: Any, dtype: Any) -> tuple[Array, Array]:
    key, own = jax.random.split(key)
    return key, (mean + std * jax.random.normal(own, shape, jnp.float32)).astype(dtype)


def decoder(shape: Shape) -> Model:
    draw, width, dim = Draw(shape.dtype), shape.width, shape.head_dim

    def mlp() -> Dense | Experts:
        gate_up, down = (2 * shape.inner, width), (width, shape.inner)
        if not shape.experts:
            return Dense([draw.matrix(*gate_up)], draw.matrix(*down))
        router, first, second = (draw.matrix(shape.experts, *s) for s in ((width,), gate_up, down))
        return Experts(router, [first], second)

    def layer() -> Layer:
        return Layer(
            attention_norm=draw.norm_weight(width),
            qkv=[draw.matrix((shape.heads + 2 * shape.kv_heads) * dim, width)],
            attention_out=draw.matrix(width, shape.heads * dim),
            mlp_norm=draw.norm_weight(width),
            mlp=mlp(),
            mixer=Attention(draw.norm_weight(dim), draw.norm_weight(dim))
            if shape.has_head_norms
            else Attention(),
        )

    return Model(
        embedding=draw.normal(shape.vocabulary, width),
        layers=[layer() for _ in range(shape.layers)],
        final_norm=draw.norm_weight(width),
        unembedding=draw.matrix(shape.vocabulary, width),
        rope=po.rope_cache(_POSITIONS, dim, theta=500000.0),
        config=Config(shape.kv_heads, dim, 1e-6, _POSITIONS, (), shape.experts_per_token),
    )


def in_int4(model: Model) -> tuple[Model, Model]:
    """The model with its layers in groups of 128, and with those same values in floats."""

    def packed(w: Array) -> Any:
        return w if w.ndim == 1 else _quantize(w)

    def unpacked(w: Array, held: Any) -> Array:
        return w if w.ndim == 1 else _dequantize(held, w.dtype)

    layers = jax.tree.map(packed, model.layers)
    floats = jax.tree.map(unpacked, model.layers, layers)
    return replace(model, layers=layers), replace(model, layers=floats)


_quantize = jax.jit(lambda w: po.MarlinWeight.quantize(w.T, bits=4, group_size=128))
_dequantize = jax.jit(lambda w, dtype: w.dequantize(dtype).T, static_argnums=1)


def encoder(shape: Shape) -> modernbert.Model:
    draw, width = Draw(shape.dtype), shape.width

    def layer(index: int) -> modernbert.Layer:
        return modernbert.Layer(
            attention_norm=draw.norm_weight(width) if index else None,
            qkv=[draw.matrix(width, width) for _ in "qkv"],
            attention_out=draw.matrix(width, width),
            mlp_norm=draw.norm_weight(width),
            gate_up=draw.matrix(2 * shape.inner, width),
            down=draw.matrix(width, shape.inner),
        )

    windows = tuple(shape.window if i % 3 else None for i in range(shape.layers))
    return modernbert.Model(
        embedding=draw.normal(shape.vocabulary, width),
        embedding_norm=draw.norm_weight(width),
        layers=[layer(index) for index in range(shape.layers)],
        final_norm=draw.norm_weight(width),
        head=None,
        global_rope=po.rope_cache(_POSITIONS, shape.head_dim, theta=160000.0),
        local_rope=po.rope_cache(_POSITIONS, shape.head_dim),
        config=modernbert.Config(shape.head_dim, 1e-5, windows, _POSITIONS),
    )
