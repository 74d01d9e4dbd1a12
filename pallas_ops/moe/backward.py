"""The backward pass of a layer of experts, on `sort_by_expert` and `grouped_matmul`.

It computes the first product again. The routing weights go before the second, so that nothing
needs its result. Rows return to their tokens by a gather and a sum, in a fixed order.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops.gemm.api import grouped_matmul
from pallas_ops.gemm.grouped import is_quantized
from pallas_ops.moe.api.routing import sort_by_expert
from pallas_ops.references.linear import biased, finished
from pallas_ops.runtime import choice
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
) -> tuple[Any, ...]:
    x, weights, ids, gate_up, down, experts, *biases = arrays
    k, width = ids.shape[-1], x.shape[-1]
    with choice.implementation(implementation):
        counts, _, token, slot, expert = sort_by_expert(
            ids.reshape(-1, k) - experts[0, 0], len(down)
        )
    index, is_here = token * k + slot, expert >= 0

    def multiply(rows: Array, stack: Array) -> Array:
        return grouped_matmul(rows, stack, counts, implementation=implementation)

    def of_each_row(stack: Array) -> Array:
        return jnp.where(is_here[:, None], stack.astype(jnp.float32)[expert], 0)

    def by_row(rows: Array, shares: Array, gate_up: Any, down: Array, biases: Any) -> Array:
        first, last = jax.tree.map(of_each_row, biases)
        products = biased([multiply(rows, part).astype(jnp.float32) for part in gate_up], first)
        hidden = finished(products, activation != "relu2", None, jnp.float32, activation, limit)
        y = multiply((hidden * shares[:, None]).astype(x.dtype), down)
        return y if last is None else y + (last * shares[:, None]).astype(x.dtype)

    shares = jnp.where(is_here, weights.ravel()[index].astype(jnp.float32), 0)
    _, pull_back = jax.vjp(by_row, x.reshape(-1, width)[token], shares, gate_up, down, biases)
    d_rows, d_shares, d_gate_up, d_down, d_biases = pull_back(
        cotangents[0].reshape(-1, width)[token]
    )
    nowhere = jnp.full_like(index, ids.size)
    row = nowhere.at[jnp.where(is_here, index, ids.size)].set(jnp.arange(ids.size), mode="drop")
    d_rows, d_weights = (
        d.at[row.reshape(ids.shape)].get(mode="fill", fill_value=0) for d in (d_rows, d_shares)
    )
    return d_rows.sum(-2, dtype=jnp.float32), d_weights, None, d_gate_up, d_down, None, *d_biases


def _applies(x: Array, *others: Any, **options: Any) -> bool:
    """In f16, an expert's result may not fit until it is weighted."""
    return x.dtype != jnp.float16 and not is_quantized(*others)


FUSED_MOE = Backward(_gradients, _applies)
