"""A product with a matrix of floats, and what the products with quantised ones share."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .activation import silu_and_mul


def linear(x: Array, weight: Array, *, gated: bool = False) -> Array:
    return finished(product_in_f32(x, weight.T), gated, x.dtype)


def finished(product: Array, gated: bool, dtype: DTypeLike) -> Array:
    return (silu_and_mul(product, None) if gated else product).astype(dtype)


def product_in_f32(x: Array, w: Array) -> Array:
    """A GPU is fastest given the halves as they are, which a CPU does not always accept."""
    product = partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    return lax.platform_dependent(
        x, w, cpu=lambda x, w: product(x.astype(jnp.float32), w), default=product
    )
