"""The swizzled layouts of shared memory that TMA writes and the tensor cores read."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.mosaic.refs import Ref
from pallas_ops.runtime import compat, gpu

ATOM = 64
"""The width of a 128-byte swizzle atom in bf16 or f16. A "chunk" is a slice of a tile this wide."""

_Tiling: Any = plgpu.TilingTransform
_Swizzle: Any = plgpu.SwizzleTransform


def swizzled(width: int, dtype: DTypeLike, rows: int = 8) -> tuple[Any, Any]:
    """The transforms of shared memory that `wgmma` reads: tiles of `rows` by `width`."""
    return _Tiling((rows, width)), _Swizzle(width * jnp.dtype(dtype).itemsize)


def swizzled_smem(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    """The scratch type of an array that is stored in atoms of 8 rows by `ATOM` columns."""
    return plgpu.SMEM(shape, dtype, transforms=swizzled(ATOM, dtype))


def swizzled_rows(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    """The same bytes, named so that TMA takes any rows. The interpreter has no bytes."""
    transforms = () if gpu.is_simulated.value else swizzled(ATOM, dtype)[1:]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def swizzled_offset(row: Array, piece: Array | int) -> Array:
    """The byte offset of one of a row's eight 16-byte pieces in a swizzled `[rows, ATOM]`."""
    return 2 * (row * ATOM + (piece ^ row & 7) * 8)


def with_tma_view(tiled: Ref, shape: tuple[int, ...] | None = None) -> Any:
    """The scratch type `tiled` under two names: the first for TMA, and the last for `wgmma`.

    A copy to tiles must start and end on a tile of its source. The same bytes, named as plain
    swizzled rows, take any rows. The interpreter has no bytes, and gets `tiled` alone.
    """
    if gpu.is_simulated.value:
        return [tiled]
    return compat.ref_union(swizzled_rows(shape or tiled.shape, tiled.dtype), tiled)


def with_fp8_view(
    pairs: Ref, *, by_rows: bool = False, shapes: Sequence[tuple[int, ...]] = ()
) -> Any:
    """The tiled 16-bit scratch type `pairs`, and last the same bytes as FP8.

    With `by_rows`, the first name is that of `with_tma_view`. Between them come names in FP8 for
    other `shapes` of the pairs, since a tiled ref cannot be reshaped.
    """
    if gpu.is_simulated.value:
        return [pairs]
    fp8 = jnp.float8_e4m3fn
    codes = (
        plgpu.SMEM((*rows, 2 * width), fp8, transforms=swizzled(2 * ATOM, fp8))
        for *rows, width in (*shapes, pairs.shape)
    )
    return compat.ref_union(swizzled_rows(pairs.shape, pairs.dtype) if by_rows else pairs, *codes)


def with_raw_view(shape: tuple[int, ...]) -> Any:
    """The scratch type of words in swizzled tiles, and last a name for `as_stored`."""
    tiled = plgpu.SMEM(shape, jnp.int32, transforms=swizzled(ATOM // 2, jnp.int32))
    if gpu.is_simulated.value:
        return [tiled]
    return compat.ref_union(tiled, plgpu.SMEM(shape, jnp.int32))


def as_stored(raw: Ref) -> Ref | Array:
    """A matrix of `with_raw_view` in the order of its bytes, which the interpreter has to make."""
    if not gpu.is_simulated.value:
        return raw
    tiles, row = raw[...].reshape(raw.shape[0] // 8, 8, -1, 8, 4).swapaxes(1, 2), jnp.arange(8)
    return tiles[:, :, row[:, None], row[:, None] ^ row[None]].reshape(raw.shape)


def chunk(index: int, traced: Array) -> Any:
    """The columns of one chunk. A slice may pass an array's end only if its start is traced."""
    return pl.ds(traced * 0 + index * ATOM, ATOM)


def in_squares(stages: int, chunks: int, dtype: DTypeLike, has_wgmma: bool) -> Any:
    """The scratch type of stages of `[chunks, ATOM, ATOM]`, by one name or two.

    For `wgmma`, the last has the squares side by side, so that one instruction takes several.
    """
    squares = swizzled_smem((stages, chunks, ATOM, ATOM), dtype)
    if gpu.is_simulated.value or not has_wgmma:
        return [squares]
    transforms = swizzled(ATOM, dtype, rows=ATOM)
    matrices = plgpu.SMEM((stages, ATOM, chunks * ATOM), dtype, transforms=transforms)
    return compat.ref_union(squares, matrices)


def side_by_side(views: Sequence[Ref], stage: Array, most: int) -> Iterator[tuple[slice, Ref]]:
    """Yields a stage's chunks as matrices of up to `most`, each after its range of columns."""
    width, each = views[0].shape[1] * ATOM, (most if len(views) > 1 else 1) * ATOM
    for first in range(0, width, each):
        columns = slice(first, min(first + each, width))
        place = (slice(None), columns) if len(views) > 1 else (first // ATOM,)
        yield columns, views[-1].at[stage, *place]


def staging(warpgroups: int, chunks: int, dtype: DTypeLike) -> Any:
    """The scratch type through which `store_tile` passes so many chunks at a time."""
    return with_tma_view(swizzled_smem((warpgroups, chunks, ATOM, ATOM), dtype))


def store_tile(
    staged: Sequence[Ref], warpgroup: Array, tile: Array, target: Ref, *, evicts_first: bool = False
) -> None:
    """Starts storing a `wgmma`'s result, up to the target's last column."""
    source, tiled = staged[0], staged[-1]
    for chunks in itertools.batched(range(tile.shape[1] // ATOM), tiled.shape[1]):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slot, i in enumerate(chunks):
            tiled[warpgroup, slot] = tile[:, i * ATOM : (i + 1) * ATOM].astype(target.dtype)
        plgpu.commit_smem()
        for slot, i in enumerate(chunks):
            window, is_last = target.at[:, chunk(i, warpgroup)], i == chunks[-1]
            plgpu.copy_smem_to_gmem(source.at[warpgroup, slot], window, commit_group=is_last)
            if evicts_first and not gpu.is_simulated.value:
                compat.evict_last_copy_first()
