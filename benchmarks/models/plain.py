"""The same models in plain JAX, written for speed: joined matrices, and caches with no pages."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.attention.xla import banded
from benchmarks.moe import xla
from examples import decoder, modernbert
from examples.blocks.common import Config
from examples.blocks.mlp import Dense

_LOGIT_ROWS = 512

Caches = list[tuple[Array, Array]]
"""Each layer's keys and values, `[sequences, positions, kv_heads, head_dim]`."""


class Form(NamedTuple):
    """The choices whose best depends on the shape."""

    attention: Literal["cudnn", "xla"]
    experts: Callable[..., Array] = xla.dense_layer
    packs: bool = False

    def attend(self, q: Array, k: Array, v: Array, **options: Any) -> Array:
        return jax.nn.dot_product_attention(q, k, v, implementation=self.attention, **options)


def prefill(
    form: Form, model: decoder.Model, tokens: Array, caches: Caches
) -> tuple[Array, Caches]:
    """The final hidden states of `[sequences, N]` tokens."""

    def attend(q: Array, k: Array, v: Array, keys: Array, values: Array) -> Array:
        return form.attend(q, k, v, is_causal=True)

    return _forward(form, model, tokens, 0, caches, attend)


def extend(
    form: Form, model: decoder.Model, tokens: Array, start: Array, caches: Caches
) -> tuple[Array, Caches]:
    """Those of `[sequences, 1]` tokens. They share one position, which saves a scatter."""

    def attend(q: Array, k: Array, v: Array, keys: Array, values: Array) -> Array:
        return form.attend(q, keys, values, key_value_seq_lengths=jnp.full(len(q), start + 1))

    return _forward(form, model, tokens, start, caches, attend)


def surprise(form: Form, model: decoder.Model, tokens: Array, targets: Array) -> Array:
    """The mean cross-entropy on `[sequences, N]` tokens. A backward pass computes layers again."""
    angles, x = model.rope[: tokens.shape[1]], model.embedding[tokens]

    @jax.checkpoint
    def run(x: Array, layer: Any) -> Array:
        return _layer(form, model.config, layer, x, angles, partial(form.attend, is_causal=True))

    @jax.checkpoint
    def of_row(row: tuple[Array, Array]) -> Array:
        return -jax.nn.log_softmax(decoder.logits(model, row[0]))[row[1]]

    hidden = _rms_norm(reduce(run, model.layers, x), model.final_norm, model.config.eps)
    rows = hidden.reshape(tokens.size, -1), targets.ravel()
    return lax.map(of_row, rows, batch_size=_LOGIT_ROWS).mean()


def _forward(
    form: Form, model: Any, tokens: Array, start: Any, caches: Caches, attend: Callable[..., Array]
) -> tuple[Array, Caches]:
    x, written = model.embedding[tokens], []
    write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
    angles = lax.dynamic_slice_in_dim(model.rope, start, tokens.shape[1])

    def with_cache(cache: tuple[Array, Array], q: Array, k: Array, v: Array) -> Array:
        written.append((write(cache[0], k), write(cache[1], v)))
        return attend(q, k, v, *written[-1])

    for layer, cache in zip(model.layers, caches, strict=True):
        x = _layer(form, model.config, layer, x, angles, partial(with_cache, cache))
    return _rms_norm(x, model.final_norm, model.config.eps), written


def _layer(
    form: Form, config: Config, layer: Any, x: Array, angles: Array, attend: Callable[..., Array]
) -> Array:
    norm, tokens = partial(_rms_norm, eps=config.eps), x.shape[:2]
    joined = _project(norm(x, layer.attention_norm), layer.qkv[0])
    heads = joined.reshape(*tokens, -1, config.head_dim)
    q, k, v = jnp.split(heads, [heads.shape[2] - i * config.kv_heads for i in (2, 1)], 2)
    if layer.mixer.q_norm is not None:
        q, k = norm(q, layer.mixer.q_norm), norm(k, layer.mixer.k_norm)
    mixed = attend(_rotate(q, angles), _rotate(k, angles), v).reshape(*tokens, -1)
    x += _project(mixed, layer.attention_out)
    rows = norm(x, layer.mlp_norm).reshape(-1, x.shape[2])
    return x + _feed_forward(form, config, layer.mlp, rows).reshape(x.shape)


