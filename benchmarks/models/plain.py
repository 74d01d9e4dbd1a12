"""The same models in plain JAX, written for speed: joined matrices, and caches with no pages."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.attention.xla import banded
from benchmarks.models.plain_mixers import MIXERS, Step, rms_norm, rotate
from benchmarks.moe import xla
from examples import decoder, modernbert
from examples.blocks.common import Config, State
from examples.blocks.mlp import Dense

_LOGIT_ROWS = 512

Caches = list[State]
"""Each layer's state, with `[sequences, positions]` where ours has pages."""


class Form(NamedTuple):
    """The choices whose best depends on the shape.

    Attributes:
      reduces: Whether decoding has the highest precision, at which XLA takes a lone token's
        products as reductions and not as matmuls.
    """

    attention: Literal["cudnn", "xla"]
    experts: Callable[..., Array] = xla.dense_layer
    packs: bool = False
    reduces: bool = False

    def attend(self, q: Array, k: Array, v: Array, **options: Any) -> Array:
        return jax.nn.dot_product_attention(q, k, v, implementation=self.attention, **options)


def forward(
    form: Form, model: decoder.Model, tokens: Array, start: Array | None, caches: Caches
) -> tuple[Array, Caches]:
    """The final hidden states of `[sequences, N]` tokens. See `plain_mixers` for `start`."""
    angles = lax.dynamic_slice_in_dim(model.rope, 0 if start is None else start, tokens.shape[1])
    step, x, written = Step(model.config, form.attend, angles, start), model.embedding[tokens], []
    for own, cache in zip(model.layers, caches, strict=True):
        x, cache = layer(form, model.config, own, x, partial(_mix, own, step, cache))
        written.append(cache)
    return _norm(model.config, x, model.final_norm), written


def logits(model: decoder.Model, hidden: Array) -> Array:
    weight: Any = model.unembedding
    return jnp.matmul(hidden, weight.T, preferred_element_type=jnp.float32)


def surprise(form: Form, model: decoder.Model, tokens: Array, targets: Array) -> Array:
    """The mean cross-entropy on `[sequences, N]` tokens. A backward pass computes layers again."""
    step = Step(model.config, form.attend, model.rope[: tokens.shape[1]], None)

    @jax.checkpoint
    def run(x: Array, own: Any) -> Array:
        return layer(form, model.config, own, x, partial(_mix, own, step, ()))[0]

    @jax.checkpoint
    def of_row(row: tuple[Array, Array]) -> Array:
        return -jax.nn.log_softmax(logits(model, row[0]))[row[1]]

    x = reduce(run, model.layers, model.embedding[tokens])
    rows = _norm(model.config, x, model.final_norm).reshape(tokens.size, -1), targets.ravel()
    return lax.map(of_row, rows, batch_size=_LOGIT_ROWS).mean()


def layer(
    form: Form, config: Config, own: decoder.Layer, x: Array, mix: Callable[[Array], Any]
) -> tuple[Array, State]:
    """`mix` takes the joined projections, and returns its result and the layer's new state."""
    normed = _norm(config, x, own.attention_norm)
    mixed, state = mix(_project(normed, own.qkv[0], *own.qkv_bias or ()))
    x += _project(mixed.reshape(*x.shape[:-1], -1), own.attention_out, own.attention_out_bias)
    rows = _norm(config, x, own.mlp_norm).reshape(-1, x.shape[-1])
    return x + _feed_forward(form, config, own.mlp, rows).reshape(x.shape), state


def _mix(own: decoder.Layer, step: Step, state: State, joined: Array) -> tuple[Array, State]:
    return MIXERS[type(own.mixer)](own.mixer, step, joined, state)


def _norm(config: Config, x: Array, weight: Array) -> Array:
    return rms_norm(x, weight, config.eps, config.norm_offset)


def _project(x: Array, weight: Any, bias: Array | None = None) -> Array:
    if not isinstance(weight, decoder.Adapted):
        return x @ weight.T if bias is None else x @ weight.T + bias
    frozen, down, up = (w.astype(x.dtype) for w in jax.tree.leaves(weight))
    return x @ frozen.T + x @ down.T @ up.T


def _feed_forward(form: Form, config: Config, mlp: Any, x: Array) -> Array:
    if isinstance(mlp, Dense):
        return _gated(jax.nn.silu, x, mlp.gate_up[0], mlp.down)
    scores = jnp.matmul(x, mlp.router.T, preferred_element_type=jnp.float32)
    scores += 0 if mlp.logit_bias is None else mlp.logit_bias
    if mlp.rank_bias is None:
        weights, ids = xla.topk_softmax(scores, config.experts_per_token)
    else:
        weights, ids = xla.grouped_topk(
            scores, config.experts_per_token, mlp.rank_bias, *mlp.groups
        )
    if mlp.down_bias is not None:
        return xla.gpt_oss_layer(
            x, weights, ids, mlp.gate_up, mlp.down, *mlp.gate_up_bias, mlp.down_bias
        )
    y = form.experts(x, weights, ids, mlp.gate_up, mlp.down)
    if mlp.shared is None:
        return y
    gate = 1 if mlp.shared_gate is None else jax.nn.sigmoid(x @ mlp.shared_gate)[:, None]
    return y + gate * _feed_forward(form, config, mlp.shared, x)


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
    for own, window in zip(model.layers, config.windows, strict=True):
        x = residual if own.attention_norm is None else norm(residual, own.attention_norm)
        x = x.astype(dtype)
        q, k, v = ((x @ w.T).reshape(*tokens.shape, -1, config.head_dim) for w in own.qkv)
        angles = (model.global_rope if window is None else model.local_rope)[positions]
        heads = attend(rotate(q, angles), rotate(k, angles), v, window)
        residual += heads.reshape(x.shape) @ own.attention_out.T
        x = norm(residual, own.mlp_norm).astype(dtype)
        residual += _gated(gelu, x, own.gate_up, own.down)
    return norm(residual, model.final_norm)


def _gated(activation: Callable[[Array], Array], x: Array, gate_up: Any, down: Any) -> Array:
    gate, up = jnp.split((x @ gate_up.T).astype(jnp.float32), 2, -1)
    return (activation(gate) * up).astype(x.dtype) @ down.T


def _layer_norm(x: Array, weight: Array, eps: float) -> Array:
    return jax.nn.standardize(x, epsilon=eps) * weight
