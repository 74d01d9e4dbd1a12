"""Ways to write packed attention with `jax.nn.dot_product_attention`."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

Backend = Literal["cudnn", "xla"]


def banded(
    q: Array,
    k: Array,
    v: Array,
    sequence: Array,
    *,
    window: int,
    backend: Backend,
    block: int = 128,
) -> Array:
    """Each `block` of packed queries attends to the band of keys that its windows cover."""
    tokens = len(q)
    rows = jnp.arange(tokens + -tokens % block).reshape(-1, block)
    keys = rows[:, :1] - window + jnp.arange(block + 2 * window)
    own, theirs = (sequence.take(i, mode="clip") for i in (rows, keys))
    is_near = (jnp.abs(rows[:, :, None] - keys[:, None]) <= window) & (keys[:, None] >= 0)
    mask = is_near & (keys[:, None] < tokens) & (own[:, :, None] == theirs[:, None])
    blocks = jnp.pad(q, [(0, -tokens % block), (0, 0), (0, 0)]).reshape(*rows.shape, *q.shape[1:])
    k, v = (x.take(keys, axis=0, mode="clip") for x in (k, v))
    out = jax.nn.dot_product_attention(blocks, k, v, mask=mask[:, None], implementation=backend)
    return out.reshape(-1, *out.shape[2:])[:tokens]
