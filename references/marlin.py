"""Integer weights in Marlin's layout: from GPTQ and AWQ checkpoints, from floats, and back.

A weight has `K` rows and `N` columns of unsigned codes. A word holds them from its lowest bits up.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .linear import finished, product_in_f32

TILE_ROWS, TILE_COLUMNS = 16, 64

_WORD_ORDER = {4: "abgqjpsh", 8: "abgqjsph"}


def gptq_marlin_repack(qweight: Array, perm: Array | None = None, *, bits: int) -> Array:
    *batch, words, columns = qweight.shape
    codes = unpack(qweight, bits).mT.reshape(*batch, words * (32 // bits), columns)
    if perm is not None:
        codes = jnp.take_along_axis(codes, perm.clip(0)[..., None], -2, mode="clip")
    return _to_marlin(codes, bits)


def awq_marlin_repack(qweight: Array) -> Array:
    *rows, words = qweight.shape
    return _to_marlin(from_awq_order(unpack(qweight, 4).reshape(*rows, words * 8)), 4)


def from_awq_order(fields: Array) -> Array:
    """An AWQ word holds the four even columns of eight, and then the four odd ones."""
    *rows, columns = fields.shape
    return fields.reshape(*rows, columns // 8, 2, 4).mT.reshape(fields.shape)


def marlin_permute_scales(scales: Array) -> Array:
    *rows, columns = scales.shape
    if rows[-1] == 1:
        return scales.reshape(*rows, columns // 32, 4, 4, 2).swapaxes(-3, -2).reshape(scales.shape)
    return scales_by_tile(scales).reshape(scales.shape)


def scales_by_tile(scales: Array) -> Array:
    *rows, columns = scales.shape
    tiles = *rows, columns // TILE_COLUMNS
    return scales.reshape(*tiles, 8, 8).mT.reshape(*tiles, TILE_COLUMNS)


def quantize(w: Array, *, bits: int, group_size: int | None) -> tuple[Array, Array]:
    """The codes in Marlin's layout, and for each group the least scale that clips nothing."""
    groups = w.astype(jnp.float32).reshape(-1, group_size or len(w), w.shape[1])
    zero = 2 ** (bits - 1)
    scales = jnp.maximum(groups.max(1) / (zero - 1), groups.min(1) / -zero)
    scales = jnp.where(jnp.isnan(groups).any(1), jnp.nan, scales)  # A CPU's max may skip it.
    scales = lax.optimization_barrier(scales.astype(jnp.bfloat16))
    steps = groups / jnp.where(scales == 0, 1, scales)[:, None].astype(jnp.float32)
    codes = jnp.clip(jnp.round(steps) + zero, 0, 2 * zero - 1).astype(jnp.uint8)
    return _to_marlin(codes.reshape(w.shape), bits), scales


def dequantize(
    qweight: Array,
    scales: Array,
    zeros: Array | None,
    perm: Array | None,
    *,
    shape: tuple[int, ...],
    dtype: DTypeLike,
) -> Array:
    stored = _stored_rows(qweight, scales, zeros).astype(dtype)[: shape[0], : shape[1]]
    return stored if perm is None else stored[jnp.argsort(perm)]


def marlin_matmul(
    x: Array,
    qweight: Array,
    scales: Array,
    zeros: Array | None,
    perm: Array | None,
    residual: Array | None = None,
    *,
    group_size: int | None,
    rows: int | None,
    columns: int | None,
    gated: bool = False,
) -> Array:
    y = product(x, qweight, scales, zeros, perm, rows=rows, columns=columns)
    return finished([y], gated, residual, x.dtype)


def product(
    x: Array,
    qweight: Array,
    scales: Array,
    zeros: Array | None,
    perm: Array | None,
    *,
    rows: int | None,
    columns: int | None,
) -> Array:
    scales = lax.optimization_barrier(scales.astype(x.dtype))  # Or XLA may skip a rounding.
    w = _stored_rows(qweight, scales, zeros).astype(x.dtype)[:rows, :columns]
    return product_in_f32(in_stored_order(x, perm), lax.optimization_barrier(w))


