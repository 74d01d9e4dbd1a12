"""Everything that differs between the supported versions of JAX, is private to it, or is a bug."""

import importlib.util
import os
import re
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import jax
from jax import Array, lax
from jax._src import core, dispatch, sharding_impls, xla_bridge
from jax._src.pallas.mosaic_gpu import core as mosaic_core
from jax._src.pallas.mosaic_gpu import lowering as mosaic_lowering
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import partial_eval
from jaxlib.mlir.dialects import llvm, nvvm

INTERPRETER_THREADS = 10
L2_PROMOTION = 2, 3 << 17  # The word of a tensor map, and the bits that ask for 256 bytes.
_EVICT_FIRST = 0x12F0 << 48  # What PTX's `createpolicy` gives for it on Hopper.


def _integer_in(variable: str) -> int | None:
    """The value of an environment variable. Like XLA, it ignores one that is no integer."""
    try:
        return int(os.environ.get(variable, ""))
    except ValueError:
        return None


def _reserve_threads() -> int:
    """The size of XLA's pool on the CPU, which is raised here if it is small and yet to be made.

    Each simulated warp that waits at a barrier may hold one of its threads, so too few deadlock.
    """
    if (chosen := _integer_in("PJRT_NPROC")) is not None:
        return chosen
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = _integer_in("NPROC")
    threads = cores or 1 if threads is None else threads
    if threads >= INTERPRETER_THREADS or xla_bridge.backends_are_initialized():
        return threads
    os.environ["PJRT_NPROC"] = str(INTERPRETER_THREADS)
    return INTERPRETER_THREADS


CPU_THREADS = _reserve_threads()


def store(ref: Any, value: Array) -> None:
    """Writes registers straight to global memory, whether or not they fill whole sectors."""
    if hasattr(plgpu, "store"):  # From JAX 0.12, which refuses such a plain assignment.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def ref_union(*refs: Any) -> Any:
    """Scratch memory that has several names. JAX 0.12.2 moved the class to `jax.pallas`."""
    pallas = importlib.util.find_spec("jax.pallas") and importlib.import_module("jax.pallas")
    return (getattr(pallas, "RefUnion", None) or plgpu.RefUnion)(*refs)


def float_array(registers: Any, shape: tuple[int, int], layout: Any = mgpu.WGMMA_LAYOUT) -> Any:
    """Inside `inline_mgpu`, a float matrix from a thread's registers. By default a `wgmma`'s."""
    registers = registers.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def laid_out_like(array: Any, registers: Any, is_signed: bool | None) -> Any:
    """Inside `inline_mgpu`, an array with the layout of another, from a thread's registers."""
    registers = registers.reshape(array.registers.shape)
    return mgpu.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=is_signed)


def _on_a_barrier(emit: Callable[[Any], Any], *result_types: Any) -> Callable[[Any, Array], Any]:
    """Makes a function of `(barriers, index)` from one that emits instructions for that barrier.

    It is a primitive because `inline_mgpu` cannot be given a barrier.
    """
    primitive = Primitive(emit.__name__)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *_: (result_types, {mosaic_core._memory_effect}))

    @mosaic_lowering.register_lowering_rule(primitive, mgpu.LoweringSemantics.Lane)
    def lower(_: Any, barriers: Any, index: Any) -> Any:
        is_traced = isinstance(index, mgpu.FragmentedArray)
        return emit(barriers[index.registers.item() if is_traced else int(index)]) or ()

    def bind(barriers: Any, index: Array) -> Any:
        return next(iter(primitive.bind(barriers, index)), None)

    return bind


@_on_a_barrier
def hold_until_copied(barrier: Any) -> None:
    """Keeps a barrier's phase from ending before the `cp.async` that each thread has started."""
    nvvm.cp_async_mbarrier_arrive(barrier.get_ptr())


@_on_a_barrier
def arrive_by_warp(barrier: Any) -> None:
    """Does what `barrier_arrive` does, with one lane arriving for its warp. It needs Hopper."""
    mgpu.utils.warp_barrier()
    is_elected = mgpu.utils.single_thread_predicate(mgpu.utils.ThreadSubset.WARP)
    barrier.arrive(arrival_count=32, predicate=is_elected)


