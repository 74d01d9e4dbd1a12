"""The examples' attention, latent attention and delta net in plain JAX, with no pages.

Each takes `[sequences, N, channels]` of a layer's projections. With a `start` it decodes one token
of each sequence, all at that position, which saves a scatter. With None it reads whole prompts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_ops as po
from examples.blocks.attention import Attention
from examples.blocks.common import Config, State, apart
from examples.blocks.delta_net import DeltaNet
from examples.blocks.latent import LatentAttention

_einsum_in_f32 = partial(jnp.einsum, preferred_element_type=jnp.float32)


class Step(NamedTuple):
    """`attend` is like `jax.nn.dot_product_attention`, and `angles` are the tokens' rope rows."""

    config: Config
    attend: Callable[..., Array]
    angles: Array
    start: Array | None

    def written(self, state: State, *new: Array) -> State:
        write = partial(lax.dynamic_update_slice_in_dim, axis=1)
        first = 0 if self.start is None else self.start
        return tuple(write(cache, x, first) for cache, x in zip(state, new, strict=False))


def rms_norm(x: Array, weight: Array, eps: float, offset: float = 0) -> Array:
    wide, weight = x.astype(jnp.float32), weight.astype(jnp.float32) + offset if offset else weight
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


def rotate(x: Array, angles: Array) -> Array:
    cos, sin = jnp.split(angles[:, None], 2, -1)
    first, second, rest = jnp.split(x, [cos.shape[-1], angles.shape[-1]], -1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*halves, rest], -1).astype(x.dtype)


def split_heads(config: Config, joined: Array) -> list[Array]:
    """Returns q, k and v, `[..., heads, head_dim]`."""
    heads = joined.reshape(*joined.shape[:-1], -1, config.head_dim)
    return jnp.split(heads, [heads.shape[-2] - i * config.kv_heads for i in (2, 1)], -2)


def _attention(own: Attention, step: Step, joined: Array, state: State) -> tuple[Array, State]:
    config, (q, k, v) = step.config, split_heads(step.config, joined)
    if own.is_gated:
        q, gate = q[:, :, ::2], q[:, :, 1::2]
    if own.q_norm is not None and own.k_norm is not None:
        q, k = rms_norm(q, own.q_norm, config.eps), rms_norm(k, own.k_norm, config.eps)
    q, k = rotate(q, step.angles), rotate(k, step.angles)
    state = step.written(state, k, v)
    if step.start is None:
        assert own.sinks is None
        y = step.attend(q, k, v, is_causal=True)
    elif own.sinks is None:
        y = step.attend(q, *state, key_value_seq_lengths=jnp.full(len(q), step.start + 1))
    else:
        y = _with_sinks(q, *state, step.start, own.window, own.sinks)
    return y * jax.nn.sigmoid(gate) if own.is_gated else y, state


def _with_sinks(*arrays: Any) -> Array:
    """cuDNN has no sinks. A window reads only its own keys."""
    q, k, v, start, window, sinks = arrays
    size = k.shape[1] if window is None else min(window + 1, k.shape[1])
    first = jnp.maximum(start + 1 - size, 0)
    k, v = (lax.dynamic_slice_in_dim(x, first, size, 1) for x in (k, v))
    by_group = q.reshape(len(q), k.shape[2], -1, q.shape[-1])
    logits = _einsum_in_f32("bhgd,bkhd->bhgk", by_group, k) * q.shape[-1] ** -0.5
    logits = jnp.where(first + jnp.arange(size) <= start, logits, -jnp.inf)
    total = jnp.logaddexp(jax.nn.logsumexp(logits, -1), sinks.reshape(by_group.shape[1:3]))
    return jnp.einsum("bhgk,bkhd->bhgd", jnp.exp(logits - total[..., None]).astype(v.dtype), v)


