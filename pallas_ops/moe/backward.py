"""The backward pass of a layer of experts, on `sort_by_expert` and the grouped GEMMs.

The forward pass keeps a joined gate and up, and those that can be sharded are computed again. The
routing weights go before the second product, so that nothing needs its result. The GEMMs gather the
tokens as they read them, and rows return to their tokens by a gather and a sum, in a fixed order.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops.gemm.api import INPUT_GRADIENT, WEIGHT_GRADIENT, grouped_matmul
from pallas_ops.gemm.grouped import is_quantized
from pallas_ops.moe.api.routing import sort_by_expert
from pallas_ops.references.linear import biased, finished
from pallas_ops.runtime import choice, dispatch
from pallas_ops.runtime.op import Backward


def _gradients(
    arrays: Sequence[Any],
    saved: Any,
    cotangents: Sequence[Array],
    *,
    implementation: str | None,
    activation: str,
    limit: float | None,
    quantize_input: bool,
    return_products: bool = False,
) -> tuple[Any, ...]:
    x, weights, ids, gate_up, down, experts, first_bias, last_bias, residual = arrays
    k, width = ids.shape[-1], x.shape[-1]
    with choice.implementation(implementation):
        counts, _, token, slot, expert = sort_by_expert(
            ids.reshape(-1, k) - experts[0, 0], len(down)
        )
    index, is_here, token = token * k + slot, expert >= 0, token.clip(0)
    tokens, dy = x.reshape(-1, width), cotangents[0].reshape(-1, width)
    chosen = choice.nearest(WEIGHT_GRADIENT, implementation)

    def multiply(a: Array, stack: Array, rows: Array | None) -> Array:
        return dispatch(INPUT_GRADIENT, a, stack, counts, rows, implementation=chosen)

    def weight_gradient(a: Array, b: Array, *rows: Array | None) -> Array:
        return dispatch(WEIGHT_GRADIENT, a, b, counts, *rows, implementation=chosen)

    def of_each_row(stack: Array) -> Array:
        return jnp.where(is_here[:, None], stack.astype(jnp.float32)[expert], 0)

    def between(products: list[Array], shares: Array, bias: Any) -> tuple[Array, Array | None]:
        """Returns the second product's input, and what its bias adds."""
        wide = [product.astype(jnp.float32) for product in products]
        hidden = finished(wide, activation != "relu2", None, jnp.float32, activation, limit)
        rows = hidden, jax.tree.map(of_each_row, bias)
        return jax.tree.map(lambda y: (y * shares[:, None]).astype(x.dtype), rows)

    if not (products := [kept.reshape(ids.size, -1)[index] for kept in saved[1:]]):
        again = [grouped_matmul(tokens[token], w, counts, implementation=chosen) for w in gate_up]
        products = biased(
            [y.astype(jnp.float32) for y in again], jax.tree.map(of_each_row, first_bias)
        )
    shares = jnp.where(is_here, weights.ravel()[index].astype(jnp.float32), 0)
    (hidden, added), pull_back = jax.vjp(between, products, shares, last_bias)
    d_added = None if added is None else dy[token]
    d_products, d_shares, d_last = pull_back((multiply(dy, down, token), d_added))
    for i, d in enumerate(cotangents[1:]):  # In a second derivative.
        d_products[i] += d.reshape(ids.size, -1)[index]
    d_products = [jnp.hstack(d_products)] if len(gate_up) == 1 else d_products
    d_products = type(gate_up)(d.astype(x.dtype) for d in d_products)
    d_first = first_bias and type(first_bias)(
        jax.vjp(of_each_row, bias)[1](d.astype(jnp.float32))[0]
        for bias, d in zip(first_bias, d_products, strict=True)
    )
    d_down = weight_gradient(hidden, dy, None, token)
    d_gate_up = jax.tree.map(lambda d: weight_gradient(tokens, d, token, None), d_products)
    pairs = zip(d_products, gate_up, strict=True)
    d_rows = reduce(jnp.add, (multiply(*pair, None) for pair in pairs))

    nowhere = jnp.full_like(index, ids.size)
    row = nowhere.at[jnp.where(is_here, index, ids.size)].set(jnp.arange(ids.size), mode="drop")
    d_rows, d_weights = (
        d.at[row.reshape(ids.shape)].get(mode="fill", fill_value=0) for d in (d_rows, d_shares)
    )
    dx, d_residual = d_rows.sum(-2, dtype=jnp.float32), None if residual is None else cotangents[0]
    return dx, d_weights, None, d_gate_up, d_down, None, d_first, d_last, d_residual


def _applies(x: Array, *others: Any, **options: Any) -> bool:
    """In f16, an expert's result may not fit until it is weighted."""
    return x.dtype != jnp.float16 and not is_quantized(*others)


FUSED_MOE = Backward(_gradients, _applies, saves={"return_products": True})
