"""What the threads of a warpgroup do together, and to memory, when programmed one by one.

As in `registers`, a value has an element for each thread, here of any 32-bit type, and each
function has its twin for the interpreter. They need `launch(..., by_thread=True)`.

Mosaic GPU takes `where(mask, scalar, x)` for unsigned. An integer scalar must come last.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_ops.mosaic.bounds import require_inside
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import (
    LAYOUT,
    THREADS,
    Register,
    as_register,
    instruction,
    thread_index,
    value_of,
)
from pallas_ops.runtime import compat, gpu

LANES, WARPS = 32, 4

Index = Sequence[Register | int]
"""For each axis of a ref, where each thread is on it."""


def lane_index() -> Register:
    return thread_index() & (LANES - 1)


def warp_index() -> Register:
    return thread_index() >> 5


def each(value: Array | float) -> Register:
    """Puts a scalar in every thread. A register stays as it is."""
    return plgpu.layout_cast(jnp.broadcast_to(value, (THREADS,)), LAYOUT)


def uniform(x: Register) -> Array:
    """The scalar that all threads hold, which loops and branches can depend on."""
    if gpu.is_simulated.value:
        return x[0]
    scalar = plgpu.ShapeDtypeStruct((), x.dtype, plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=scalar)
    def own(_: Any, x: Any) -> Any:
        return mgpu.FragmentedArray.splat(value_of(x), (), is_signed=x.is_signed)

    return own(x)


def known_uniform(x: Array | int) -> Array:
    """A scalar that is read anew here, and that the assembler knows all of a warp to share.

    What is worked out from it stays inside a loop, and takes no ordinary registers.
    """
    return uniform(shuffle(each(jnp.int32(x)), each(0)))


def dealt(count: int) -> list[Register]:
    """The numbers from 0 on, dealt to the lanes until each has as many and `count` are out."""
    return [first + lane_index() for first in range(0, count, LANES)]


def in_runs(count: int) -> list[Register]:
    """The numbers from 0 on, in a run for each thread, until `count` are out."""
    size = math.ceil(count / THREADS)
    return [thread_index() * size + i for i in range(size)]


def total(values: Iterable[Register]) -> Register:
    """The sum of a thread's own values."""
    return functools.reduce(jnp.add, values)


def synchronize() -> None:
    """What each thread wrote to shared memory before this, all can read after it."""
    if not gpu.is_simulated.value:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def synchronize_warp() -> None:
    if not gpu.is_simulated.value:
        plgpu.inline_mgpu()(lambda _: mgpu.utils.warp_barrier())()


def keep_order(count: Array) -> None:
    """Keeps the assembler from moving instructions past here. `count` must not be negative.

    It moves them past barriers and branches, but not past a loop, so this is one that never runs.
    """
    ptx = "{ .reg .pred p; again: setp.eq.s32 p, $0, -77; @p nanosleep.u32 1; @p bra.uni again; }"
    run = plgpu.inline_mgpu(arg_types=(LAYOUT,))(lambda _, x: run_ptx(ptx, "r", value_of(x)))
    if not gpu.is_simulated.value:
        run(each(count))


def shuffle(x: Register, lane: Register) -> Register:
    """Reads `x` from another lane of the warp."""
    bits = instruction(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;",
        lambda x, lane: jnp.take_along_axis(_by_warp(x), _by_warp(lane) % LANES, 1).ravel(),
        lax.bitcast_convert_type(x, jnp.int32),
        lane,
    )
    return lax.bitcast_convert_type(bits, x.dtype)


def across_lanes(
    combine: Callable[[Any, Any], Register], x: Register, nearest: int, among: int
) -> Register:
    """Reduces over the lanes that are multiples of `nearest` apart, within each `among` lanes."""
    for distance in (d for d in (1, 2, 4, 8, 16) if nearest <= d < among):
        x = combine(x, shuffle(x, lane_index() ^ distance))
    return x


def across_warp(reduction: Literal["min", "max", "add"], x: Register) -> Register:
    """Gives every lane the reduction of an int32 over its warp."""

    def simulate(x: Register) -> Register:
        return getattr(_by_warp(x), "sum" if reduction == "add" else reduction)(1).repeat(LANES)

    return instruction(f"redux.sync.{reduction}.s32 $0, $1, -1;", simulate, x)


