"""Moving the 64 rows of a `wgmma` operand or result from and to any rows of global memory.

Pallas has neither a gather nor a masked store, hence the pointers. A negative index is no row.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import batched
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.bounds import require_inside
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import MATRIX, MMA_M, PER_ROW
from pallas_ops.runtime import compat, gpu


def load_rows(ref: Ref, rows: Array, *, in_any_order: bool = False) -> Array:
    """`ref[rows]`, for a width that is a multiple of 8. A negative index reads row 0.

    Wider loads may leave the columns `in_any_order`, which then depends only on the width.
    """
    rows, shape = jnp.maximum(rows, 0), (MMA_M, ref.shape[1])
    each = 8 if in_any_order and shape[1] % 32 == 0 else 2
    if gpu.is_simulated.value:
        require_inside(ref, [rows])
        return ref[...][rows]

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), PER_ROW),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, MATRIX),
    )
    def gather(_: Any, memref: Any, rows: Any) -> Any:
        run = ir.VectorType.get((each,), memref.type.element_type)

        def load(pointer: Any) -> list[Any]:
            own = llvm.load(run, pointer, alignment=min(each * ref.dtype.itemsize, 16))
            return [mgpu.utils.vector_slice(own, slice(i, i + 2)) for i in range(0, each, 2)]

        pairs = [
            [pair for pointer in _pointers(memref, row, each) for pair in load(pointer)]
            for row in _indices(rows)
        ]
        return compat.float_array(np.array(pairs, object).T, shape)

    return gather(ref, rows)


def load_values(ref: Ref, rows: Array) -> Array:
    """`ref[rows]`, where `ref` has one value a row. No index is negative."""
    if gpu.is_simulated.value:
        require_inside(ref, [rows])
        return ref[...][rows]

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), PER_ROW),
        return_type=plgpu.ShapeDtypeStruct((MMA_M,), ref.dtype, PER_ROW),
    )
    def gather(_: Any, memref: Any, rows: Any) -> Any:
        one = ir.VectorType.get((1,), memref.type.element_type)
        values = [llvm.load(one, next(_pointers(memref, row))) for row in _indices(rows)]
        return compat.laid_out_like(rows, np.array(values, object), mgpu.utils.is_signed(ref.dtype))

    return gather(ref, rows)


def load_elements(ref: Ref, places: Sequence[Array]) -> Array:
    """`ref[places]`, for a matrix of indices on each axis. One past an end is clamped."""
    places = [jnp.minimum(x, size - 1) for x, size in zip(places, ref.shape, strict=True)]
    if gpu.is_simulated.value:
        require_inside(ref, places)
        return ref[...][*places]

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), [MATRIX] * len(places)),
        return_type=plgpu.ShapeDtypeStruct(places[0].shape, ref.dtype, MATRIX),
    )
    def gather(_: Any, memref: Any, places: Any) -> Any:
        element = memref.type.element_type

        def load(pairs: Any, i: int) -> Any:
            index = [vector.extract(pair, [], [i]) for pair in pairs]
            return llvm.load(element, threads.element_pointer(memref, index))

        values = [
            vector.from_elements(ir.VectorType.get((2,), element), [load(pairs, i) for i in (0, 1)])
            for pairs in zip(*(x.registers.flat for x in places), strict=True)
        ]
        return compat.laid_out_like(places[0], np.array(values, object), None)

    return gather(ref, places)


def store_elements(ref: Ref, places: Sequence[Array], value: Array) -> None:
    """`ref[places] = value`, for a matrix of indices on each axis, all distinct and in range."""
    if gpu.is_simulated.value:
        require_inside(ref, places)
        ref[...] = ref[...].at[*places].set(value)
    else:
        _scatter(ref, places, value, may_skip=False)


def store_tile(
    ref: Ref, first: Array, height: Array, places: Sequence[Array], value: Array
) -> None:
    """Fills up to `height` rows of `ref` from `first` on. `places` has each element's there."""
    rows, columns = places
    if not gpu.is_simulated.value:
        rows = jnp.where(rows < height, first + rows, -1)
        return _scatter(ref, (rows, columns), value, may_skip=True)
    tile = jnp.zeros_like(value).reshape(-1, ref.shape[1]).at[rows, columns].set(value)

    @pl.loop(0, jnp.minimum(height, len(tile)))
    def _(i: Array) -> None:
        ref[first + i] = tile[i]


