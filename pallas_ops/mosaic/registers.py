"""Programming a warpgroup thread by thread, for bit tricks that no array operation expresses.

A `Register` is an int32 array with one element for each of the 128 threads, so integer arithmetic
is plain `jax.numpy`. Pallas has no words for the rest. Each function here is therefore an
instruction or two for the GPU, and beside it the same thing on arrays for the interpreter.

A "pair" is a register that holds two bf16 or f16 values, which are its two halves.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_ops.mosaic import tma
from pallas_ops.mosaic.refs import Ref
from pallas_ops.runtime import compat, gpu

Register = Array

THREADS = 128
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((THREADS,), (32,), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
_REGISTER = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, LAYOUT)
_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def thread_index() -> Register:
    return plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=LAYOUT)


def constant(value: float, dtype: DTypeLike) -> Register:
    """A pair whose members both hold `value`."""
    bits = np.full(2, value, dtype).view(np.int32)[0]
    return plgpu.layout_cast(jnp.full(THREADS, bits), LAYOUT)


def load(ref: Ref, index: Register, offsets: Sequence[int], count: int = 1) -> list[Register]:
    """The `count` 32-bit words from each `index + offset` on, in contiguous shared memory."""
    if gpu.is_simulated.value:
        words = lax.bitcast_convert_type(ref[...].reshape(-1, 4 // ref.dtype.itemsize), jnp.int32)
        return [words.ravel()[index + offset + i] for offset in offsets for i in range(count)]

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), LAYOUT), return_type=[_REGISTER] * len(offsets) * count
    )
    def gather(_: Any, memref: Any, index: Any) -> list[Any]:
        first = _pointer(memref, value_of(index), _i32())
        words = ir.VectorType.get((count,), _i32())
        pointers = (mgpu.utils.getelementptr(first, [offset], _i32()) for offset in offsets)
        loaded = [llvm.load(words, pointer, alignment=4 * count) for pointer in pointers]
        return [as_register(vector.extract(v, [], [i])) for v in loaded for i in range(count)]

    return gather(ref, index)


def load_two_bytes(ref: Ref, byte: Register, offsets: Sequence[int]) -> list[Register]:
    """The 16 bits that begin at each `byte + offset`, in contiguous shared memory."""
    if gpu.is_simulated.value:
        halves = lax.bitcast_convert_type(ref[...], jnp.uint16).ravel()
        return [halves[byte + offset >> 1].astype(jnp.int32) for offset in offsets]

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), LAYOUT), return_type=[_REGISTER] * len(offsets)
    )
    def gather(_: Any, memref: Any, byte: Any) -> list[Any]:
        i8, i16 = map(ir.IntegerType.get_signless, (8, 16))
        first = _pointer(memref, value_of(byte), i8)
        pointers = (mgpu.utils.getelementptr(first, [offset], i8) for offset in offsets)
        return [as_register(arith.extui(_i32(), llvm.load(i16, x))) for x in pointers]

    return gather(ref, byte)


def multiply_add(a: Register, b: Register, c: Register | None, dtype: DTypeLike) -> Register:
    """`a * b + c` on pairs of bf16 or f16, rounded once. `a` may be subnormal."""

    def simulate(a: Register, b: Register, c: Register | None = None) -> Register:
        x, y = _values(a, dtype), _values(b, dtype)
        if dtype == jnp.bfloat16:  # XLA flushes a subnormal f32, so `a` borrows from `b`.
            bits = lax.bitcast_convert_type(a, jnp.int16)
            is_tiny, tiny = bits & 0x7F80 == 0, jnp.sign(bits) * (bits & 0x7F) * 2.0**-33
            x, y = jnp.where(is_tiny, tiny, x), jnp.where(is_tiny, y * 2.0**-100, y)
        return _pair(x * y if c is None else x * y + _values(c, dtype), dtype)

    pair = f"{ptx_type(dtype)}x2"
    if c is None and dtype == jnp.bfloat16 and gpu.compute_capability() < gpu.HOPPER:
        c = constant(-0.0, dtype)  # Older cards have no plain product in bf16.
    if c is None:
        return instruction(f"mul.rn.{pair} $0, $1, $2;", simulate, a, b)
    return instruction(f"fma.rn.{pair} $0, $1, $2, $3;", simulate, a, b, c)


def pair_of(*values: Register, dtype: DTypeLike) -> Register:
    """Two f32 values, rounded to a pair of bf16 or f16."""

    def simulate(*bits: Register) -> Register:
        return _pair(lax.bitcast_convert_type(jnp.stack(bits, 1), jnp.float32), dtype)

    bits = (lax.bitcast_convert_type(value, jnp.int32) for value in values)
    return instruction(f"cvt.rn.{ptx_type(dtype)}x2.f32 $0, $2, $1;", simulate, *bits)


def four_in_fp8(*values: Register) -> Register:
    """Four f32 values, rounded to the E4M3 bytes of one word."""

    def simulate(*bits: Register) -> Register:
        return _pair(lax.bitcast_convert_type(jnp.stack(bits, 1), jnp.float32), jnp.float8_e4m3fn)

    narrow = "cvt.rn.satfinite.e4m3x2.f32"
    ptx = f"{{ .reg .b16 h<2>; {narrow} h0, $2, $1; {narrow} h1, $4, $3; mov.b32 $0, {{h0, h1}}; }}"
    return instruction(ptx, simulate, *(lax.bitcast_convert_type(x, jnp.int32) for x in values))


def scaled(pair: Register, scale: Register, dtype: DTypeLike) -> Register:
    """A pair of f16 times an f32, rounded once to f32 and then to a pair of bf16 or f16."""

    def simulate(pair: Register, bits: Register) -> Register:
        return _pair(_values(pair, jnp.float16) * _values(bits, jnp.float32)[:, None], dtype)

    products = " ".join(f"cvt.f32.f16 f{i}, h{i}; mul.rn.f32 f{i}, f{i}, $2;" for i in (0, 1))
    narrow = f"cvt.rn.{ptx_type(dtype)}x2.f32 $0, f1, f0;"
    ptx = f"{{ .reg .b16 h<2>; .reg .f32 f<2>; mov.b32 {{h0, h1}}, $1; {products} {narrow} }}"
    return instruction(ptx, simulate, pair, lax.bitcast_convert_type(scale, jnp.int32))


def select_bits(a: Register, b: Register, mask: int) -> Register:
    """The bits of `a` where `mask` has ones, and elsewhere those of `b`, in one instruction."""
    bits = np.uint32(mask).astype(np.int32)
    return instruction(
        f"lop3.b32 $0, $1, $2, {mask}, 0xE4;", lambda a, b: a & bits | b & ~bits, a, b
    )


def twice(pair: Register, half: int) -> Register:
    """One half of a pair in both places. It is free, as `multiply_add` can read a pair so."""
    ptx = f"{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{half}, h{half}}}; }}"
    return instruction(ptx, lambda pair: (pair >> 16 * half & 0xFFFF) * 0x10001, pair)


def transposed(a: Register, b: Register) -> list[Register]:
    """The first halves of two pairs, and their second halves."""
    return [
        instruction("prmt.b32 $0, $1, $2, 0x5410;", lambda a, b: a & 0xFFFF | b << 16, a, b),
        instruction(
            "prmt.b32 $0, $1, $2, 0x7632;", lambda a, b: a >> 16 & 0xFFFF | b & -0x10000, a, b
        ),
    ]


def convert(pair: Register, source: DTypeLike, target: DTypeLike) -> Register:
    """Converts a pair, or two FP8 values in the low bytes, to a pair of `target`."""

    def simulate(pair: Register) -> Register:
        return _pair(_values(pair, source)[:, :2], target)

    if jnp.dtype(source) == target:
        return pair
    split = ".reg .b16 h<2>; mov.b32 {h0, h1}, $1;"
    if jnp.dtype(source).itemsize == 2:
        widen = " ".join(f"cvt.f32.{ptx_type(source)} f{i}, h{i};" for i in (0, 1))
        narrow = f"cvt.rn.{ptx_type(target)}x2.f32 $0, f1, f0;"
        return instruction(f"{{ {split} .reg .f32 f<2>; {widen} {narrow} }}", simulate, pair)
    if jnp.dtype(target) == jnp.float16:
        if gpu.compute_capability() < gpu.ADA:
            return _decoded_fp8(pair, source)
        widen = f"cvt.rn.f16x2.{ptx_type(source)}x2 $0, h0;"
        return instruction(f"{{ {split} {widen} }}", simulate, pair)
    return convert(convert(pair, source, jnp.float16), jnp.float16, target)


def _decoded_fp8(two_bytes: Register, stored: DTypeLike) -> Register:
    """Widens FP8 to f16 without the instruction for it, which Ampere lacks.

    E5M2 is an f16's high byte. E4M3 lies one bit lower, where it is its value over 256. There
    its NaN needs the exponent's first bit too, into which only that code carries when 1 is added.
    """
    high = two_bytes << 8 & 0xFF00 | two_bytes << 16 & -0x1000000
    if jnp.dtype(stored) == jnp.float8_e5m2:
        return high
    magnitudes = high >> 1 & 0x3F803F80
    bits = high & ~0x7FFF7FFF | magnitudes | magnitudes + 0x00800080 & 0x40004000
    return multiply_add(bits, constant(256, jnp.float16), None, jnp.float16)


def as_operand(fragments: Sequence[Sequence[Register]], dtype: DTypeLike) -> Array:
    """The left operand of a `wgmma`, with 16 columns from each fragment of four pairs.

    Pair `2s + h` of thread `32w + 4g + q` is row `16w + 8s + g`, from column `8h + 2q` on.
    """
    shape = (64, 16 * len(fragments))
    if gpu.is_simulated.value:
        halves = lax.bitcast_convert_type(jnp.array(fragments), dtype).reshape(-1, 2, 2, 4, 8, 4, 2)
        return jnp.einsum("fshwgqp->wsgfhqp", halves).reshape(shape)

    @plgpu.inline_mgpu(
        arg_types=([[LAYOUT] * 4] * len(fragments),),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), plgpu.Layout.WGMMA),
    )
    def assemble(_: Any, fragments: Any) -> Any:
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        pairs = [[llvm.bitcast(pair, value_of(r)) for r in fragment] for fragment in fragments]
        return compat.float_array(np.array(pairs, object).reshape(-1, 2, 2).swapaxes(1, 2), shape)

    return assemble([list(fragment) for fragment in fragments])


def store_transposed(ref: Ref, result: Array, place: Callable[[Array], Array], adds: bool) -> None:
    """`ref[:, place(row)] = result[row]`, or `+=`, for the 64 rows of a `wgmma`'s f32 result.

    `ref` is of `tma.swizzled_rows`, which spreads a warp's four rows over the banks.
    """
    if gpu.is_simulated.value:
        value = result[jnp.argsort(place(jnp.arange(64)))].T
        ref[...] = (value + ref[...] if adds else value).astype(ref.dtype)
        return

    rows = plgpu.RefType(tma.swizzled(tma.ATOM, ref.dtype)[1:])

    @plgpu.inline_mgpu(arg_types=(rows, plgpu.Layout.WGMMA, [LAYOUT] * 4))
    def scatter(_: Any, memref: Any, result: Any, indices: Any) -> None:
        half, values = memref.type.element_type, {}
        firsts = [_pointer(memref, value_of(index), half) for index in indices]
        for (tile, s), pair in np.ndenumerate(result.registers.reshape(-1, 2)):
            for p in (0, 1):
                pointer = mgpu.utils.getelementptr(firsts[2 * s + p], [8 * tile * 64], half)
                values[pointer] = value = vector.extract(pair, [], [p])
                if adds:
                    before = arith.extf(value.type, llvm.load(half, pointer))
                    values[pointer] = arith.addf(value, before)
        for pointer, value in values.items():
            llvm.store(arith.truncf(half, value), pointer)

    thread = thread_index()
    row, column = (thread >> 5) * 16 + (thread >> 2 & 7), (thread & 3) * 2
    places = [(column + p, place(row + 8 * s)) for s in (0, 1) for p in (0, 1)]
    scatter(ref, result, [(tma.swizzled_offset(i, j >> 3) >> 1) + (j & 7) for i, j in places])


def instruction(ptx: str, simulate: Callable[..., Register], *operands: Register) -> Register:
    """Runs `ptx`, whose result is `$0`. One that involves other lanes is never moved or dropped."""
    if gpu.is_simulated.value:
        return simulate(*operands)

    @plgpu.inline_mgpu(arg_types=(LAYOUT,) * len(operands), return_type=_REGISTER)
    def run(_: Any, *operands: Any) -> Any:
        values, constraints = list(map(value_of, operands)), "=r" + ",r" * len(operands)
        result = llvm.inline_asm(_i32(), values, ptx, constraints, has_side_effects=".sync" in ptx)
        return as_register(result)

    return run(*operands)


def updated(
    ptx: str, simulate: Callable[[], list[Register]], values: Sequence[Register], *others: Register
) -> list[Register]:
    """Runs `ptx`, which changes `values` as `$0` and on. `others` start at twice their number."""
    if gpu.is_simulated.value:
        return simulate()
    count, operands = len(values), [*values, *others]
    constraints = ",".join([*["=r"] * count, *map(str, range(count)), *["r"] * len(others)])

    @plgpu.inline_mgpu(arg_types=([LAYOUT] * len(operands),), return_type=[_REGISTER] * count)
    def run(_: Any, operands: Any) -> list[Any]:
        types = llvm.StructType.get_literal([_i32()] * count)
        results = llvm.inline_asm(types, list(map(value_of, operands)), ptx, constraints)
        return [as_register(llvm.extractvalue(_i32(), results, [i])) for i in range(count)]

    return run(operands)


def value_of(register: Any) -> Any:
    """The thread's own element of a register, for use inside `inline_mgpu`."""
    return vector.extract(register.registers.item(), [], [0])


def as_register(value: Any, dtype: DTypeLike = jnp.int32) -> Any:
    is_signed = mgpu.utils.is_signed(dtype)
    return mgpu.FragmentedArray.splat(value, (THREADS,), LAYOUT.to_mgpu(), is_signed=is_signed)


def _values(register: Register, dtype: DTypeLike) -> Array:
    return lax.bitcast_convert_type(register, dtype).astype(jnp.float32)


def _pair(values: Array, dtype: DTypeLike) -> Register:
    return lax.bitcast_convert_type(values.astype(dtype), jnp.int32)


def ptx_type(dtype: DTypeLike) -> str:
    return _PTX_TYPES[jnp.dtype(dtype).name]


def _pointer(memref: Any, index: Any, element: Any) -> Any:
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [index], element)


_i32 = functools.partial(ir.IntegerType.get_signless, 32)