def _latent(own: LatentAttention, step: Step, joined: Array, state: State) -> tuple[Array, State]:
    (heads, width, rank), config = own.k_up.shape, step.config
    q, latent, k_rope = apart([joined], rank, config.head_dim)
    assert own.q_norm is not None
    q = rms_norm(q, own.q_norm, config.eps) @ jnp.asarray(own.q_up).T
    q, q_rope = jnp.split(q.reshape(*q.shape[:2], heads, -1), [width], -1)
    q_rope, k_rope = rotate(q_rope, step.angles), rotate(k_rope[:, :, None], step.angles)
    latent = rms_norm(latent, own.kv_norm, config.eps)
    [cache] = step.written(state, jnp.concatenate([latent, k_rope[:, :, 0]], -1))
    if step.start is None:  # `jax.nn` wants values as wide as the keys.
        v_up = jnp.pad(own.v_up, [(0, 0), (0, config.head_dim), (0, 0)])
        k, v = (jnp.einsum("btr,hdr->bthd", latent, up) for up in (own.k_up, v_up))
        q, k = jnp.concatenate([q, q_rope], -1), jnp.concatenate([k, k_rope.repeat(heads, 2)], -1)
        return step.attend(q, k, v, is_causal=True)[..., :width], (cache,)
    absorbed = jnp.concatenate([jnp.einsum("bhd,hdr->bhr", q[:, 0], own.k_up), q_rope[:, 0]], -1)
    logits = _einsum_in_f32("bhr,bkr->bhk", absorbed, cache) * (config.attention_scale or 1)
    probs = jax.nn.softmax(logits, where=jnp.arange(cache.shape[1]) <= step.start)
    mixed = jnp.einsum("bhk,bkr->bhr", probs.astype(cache.dtype), cache)[..., :rank]
    return jnp.einsum("bhr,hdr->bhd", mixed, own.v_up), (cache,)


def _delta_net(own: DeltaNet, step: Step, joined: Array, state: State) -> tuple[Array, State]:
    """A prompt takes the chunked reference."""
    (sequences, count, _), heads, dim = joined.shape, len(own.decay_bias), len(own.norm)
    qkv, z, b, a = apart([joined], heads * dim, heads, heads)
    recent, memory = state if step.start is not None else jax.tree.map(jnp.zeros_like, state)
    window, taps = jnp.concatenate([recent.mT, qkv], 1), own.conv.astype(jnp.float32).T
    mixed = jax.nn.silu(sum(window[:, i : i + count] * tap for i, tap in enumerate(taps)))
    parts = apart([mixed.astype(joined.dtype)], own.key_heads * own.key_dim, heads * dim)
    q, k, v, z = (x.reshape(sequences, count, -1, dim) for x in (*parts, z))
    rate = jnp.exp(own.log_decay_rate.astype(jnp.float32))
    g = -rate * jax.nn.softplus(a.astype(jnp.float32) + own.decay_bias)
    arrays = q, k, v, g, jax.nn.sigmoid(b.astype(jnp.float32))
    if step.start is None:
        packed, offsets = (lax.collapse(x, 0, 2) for x in arrays), jnp.arange(sequences + 1) * count
        options: dict[str, Any] = {"cu_seqlens": offsets, "state": memory, "implementation": "xla"}
        y, memory = po.gated_delta_rule(*packed, **options)
    else:
        y, memory = _delta_step(memory, *(x[:, 0].astype(jnp.float32) for x in arrays))
    y = rms_norm(y.reshape(z.shape).astype(z.dtype), own.norm, step.config.eps)
    return y * jax.nn.silu(z), (window[:, count:].mT, memory)


def _delta_step(memory: Array, *token: Array) -> tuple[Array, Array]:
    """Both products take the old state, so that one pass reads it and one more writes it."""
    q, k, v, g, beta = token
    q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1) for x in (q * q.shape[-1] ** -0.5, k))
    decayed = memory * jnp.exp(g)[..., None, None]
    by_q, by_k = ((decayed * x[..., None]).sum(-2) for x in (q, k))
    delta = beta[..., None] * (v - by_k)
    y = by_q + (q * k).sum(-1, keepdims=True) * delta
    return y, decayed + k[..., None] * delta[..., None, :]


MIXERS: dict[type, Callable[[Any, Step, Array, State], tuple[Array, State]]] = {
    Attention: _attention,
    LatentAttention: _latent,
    DeltaNet: _delta_net,
}