def concatenate_codes(parts: Sequence[Array], widths: Sequence[int]) -> Array:
    """The tiles of the first `widths` columns of each part, side by side and padded again."""
    codes = _side_by_side([_from_marlin(tiles) for tiles in parts], widths)
    return _to_marlin(codes, bits_of(parts[0])).reshape(len(parts[0]), -1, parts[0].shape[-1])


def concatenate_scales(parts: Sequence[Array], widths: Sequence[int]) -> Array:
    """As `concatenate_codes`, for scales or zero points."""
    return scales_by_tile(_side_by_side([_by_column(tiles) for tiles in parts], widths))


def _side_by_side(parts: Sequence[Array], widths: Sequence[int]) -> Array:
    joined = jnp.concatenate([x[:, :n] for x, n in zip(parts, widths, strict=True)], 1)
    return jnp.pad(joined, [(0, 0), (0, -sum(widths) % TILE_COLUMNS)])


def _by_column(tiles: Array) -> Array:
    return tiles.reshape(*tiles.shape[:2], 8, 8).mT.reshape(len(tiles), -1)


def in_stored_order(x: Array, perm: Array | None) -> Array:
    return x if perm is None else x.take(perm.clip(0), -1, mode="clip")


def bits_of(tiles: Array) -> int:
    return tiles.shape[-1] * 32 // (TILE_ROWS * TILE_COLUMNS)


def _stored_rows(qweight: Array, scales: Array, zeros: Array | None) -> Array:
    """The padded weight in f32, which holds it exactly unless the scales are f32 too."""

    def of_each_code(tiles: Array) -> Array:
        return _by_column(tiles)[:, None].astype(jnp.float32)

    codes = _from_marlin(qweight)
    groups = codes.reshape(len(scales), -1, codes.shape[1]).astype(jnp.float32)
    zero = 2 ** (bits_of(qweight) - 1) if zeros is None else of_each_code(zeros)
    return ((groups - zero) * of_each_code(scales)).reshape(codes.shape)


def _to_marlin(codes: Array, bits: int) -> Array:
    """Each tile becomes what the 32 lanes of a warp feed to the tensor cores, lane after lane.

    In a tile, a code's row is `8h + 2q + p` and its column `16j + 8s + g`. Its lane is `4g + q`.
    """
    *batch, rows, columns = codes.shape
    down, across = rows // TILE_ROWS, columns // TILE_COLUMNS
    tiles = codes.reshape(*batch, down, 2, 4, 2, across, 4, 2, 8)
    axes = [len(batch) + "ahqpbjsg".index(axis) for axis in _WORD_ORDER[bits]]
    fields = tiles.transpose(*range(len(batch)), *axes)
    return _pack(fields.reshape(*batch, down, TILE_ROWS * columns * bits // 32, 32 // bits), bits)


def _from_marlin(tiles: Array) -> Array:
    (down, across, _), bits = tiles.shape, bits_of(tiles)
    fields = unpack(tiles, bits).reshape(down, across, 8, 4, 4, 2, 2, 2)
    codes = fields.transpose([_WORD_ORDER[bits].index(axis) for axis in "ahqpbjsg"])
    return codes.reshape(down * TILE_ROWS, across * TILE_COLUMNS)


def unpack(words: Array, bits: int) -> Array:
    return (words[..., None] >> _shifts(words.ndim, bits) & 2**bits - 1).astype(jnp.uint8)


def _pack(codes: Array, bits: int) -> Array:
    return (codes.astype(jnp.int32) << _shifts(codes.ndim - 1, bits)).sum(-1, dtype=jnp.int32)


def _shifts(leading: int, bits: int) -> Array:
    return bits * lax.broadcasted_iota(jnp.int32, (*[1] * leading, 32 // bits), leading)
