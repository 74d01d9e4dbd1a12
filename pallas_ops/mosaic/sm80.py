"""`mma.sync` and `ldmatrix`: small matrix products within a warp, which waits for no other.

Lane `4g + q` holds row `g` of the left operand and of the result, and column `g` of the right
operand. It has columns `2q` and `2q + 1` of the result, and two 16-bit pairs of each operand:
at `2q` and at `2q + 8` along the 16 that are summed over. Rows `g + 8` are optional. In the left
operand each of their pairs follows that of row `g`, and in the result they come last.

`matmul` and `Accumulator` do for whole tiles what `wgmma` does, with its layouts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_ops.mosaic import sm90, threads, tma
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import LAYOUT, THREADS, Register, as_register, ptx_type, value_of
from pallas_ops.runtime import compat, gpu

MMA_ROWS = 8
"""The rows of a result in which each lane has a single row."""


def lane_coordinates() -> tuple[Register, Register]:
    """The lane's row `g`, and its place `q` among the four lanes that share that row."""
    return threads.lane_index() >> 2, threads.lane_index() & 3


def mma(
    a: Sequence[Register], b: Sequence[Register], acc: Sequence[Register], dtype: DTypeLike
) -> list[Register]:
    """Computes `acc + a @ b` in f32, for `[8, 16]` or `[16, 16]` by `[16, 8]`."""
    count = len(acc)
    if gpu.is_simulated.value:
        left, right = (
            lax.bitcast_convert_type(jnp.stack(list(x)), dtype)
            .astype(jnp.float32)
            .reshape(2, -1, 4, 8, 4, 2)
            for x in (a, b)
        )
        product = jnp.einsum("hswgqp,hownqp->swgn", left, right).reshape(-1, THREADS, 2)
        return [x + product[i // 2, :, i % 2] for i, x in enumerate(acc)]

    half = ptx_type(dtype)
    operands = {
        2: "{$0, $1, idle0, idle1}, {$2, none, $3, none}, {$4, $5}, {$6, $7, zero, zero}",
        4: "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}",
    }
    ptx = (
        "{ .reg .b32 none; .reg .f32 zero, idle<2>; mov.b32 none, 0; mov.f32 zero, 0.0; "
        f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {operands[count]}; }}"
    )
    constraints = ",".join(["=f"] * count + ["r"] * (count + 2) + ["f"] * count)

    @plgpu.inline_mgpu(
        arg_types=(LAYOUT,) * (2 * count + 2), return_type=_types(jnp.float32, count)
    )
    def run(_: Any, *operands: Any) -> list[Any]:
        values = list(map(value_of, operands))
        return _results(ptx, constraints, values, jnp.float32, ir.F32Type.get(), count)

    return run(*a, *b, *acc)


def load_right(ref: Ref) -> Array:
    """Loads the right operand of `matmul` from swizzled shared memory. Every warp loads it all."""
    if gpu.is_simulated.value:
        return ref[...]
    return plgpu.load(ref, layout=plgpu.Layout.MMA_RHS(ref.dtype))


def matmul(acc: Array, left: Array | Ref, right: Array) -> Array:
    """Computes `acc + left @ right` as `wgmma` would, in its layouts. Each warp takes 16 rows."""
    if gpu.is_simulated.value:
        return acc + left[...].astype(jnp.float32) @ right.astype(jnp.float32)
    layout = plgpu.Layout.MMA_LHS(right.dtype)
    if not isinstance(left, Array):
        return plgpu.mma(acc, plgpu.load(left, layout=layout), right)

    @plgpu.inline_mgpu(
        arg_types=(sm90.MATRIX,), return_type=plgpu.ShapeDtypeStruct(left.shape, left.dtype, layout)
    )
    def renamed(_: Any, left: Any) -> Any:
        """Both layouts give a thread the same pairs in the same order."""
        return compat.float_array(left.registers, left.shape, layout.to_mgpu())

    return plgpu.mma(acc, renamed(left), right)


class Accumulator(sm90.Accumulator):
    """An f32 sum of matrix products that is a plain array, as each is done when it returns."""

    def mma(self, a: Array | Ref, b: Ref, columns: slice = slice(None)) -> None:
        start, stop, _ = columns.indices(self.ref.shape[1])
        before = [self.ref[:, :start]] if start else []
        after = [self.ref[:, stop:]] if stop < self.ref.shape[1] else []
        added = matmul(self.ref[:, columns], a, load_right(b))
        self.ref = lax.concatenate([*before, added, *after], 1)

    def read(self, pending: int = 0) -> Array:
        return self.ref


def with_accumulator[T](start: Array | tuple[int, int], body: Callable[[Accumulator], T]) -> T:
    return body(Accumulator(sm90.filled(start, 0) if isinstance(start, tuple) else start))


def right_operands(ref: Ref) -> list[Sequence[Register]]:
    """Loads an operand for each 8 columns of a swizzled `[64, ATOM]`. Each warp takes 16 rows."""
    lane, top = threads.lane_index(), 16 * threads.warp_index()
    if gpu.is_simulated.value:
        rows = (top + 2 * (lane & 3))[:, None, None] + (jnp.arange(16).reshape(1, 2, 8)[..., :2])
        square = ref[...]

        def operand(first: int) -> Array:
            return lax.bitcast_convert_type(
                square[rows, (first + (lane >> 2))[:, None, None]], jnp.int32
            )

        return [list(operand(first).T) for first in range(0, tma.ATOM, 8)]

    tiles = plgpu.RefType(tma.swizzled(tma.ATOM, ref.dtype))

    @plgpu.inline_mgpu(arg_types=(tiles, LAYOUT), return_type=_types(jnp.int32, 4))
    def load(_: Any, memref: Any, offset: Any) -> list[Any]:
        ptx = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
        address = threads.shared_address(memref, value_of(offset))
        return _results(ptx, "=r,=r,=r,=r,r,~{memory}", [address], jnp.int32, address.type, 4)

    pieces = (first + (lane >> 4) for first in range(0, tma.ATOM // 8, 2))
    fours = [load(ref, tma.swizzled_offset(top + (lane & 15), piece)) for piece in pieces]
    return [four[i : i + 2] for four in fours for i in (0, 2)]


def _types(dtype: DTypeLike, count: int) -> list[Any]:
    return [plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(dtype), LAYOUT)] * count


def _results(
    ptx: str, constraints: str, operands: Any, dtype: Any, element: Any, count: int
) -> Any:
    struct = llvm.StructType.get_literal([element] * count)
    results = llvm.inline_asm(struct, operands, ptx, constraints, has_side_effects=True)
    return [as_register(llvm.extractvalue(element, results, [i]), dtype) for i in range(count)]
