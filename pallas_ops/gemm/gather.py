"""Gathering and scattering tokens, between any rows of global memory and the layouts of `wgmma`.

TMA takes rectangles only, so threads do this, eight to each 128 bytes of a token.
`rows` has a register for each pass, with the row of the thread's token, or -1 for none.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_ops.gemm.config import PASS
from pallas_ops.mosaic import threads, tma
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import LAYOUT, Register, thread_index, value_of
from pallas_ops.mosaic.sm90 import MATRIX
from pallas_ops.mosaic.threads import run_ptx, shared_address
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import compat, gpu

PIECE = 8
"""A thread moves this many 16-bit values at once, so a row must have a multiple of them."""

_PASS_BYTES = 2 * PASS * ATOM


def token_index(count: int) -> list[Register]:
    """Returns the thread's token in each pass over `count` of them."""
    return [first + (thread_index() >> 3) for first in range(0, count, PASS)]


def start_gather(ref: Ref, rows: Sequence[Register], column: Array, target: Ref) -> None:
    """Starts `target[i] = ref[rows[i], column:]`, with zeros past the last column."""
    if gpu.is_simulated.value:
        places = _by_token(rows)[:, None], column + jnp.arange(ATOM)[None]
        target[...] = ref[...].at[places].get(mode="fill", fill_value=0)
        return

    tiles = plgpu.RefType(tma.swizzled(ATOM, target.dtype))

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), tiles, [LAYOUT] * len(rows), *[LAYOUT] * 3)
    )
    def gather(_: Any, source: Any, target: Ref, rows: Any, column: Any, *others: Any) -> None:
        offset, size = map(value_of, others)
        place = shared_address(target, offset)
        for i, row in enumerate(rows):
            copy = f"cp.async.cg.shared.global [$1 + {i * _PASS_BYTES}], [$2], 16, $3;"
            operands = value_of(row), place, threads.address(source, [row, column]), size
            run_ptx(f"{{ .reg .pred p; setp.ge.s32 p, $0, 0; @p {copy} }}", "r,r,l,r", *operands)

    own = _own_column(column)
    size = jnp.where(own < ref.shape[1], threads.each(2 * PIECE), 0)
    gather(ref, target, list(rows), jnp.minimum(own, ref.shape[1] - PIECE), _own_offset(), size)


def finish_gathers(pending: int) -> None:
    """Commits the gathers since the last call as a group, and waits for all but `pending`."""
    if gpu.is_simulated.value:
        return plgpu.commit_smem()
    ptx = f"cp.async.commit_group; cp.async.wait_group {pending}; fence.proxy.async.shared::cta;"
    plgpu.inline_mgpu()(lambda _: run_ptx(ptx, ""))()


def scatter(ref: Ref, rows: Sequence[Register], column: Array, result: Array, stage: Ref) -> None:
    """Stores `ref[rows[i], column:] = result[:, i]`, up to the last column, by way of `stage`."""
    result = result.astype(ref.dtype)
    if gpu.is_simulated.value:
        return _scatter_arrays(ref, _by_token(rows), column, result)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), plgpu.RefType(), MATRIX, [LAYOUT] * len(rows), *[LAYOUT] * 3)
    )
    def store(
        _: Any, target: Ref, stage: Ref, result: Any, rows: Any, column: Any, *offsets: Any
    ) -> None:
        to_write, to_read = (shared_address(stage, value_of(offset)) for offset in offsets)
        i32, at_once = ir.IntegerType.get_signless(32), stage.type.shape[0] // PASS
        matrices = result.registers.reshape(len(rows), 4)
        for first in range(0, len(rows), at_once):
            passes = list(enumerate(range(first, min(first + at_once, len(rows)))))
            mgpu.warpgroup_barrier()
            for slot, i in passes:
                place = f"[$0 + {slot * _PASS_BYTES}]"
                ptx = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {place}, {{$1, $2, $3, $4}};"
                run_ptx(ptx, "r,r,r,r,r", to_write, *(llvm.bitcast(i32, x) for x in matrices[i]))
            mgpu.warpgroup_barrier()
            for slot, i in passes:
                ptx = (
                    "{ .reg .pred p; .reg .b32 x<4>; setp.ge.s32 p, $0, 0; "
                    f"ld.shared.v4.b32 {{x0, x1, x2, x3}}, [$1 + {slot * _PASS_BYTES}]; "
                    "@p st.global.v4.b32 [$2], {x0, x1, x2, x3}; }"
                )
                place = threads.address(target, [rows[i], column])
                run_ptx(ptx, "r,r,l", value_of(rows[i]), to_read, place)

    # Lane 8m + i names token i of matrix m, and a warp's matrices go down and then across.
    lane, own = threads.lane_index(), _own_column(column)
    to_write = tma.swizzled_offset(
        (lane >> 4) * 8 + (lane & 7), 2 * threads.warp_index() + (lane >> 3 & 1)
    )
    rows = [jnp.where(own < ref.shape[1], row, -1) for row in rows]
    store(ref, stage, result, rows, own, to_write, _own_offset())


def _scatter_arrays(ref: Ref, rows: Array, column: Array, result: Array) -> None:
    @pl.loop(0, len(rows))
    def _(i: Array) -> None:
        for width in {ATOM, ref.shape[1] % ATOM} - {0}:

            @pl.when((rows[i] >= 0) & (jnp.minimum(ref.shape[1] - column, ATOM) == width))
            def _(width: int = width) -> None:
                ref[rows[i], pl.ds(column, width)] = result[:width, i]


def _by_token(rows: Sequence[Register]) -> Array:
    return lax.concatenate(rows, 0)[:: ATOM // PIECE]


def _own_column(first: Array) -> Register:
    return first + (thread_index() & 7) * PIECE


def _own_offset() -> Register:
    return tma.swizzled_offset(thread_index() >> 3, thread_index() & 7)