def _scatter(ref: Ref, places: Sequence[Array], value: Array, *, may_skip: bool) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MATRIX, [MATRIX] * len(places)))
    def scatter(_: Any, memref: Any, value: Any, places: Any) -> None:
        for pairs in zip(*(x.registers.flat for x in (value, *places)), strict=True):
            for i in 0, 1:
                element, *index = (vector.extract(pair, [], [i]) for pair in pairs)
                with _if_row(index[0]) if may_skip else nullcontext():
                    llvm.store(element, threads.element_pointer(memref, index))

    scatter(ref, value, list(places))


def store_rows(ref: Ref, rows: Array, value: Array) -> None:
    """`ref[rows] = value`, for one value a row, or as many columns of it as `ref` has.

    The rows of `ref` are all its axes but the columns, taken as one.
    """
    value, is_matrix = value.astype(ref.dtype), value.ndim == 2
    if gpu.is_simulated.value:

        @pl.loop(0, MMA_M)
        def _(i: Array) -> None:
            @pl.when(rows[i] >= 0)
            def _() -> None:
                place = divmod(rows[i], ref.shape[1]) if ref.ndim == 3 else rows[i]
                ref[place] = value[i, : ref.shape[-1]] if is_matrix else value[i]

        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, MATRIX if is_matrix else PER_ROW))
    def scatter(_: Any, memref: Any, rows: Any, value: Any) -> None:
        for row, registers in zip(_indices(rows), value.registers.reshape(-1, 2).T, strict=True):
            each = 8 if is_matrix and ref.dtype.itemsize <= 2 and ref.shape[-1] % 32 == 0 else 2
            if each == 8:
                registers = list(map(_transposed_in_quad, batched(registers, 4)))
            size = (each if is_matrix else 1) * ref.dtype.itemsize
            with _if_row(row):
                for pointer, own in zip(_pointers(memref, row, each), registers, strict=False):
                    llvm.store(own, pointer, alignment=size)

    scatter(ref, rows, value)


def _if_row(row: Any) -> Any:
    return mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type)))


def _transposed_in_quad(pairs: Sequence[Any]) -> Any:
    """Lane `q` of a quad trades its four pairs for the `q`th of each lane, which are adjacent."""
    i32, bits = map(ir.IntegerType.get_signless, (32, mgpu.utils.bitwidth(pairs[0].type)))
    words = [llvm.bitcast(bits, pair) for pair in pairs]
    for bit in 1, 2:
        is_low = arith.andi(mgpu.utils.thread_idx(), mgpu.c(bit, i32))
        is_low = arith.cmpi(arith.CmpIPredicate.eq, is_low, mgpu.c(0, i32))
        for i in (i for i in range(4) if not i & bit):
            low, high = words[i], words[i | bit]
            traded = mgpu.utils.shfl_bfly(arith.select(is_low, high, low), bit)
            words[i] = arith.select(is_low, low, traded)
            words[i | bit] = arith.select(is_low, traded, high)
    return vector.from_elements(ir.VectorType.get((4,), bits), words)


def _indices(rows: Any) -> list[Any]:
    """The indices of the two rows that the thread holds."""
    return [vector.extract(register, [], [0]) for register in rows.registers.flat]


def _pointers(memref: Any, row: Any, each: int = 2) -> Iterator[Any]:
    """The addresses of the thread's runs of `each` columns in a row, or of the row's one value."""
    element, i64 = memref.type.element_type, ir.IntegerType.get_signless(64)
    width = 1 if memref.type.rank == 1 else memref.type.shape[-1]
    offset = arith.muli(arith.extui(i64, row), mgpu.c(width, i64))
    if width > 1:
        in_quad = arith.andi(arith.extui(i64, mgpu.utils.thread_idx()), mgpu.c(3, i64))
        offset = arith.addi(offset, arith.muli(in_quad, mgpu.c(each, i64)))
    first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [offset], element)
    return (
        mgpu.utils.getelementptr(first, [column], element) for column in range(0, width, 4 * each)
    )
