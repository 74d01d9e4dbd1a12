"""Loads for arrays that are much larger than L2.

Marking what is read as `evict_last`, so that L2 gives up written lines first, is worth up to 4% of
the bandwidth on an H200. The hints that sound more apt (`evict_first`, no allocation) lose as much.
Pallas has no way to say it, hence the PTX. The interpreter has no cache, and runs the plain load.
"""

from typing import Any

from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_ops.mosaic.refs import Ref
from pallas_ops.runtime import compat, gpu

_LARGER_THAN_L2 = 2**26  # Bytes.


def is_streamed(x: Any) -> bool:
    return x.size * x.dtype.itemsize >= _LARGER_THAN_L2 and not gpu.is_simulated.value


def load(ref: Ref, layout: Any) -> Array:
    """`plgpu.load` with the hint, for a layout with 8 or 16 bytes in a register."""

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(),),
        return_type=plgpu.ShapeDtypeStruct(ref.shape, ref.dtype, layout),
    )
    def hinted(_: Any, memref: Any) -> Any:
        return compat.load_with(_load_register, memref, layout.to_mgpu())

    return hinted(ref)


def prefetch(ref: Ref, layout: Any) -> None:
    """Asks for what a load of `ref` would read to be brought into L2, and does not wait."""

    def request(register: Any, pointer: Any) -> Any:
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, [pointer], "prefetch.global.L2 [$0];", "l", has_side_effects=True)
        return llvm.mlir_undef(register)

    @plgpu.inline_mgpu(arg_types=(compat.read_only_ref(),))
    def hinted(_: Any, memref: Any) -> None:
        compat.load_with(request, memref, layout.to_mgpu())

    hinted(ref)


def _load_register(register: Any, pointer: Any) -> Any:
    count, i32 = mgpu.utils.bitwidth(register) // 32, ir.IntegerType.get_signless(32)
    targets = ", ".join(f"${i}" for i in range(count))
    loaded = llvm.inline_asm(
        llvm.StructType.get_literal([i32] * count),
        [pointer],
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0; "
        f"ld.global.L2::cache_hint.v{count}.b32 {{{targets}}}, [${count}], policy; }}",
        "=r," * count + "l",
    )
    words = [llvm.extractvalue(i32, loaded, [i]) for i in range(count)]
    return vector.bitcast(register, vector.from_elements(ir.VectorType.get((count,), i32), words))
