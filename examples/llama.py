"""A Llama-architecture model on pallas-ops, with a KV cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import pallas_ops as po


@dataclass(frozen=True)
class Config:
    kv_heads: int
    head_dim: int
    eps: float
    max_positions: int
    stop_tokens: tuple[int, ...]


Matrix = Array | po.MarlinWeight | po.NVFP4Array
"""`[out, in]`, as checkpoints store them, but that a `MarlinWeight` is `[in, out]`."""


class Layer(NamedTuple):
    """`qkv` and `gate_up` are one matrix each, unless act-order keeps their parts apart."""

    attention_norm: Array
    qkv: list[Matrix]
    attention_out: Matrix
    mlp_norm: Array
    gate_up: list[Matrix]
    down: Matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    embedding: Array
    layers: list[Layer]
    final_norm: Array
    unembedding: Array
    rope: Array
    config: Config = field(metadata={"static": True})


KVCache = list[tuple[Array, Array]]
"""Each layer's keys and values, `[positions, kv_heads, head_dim]`."""


def empty_cache(model: Model, positions: int) -> KVCache:
    shape = (positions, model.config.kv_heads, model.config.head_dim)
    return [(jnp.zeros(shape, model.embedding.dtype),) * 2 for _ in model.layers]


def forward(
    model: Model, tokens: Array, start: Array | int, cache: KVCache
) -> tuple[Array, KVCache]:
    """The final hidden states of `tokens`, which follow `start` tokens that are in the cache."""
    eps = model.config.eps
    positions = start + jnp.arange(len(tokens))
    residual = model.embedding[tokens]
    norms = [layer.attention_norm for layer in model.layers] + [model.final_norm]
    x, new_cache = po.rms_norm(residual, norms[0], eps=eps), []
    for layer, next_norm, layer_cache in zip(model.layers, norms[1:], cache, strict=True):
        x, layer_cache = _attend(model, layer, x, positions, *layer_cache)
        x, residual = po.add_rms_norm(x, residual, layer.mlp_norm, eps=eps)
        x = linear(po.silu_and_mul(*(linear(x, w) for w in layer.gate_up)), layer.down)
        x, residual = po.add_rms_norm(x, residual, next_norm, eps=eps)
        new_cache.append(layer_cache)
    return x, new_cache


def logits(model: Model, hidden: Array) -> Array:
    return jnp.matmul(hidden, model.unembedding.T, preferred_element_type=jnp.float32)


def linear(x: Array, w: Matrix) -> Array:
    if isinstance(w, po.MarlinWeight):
        return po.marlin_matmul(x, w)
    return po.nvfp4_matmul(x, w) if isinstance(w, po.NVFP4Array) else x @ w.T


def _attend(
    model: Model, layer: Layer, x: Array, positions: Array, keys: Array, values: Array
) -> tuple[Array, tuple[Array, Array]]:
    heads = jnp.concatenate([linear(x, w) for w in layer.qkv], -1)
    heads, kv_heads = heads.reshape(len(x), -1, model.config.head_dim), model.config.kv_heads
    q, k, v = jnp.split(heads, [heads.shape[1] - 2 * kv_heads, heads.shape[1] - kv_heads], 1)
    q, _, keys, values = po.apply_rope_and_cache(
        q, k, v, positions, model.rope, keys, values, positions
    )
    is_visible = jnp.arange(len(keys)) <= positions[:, None]
    heads = jax.nn.dot_product_attention(q, keys, values, mask=is_visible[None])
    return linear(heads.reshape(len(x), -1), layer.attention_out), (keys, values)
