"""The norm kernels. A row stays in registers between its reduction and its scaling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax
from jax.typing import DTypeLike

from pallas_ops.mosaic import activations
from pallas_ops.mosaic.rowwise import Block, BySweep, Columns, RowMap, Rows, map_rows
from pallas_ops.mosaic.tile import Tile, is_small, vector_length
from pallas_ops.references import norm as references
from pallas_ops.runtime import Padding

MAX_WIDTH = 32768


def unsupported(*arrays: Any, **options: Any) -> str | None:
    for width in (x.shape[-1] for x in arrays if x is not None):
        if not 2 <= width <= MAX_WIDTH:
            return f"rows are {width} wide, and the kernel takes 2 to {MAX_WIDTH}"
    return None


def too_few_rows(x: Any, *others: Any, **options: Any) -> str | None:
    """XLA gives a row more threads, and wins on a few rows. One row takes it two launches."""
    return "XLA is faster on so few rows" if x.shape[-1] < x.size <= 2**19 else None


def _whole_rows(x: Array) -> Callable[[int], Tile]:
    """At least two loads in flight for each thread. The order of a row's sum then depends on its
    width alone, so a row gives the same bits in a batch of any size."""
    width, vector = x.shape[-1], vector_length(x)
    return lambda rows: Tile.fit(rows, width, vector=vector, lanes=width // (2 * vector))


def _unit_rms(block: Block, x: Array, eps: float) -> Array:
    return x * block.tile.spread(lax.rsqrt(block.tile.mean(x * x) + eps))


def _rms_norm(block: Block, x: Array, weight: Columns, eps: float, offset: float) -> Array:
    scale = block.load(weight)  # Before the reduction, whose barrier would hold it back.
    return _unit_rms(block, x, eps) * (scale + offset if offset else scale)


def _rms_norm_map(x: Array, weight: Array, eps: float, weight_offset: float = 0.0) -> RowMap:
    def body(block: Block, x: Rows, weight: Columns) -> Array:
        return _rms_norm(block, block.load(x), weight, eps, weight_offset)

    return RowMap(body, [Rows(x), Columns(weight)], [Rows.like(x)], _whole_rows(x))


def rms_norm(
    x: Array, weight: Array, *, eps: float, weight_offset: float, padding: Padding
) -> tuple[Array, ...]:
    return map_rows("rms_norm", padding, _rms_norm_map(x, weight, eps, weight_offset))


def fastest_rms_norm(x: Array, weight: Array, **options: float) -> Array:
    """Chooses between the kernel and XLA, for an op that has a norm as a launch of its own."""
    if unsupported(x) or too_few_rows(x):
        return references.rms_norm(x, weight, **options)
    return rms_norm(x, weight, **options, padding=Padding(None, (None,)))[0]


def gated_rms_norm(x: Array, gate: Array, weight: Array, *, eps: float, activation: str) -> Array:
    def body(block: Block, x: Rows, gate: Rows, weight: Columns) -> Array:
        opening = activations.silu if activation == "silu" else activations.sigmoid
        return opening(block.load(gate)) * _rms_norm(block, block.load(x), weight, eps, 0)

    job = RowMap(body, [Rows(x), Rows(gate), Columns(weight)], [Rows.like(x)], _whole_rows(x))
    return map_rows("gated_rms_norm", Padding(None, (None,)), job)[0]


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
        return _rms_norm(block, total, weight, eps, weight_offset), total

    return map_rows("add_rms_norm", padding, _with_residual(body, x, residual, weight))


def _with_residual(body: Callable[..., Any], x: Array, residual: Array, *weights: Any) -> RowMap:
    results = [Rows.like(x), Rows.like(x, references.sum_dtype(x, residual))]
    return RowMap(body, [Rows(x), Rows(residual), *map(Columns, weights)], results, _whole_rows(x))


def _standardized(block: Block, x: Array, eps: float) -> Array:
    return _unit_rms(block, x - block.tile.spread(block.tile.mean(x)), eps)


def _affine(block: Block, weight: Columns, bias: Columns | None) -> Callable[[Array], Array]:
    scale, shift = block.load(weight), None if bias is None else block.load(bias)
    return lambda y: y * scale if shift is None else y * scale + shift


def layer_norm(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    eps: float,
    out_dtype: DTypeLike,
    padding: Padding,
) -> tuple[Array, ...]:
    def body(block: Block, rows: Rows, weight: Columns, bias: Columns | None) -> Array | BySweep:
        # Loading the weights before the reductions saves 0.2 us of latency, but they then take up
        # so many registers that a quarter of the bandwidth is lost.
        values, affine = block.load(rows), partial(_affine, weight=weight, bias=bias)
        loaded_first, y = affine(block) if is_small(x) else None, _standardized(block, values, eps)
        return loaded_first(y) if loaded_first else BySweep(y, lambda part, y: affine(part)(y))

    inputs = [Rows(x), Columns(weight), Columns(bias)]
    job = RowMap(body, inputs, [Rows.like(x, out_dtype)], _whole_rows(x))
    return map_rows("layer_norm", padding, job)


def add_layer_norm(
    x: Array, residual: Array, weight: Array, bias: Array | None, *, eps: float, padding: Padding
) -> tuple[Array, ...]:
    def body(block: Block, x: Rows, residual: Rows, *weights: Any) -> tuple[Array, Array]:
        total = block.load(x) + block.load(residual)
        return _affine(block, *weights)(_standardized(block, total, eps)), total

    return map_rows("add_layer_norm", padding, _with_residual(body, x, residual, weight, bias))
