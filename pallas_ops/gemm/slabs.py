"""A product with many tokens on XLA's matmul, with the weight dequantised a slab at a time."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.quant.api.weight import QuantizedWeight, shape_of
from pallas_ops.references import linear as references

_SLAB = 2**25  # Elements of a weight. In bf16 or f16 they take 64 MiB.


def linear(
    x: Array, weights: Sequence[Any], residual: Array | None, bias: Any, *, gated: bool, **how: Any
) -> Array:
    """Takes a matrix of tokens, and cuts the weights along N as sharding would."""
    if gated and len(weights) == 1 and _most_slabs(weights[0]) % 2 == 0:
        halves = [_slab((weights[0], bias and bias[0]), i, 2) for i in (0, 1)]
        weights, bias = [own for own, _ in halves], bias and [own for _, own in halves]
    (columns, rows), is_joined = shape_of(weights[0]), gated and len(weights) == 1
    wanted = pl.next_power_of_2(pl.cdiv(len(weights) * columns * rows, _SLAB))
    count = 1 if is_joined else math.gcd(wanted, *map(_most_slabs, weights))

    def multiply(i: Array | int) -> Array:
        own, added, biases = _slab((tuple(weights), residual, bias and tuple(bias)), i, count)
        return references.linear(x, own, None, added, biases, gated=gated, **how)

    def step(i: Array, y: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(y, multiply(i), i * (columns // count), 1)

    if count == 1:
        return multiply(0)
    return lax.fori_loop(0, count, step, lax.empty((len(x), columns), how["out_dtype"]))


def _by_axis(weight: QuantizedWeight) -> list[tuple[Any, int]]:
    """Pairs each field with its axis along N, or -1."""
    fields = jax.tree.leaves(weight, is_leaf=lambda x: x is None)
    labels = weight.axes("N", "K")
    return [(x, -1 if x is None else own.find("N")) for x, own in zip(fields, labels, strict=True)]


def _most_slabs(weight: QuantizedWeight) -> int:
    sizes = (x.shape[axis] for x, axis in _by_axis(weight) if axis >= 0)
    return math.gcd(*sizes) if weight.splits[0] else 1


def _slab(tree: Any, index: Array | int, count: int) -> Any:
    """Takes one of `count` parts of each weight along N, and of each array along its last axis."""

    def part(x: Array, axis: int) -> Array:
        size = x.shape[axis] // count
        return lax.dynamic_slice_in_dim(x, index * size, size, axis)

    def cut(x: Any) -> Any:
        if not isinstance(x, QuantizedWeight):
            return part(x, x.ndim - 1)
        fields = (own if axis < 0 else part(own, axis) for own, axis in _by_axis(x))
        return jax.tree.unflatten(jax.tree.structure(x, is_leaf=lambda x: x is None), fields)

    return jax.tree.map(cut, tree, is_leaf=lambda x: isinstance(x, QuantizedWeight))
