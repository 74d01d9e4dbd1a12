"""An RMSNorm of `x` inside the GEMM, for a block with one consumer that takes all of K.

The mainloop applies the norm's weight to each stage of `x` in shared memory, and the epilogue
divides each token's sums by its root mean square. So `x` is read from global memory once.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STRIP
from pallas_ops.mosaic import sm90, threads
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.tile import Tile


def no_squares(tokens: int) -> Array:
    tile = _tile(tokens)
    return tile.spread(tile.per_row(jnp.float32(0)))


def apply_weight(stage: Sequence[Ref], weight: Ref, squares: Array) -> Array:
    """Weights the `[tokens, STRIP]` chunks of a stage of `x` in place, and sums `squares`."""
    tile, count = _tile(len(squares)), len(stage)
    chunks = [tile.load(stage[i]) for i in range(count)]
    weights = [tile.load(weight.at[pl.ds(i * STRIP, STRIP)]) for i in range(count)]
    for i, product in enumerate(map(jnp.multiply, chunks, weights)):
        tile.store(stage[i], product)
    plgpu.commit_smem()
    return sum(map(jnp.square, chunks), squares)


def inverse_rms(squares: Array, width: int, eps: float, scratch: Ref) -> Array:
    """Returns each token's scale, laid out as an accumulator, by way of an f32 in `scratch`."""
    _tile(len(squares)).store_per_row(scratch, lax.rsqrt(squares.sum(1) * (1 / width) + eps))
    threads.synchronize()
    return sm90.load_per_column(scratch)


def _tile(tokens: int) -> Tile:
    return Tile(tokens, STRIP, lanes=16, vector=4)
