"""The usual ways to write these ops in plain JAX. They trust their inputs."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.references.activation import gated_unit, silu_and_mul


@jax.jit
def router_gemm(x: Array, weight: Array) -> Array:
    """One fused reduction beats a matmul on a few tokens."""
    return (x.astype(jnp.float32)[:, None] * weight.astype(jnp.float32)[None]).sum(-1)


@partial(jax.jit, static_argnums=1)
def topk_softmax(logits: Array, k: int) -> tuple[Array, Array]:
    best, ids = lax.top_k(logits, k)
    return jax.nn.softmax(best), ids


def grouped_topk(logits: Array, k: int, bias: Array, groups: int, kept: int) -> tuple[Array, Array]:
    scores = jax.nn.sigmoid(logits)
    ranks = (scores + bias).reshape(len(scores), groups, -1)
    by_group = lax.top_k(ranks, 2)[0].sum(-1, keepdims=True)
    is_kept = (by_group.mT > by_group).sum(-1, keepdims=True) < kept
    _, ids = lax.top_k(jnp.where(is_kept, ranks, -jnp.inf).reshape(scores.shape), k)
    weights = jnp.take_along_axis(scores, ids, 1)
    return weights / weights.sum(1, keepdims=True), ids


@partial(jax.jit, static_argnums=1)
def sort_by_expert(ids: Array, experts: int) -> tuple[Array, Array]:
    return jnp.bincount(ids.ravel(), length=experts), jnp.argsort(ids.ravel())


@jax.jit
def grouped_matmul(x: Array, weights: Array, group_sizes: Array) -> Array:
    numbers = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
    return lax.ragged_dot_general(x, weights, group_sizes, numbers)


@jax.jit
def ragged_layer(x: Array, weights: Array, ids: Array, gate_up: Array, down: Array) -> Array:
    sizes, order = sort_by_expert(ids, len(down))
    hidden = silu_and_mul(grouped_matmul(x[order // ids.shape[1]], gate_up, sizes), None)
    y = grouped_matmul(hidden, down, sizes)[jnp.argsort(order)].reshape(*ids.shape, -1)
    return (y * weights[..., None]).sum(1).astype(x.dtype)


@jax.jit
def dense_layer(x: Array, weights: Array, ids: Array, gate_up: Array, down: Array) -> Array:
    """Every expert takes every token."""
    shares = (jax.nn.one_hot(ids, len(down)) * weights[..., None]).sum(1)
    hidden = silu_and_mul(jnp.einsum("th,egh->etg", x, gate_up), None)
    y = jnp.einsum("eti,ehi->eth", hidden, down)
    return (y * shares.T[..., None]).sum(0).astype(x.dtype)


@jax.jit
def gathered_layer(x: Array, weights: Array, ids: Array, gate_up: Array, down: Array) -> Array:
    """Each product is a reduction, into which XLA fuses the gather of the token's experts."""
    wide = partial(lax.convert_element_type, new_dtype=jnp.float32)
    hidden = silu_and_mul((wide(gate_up[ids]) * wide(x)[:, None, None]).sum(-1), None)
    y = (wide(down[ids]) * hidden[:, :, None]).sum(-1)
    return (y * weights[..., None]).sum(1).astype(x.dtype)


def gpt_oss_layer(x: Array, weights: Array, ids: Array, *stacks: Array) -> Array:
    """As `gathered_layer`, with biases after the two matrices, and gpt-oss's activation."""
    gate_up, down, gate_up_bias, down_bias = (stack[ids].astype(jnp.float32) for stack in stacks)
    gate, up = jnp.split((gate_up * x[:, None, None]).sum(-1) + gate_up_bias, 2, -1)
    y = (down * gated_unit(gate, up, "gpt_oss", None)[:, :, None]).sum(-1) + down_bias
    return (y * weights[..., None]).sum(1).astype(x.dtype)


def padded_layer(
    x: Array, weights: Array, ids: Array, gate_up: Array, down: Array, *, slack: float
) -> Array:
    """A batched matmul gives each expert `slack` times its share of the tokens.

    It is repeated until the busiest expert is done, so no token is dropped.
    """
    (tokens, k), experts = ids.shape, len(down)
    capacity = 8 * math.ceil(slack * ids.size / experts / 8)
    sizes, order = sort_by_expert(ids, experts)
    starts = jnp.cumsum(sizes) - sizes
    rank = jnp.argsort(order).reshape(tokens, k) - starts[ids]

    def add_round(i: Array, y: Array) -> Array:
        slots = order.take(starts[:, None] + i * capacity + jnp.arange(capacity), mode="clip")
        hidden = silu_and_mul(jnp.einsum("ech,egh->ecg", x[slots // k], gate_up), None)
        results = jnp.einsum("eci,ehi->ech", hidden, down)[ids, rank % capacity]
        return y + (results * jnp.where(rank // capacity == i, weights, 0)[..., None]).sum(1)

    rounds = (sizes.max() + capacity - 1) // capacity
    return lax.fori_loop(0, rounds, add_round, jnp.zeros(x.shape, jnp.float32)).astype(x.dtype)


def layers(tokens: int) -> dict[str, Callable[..., Array]]:
    """Returns the forms of a layer that may be the fastest on this many tokens."""
    forms: dict[str, Callable[..., Array]] = {"ragged_dot": ragged_layer, "dense": dense_layer}
    if tokens <= 16:
        return forms | {"gathered": gathered_layer}
    return forms | {f"padded {x}x": partial(padded_layer, slack=x) for x in (1.25, 2, 4)}
