"""Sending f32 values to another block of the cluster, which the interpreter cannot do.

The receiver tells its own barrier how many bytes to expect, which spares the senders a remote
arrival.
"""

from itertools import batched
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import LAYOUT, THREADS, Register, thread_index, value_of
from pallas_ops.mosaic.sm90 import MATRIX
from pallas_ops.runtime import compat

_RUN, _RUN_BYTES = 4, 16
_STORE = "st.async.shared::cluster.mbarrier::complete_tx::bytes"


def send(value: Array, ref: Ref, barriers: Barrier, index: Array, block: Array) -> None:
    """Stores a `wgmma`'s result in `block`'s `ref`, and counts its bytes on that block's barrier.

    Each thread sends four values at a time, so that a warp fills whole lines of shared memory.
    """

    @plgpu.inline_mgpu(arg_types=(MATRIX, plgpu.RefType(), *[LAYOUT] * 3))
    def store(_: Any, value: Any, memref: Any, *registers: Any) -> None:
        place, barrier = _remote(memref, *map(value_of, registers))
        own = (vector.extract(pair, [], [i]) for pair in value.registers.flat for i in (0, 1))
        for i, run in enumerate(batched(own, _RUN)):
            ptx = f"{_STORE}.v4.f32 [$0 + {i * THREADS * _RUN_BYTES}], {{$2, $3, $4, $5}}, [$1];"
            threads.run_ptx(ptx, "r,r,f,f,f,f", place, barrier, *run)

    scalars = compat.barrier_address(barriers, index), block
    store(value, ref, thread_index() * _RUN_BYTES, *map(threads.each, scalars))


def send_to_first(
    value: Register, ref: Ref, element: Register, barrier: Barrier, where: Register
) -> None:
    """Does the same for one value of each thread `where` says, to a flat index in block 0."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[LAYOUT] * 5))
    def store(_: Any, memref: Any, *registers: Any) -> None:
        value, where, *places = map(value_of, registers)
        with mgpu.when(where):
            ptx = f"{_STORE}.f32 [$0], $2, [$1];"
            threads.run_ptx(ptx, "r,r,f", *_remote(memref, *places), value)

    scalars = compat.barrier_address(barrier, jnp.int32(0)), 0
    store(ref, value, where, 4 * element, *map(threads.each, scalars))


def expect(barriers: Barrier, index: Array, count: int) -> None:
    """Arrives on a barrier, whose phase then ends once `count` bytes have been sent to it."""

    @plgpu.inline_mgpu(arg_types=(LAYOUT,))
    def arrive(_: Any, barrier: Any) -> None:
        ptx = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {count // THREADS};"
        threads.run_ptx(ptx, "r", value_of(barrier))

    arrive(threads.each(compat.barrier_address(barriers, index)))


def received(ref: Ref) -> Array:
    """Loads what `send` stored."""

    @plgpu.inline_mgpu(
        arg_types=(compat.read_only_ref(), LAYOUT),
        return_type=plgpu.ShapeDtypeStruct(ref.shape, jnp.float32, MATRIX),
    )
    def load(_: Any, memref: Any, first: Any) -> Any:
        f32, start = ir.F32Type.get(), mgpu.utils.memref_ptr(memref)
        own = mgpu.utils.getelementptr(start, [value_of(first)], f32)
        firsts = range(0, ref.size, THREADS * _RUN)
        places = (mgpu.utils.getelementptr(own, [i], f32) for i in firsts)
        runs = (llvm.load(ir.VectorType.get((_RUN,), f32), x, alignment=_RUN_BYTES) for x in places)
        pairs = [mgpu.utils.vector_slice(run, slice(i, i + 2)) for run in runs for i in (0, 2)]
        return compat.float_array(np.array(pairs, object), ref.shape)

    return load(ref, thread_index() * _RUN)


def _remote(memref: Any, offset: Any, barrier: Any, block: Any) -> list[Any]:
    """Returns `block`'s addresses for a byte of this block's shared memory, and for a barrier."""
    return [
        llvm.inline_asm(x.type, [x, block], "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r")
        for x in (threads.shared_address(memref, offset), barrier)
    ]
