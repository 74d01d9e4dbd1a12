"""From the packed integer weights of GPTQ and AWQ checkpoints to Marlin's layout.

A weight has `K` rows and `N` columns of unsigned codes. A word holds them from its lowest bits up.
"""

import jax.numpy as jnp
from jax import Array, lax

TILE_ROWS, TILE_COLUMNS = 16, 64


def gptq_marlin_repack(qweight: Array, perm: Array | None = None, *, bits: int) -> Array:
    *batch, words, columns = qweight.shape
    codes = _unpack(qweight, bits).mT.reshape(*batch, words * (32 // bits), columns)
    if perm is not None:
        codes = jnp.take_along_axis(codes, perm.clip(0)[..., None], -2, mode="clip")
    return _to_marlin(codes, bits)


def awq_marlin_repack(qweight: Array) -> Array:
    """An AWQ word holds the four even columns of eight, and then the four odd ones."""
    *rows, words = qweight.shape
    codes = _unpack(qweight, 4).reshape(*rows, words, 2, 4).mT
    return _to_marlin(codes.reshape(*rows, words * 8), 4)


def marlin_permute_scales(scales: Array) -> Array:
    *rows, columns = scales.shape
    if rows[-1] == 1:
        return scales.reshape(*rows, columns // 32, 4, 4, 2).swapaxes(-3, -2).reshape(scales.shape)
    return scales.reshape(*rows, columns // 64, 8, 8).mT.reshape(scales.shape)


def _to_marlin(codes: Array, bits: int) -> Array:
    """Each tile becomes what the 32 lanes of a warp feed to the tensor cores, lane after lane.

    In a tile, a code's row is `8h + 2q + p` and its column `16j + 8s + g`. Its lane is `4g + q`.
    """
    *batch, rows, columns = codes.shape
    down, across = rows // TILE_ROWS, columns // TILE_COLUMNS
    tiles = codes.reshape(*batch, down, 2, 4, 2, across, 4, 2, 8)
    in_lane = "jpsh" if bits == 4 else "jsph"
    axes = [len(batch) + "ahqpbjsg".index(axis) for axis in f"abgq{in_lane}"]
    fields = tiles.transpose(*range(len(batch)), *axes)
    return _pack(fields.reshape(*batch, down, TILE_ROWS * columns * bits // 32, 32 // bits), bits)


def _unpack(words: Array, bits: int) -> Array:
    return (words[..., None] >> _shifts(words.ndim, bits) & 2**bits - 1).astype(jnp.uint8)


def _pack(codes: Array, bits: int) -> Array:
    return (codes.astype(jnp.int32) << _shifts(codes.ndim - 1, bits)).sum(-1, dtype=jnp.int32)


def _shifts(leading: int, bits: int) -> Array:
    return bits * lax.broadcasted_iota(jnp.int32, (*[1] * leading, 32 // bits), leading)
