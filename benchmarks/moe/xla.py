"""The usual ways to write these ops in plain JAX. They trust their inputs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.references.activation import silu_and_mul


@jax.jit
def router_gemm(x: Array, weight: Array) -> Array:
    """As one fused reduction, which beats a matmul on a few tokens."""
    return (x.astype(jnp.float32)[:, None] * weight.astype(jnp.float32)[None]).sum(-1)


@partial(jax.jit, static_argnums=1)
def topk_softmax(logits: Array, k: int) -> tuple[Array, Array]:
    best, ids = lax.top_k(logits, k)
    return jax.nn.softmax(best), ids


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
    """Every expert on every token."""
    shares = (jax.nn.one_hot(ids, len(down)) * weights[..., None]).sum(1)
    hidden = silu_and_mul(jnp.einsum("th,egh->etg", x, gate_up), None)
    y = jnp.einsum("eti,ehi->eth", hidden, down)
    return (y * shares.T[..., None]).sum(0).astype(x.dtype)