def _project(x: Array, weight: Any) -> Array:
    if not isinstance(weight, decoder.Adapted):
        return x @ weight.T
    frozen, down, up = (w.astype(x.dtype) for w in jax.tree.leaves(weight))
    return x @ frozen.T + x @ down.T @ up.T


def _feed_forward(form: Form, config: Config, mlp: Any, x: Array) -> Array:
    if isinstance(mlp, Dense):
        return _gated(jax.nn.silu, x, mlp.gate_up[0], mlp.down)
    scores = jnp.matmul(x, mlp.router.T, preferred_element_type=jnp.float32)
    weights, ids = xla.topk_softmax(scores, config.experts_per_token)
    return form.experts(x, weights, ids, mlp.gate_up[0], mlp.down)


def encode(form: Form, model: modernbert.Model, tokens: Array, lengths: Array) -> Array:
    """Returns the final hidden states of padded `[sequences, N]` tokens."""
    at = jnp.arange(tokens.shape[1])

    def attend(q: Array, k: Array, v: Array, window: int | None) -> Array:
        # cuDNN has no window that looks ahead, so it takes that as a mask.
        mask = None if window is None else (jnp.abs(at - at[:, None]) <= window)[None, None]
        limits = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return form.attend(q, k, v, mask=mask, **limits)

    return _encode(model, tokens, at, attend)


def encode_packed(
    form: Form, longest: int, model: modernbert.Model, tokens: Array, offsets: Array
) -> Array:
    """Returns those of packed tokens. Only a layer with no window pads them, for its attention."""
    rows, lengths = jnp.arange(len(tokens)), jnp.diff(offsets)
    sequence = (rows[:, None] >= offsets[1:]).sum(1)
    position, padded = rows - offsets[sequence], offsets[:-1, None] + jnp.arange(longest)

    def attend(q: Array, k: Array, v: Array, window: int | None) -> Array:
        if window is not None:
            return banded(q, k, v, sequence, window=window, backend=form.attention)
        q, k, v = (x.take(padded, axis=0, mode="clip") for x in (q, k, v))
        limits = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return form.attend(q, k, v, **limits)[sequence, position]

    return _encode(model, tokens, position, attend)


def _encode(
    model: modernbert.Model, tokens: Array, positions: Array, attend: Callable[..., Array]
) -> Array:
    """The residual is in f32, like ours."""
    config, dtype = model.config, model.embedding.dtype
    norm = partial(_layer_norm, eps=config.eps)
    gelu = partial(jax.nn.gelu, approximate=False)
    residual = norm(model.embedding[tokens].astype(jnp.float32), model.embedding_norm)
    for layer, window in zip(model.layers, config.windows, strict=True):
        x = residual if layer.attention_norm is None else norm(residual, layer.attention_norm)
        x = x.astype(dtype)
        q, k, v = ((x @ w.T).reshape(*tokens.shape, -1, config.head_dim) for w in layer.qkv)
        angles = (model.global_rope if window is None else model.local_rope)[positions]
        heads = attend(_rotate(q, angles), _rotate(k, angles), v, window)
        residual += heads.reshape(x.shape) @ layer.attention_out.T
        x = norm(residual, layer.mlp_norm).astype(dtype)
        residual += _gated(gelu, x, layer.gate_up, layer.down)
    return norm(residual, model.final_norm)


def _gated(activation: Callable[[Array], Array], x: Array, gate_up: Any, down: Any) -> Array:
    gate, up = jnp.split((x @ gate_up.T).astype(jnp.float32), 2, -1)
    return (activation(gate) * up).astype(x.dtype) @ down.T


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


def _layer_norm(x: Array, weight: Array, eps: float) -> Array:
    return jax.nn.standardize(x, epsilon=eps) * weight


def _rotate(x: Array, angles: Array) -> Array:
    (cos, sin), (first, second) = jnp.split(angles[:, None], 2, -1), jnp.split(x, 2, -1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(halves, -1).astype(x.dtype)
