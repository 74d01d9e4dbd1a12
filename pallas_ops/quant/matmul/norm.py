"""An RMSNorm of `x` inside the matmul, for a block with one worker that takes all the rows.

The gain goes on the weight as it passes through registers. Each token's sums are divided by its
root mean square at the end. So `x` is read once, and never written.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.hopper import MATRIX
from pallas_ops.mosaic.tile import Tile
from pallas_ops.quant.matmul.tiling import STRIP


def with_gain(tile: Any, gain: Any) -> Array:
    """The operand for a tile of the weight."""
    return plgpu.load(tile, layout=MATRIX) * _for_each_row(gain)


def no_squares(tokens: int) -> Array:
    tile = _tile(tokens)
    return tile.spread(tile.per_row(jnp.float32(0)))


def with_squares(squares: Array, stage: Any) -> Array:
    """`stage` holds chunks of `x`, `[chunks, tokens, STRIP]`."""
    chunks = map(_tile(len(squares)).load, (stage.at[i] for i in range(stage.shape[0])))
    return sum(map(jnp.square, chunks), squares)


def factors(squares: Array, width: int, eps: float, scratch: Any) -> Array:
    """For sums `[STRIP, tokens]`. `scratch` is shared memory for an f32 from each token."""
    _tile(len(squares)).store_per_row(scratch, lax.rsqrt(squares.sum(1) * (1 / width) + eps))
    threads.synchronize()
    return _for_each_row(scratch)


def _tile(tokens: int) -> Tile:
    return Tile(tokens, STRIP, lanes=16, vector=4)


def _for_each_row(ref: Any) -> Array:
    row = plgpu.load(ref, layout=MATRIX.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (STRIP, len(row)), [1]), MATRIX)
