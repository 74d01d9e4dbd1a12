"""Llama and its relatives on pallas-ops, dense or with experts, with a paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    experts_per_token: int = 0
    renormalize: bool = True
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    logit_scale: float = 1.0


Matrix = Array | po.MarlinWeight | po.NVFP4Array | po.FP8Weight | po.MXFP4Array
"""`[out, in]`, as checkpoints store them, but that a `MarlinWeight` is `[in, out]`."""


class Dense(NamedTuple):
    gate_up: list[Matrix]
    down: Matrix


class Experts(NamedTuple):
    router: Array
    gate_up: Array
    down: Array


class Layer(NamedTuple):
    """`qkv` and a dense `gate_up` are one matrix each, unless act-order keeps their parts apart.

    Qwen3 has `q_norm` and `k_norm`, for each head of the queries and of the keys.
    """

    attention_norm: Array
    qkv: list[Matrix]
    attention_out: Matrix
    mlp_norm: Array
    mlp: Dense | Experts
    q_norm: Array | None = None
    k_norm: Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    embedding: Array
    layers: list[Layer]
    final_norm: Array
    unembedding: Array
    rope: Array
    config: Config = field(metadata={"static": True})


PAGE_SIZE = 16


class KVCache(NamedTuple):
    """Each layer's keys and values, `[pages, PAGE_SIZE, kv_heads, head_dim]`, and their table."""

    layers: list[tuple[Array, Array]]
    page_table: Array

    def slots(self, sequences: Array, positions: Array) -> Array:
        return (
            self.page_table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        )


def empty_cache(model: Model, sequences: int, positions: int) -> KVCache:
    pages = -(-positions // PAGE_SIZE)
    shape = sequences * pages, PAGE_SIZE, model.config.kv_heads, model.config.head_dim
    layers = [(jnp.zeros(shape, model.embedding.dtype),) * 2 for _ in model.layers]
    return KVCache(layers, jnp.arange(sequences * pages).reshape(sequences, pages))


def prefill(
    model: Model,
    tokens: Array,
    cu_seqlens: Array,
    cache: KVCache,
    attention: Callable[..., Array] = po.varlen_attention,
) -> tuple[Array, KVCache]:
    """The final hidden states of whole prompts that lie end to end."""
    rows = jnp.arange(len(tokens))
    sequences = jnp.searchsorted(cu_seqlens, rows, side="right", method="compare_all") - 1

    def attend(q: Array, k: Array, v: Array, keys: Array, values: Array) -> Array:
        return attention(q, k, v, cu_seqlens, causal=True, scale=model.config.attention_scale)

    return _forward(model, tokens, sequences, rows - cu_seqlens[sequences], cache, attend)


def extend(model: Model, tokens: Array, starts: Array, cache: KVCache) -> tuple[Array, KVCache]:
    """Those of `[sequences, N]` tokens, each row of which follows `starts` tokens in the cache."""
    count = tokens.shape[1]

    def attend(q: Array, k: Array, v: Array, keys: Array, values: Array) -> Array:
        by_sequence = q.reshape(*tokens.shape, *q.shape[1:])
        lengths, scale = starts + count, model.config.attention_scale
        return po.paged_attention(by_sequence, keys, values, cache.page_table, lengths, scale=scale)

    sequences, offsets = jnp.divmod(jnp.arange(tokens.size), count)
    positions = starts[sequences] + offsets
    hidden, new_cache = _forward(model, tokens.ravel(), sequences, positions, cache, attend)
    return hidden.reshape(*tokens.shape, -1), new_cache


def logits(model: Model, hidden: Array) -> Array:
    products = jnp.matmul(hidden, model.unembedding.T, preferred_element_type=jnp.float32)
    return products * model.config.logit_scale


def _forward(
    model: Model,
    tokens: Array,
    sequences: Array,
    positions: Array,
    cache: KVCache,
    attend: Callable[..., Array],
) -> tuple[Array, KVCache]:
    eps, slots = model.config.eps, cache.slots(sequences, positions)
    x, layers = po.gather_rows(model.embedding, tokens) * model.config.embedding_scale, []
    for layer, (keys, values) in zip(model.layers, cache.layers, strict=True):
        qkv = jnp.concatenate(
            [po.linear(x, w, norm=layer.attention_norm, eps=eps) for w in layer.qkv], -1
        )
        q, k, v, keys, values = po.split_rope_and_cache(
            qkv.reshape(len(x), -1, model.config.head_dim),
            positions,
            model.rope,
            keys,
            values,
            slots,
            q_norm=layer.q_norm,
            k_norm=layer.k_norm,
            eps=eps,
        )
        heads = attend(q, k, v, keys, values).reshape(len(x), -1)
        x = po.linear(heads, layer.attention_out, residual=x)
        x = _with_feed_forward(model.config, layer.mlp, layer.mlp_norm, x)
        layers.append((keys, values))
    return po.rms_norm(x, model.final_norm, eps=eps), cache._replace(layers=layers)


def _with_feed_forward(config: Config, mlp: Dense | Experts, norm: Array, x: Array) -> Array:
    if isinstance(mlp, Dense):
        gate_up: Any = mlp.gate_up if len(mlp.gate_up) == 2 else mlp.gate_up[0]
        inner = po.linear(x, gate_up, norm=norm, eps=config.eps, gated=True)
        return po.linear(inner, mlp.down, residual=x)
    normed = po.rms_norm(x, norm, eps=config.eps)
    scores = po.router_gemm(normed, mlp.router)
    weights, ids = po.topk_softmax(scores, config.experts_per_token, renormalize=config.renormalize)
    return x + po.fused_moe(normed, weights, ids, mlp.gate_up, mlp.down)
