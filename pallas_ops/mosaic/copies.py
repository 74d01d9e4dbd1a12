"""What TMA does with a window of global memory, done by a warpgroup's threads with `cp.async`."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import threads, tma
from pallas_ops.mosaic.bounds import require_inside
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import LAYOUT, THREADS, Register, thread_index, value_of
from pallas_ops.runtime import compat, gpu

_PIECE_BYTES = 16


def start_copy(
    ref: Ref, window: Sequence[Any], target: Ref, *, is_swizzled: bool, stop: Array | None = None
) -> None:
    """Starts `target[...] = ref[window]`, with zeros for what lies past the end of an axis.

    A row of `ref` and of the window is a multiple of 16 bytes, and the window starts on one.

    Args:
      stop: Where the first axis ends, if that is sooner than its length says.
    """
    run = _PIECE_BYTES // ref.dtype.itemsize
    pieces = math.prod(target.shape) // run
    piece = [first + thread_index() for first in range(0, pieces, THREADS)]
    ends = ref.shape[0] if stop is None else stop, *ref.shape[1:]
    places = [_place(window, own, run) for own in piece]
    are_inside = [reduce(jnp.logical_and, map(jnp.less, place, ends)) for place in places]
    sources = [[jnp.where(ok, i, 0) for i in x] for x, ok in zip(places, are_inside, strict=True)]
    if gpu.is_simulated.value:
        return _copy_arrays(ref, sources, are_inside, target)

    tiles = plgpu.RefType(tma.swizzled(tma.ATOM, target.dtype) if is_swizzled else ())
    copy = "cp.async.cg.shared.global [$1], [$2], 16, $3;"

    @plgpu.inline_mgpu(arg_types=(compat.read_only_ref(), tiles, [LAYOUT] * (ref.ndim + 3)))
    def start(_: Any, memref: Any, target: Any, operands: Any) -> None:
        own, offset, size = map(value_of, operands[:3])
        addresses = threads.shared_address(target, offset), threads.address(memref, operands[3:])
        ptx = f"{{ .reg .pred p; setp.lt.s32 p, $0, {pieces}; @p {copy} }}"
        threads.run_ptx(ptx, "r,r,l,r", own, *addresses, size)

    for own, source, is_inside in zip(piece, sources, are_inside, strict=True):
        offset = tma.swizzled_offset(own >> 3, own & 7) if is_swizzled else own * _PIECE_BYTES
        size = jnp.where(is_inside, threads.each(_PIECE_BYTES), 0)
        start(ref, target, [own, offset, size, *source])


def _place(window: Sequence[Any], piece: Register, run: int) -> list[Register]:
    """Returns where in the array the window's `piece`th run of elements begins."""
    piece, in_row = split_index(piece, window[-1].size // run)
    place = [window[-1].start + in_row * run]
    for axis in reversed(window[:-1]):
        if isinstance(axis, pl.Slice):
            piece, index = split_index(piece, axis.size)
            place.append(axis.start + index)
        else:
            place.append(threads.each(axis))
    return place[::-1]


def _copy_arrays(ref: Ref, sources: Any, are_inside: Sequence[Array], target: Ref) -> None:
    *leading, first = (jnp.concatenate(axis)[:, None] for axis in zip(*sources, strict=True))
    places = *leading, first + jnp.arange(_PIECE_BYTES // ref.dtype.itemsize)[None]
    require_inside(ref, places)
    values = jnp.where(jnp.concatenate(are_inside)[:, None], ref[...][places], 0)
    target[...] = values.ravel()[: math.prod(target.shape)].reshape(target.shape)
