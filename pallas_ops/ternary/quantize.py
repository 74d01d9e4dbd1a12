"""The ternary quantiser. A warp holds a row, and each vote of its lanes is a word of a plane."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import launch
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.threads import LANES, WARPS, across_warp, dealt, total, warp_sums
from pallas_ops.references.ternary import percentile_rank

_WIDEST = 1024  # A word for each lane.
_READS_AT_ONCE, _MANY_ROWS = 16, 2**14


def refuses(x: Array, *others: Any, **options: Any) -> str | None:
    return f"the kernel takes rows up to {_WIDEST:,} wide" if x.shape[-1] > _WIDEST else None


def quantize_ternary(x: Array, *, calibration: str, param: float) -> list[Array]:
    rows, dim, words = math.prod(x.shape[:-1]), x.shape[-1], pl.cdiv(x.shape[-1], LANES)
    each = max(min(_READS_AT_ONCE // words, 4), 1) if rows >= _MANY_ROWS else 1

    def body(block: Array, x: Any, results: Any) -> None:
        own = [(block * each + i) * WARPS + threads.warp_index() for i in range(each)]
        values = [read_row(x, [jnp.minimum(row, rows - 1)]) for row in own]
        for row, row_values in zip(own, values, strict=True):
            plus, minus, scale = _quantized(row_values, dim, _THRESHOLDS[calibration], param)
            lane = threads.lane_index()
            for ref, plane in zip(results, (plus, minus), strict=False):
                threads.write(ref, [row, lane], plane, where=(row < rows) & (lane < words))
            threads.write(results[2], [row], scale, where=(row < rows) & (lane == 0))

    plane = jax.ShapeDtypeStruct((rows, words), jnp.uint32)
    results = launch(
        "quantize_ternary",
        body,
        blocks=pl.cdiv(rows, each * WARPS),
        inputs=x.reshape(rows, dim),
        result_types=[plane, plane, jax.ShapeDtypeStruct((rows,), jnp.float32)],
        by_thread=True,
    )
    return [y.reshape(*x.shape[:-1], *y.shape[1:]) for y in results]


def read_row(ref: Any, index: threads.Index) -> list[Register]:
    """A row, dealt to a warp's lanes, with zeros past its end."""
    dim = ref.shape[-1]
    return [
        jnp.where(i < dim, threads.read(ref, [*index, jnp.minimum(i, dim - 1)]), 0)
        for i in dealt(dim)
    ]


def _quantized(
    values: Sequence[Register], dim: int, threshold_of: Callable[..., Any], param: float
) -> tuple[Register, ...]:
    """Each lane's word of both planes, and the scale."""
    sizes, lane = [jnp.abs(x) for x in values], threads.lane_index()
    peak = _as_float(across_warp("max", reduce(jnp.maximum, map(_as_bits, sizes))))
    is_finite = peak < jnp.inf
    threshold = jnp.where(is_finite, threads.each(threshold_of(sizes, dim, peak, param)), jnp.inf)

    def plane(votes: Sequence[Register]) -> Register:
        return total(jnp.where(lane == i, threads.ballot(vote), 0) for i, vote in enumerate(votes))

    plus, minus = plane([x > threshold for x in values]), plane([x < -threshold for x in values])
    count = across_warp("add", threads.count_bits(plus | minus)).astype(jnp.float32)
    kept = warp_sums(total(jnp.where(size > threshold, size, 0) for size in sizes))
    return plus, minus, jnp.where(is_finite, jnp.where(count > 0, kept / count, 1), jnp.nan)


def _percentile(sizes: Sequence[Register], dim: int, peak: Register, param: float) -> Register:
    """Bit by bit, the largest number that has no more than the rank's count of sizes below it."""
    bits, rank = list(map(_as_bits, sizes)), percentile_rank(param, dim) + -dim % LANES

    def refine(i: Array, found: Register) -> Register:
        guess = found | 1 << 30 - i
        below = across_warp("add", total((x < guess).astype(jnp.int32) for x in bits))
        return jnp.where(below <= rank, guess, found)

    return _as_float(lax.fori_loop(0, 31, refine, threads.each(0)))


def _meanstd(sizes: Sequence[Register], dim: int, peak: Register, param: float) -> Register:
    mean = warp_sums(total(sizes)) / dim
    offs = (jnp.where(i < dim, size - mean, 0) for i, size in zip(dealt(dim), sizes, strict=True))
    return jnp.maximum(mean + param * jnp.sqrt(warp_sums(total(x * x for x in offs)) / dim), 0)


_THRESHOLDS: dict[str, Callable[..., Any]] = {
    "absmax": lambda sizes, dim, peak, param: param * peak,
    "percentile": _percentile,
    "meanstd": _meanstd,
    "manual": lambda sizes, dim, peak, param: param,
}


def _as_bits(size: Register) -> Register:
    """Returns integers that are in the order of the sizes, with NaN last."""
    return lax.bitcast_convert_type(size, jnp.int32) & 2**31 - 1


def _as_float(bits: Register) -> Register:
    return lax.bitcast_convert_type(bits, jnp.float32)
