"""`num_rows=` and `out=`: real rows in a padded bucket.

A scalar `num_rows` counts over all the row axes, in row-major order. One that has the shape of the
first few row axes holds a separate count over the remaining ones for each of their entries.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.runtime.axes import Labels
from pallas_ops.runtime.op import Call, Operands


class Padding(NamedTuple):
    """What a kernel needs to handle padding. `counts` is None when every row is real."""

    counts: Array | None
    fills: tuple[Array | None, ...]
    """For each result with rows, the array that holds its padding rows, or None for zeros."""


def padding_of(call: Call, operands: Operands) -> Padding:
    if operands.num_rows is None:
        return Padding(None, (None,) * len(call.op.pad_with))
    defaults = (None if i is None else operands.arrays[i] for i in call.op.pad_with)
    fills = (d if out is None else out for out, d in zip(operands.out, defaults, strict=True))
    return Padding(operands.num_rows, tuple(fills))


def real_rows(counts: Array, rows: Sequence[int]) -> Array:
    """A mask of shape `rows` that is true on the real ones."""
    counted = rows[counts.ndim :]
    index = jnp.arange(math.prod(counted), dtype=jnp.int32).reshape(*[1] * counts.ndim, *counted)
    return index < counts.reshape(*counts.shape, *[1] * len(counted))


def padded_reference(call: Call, *flat: Array) -> list[Array]:
    """The op's reference, with padding handled around it."""
    operands, axes = call.operands(flat), call.axes(flat)
    counts, fills = padding_of(call, operands)
    if counts is None:
        return jax.tree.leaves(call.apply(call.op.reference, operands.arrays))
    real = real_rows(counts, flat[0].shape[: len(axes.rows)])

    def keep_real(x: Array, labels: Labels, fill: Array | int) -> Array:
        mask = lax.broadcast_in_dim(real, x.shape, [labels.index(row) for row in axes.rows])
        return jnp.where(mask, x, jnp.asarray(fill, x.dtype))

    # Padding is replaced on the way in too: a NaN there would reach the gradient of a weight, and
    # an index there would be written to. -1 is out of range for every op.
    leaves = [
        keep_real(x, labels, -1) if x is not None and axes.has_rows(labels) else x
        for x, labels in zip(operands.leaves, axes.arrays, strict=True)
    ]
    arrays = jax.tree.unflatten(jax.tree.structure(operands.arrays, lambda x: x is None), leaves)
    results = jax.tree.leaves(call.apply(call.op.reference, arrays))
    for i, fill in enumerate(fills):
        results[i] = keep_real(results[i], axes.results[i], 0 if fill is None else fill)
    return results