def _address(barrier: Any) -> list[Any]:
    address = llvm.ptrtoint(ir.IntegerType.get_signless(32), barrier.get_ptr())
    return [mgpu.FragmentedArray.splat(address, (), is_signed=True)]


barrier_address = _on_a_barrier(_address, core.ShapedArray((), jax.numpy.int32))
"""Returns where a barrier lies in shared memory."""


def tiled_layout(tiling: Any, warp_dims: Any, lane_dims: Any) -> Any:
    """A register layout whose last axis is the vector, from axes that may have a length of 1."""
    layout = mgpu.TiledLayout(
        tiling, warp_dims=warp_dims, lane_dims=lane_dims, vector_dim=-1, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def read_only_ref() -> Any:
    """The type of a ref that `inline_mgpu` only reads.

    JAX 0.12 assumes a write unless it is told otherwise, and 0.11 cannot be told.
    """
    options: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**options)


def load_with(load_register: Callable[[Any, Any], Any], memref: Any, layout: Any) -> Any:
    """Inside `inline_mgpu`, loads global memory by `load_register(vector_type, pointer)`."""
    shape = memref.type.shape
    one_tile = mgpu.memref_reshape(memref, (*[1] * len(shape), *shape))
    return mgpu.FragmentedArray.load_tiled(
        one_tile, 16, layout=layout, optimized=False, _load_fun=load_register
    )


def unsliced(arrays: Any) -> Any:
    """Keeps a kernel's operands or results in buffers of their own.

    In a loop, XLA points a kernel straight at the slices that it reads and writes, and gets two
    things wrong. A result may land on an input that other threads have yet to read, so the runtime
    passes every kernel's results through here. And aliasing is dropped, which loses whatever an
    in-place kernel leaves alone, so such a kernel must pass all its operands through here too.
    """
    return jax.tree.map(lax.optimization_barrier, arrays)


def without_dead_code(function: Callable[..., Any], *arrays: Array) -> list[Array]:
    """Calls a function that returns a list of arrays, less whatever none of them needs.

    Its source lines are dropped: under `custom_partitioning`, XLA logs them as invalid frames.
    """
    traced = jax.make_jaxpr(function)(*arrays)
    pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)
    return core.eval_jaxpr(pruned, traced.consts, *arrays, propagate_source_info=False)


def free_explicit_axes(mesh: Any) -> set[str]:
    """The explicit axes of `mesh`, less those that an enclosing `vmap` is mapped over."""
    return set(mesh.explicit_axes) - set(core.get_axis_env().explicit_mesh_axis_names)


