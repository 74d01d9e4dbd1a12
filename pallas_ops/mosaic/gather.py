"""Gathering and scattering tokens, between any rows of global memory and the layouts of `wgmma`.

TMA takes rectangles only, so threads do this, eight to each 128 bytes of a token.
`rows` has a register for each pass, with the row of the thread's token, or -1 for none.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_ops.mosaic import registers, threads, tma
from pallas_ops.mosaic.bounds import require_inside
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import (
    LAYOUT,
    THREADS,
    Register,
    as_register,
    thread_index,
    value_of,
)
from pallas_ops.mosaic.sm90 import MATRIX
from pallas_ops.mosaic.threads import run_ptx, shared_address
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import compat, gpu

PASS = 16
"""The tokens that a warpgroup moves at once."""

PIECE = 8
"""A thread moves this many 16-bit values at once, so a row must have a multiple of them."""

_PASS_BYTES = 2 * PASS * ATOM
_WORD = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, LAYOUT)

_EVICT_FIRST = (
    ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
    ".reg .b32 target; min.u32 target, $2, 0xffffff0;"
)
"""CUDA 13.0 encodes a copy with a policy wrongly if part of its target is in a uniform register.

The `min` changes no address, and keeps the assembler from taking it apart.
"""


def token_index(count: int) -> list[Register]:
    """Returns the thread's token in each pass over `count` of them."""
    return [first + (thread_index() >> 3) for first in range(0, count, PASS)]


def start_gather(ref: Ref, rows: Sequence[Register], column: Array, target: Ref) -> None:
    """Starts `target[i] = ref[rows[i], column:]`, with zeros past the last column."""
    if gpu.is_simulated.value:
        places = _by_token(rows)[:, None], column + jnp.arange(ATOM)[None]
        require_inside(ref, places[:1], places[0] >= 0)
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


def start_head_gather(
    ref: Ref, rows: Sequence[Register], first: Array, width: int, target: Ref, *, once: bool = False
) -> None:
    """Starts copying the `width` columns from `first` on to `target`, `[chunks, tokens, ATOM]`.

    The rest of `target` gets zeros, as does a token that has no row. `width` must make a multiple
    of 4 bytes, and divide `first`. FP8 lands in the first half of each piece, for `widen`.
    What is read only `once` is the first to leave L2.
    """
    chunks, tokens, _ = target.shape
    if gpu.is_simulated.value:
        row, column = _by_token(rows)[:, None], jnp.arange(chunks * ATOM)[None]
        is_copied = (row >= 0) & (column < width)
        require_inside(ref, [row, first + column], is_copied)
        values = jnp.where(is_copied, ref[...][row, first + column].astype(target.dtype), 0)
        target[...] = values.reshape(tokens, chunks, ATOM).swapaxes(0, 1)
        return

    run, itemsize = math.gcd(width, PIECE), ref.dtype.itemsize
    size = run * itemsize
    hint, to, policy = (".L2::cache_hint", "target", ", policy") if once else ("", "$2", "")
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{hint}.L2::128B"

    def ptx(pass_: int) -> str:
        """`$0` is the row, `$1` the thread's first column in the head, and `$2` the target."""
        lines = ["{ .reg .pred none, skips; setp.lt.s32 none, $0, 0;", *[_EVICT_FIRST] * once]
        for chunk, part in np.ndindex(chunks, PIECE // run):
            column = chunk * ATOM + part * run
            place = 2 * chunk * tokens * ATOM + pass_ * _PASS_BYTES + part * size
            skips = "none" if (chunk + 1) * ATOM <= width else "skips"
            if skips == "skips":
                lines.append(f"setp.ge.or.s32 skips, $1, {width - column}, none;")
            addresses = f"[{to} + {place}], [$3 + {column * itemsize}]"
            lines.append(f"{copy} {addresses}, {size}, {skips}{policy};")
        return " ".join([*lines, "}"])

    tiles = plgpu.RefType(tma.swizzled(ATOM, target.dtype))

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), tiles, [[LAYOUT] * 2] * len(rows), *[LAYOUT] * 3)
    )
    def gather(_: Any, source: Any, target: Ref, rows: Any, column: Any, *others: Any) -> None:
        in_head, offset = map(value_of, others)
        place = shared_address(target, offset)
        for i, (row, clamped) in enumerate(rows):
            pointer = threads.address(source, [clamped, column])
            run_ptx(ptx(i), "r,r,r,l", value_of(row), in_head, place, pointer)

    pairs = [[row, jnp.maximum(row, 0)] for row in rows]
    gather(ref, target, pairs, _own_column(first), _own_column(0), _own_offset())


def start_word_gather(ref: Ref, place: Sequence[Array], target: Ref) -> None:
    """Starts copying each thread's 32-bit element of `ref` to its own in `target`, if any."""
    place, count = list(map(threads.each, place)), math.prod(target.shape)
    if gpu.is_simulated.value:
        require_inside(ref, place)
        target[...] = ref[...][*place][:count].reshape(target.shape)
        return

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), plgpu.RefType(), LAYOUT, [LAYOUT] * len(place))
    )
    def gather(_: Any, source: Any, target: Any, offset: Any, place: Any) -> None:
        copy = "@p cp.async.ca.shared.global [$1], [$2], 4;"
        addresses = shared_address(target, value_of(offset)), threads.address(source, place)
        ptx = f"{{ .reg .pred p; setp.lt.s32 p, $0, {4 * count}; {copy} }}"
        run_ptx(ptx, "r,r,l", value_of(offset), *addresses)

    gather(ref, target, 4 * thread_index(), place)


