"""Changes to a block of queries, keys or values in shared memory, before it is multiplied."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic.hopper import MATRIX, ROWS, RUN

ROTARY_MULTIPLE = 32

_FEW_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 16), (4, 16), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def clear_rows(ref: Any, first: Array) -> None:
    """Zeroes the rows from `first` on. They get no weight, but zero times NaN is NaN."""

    @pl.when(first < ref.shape[0])
    def _() -> None:
        @pl.loop(lax.div(first, ROWS), ref.shape[0] // ROWS)
        def _(i: Array) -> None:
            row = i * ROWS + plgpu.broadcasted_iota(jnp.int32, (ROWS, RUN), 0, layout=MATRIX)
            for column in range(0, ref.shape[1], RUN):
                square = ref.at[pl.ds(i * ROWS, ROWS), pl.ds(column, RUN)]
                square[...] = jnp.where(row < first, plgpu.load(square, layout=MATRIX), 0)

        plgpu.commit_smem()


def padded_table(rope_cache: Array, tokens: int) -> Array:
    """With NaN at the end, as many rows as `rotate` takes at a time, for positions past it."""
    table = rope_cache[:tokens].astype(jnp.float32)
    return jnp.pad(table, [(0, ROWS), (0, 0)], constant_values=jnp.nan)


def rotate(ref: Any, table: Any, position: Array) -> None:
    """Applies rope to `[chunks, rows, RUN]`, whose first row is at `position`."""
    half, chunks = table.shape[1] // 2, pl.cdiv(table.shape[1], RUN)
    rows = max(ROWS // pl.next_power_of_2(chunks), 16)

    def load(ref: Any) -> Array:
        return plgpu.load(ref, layout=_FEW_ROWS, optimized=False).astype(jnp.float32)

    @pl.loop(0, ref.shape[1] // rows)
    def _(i: Array) -> None:
        parts = [ref.at[chunk, pl.ds(i * rows, rows)] for chunk in range(chunks)]
        angles = load(
            table.at[pl.ds(jnp.minimum(position + i * rows, table.shape[0] - rows), rows)]
        )
        x = lax.concatenate(list(map(load, parts)), 1)
        (a, b), (cos, sin) = ((y[:, :half], y[:, half : 2 * half]) for y in (x, angles))
        rest = [x[:, 2 * half :]] if 2 * half < x.shape[1] else []
        y = lax.concatenate([a * cos - b * sin, b * cos + a * sin, *rest], 1).astype(ref.dtype)
        for chunk, part in enumerate(parts):
            part[...] = y[:, chunk * RUN : (chunk + 1) * RUN]

    plgpu.commit_smem()
