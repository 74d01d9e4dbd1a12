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
from examples.blocks.common import Config, Matrix, Mixer
from examples.blocks.mlp import Dense, Experts
from examples.decoder import Layer, Model
from pallas_ops.quant.api.weight import QuantizedWeight

_POSITIONS = 16384


@dataclass(frozen=True)
class Shape:
    """A decoder like Llama or Qwen3, or an encoder. `families` has those that differ further."""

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

    @property
    def config(self) -> Config:
        return Config(self.kv_heads, self.head_dim, 1e-6, _POSITIONS, (), self.experts_per_token)

    @property
    def rotary_dim(self) -> int:
        return self.head_dim

    def layer(self, draw: "Draw", index: int) -> Layer:
        norms: Any = [draw.norm_weight(self.head_dim) for _ in range(2 * self.has_head_norms)]
        mlp = self.routed(draw) if self.experts else self.dense(draw)
        rows = (self.heads + 2 * self.kv_heads) * self.head_dim
        return self.around(draw, Attention(*norms), rows, self.heads * self.head_dim, mlp)

    def around(self, draw: "Draw", mixer: Mixer, takes: int, gives: int, mlp: Any) -> Layer:
        """A layer for a mixer that `takes` and `gives` so many channels."""
        return Layer(
            attention_norm=draw.norm_weight(self.width),
            qkv=[self.projection(draw, takes, self.width)],
            mixer=mixer,
            attention_out=self.projection(draw, self.width, gives),
            mlp_norm=draw.norm_weight(self.width),
            mlp=mlp,
        )

    def dense(self, draw: "Draw", *stack: int) -> Dense:
        gate_up, down = (*stack, 2 * self.inner, self.width), (*stack, self.width, self.inner)
        return Dense([self.projection(draw, *gate_up)], self.projection(draw, *down))

    def routed(self, draw: "Draw", **others: Any) -> Experts:
        stacks = self.dense(draw, self.experts)
        return Experts(draw.matrix(self.experts, self.width), stacks.gate_up, stacks.down, **others)

    def projection(self, draw: "Draw", *shape: int) -> Matrix:
        return draw.matrix(*shape)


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
    draw = Draw(shape.dtype)
    return Model(
        embedding=draw.normal(shape.vocabulary, shape.width),
        layers=[shape.layer(draw, index) for index in range(shape.layers)],
        final_norm=draw.norm_weight(shape.width),
        unembedding=draw.matrix(shape.vocabulary, shape.width),
        rope=po.rope_cache(_POSITIONS, shape.rotary_dim, theta=500000.0),
        config=shape.config,
    )


def in_int4(model: Model) -> Model:
    """The model with its layers in groups of 128."""
    layers = jax.tree.map(lambda w: w if w.ndim == 1 else _quantize(w), model.layers)
    return replace(model, layers=layers)


def in_floats(model: Model) -> Model:
    """The same values with no weight quantised."""

    def unpacked(w: Any) -> Array:
        return _dequantize(w, model.embedding.dtype) if isinstance(w, QuantizedWeight) else w

    return jax.tree.map(unpacked, model, is_leaf=lambda x: isinstance(x, QuantizedWeight))


_quantize = jax.jit(lambda w: po.MarlinWeight.quantize(w.T, bits=4, group_size=128))


@partial(jax.jit, static_argnums=1)
def _dequantize(w: Any, dtype: DTypeLike) -> Array:
    return w.dequantize(dtype).T if isinstance(w, po.MarlinWeight) else w.dequantize(dtype)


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
