"""The norm kernels. A row stays in registers between its reduction and its scaling."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_ops.mosaic.rowwise import Block, Columns, RowMap, Rows, map_rows
from pallas_ops.mosaic.tile import Tile, vector_length
from pallas_ops.runtime import Padding

MAX_WIDTH = 32768


def too_wide(*arrays: Any, **options: Any) -> str | None:
    width = max(x.shape[-1] for x in arrays if x is not None)
    return f"rows of {width} are wider than {MAX_WIDTH}" if width > MAX_WIDTH else None


def _whole_rows(x: Array) -> Callable[[int], Tile]:
    width, vector = x.shape[-1], vector_length(x)
    return lambda rows: Tile.fit(rows, width, vector=vector, lanes=128)


def _normalize(block: Block, x: Array, weight: Array, eps: float) -> Array:
    return x * block.tile.spread(lax.rsqrt(block.tile.mean(x * x) + eps)) * weight


def _gain(block: Block, weight: Columns, offset: float) -> Array:
    return block.load(weight) + offset if offset else block.load(weight)


def _rms_norm_map(x: Array, weight: Array, eps: float, weight_offset: float = 0.0) -> RowMap:
    def body(block: Block, x: Rows, weight: Columns) -> Array:
        return _normalize(block, block.load(x), _gain(block, weight, weight_offset), eps)

    return RowMap(body, [Rows(x), Columns(weight)], [Rows.like(x)], _whole_rows(x))


def rms_norm(
    x: Array, weight: Array, *, eps: float, weight_offset: float, padding: Padding
) -> tuple[Array, ...]:
    return map_rows("rms_norm", padding, _rms_norm_map(x, weight, eps, weight_offset))


def dual_rms_norm(
    x1: Array, weight1: Array, x2: Array, weight2: Array, *, eps: float, padding: Padding
) -> tuple[Array, ...]:
    maps = _rms_norm_map(x1, weight1, eps), _rms_norm_map(x2, weight2, eps)
    return map_rows("dual_rms_norm", padding, *maps)


def add_rms_norm(
    x: Array, residual: Array, weight: Array, *, eps: float, weight_offset: float, padding: Padding
) -> tuple[Array, ...]:
    def body(block: Block, x: Rows, residual: Rows, weight: Columns) -> tuple[Array, Array]:
        total = block.load(x) + block.load(residual)
        return _normalize(block, total, _gain(block, weight, weight_offset), eps), total

    inputs = [Rows(x), Rows(residual), Columns(weight)]
    results = [Rows.like(x), Rows.like(x, jnp.promote_types(x.dtype, residual.dtype))]
    return map_rows("add_rms_norm", padding, RowMap(body, inputs, results, _whole_rows(x)))


def layer_norm(
    x: Array, weight: Array, bias: Array | None, *, eps: float, out_dtype: DTypeLike, padding: Padding
) -> tuple[Array, ...]:
    def body(block: Block, x: Rows, weight: Columns, bias: Columns | None) -> Array:
        values, gain = block.load(x), block.load(weight)
        shift = None if bias is None else block.load(bias)
        y = _normalize(block, values - block.tile.spread(block.tile.mean(values)), gain, eps)
        return y if shift is None else y + shift

    inputs = [Rows(x), Columns(weight), Columns(bias)]
    job = RowMap(body, inputs, [Rows.like(x, out_dtype)], _whole_rows(x))
    return map_rows("layer_norm", padding, job)
