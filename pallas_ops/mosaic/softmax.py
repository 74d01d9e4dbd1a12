"""The online softmax of a warpgroup's 64 queries, a block of keys at a time."""

import math
from functools import reduce
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic.hopper import MATRIX, ROWS, filled, spread
from pallas_ops.runtime import gpu

NO_KEY = -1e38  # Finite, so that a row whose keys are all masked so far takes no NaN from it.
_FEWEST_KEYS, MOST_PARTS = 128, 64  # Past either, adding the parts up takes more than it saves.
MOST_KEYS = 8192  # In a part, so that one long sequence does not hold up a batch.


class Softmax(NamedTuple):
    """For each query, its largest scaled score so far, in base 2, and its weights' sum."""

    peak: Array
    total: Array

    @classmethod
    def empty(cls) -> Self:
        return cls(filled((ROWS,), NO_KEY), filled((ROWS,), 0))

    def add(self, scores: Array, scale: float) -> tuple[Self, Array, Array]:
        """The new state, the block's weights, and what earlier weights must be multiplied by."""
        scale *= math.log2(math.e)
        peak = jnp.maximum(self.peak, scores.max(1) * scale)
        weights, fade = jnp.exp2(scores * scale - spread(peak, scores)), jnp.exp2(self.peak - peak)
        return type(self)(peak, self.total * fade + weights.sum(1)), weights, fade

    def normalised(self, values: Array) -> Array:
        """Zeros for a query with no keys."""
        return values * spread(jnp.where(self.total == 0, 0, 1 / self.total), values)

    def log_sum_exp(self) -> Array:
        return self.peak * math.log(2) + jnp.log(self.total)


def mask_before(scores: Array, first: Array) -> Array:
    """-inf in the columns before each row's `first`."""
    return jnp.where(_columns(scores) < spread(first, scores), -jnp.inf, scores)


def mask_from(scores: Array, stop: Array) -> Array:
    return jnp.where(_columns(scores) < spread(stop, scores), scores, -jnp.inf)


def parts_for(blocks: int, keys: int) -> int:
    """How many parts to cut the keys into, when `blocks` would each take them all."""
    to_fill = min(2 * gpu.multiprocessors() // blocks, keys // _FEWEST_KEYS)
    return min(max(to_fill, pl.cdiv(keys, MOST_KEYS)), MOST_PARTS)


def combined(outs: Array, lse: Array) -> Array:
    """The parts' results as one. XLA makes one launch of these loops, and four of reductions."""
    lse = jnp.broadcast_to(lse, outs.shape)
    peak = reduce(jnp.maximum, lse, jnp.asarray(jnp.finfo(jnp.float32).min))
    weights = [jnp.exp(part - peak) for part in lse]
    return sum(map(jnp.multiply, outs, weights)) / jnp.maximum(sum(weights), 1)


def _columns(scores: Array) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