def across_warpgroup(reduction: Literal["max", "add"], x: Register, scratch: Ref) -> Register:
    """Gives every thread the reduction over all. `scratch` has room for a value from each warp."""
    combine: Any = jnp.add if reduction == "add" else jnp.maximum
    own = across_warp(reduction, x) if x.dtype == jnp.int32 else across_lanes(combine, x, 1, LANES)
    write(scratch, [warp_index()], own, where=lane_index() == 0)
    synchronize()
    return functools.reduce(combine, read_run(scratch, [0], WARPS))


def warp_sums(*values: Register) -> Register:
    """Lane `i` gets the warp's sum of `values[i % len(values)]`. They number a power of two.

    Neighbours trade the halves that they do not keep, so 32 sums take 31 shuffles.
    """
    lane = lane_index()

    def merged(bit: int, low: Register, high: Register | None = None) -> Register:
        if high is None:
            return low + shuffle(low, lane ^ bit)
        is_low = lane & bit == 0
        return jnp.where(is_low, low, high) + shuffle(jnp.where(is_low, high, low), lane ^ bit)

    for bit in 1, 2, 4, 8, 16:
        values = tuple(merged(bit, *pair) for pair in itertools.batched(values, 2))
    return values[0]


def ballot(vote: Register) -> Register:
    """A bit for each lane of the warp, set where its vote is true."""
    return instruction(
        "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }",
        lambda vote: _by_warp(vote << lane_index()).sum(1).repeat(LANES),
        vote.astype(jnp.int32),
    )


def count_bits(bits: Register) -> Register:
    return instruction("popc.b32 $0, $1;", lax.population_count, bits)


def matches(x: Register) -> tuple[Register, Register]:
    """How many lanes before this one hold the same int32, and how many in the whole warp."""

    def simulate(x: Register) -> Register:
        is_same = _by_warp(x)[:, :, None] == _by_warp(x)[:, None]
        return (is_same.astype(jnp.int32) << jnp.arange(LANES)[None, None]).sum(2).ravel()

    same = instruction("match.any.sync.b32 $0, $1, -1;", simulate, x)
    return count_bits(same & ((1 << lane_index()) - 1)), count_bits(same)


def running_sums(
    values: Sequence[Register], scratch: Ref, add: Callable[[Array, Array], Array] = operator.add
) -> list[Register]:
    """The sums before each of a thread's values and after its last, in the order of the threads.

    `scratch` is shared memory for an int32 from each warp.
    """
    lane, warp = lane_index(), warp_index()
    own = list(itertools.accumulate(values, add))
    so_far = own[-1]
    for distance in 1, 2, 4, 8, 16:
        so_far = add(so_far, jnp.where(lane >= distance, shuffle(so_far, lane - distance), 0))
    write(scratch, [warp], so_far, where=lane == LANES - 1)
    before = jnp.where(lane > 0, shuffle(so_far, lane - 1), 0)
    synchronize()
    for other, other_total in enumerate(read_run(scratch, [0], WARPS)[:-1]):
        before = add(before, jnp.where(warp > other, other_total, 0))
    return [before, *(add(before, x) for x in own)]


def read(ref: Ref, index: Index) -> Register:
    """`ref[index]`, as f32 or int32."""
    return read_run(ref, index, 1)[0]


def read_run(ref: Ref, index: Index, count: int) -> list[Register]:
    """`count` elements from `index` on, which is a multiple of `count` from the array's start."""
    *leading, last = index = list(map(each, index))
    if gpu.is_simulated.value:
        places = *leading, last + jnp.arange(count)[:, None]
        require_inside(ref, places)
        return list(_widened(ref[...][places]))
    size = math.gcd(count, 16 // ref.dtype.itemsize)

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), [LAYOUT] * ref.ndim),
        return_type=[plgpu.ShapeDtypeStruct((THREADS,), ref.dtype, LAYOUT)] * count,
    )
    def gather(_: Any, memref: Any, index: Any) -> list[Any]:
        first, element = address(memref, index), memref.type.element_type
        pointers = (mgpu.utils.getelementptr(first, [i], element) for i in range(0, count, size))
        run, alignment = ir.VectorType.get((size,), element), size * ref.dtype.itemsize
        runs = [llvm.load(run, pointer, alignment=alignment) for pointer in pointers]
        values = (vector.extract(run, [], [i]) for run in runs for i in range(size))
        return [as_register(value, ref.dtype) for value in values]

    return list(map(_widened, gather(ref, index)))


