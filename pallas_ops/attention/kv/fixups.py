"""Fix-ups: changes to a tile of Q, K or V in shared memory, before it is multiplied."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import MATRIX, MMA_M
from pallas_ops.mosaic.tma import ATOM

ROTARY_MULTIPLE = 32

_FEW_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 16), (4, 16), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def clear_rows(ref: Ref, first: Array) -> None:
    """Zeroes the rows from `first` on. They get no weight, but zero times NaN is NaN."""

    @pl.when(first < ref.shape[0])
    def _() -> None:
        @pl.loop(lax.div(first, MMA_M), ref.shape[0] // MMA_M)
        def _(i: Array) -> None:
            row = i * MMA_M + plgpu.broadcasted_iota(jnp.int32, (MMA_M, ATOM), 0, layout=MATRIX)
            for column in range(0, ref.shape[1], ATOM):
                square = ref.at[pl.ds(i * MMA_M, MMA_M), pl.ds(column, ATOM)]
                square[...] = jnp.where(row < first, plgpu.load(square, layout=MATRIX), 0)

        plgpu.commit_smem()


def padded_table(rope_cache: Array, tokens: int) -> Array:
    """The rope table in f32, followed by enough rows of NaN for a tile of positions past it."""
    table = rope_cache[:tokens].astype(jnp.float32)
    return jnp.pad(table, [(0, MMA_M), (0, 0)], constant_values=jnp.nan)


def rotate(ref: Ref, table: Ref, position: Array) -> None:
    """Applies rope to `[chunks, rows, ATOM]`, whose first row is at `position`."""
    half, chunks = table.shape[1] // 2, pl.cdiv(table.shape[1], ATOM)
    rows = max(MMA_M // pl.next_power_of_2(chunks), 16)

    def load(ref: Ref) -> Array:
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
            part[...] = y[:, chunk * ATOM : (chunk + 1) * ATOM]

    plgpu.commit_smem()
