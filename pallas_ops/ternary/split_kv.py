"""Static split-KV: when too few tiles of queries would fill the GPU, all are split alike.

Each split writes its own normalised output and log-sum-exp in f32, and `combine` merges them.
"""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_ops.attention.split_kv import FEWEST_KEYS, MOST_SPLITS
from pallas_ops.runtime import gpu

_MOST_KEYS = 8192  # In a split, so that one long sequence does not hold up a batch.


def num_splits(blocks: int, keys: int) -> int:
    """The number of splits that gives each SM two blocks, when `blocks` would each take `keys`."""
    to_fill = min(2 * gpu.sm_count() // blocks, keys // FEWEST_KEYS)
    return min(max(to_fill, pl.cdiv(keys, _MOST_KEYS)), MOST_SPLITS)


def result_types(
    splits: int, rows: int, width: int, dtype: DTypeLike
) -> list[jax.ShapeDtypeStruct]:
    """What a kernel writes: the output, or each split's rows in turn and their log-sum-exps."""
    if splits == 1:
        return [jax.ShapeDtypeStruct((rows, width), dtype)]
    return [jax.ShapeDtypeStruct((splits * rows, width)[:rank], jnp.float32) for rank in (2, 1)]


def combine(results: Sequence[Array], splits: int) -> Array:
    """The output, `[rows, width]`, from a kernel's results.

    XLA makes one launch of these loops over the splits, and four of the same thing as reductions.
    """
    if splits == 1:
        return results[0]
    outs = results[0].reshape(splits, -1, results[0].shape[1])
    lse = jnp.broadcast_to(results[1].reshape(splits, -1, 1), outs.shape)
    row_max = reduce(jnp.maximum, lse, jnp.asarray(jnp.finfo(jnp.float32).min))
    weights = [jnp.exp(split - row_max) for split in lse]
    return sum(map(jnp.multiply, outs, weights)) / jnp.maximum(sum(weights), 1)
