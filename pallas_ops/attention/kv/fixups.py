"""Fix-ups: changes to a tile of Q, K or V in shared memory, before it is multiplied."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import threads, tma
from pallas_ops.mosaic.gather import PASS
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import LAYOUT, thread_index, value_of
from pallas_ops.mosaic.sm90 import MMA_M
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import gpu

ROTARY_MULTIPLE = 32

_FEW_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 16), (4, 16), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def cleared(matrix: Ref, first: Array) -> Ref:
    """Zeroes V's rows from `first` on. They get no weight, but zero times NaN is NaN.

    Every consumer writes the same zeros, so none waits for another. The interpreter would call that
    a race, and so it gets a cleared copy.
    """
    tokens, width = matrix.shape
    if gpu.is_simulated.value:
        return jnp.where(jnp.arange(tokens)[:, None] < first, matrix[...], 0)
    squares = plgpu.RefType(tma.swizzled(ATOM, matrix.dtype, rows=ATOM))

    @plgpu.inline_mgpu(arg_types=(squares, LAYOUT, LAYOUT))
    def clear(_: Any, memref: Any, offset: Any, own_first: Any) -> None:
        lines = ["{ .reg .pred p;"]
        for row in range(0, tokens, PASS):
            lines.append(f"setp.le.s32 p, $1, {row};")
            for column in range(0, width, ATOM):
                place = 2 * ATOM * (row // ATOM * width + column + row % ATOM)
                lines.append(f"@p st.shared.v4.b32 [$0 + {place}], {{0, 0, 0, 0}};")
        start = threads.shared_address(memref, value_of(offset))
        threads.run_ptx(" ".join([*lines, "}"]), "r,r", start, value_of(own_first))

    @pl.when(first < tokens)
    def _() -> None:
        clear(matrix, 16 * thread_index(), first - (thread_index() >> 3))
        plgpu.commit_smem()

    return matrix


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
