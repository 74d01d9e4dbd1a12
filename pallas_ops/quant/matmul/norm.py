"""An RMSNorm of `x` inside the matmul, for a block with one worker that takes all the rows.

The gain is applied to each stage of `x` where it has landed, and each token's sums are divided by
its root mean square at the end. So `x` is read from global memory once.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.hopper import MATRIX
from pallas_ops.mosaic.tile import Tile
from pallas_ops.quant.matmul.tiling import STRIP


def no_squares(tokens: int) -> Array:
    tile = _tile(tokens)
    return tile.spread(tile.per_row(jnp.float32(0)))


def apply_gain(stage: Any, gain: Any, squares: Array) -> Array:
    """To the chunks of `x` in `stage`, `[chunks, tokens, STRIP]`. It adds them to `squares`."""
    tile, count = _tile(len(squares)), stage.shape[0]
    chunks = [tile.load(stage.at[i]) for i in range(count)]
    gains = [tile.load(gain.at[pl.ds(i * STRIP, STRIP)]) for i in range(count)]
    for i, product in enumerate(map(jnp.multiply, chunks, gains)):
        tile.store(stage.at[i], product)
    plgpu.commit_smem()
    return sum(map(jnp.square, chunks), squares)


def factors(squares: Array, width: int, eps: float, scratch: Any) -> Array:
    """For sums `[STRIP, tokens]`. `scratch` is shared memory for an f32 from each token."""
    _tile(len(squares)).store_per_row(scratch, lax.rsqrt(squares.sum(1) * (1 / width) + eps))
    threads.synchronize()
    row = plgpu.load(scratch, layout=MATRIX.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (STRIP, len(row)), [1]), MATRIX)


def _tile(tokens: int) -> Tile:
    return Tile(tokens, STRIP, lanes=16, vector=4)
