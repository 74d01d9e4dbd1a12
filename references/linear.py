"""A product with a matrix of floats, and what the products with quantised ones share."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .activation import silu_and_mul
from .norm import rms_norm


def linear(
    x: Array,
    weight: Array,
    norm: Array | None = None,
    residual: Array | None = None,
    *,
    gated: bool = False,
    eps: float = 1e-6,
) -> Array:
    x = x if norm is None else rms_norm(x, norm, eps=eps)
    return finished(product_in_f32(x, weight.T), gated, residual, x.dtype)


def finished(product: Array, gated: bool, residual: Array | None, dtype: DTypeLike) -> Array:
    y = silu_and_mul(product, None) if gated else product
    return (y if residual is None else y + residual.astype(jnp.float32)).astype(dtype)


def product_in_f32(x: Array, w: Array) -> Array:
    """A GPU is fastest given the halves as they are, which a CPU does not always accept."""
    product = partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    return lax.platform_dependent(
        x, w, cpu=lambda x, w: product(x.astype(jnp.float32), w), default=product
    )