def store_words(
    target: Ref, token: Register, word: Register, words: Sequence[Register], where: Register
) -> None:
    """Writes 1, 2 or 4 `words` to a token of `[chunks, tokens, ATOM]`, from its `word`th on."""
    chunk, in_row = word >> 5, word & 31
    if gpu.is_simulated.value:
        values = lax.bitcast_convert_type(jnp.stack(words, 1), target.dtype).reshape(THREADS, -1)
        columns = 2 * in_row[:, None] + jnp.arange(values.shape[1])[None]
        require_inside(target, [chunk, token], where)
        place = jnp.where(where, chunk, target.shape[0])[:, None], token[:, None], columns
        target[...] = target[...].at[place].set(values, mode="drop")
        return

    tiles, count = plgpu.RefType(tma.swizzled(ATOM, target.dtype)), len(words)
    names = ", ".join(f"${2 + i}" for i in range(count))
    store = f"st.shared{f'.v{count}' * (count > 1)}.b32 [$1], {{{names}}};"

    @plgpu.inline_mgpu(arg_types=(tiles, LAYOUT, LAYOUT, [LAYOUT] * count))
    def write(_: Any, target: Ref, where: Any, offset: Any, words: Any) -> None:
        operands = value_of(where), shared_address(target, value_of(offset)), *map(value_of, words)
        run_ptx(f"@$0 {store}", "b" + ",r" * (1 + count), *operands)

    offset = tma.swizzled_offset(chunk * target.shape[1] + token, in_row >> 2) + 4 * (in_row & 3)
    write(target, where, offset, list(words))


def widen(target: Ref, stored: DTypeLike) -> None:
    """Converts in place the FP8 that `start_head_gather` brought. A thread has its own pieces."""
    if gpu.is_simulated.value:
        return plgpu.commit_smem()
    tiles = plgpu.RefType(tma.swizzled(ATOM, target.dtype))
    passes = range(0, math.prod(target.shape[:2]) // PASS * _PASS_BYTES, _PASS_BYTES)

    for batch in itertools.batched(passes, 4):

        @plgpu.inline_mgpu(arg_types=(tiles, LAYOUT), return_type=[[_WORD] * 2] * len(batch))
        def load(_: Any, target: Ref, offset: Any, batch: Any = batch) -> list[Any]:
            place, i32 = shared_address(target, value_of(offset)), ir.IntegerType.get_signless(32)
            loads = (
                llvm.inline_asm(
                    llvm.StructType.get_literal([i32] * 2),
                    [place],
                    f"ld.shared.v2.b32 {{$0, $1}}, [$2 + {at}];",
                    "=r,=r,r,~{memory}",
                    has_side_effects=True,
                )
                for at in batch
            )
            return [[as_register(llvm.extractvalue(i32, x, [i])) for i in (0, 1)] for x in loads]

        @plgpu.inline_mgpu(arg_types=(tiles, LAYOUT, [[LAYOUT] * 4] * len(batch)))
        def store(_: Any, target: Ref, offset: Any, pieces: Any, batch: Any = batch) -> None:
            place = shared_address(target, value_of(offset))
            for at, pairs in zip(batch, pieces, strict=True):
                ptx = f"st.shared.v4.b32 [$0 + {at}], {{$1, $2, $3, $4}};"
                run_ptx(ptx, "r,r,r,r,r", place, *map(value_of, pairs))

        pieces = [
            [registers.convert(x >> i, stored, target.dtype) for x in words for i in (0, 16)]
            for words in load(target, _own_offset())
        ]
        store(target, _own_offset(), pieces)
    plgpu.commit_smem() if gpu.has_tma() else threads.synchronize()


def finish_gathers(pending: int) -> None:
    """Commits the gathers since the last call as a group, and waits for all but `pending`."""
    if gpu.is_simulated.value:
        return plgpu.commit_smem()
    ptx = f"cp.async.commit_group; cp.async.wait_group {pending};"
    ptx += " fence.proxy.async.shared::cta;" * (gpu.has_tma())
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
                ptx = _store_matrices(slot * _PASS_BYTES)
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


def _store_matrices(offset: int) -> str:
    """Stores `$1` to `$4` transposed. Row `i` of the `m`th goes to lane `8m + i`'s `$0`."""
    if gpu.has_tma():
        return (
            f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0 + {offset}], {{$1, $2, $3, $4}};"
        )
    lines = [
        "{ .reg .b32 row, pair, place, x; mov.u32 row, %laneid;",
        "and.b32 pair, row, 3; shr.u32 row, row, 2;",
    ]
    for matrix in range(4):
        lines += [
            f"movmatrix.sync.aligned.m8n8.trans.b16 x, ${matrix + 1};",
            "shfl.sync.idx.b32 place, $0, row, 31, -1; add.u32 row, row, 8;",
            f"mad.lo.u32 place, pair, 4, place; st.shared.b32 [place + {offset}], x;",
        ]
    return " ".join([*lines, "}"])


def _scatter_arrays(ref: Ref, rows: Array, column: Array, result: Array) -> None:
    @pl.loop(0, len(rows))
    def _(i: Array) -> None:
        for width in {ATOM, ref.shape[1] % ATOM} - {0}:

            @pl.when((rows[i] >= 0) & (jnp.minimum(ref.shape[1] - column, ATOM) == width))
            def _(width: int = width) -> None:
                ref[rows[i], pl.ds(column, width)] = result[:width, i]


def _by_token(rows: Sequence[Register]) -> Array:
    return lax.concatenate(rows, 0)[:: ATOM // PIECE]


def _own_column(first: Array | int) -> Register:
    return first + (thread_index() & 7) * PIECE


def _own_offset() -> Register:
    return tma.swizzled_offset(thread_index() >> 3, thread_index() & 7)
