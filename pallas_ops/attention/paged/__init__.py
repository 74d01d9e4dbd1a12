"""Attention of a few queries to a paged cache.

A block reads one key head of one sequence, or a part of it where there are too few of those to fill
the GPU. Its rows are the queries of all the heads that share that key head.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops.attention.paged import narrow, wide
from pallas_ops.attention.paged.problem import Problem
from pallas_ops.mosaic import hopper
from pallas_ops.mosaic.softmax import combined


def refuses(q: Array, k_cache: Array, v_cache: Array, *others: Any, **_: Any) -> str | None:
    if any(x.dtype != q.dtype and x.dtype.itemsize > 1 for x in (k_cache, v_cache)):
        return "the kernel takes caches in the dtype of q, or in FP8"
    is_narrow = narrow.takes(q, k_cache, v_cache)
    return hopper.refuses(q) or (None if is_narrow else wide.refuses(q, k_cache, v_cache))


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    scale: float,
    window: int | None,
) -> Array:
    problem = Problem.of(q, k_cache, v_cache, page_table, scale, window)
    kernel = narrow if narrow.takes(q, k_cache, v_cache) else wide
    parts, value_dim = kernel.parts(problem), v_cache.shape[-1]
    shape = parts * problem.all_rows, value_dim
    types = [jax.ShapeDtypeStruct(shape, jnp.float32 if parts > 1 else q.dtype)]
    types += [jax.ShapeDtypeStruct(shape[:1], jnp.float32)] * (parts > 1)
    inputs = (
        q.reshape(problem.all_rows, -1),
        [x.reshape(-1, problem.key_heads * x.shape[-1]) for x in (k_cache, v_cache)],
        page_table.reshape(problem.sequences, -1),
        lengths.ravel(),
    )
    out, *lse = kernel.attend(problem, inputs, types)
    if parts > 1:
        out = combined(out.reshape(parts, -1, value_dim), lse[0].reshape(parts, -1, 1))
    return out.astype(q.dtype).reshape(*q.shape[:-1], value_dim)