def read_words(ref: Ref, index: Index, offsets: Sequence[int], count: int) -> list[Register]:
    """The bits of `count` elements, a power of two, from each of `offsets` past `index` on.

    They are in global memory and not wanted again later, so the caches give them up first.
    """
    *leading, last = index = list(map(each, index))
    size = count * ref.dtype.itemsize // 4
    if gpu.is_simulated.value:
        columns = jnp.concatenate([last + at + jnp.arange(count)[:, None] for at in offsets])
        require_inside(ref, [*leading, columns])
        by_word = ref[...][*leading, columns].reshape(-1, 4 // ref.dtype.itemsize, THREADS).mT
        return list(lax.bitcast_convert_type(by_word, jnp.int32))

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), [LAYOUT] * ref.ndim),
        return_type=[plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, LAYOUT)] * len(offsets) * size,
    )
    def gather(_: Any, memref: Any, index: Any) -> list[Any]:
        first, element = address(memref, index), _bits_of(memref)
        starts = (at + i for at in offsets for i in range(0, count, 16 // ref.dtype.itemsize))
        pointers = (mgpu.utils.getelementptr(first, [start], element) for start in starts)
        runs = (_load_once(pointer, min(size, 4)) for pointer in pointers)
        return [as_register(word) for run in runs for word in run]

    return gather(ref, index)


def prefetch(ref: Ref, index: Index, cache: Literal["L1", "L2"] = "L1") -> None:
    """Asks for the bytes around `ref[index]` to be brought into a cache, and does not wait."""

    @plgpu.inline_mgpu(arg_types=(compat.read_only_ref(), [LAYOUT] * ref.ndim))
    def request(_: Any, memref: Any, index: Any) -> None:
        run_ptx(f"prefetch.global.{cache} [$0];", "l", address(memref, index))

    index = list(map(each, index))
    require_inside(ref, index) if gpu.is_simulated.value else request(ref, index)


def write(ref: Ref, index: Index, value: Register | int, where: Register | None = None) -> None:
    """`ref[index] = value`, by the threads `where` says."""
    _update(ref, index, value, where, "set")


def write_run(
    ref: Ref, index: Index, values: Sequence[Register], where: Register | None = None
) -> None:
    """Writes `values` from `index` on, which is a multiple of their number into the array."""
    *leading, last = index = list(map(each, index))
    where, values = each(True if where is None else where), [x.astype(ref.dtype) for x in values]
    if gpu.is_simulated.value:
        places = *leading, last + jnp.arange(len(values))[:, None]
        require_inside(ref, places, where)
        places = tuple(jnp.where(where, i, n) for i, n in zip(places, ref.shape, strict=True))
        ref[...] = ref[...].at[places].set(jnp.stack(values), mode="drop")
        return
    size = math.gcd(len(values), 16 // ref.dtype.itemsize)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [LAYOUT] * ref.ndim, [LAYOUT] * len(values), LAYOUT)
    )
    def scatter(_: Any, memref: Any, index: Any, values: Any, where: Any) -> None:
        first, element = address(memref, index), memref.type.element_type
        with mgpu.when(value_of(where)):
            for i, own in enumerate(itertools.batched(map(value_of, values), size)):
                run = vector.from_elements(ir.VectorType.get((size,), element), own)
                pointer = mgpu.utils.getelementptr(first, [i * size], element)
                llvm.store(run, pointer, alignment=size * ref.dtype.itemsize)

    scatter(ref, index, values, where)


def add(ref: Ref, index: Index, value: Register | int, where: Register | None = None) -> None:
    """`ref[index] += value` atomically, for int32 in shared memory."""
    _update(ref, index, value, where, "add")


def atomic_increment(counter: Ref, count: int) -> Register:
    """The first thread gets an int32 in global memory, and adds 1 to it modulo `count`."""
    take_one = f"atom.relaxed.gpu.global.inc.u32 $0, [$2], {count - 1};"
    ptx = f"{{ .reg .pred p; setp.eq.s32 p, $1, 0; @p {take_one} }}"
    number = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, LAYOUT)

    @plgpu.inline_mgpu(arg_types=(compat.read_only_ref(), LAYOUT), return_type=number)
    def take(_: Any, memref: Any, thread: Any) -> Any:
        i32, operands = memref.type.element_type, [value_of(thread), mgpu.utils.memref_ptr(memref)]
        return as_register(llvm.inline_asm(i32, operands, ptx, "=r,r,l", has_side_effects=True))

    return take(counter, thread_index())


def run_ptx(ptx: str, constraints: str, *operands: Any) -> None:
    """Inside `inline_mgpu`, instructions that touch memory and have no result."""
    clobbers = ",".join(filter(None, [constraints, "~{memory}"]))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, clobbers, has_side_effects=True)