def varying_axes(x: Array) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` over which `x` varies."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def is_exporting(lowering_context: Any) -> bool:
    return lowering_context.module_context.lowering_parameters.for_export


def target_gpu(lowering_context: Any) -> Any:
    """A GPU that the program being lowered will run on, or None if it names none.

    Under an abstract mesh only the backend is known. The default device then stands if it is a GPU.
    """
    context = lowering_context.module_context
    mesh = getattr(context.axis_context, "mesh", None)
    devices = getattr(context.axis_context, "device_assignment", None) or ()
    if isinstance(mesh, jax.sharding.Mesh):
        devices = tuple(mesh.devices.flat)
    if not devices and context.backend is not None:
        devices = get_default_device(), *context.backend.devices()
    return next((device for device in devices if device.platform == "gpu"), None)


def partition_spec(x: jax.ShapeDtypeStruct, mesh: Any) -> jax.sharding.PartitionSpec | None:
    """The spec that the compiler gave `x`, or None if it spread a mesh axis over two of its axes.

    A reshape can do that, and JAX's own decoding for `custom_partitioning` then fails.
    """
    try:
        return sharding_impls.parse_flatten_op_sharding(
            x.sharding._to_xla_hlo_sharding(x.ndim), mesh
        )[0]
    except (AssertionError, KeyError, ValueError):
        return None


def needs_devices_to_lower(primitive: Primitive) -> None:
    """Lets the lowering rule of `primitive` see its devices, and use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def lowers_its_own_jaxpr(primitive: Any) -> None:
    """From 0.12 on, JAX would first try to expand a primitive whose jaxpr holds a `checkpoint`."""
    primitive.is_high = lambda *types, **params: False


def overwrite_accumulator() -> None:
    """Has the `wgmma` just before this ignore its accumulator, which must be new and all zeros.

    Mosaic GPU always adds, and the assembler sees through only some of the zeros that it sets.
    """

    @plgpu.inline_mgpu()
    def clear_scale(_: Any) -> None:
        earlier = reversed(list(ir.InsertionPoint.current.block))
        since_fence = takewhile(lambda op: not isinstance(op, nvvm.WgmmaFenceAlignedOp), earlier)
        ptx = [op for op in since_fence if isinstance(op, llvm.InlineAsmOp)]
        for first in [op for op in ptx if "wgmma.mma_async" in op.asm_string.value][-1:]:
            cleared = re.sub(r"(setp\.ne\.b32 p,) \$\d+", r"\1 0", first.asm_string.value)
            first.asm_string = ir.StringAttr.get(cleared)

    clear_scale()


def share_left_operand() -> None:
    """Has the `wgmma` just before this read its left operand from the registers that hold it.

    Mosaic GPU passes them through an empty instruction, which copies those that are needed again.
    """

    @plgpu.inline_mgpu()
    def bypass(_: Any) -> None:
        earlier = reversed(list(ir.InsertionPoint.current.block))
        ptx = (op for op in earlier if isinstance(op, llvm.InlineAsmOp))
        empty = next(op for op in ptx if not op.asm_string.value)
        for extract in [use.owner for use in empty.result.uses]:
            extract.result.replace_all_uses_with(empty.operands[extract.position[0]])
            extract.erase()
        empty.erase()

    bypass()


def set_l2_promotion() -> None:
    """Has L2 fetch 256 bytes at a time for the first `copy_gmem_to_smem` from some array.

    That copy must be just before this. Mosaic GPU has no option for CUDA's "L2 promotion", so this
    sets its bits in the copy's tensor map, where Hopper has them.
    """

    @plgpu.inline_mgpu()
    def promote(context: Any) -> None:
        i32, (word, bits) = ir.IntegerType.get_signless(32), L2_PROMOTION
        word += context.scratch.descriptor_offsets[-1] // 4

        def on_the_host(tensor_maps: Any) -> None:
            place = mgpu.utils.getelementptr(tensor_maps, [word], i32)
            llvm.store(llvm.or_(llvm.load(i32, place), mgpu.c(bits, i32)), place)

        context.scratch.host_init.append(on_the_host)

    promote()


def evict_last_copy_first() -> None:
    """Has L2 give up first what the TMA copy just before this reads or writes.

    Mosaic GPU takes no cache hint for a copy, so this adds one to what it has emitted. That is an
    NVVM operation, except for a load from JAX 0.12 on, which is inline PTX.
    """

    @plgpu.inline_mgpu()
    def add_hint(_: Any) -> None:
        earlier = reversed(list(ir.InsertionPoint.current.block))
        copy = next(op for op in earlier if not isinstance(op, nvvm.CpAsyncBulkCommitGroupOp))
        policy = partial(mgpu.c, _EVICT_FIRST, ir.IntegerType.get_signless(64))
        if isinstance(copy, nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp):
            with ir.InsertionPoint(copy):
                places = copy.dstMem, copy.tmaDescriptor, list(copy.coordinates), copy.mbar
                type(copy)(*places, [], l2CacheHint=policy(), predicate=copy.predicate)
            copy.erase()
        elif isinstance(copy, nvvm.CpAsyncBulkTensorSharedCTAToGlobalOp):
            with ir.InsertionPoint(copy), mgpu.when(copy.predicate):  # It cannot take both.
                source, corner = copy.srcMem, list(copy.coordinates)
                type(copy)(copy.tmaDescriptor, source, corner, l2CacheHint=policy())
            copy.erase()
        elif isinstance(copy, llvm.InlineAsmOp):
            hinted = rf"\1.L2::cache_hint \2, {_EVICT_FIRST:#x};"
            ptx = re.sub(r"(cp\.async\.bulk\.tensor\S+) (.*);", hinted, copy.asm_string.value)
            copy.asm_string = ir.StringAttr.get(ptx)

    add_hint()
