"""The activation kernels."""

import functools
import math
from collections.abc import Callable

from jax import Array
from jax.typing import DTypeLike

from pallas_ops.mosaic import activations, fp8
from pallas_ops.mosaic.rowwise import Block, Columns, RowMap, Rows, map_rows
from pallas_ops.mosaic.tile import THREADS, Tile, is_small, vector_length
from pallas_ops.runtime import Padding


def _one_sweep(x: Array, width: int, row_sweeps: int) -> Callable[[int], Tile]:
    """The widest tile that divides the row. A thread has four loads in flight on a large `x`."""
    vector = math.gcd(vector_length(x), width)
    lanes = max(math.gcd(THREADS, width // vector), 16)

    def tile(rows: int) -> Tile:
        sweeps = 1 if is_small(x) else row_sweeps
        whole = Tile.fit(rows, width, vector=vector, lanes=lanes, row_sweeps=sweeps)
        return whole.resized(whole.rows, whole.sweep)

    return tile


def _gated(activation: Callable[[Array], Array], block: Block, gate: Rows, up: Rows) -> Array:
    return activation(block.load(gate)) * block.load(up)


def _halves(x: Array, up: Array | None) -> tuple[list[Rows], int]:
    """The views of the gate and of what it multiplies, and their width."""
    width = x.shape[-1] // 2 if up is None else x.shape[-1]
    return [Rows(x), Rows(x, start=width) if up is None else Rows(up)], width


def _gated_map(
    activation: Callable[[Array], Array], x: Array, up: Array | None, dtype: DTypeLike
) -> RowMap:
    inputs, width = _halves(x, up)
    result = Rows.like(x, dtype, width=width)
    return RowMap(functools.partial(_gated, activation), inputs, [result], _one_sweep(x, width, 2))


def silu_and_mul(x: Array, up: Array | None, *, padding: Padding) -> tuple[Array, ...]:
    return map_rows("silu_and_mul", padding, _gated_map(activations.silu, x, up, x.dtype))


def gelu_and_mul(
    x: Array, up: Array | None, *, approximate: bool, out_dtype: DTypeLike, padding: Padding
) -> tuple[Array, ...]:
    gelu = activations.gelu_tanh if approximate else activations.gelu
    return map_rows("gelu_and_mul", padding, _gated_map(gelu, x, up, out_dtype))


def silu_and_mul_fp8(x: Array, *, transpose_scales: bool, padding: Padding) -> tuple[Array, ...]:
    inputs, width = _halves(x, None)
    body = functools.partial(_gated, activations.silu)
    job = fp8.quantizing(body, inputs, width=width, transpose_scales=transpose_scales)
    return map_rows("silu_and_mul_fp8", padding, job)


def bias_act(
    x: Array, bias: Array | None, *, activation: str, padding: Padding
) -> tuple[Array, ...]:
    def body(block: Block, x: Rows, bias: Columns | None) -> Array:
        values = block.load(x)
        return activations.BY_NAME[activation](
            values if bias is None else values + block.load(bias)
        )

    job = RowMap(body, [Rows(x), Columns(bias)], [Rows.like(x)], _one_sweep(x, x.shape[-1], 4))
    return map_rows("bias_act", padding, job)