def shared_address(memref: Any, offset: Any) -> Any:
    """Inside `inline_mgpu`, the 32-bit address that is `offset` bytes into shared memory."""
    start = llvm.ptrtoint(offset.type, mgpu.utils.memref_ptr(memref))
    return llvm.add(start, offset, llvm.IntegerOverflowFlags.none)


def address(memref: Any, index: Sequence[Any]) -> Any:
    """Inside `inline_mgpu`, the pointer to each thread's element. No index is negative."""
    return element_pointer(memref, list(map(value_of, index)))


def element_pointer(memref: Any, index: Sequence[Any]) -> Any:
    """As `address`, from an int32 scalar for each axis."""
    i64, pointer = ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(memref)
    for i, stride in zip(index, memref.type.get_strides_and_offset()[0], strict=True):
        offset = arith.muli(arith.extui(i64, i), mgpu.c(stride, i64))
        pointer = mgpu.utils.getelementptr(pointer, [offset], _bits_of(memref))
    return pointer


def _load_once(pointer: Any, count: int) -> list[Any]:
    i32, names = ir.IntegerType.get_signless(32), ", ".join(f"${i}" for i in range(count))
    if count == 1:
        return [llvm.inline_asm(i32, [pointer], "ld.global.cs.b32 $0, [$1];", "=r,l")]
    ptx = f"ld.global.cs.v{count}.b32 {{{names}}}, [${count}];"
    types = llvm.StructType.get_literal([i32] * count)
    words = llvm.inline_asm(types, [pointer], ptx, "=r," * count + "l")
    return [llvm.extractvalue(i32, words, [i]) for i in range(count)]


def _bits_of(memref: Any) -> Any:
    """An integer as wide as an element, since LLVM has no FP8."""
    return ir.IntegerType.get_signless(mgpu.utils.bitwidth(memref.type.element_type))


def _update(ref: Ref, index: Index, value: Any, where: Any, how: Literal["set", "add"]) -> None:
    index, value = list(map(each, index)), each(value).astype(ref.dtype)
    where = each(True if where is None else where)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [LAYOUT] * ref.ndim, LAYOUT, LAYOUT))
    def scatter(_: Any, memref: Any, index: Any, value: Any, where: Any) -> None:
        pointer, order = address(memref, index), llvm.AtomicOrdering.monotonic
        with mgpu.when(value_of(where)):
            if how == "set":
                llvm.store(value_of(value), pointer)
            else:
                llvm.atomicrmw(llvm.AtomicBinOp.add, pointer, value_of(value), order)

    if gpu.is_simulated.value:
        require_inside(ref, index, where)
        index = [jnp.where(where, i, size) for i, size in zip(index, ref.shape, strict=True)]
        ref[...] = getattr(ref[...].at[*index], how)(value, mode="drop")
    else:
        scatter(ref, index, value, where)


def _by_warp(x: Register) -> Array:
    return x.reshape(WARPS, LANES)


def _widened(x: Register) -> Register:
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)
