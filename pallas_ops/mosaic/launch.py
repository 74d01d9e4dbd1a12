"""Launching a Mosaic GPU kernel, and the index arithmetic that every kernel does."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic.refs import Ref
from pallas_ops.runtime import compat, gpu

_PARAMS = plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True)

# Inferring layouts would take five times as long as compiling.
_WITH_GIVEN_LAYOUTS = replace(_PARAMS, lowering_semantics=plgpu.LoweringSemantics.Lane)


def launch(
    name: str,
    body: Callable[..., None],
    *,
    blocks: int,
    inputs: Any,
    result_types: Any,
    shared: Sequence[Any] = (),
    by_thread: bool = False,
    gives_layouts: bool = False,
    overlaps: bool = False,
    warpgroups: int | None = None,
    cluster: int = 1,
) -> Any:
    """Runs `body(block, inputs, results, *shared)` on each of `blocks`, with refs in pytrees.

    The grid has one axis, since CUDA's other two stop at 65,535. Mosaic GPU's automatic barriers
    are left out, so a body that reads what it wrote must order the two itself.

    Args:
      by_thread: For a body written with `threads`, which leaves no layout to infer. Interpreted,
        it scatters by rewriting a whole array, which must not be taken for a race between blocks.
      gives_layouts: For any other body that names the layout of all its values.
      overlaps: For tiles that store the same bits in the same place, which is no race either.
      warpgroups: How many a block has, for a body that tells them apart by `warpgroup_index`.
      cluster: How many blocks run for each index, told apart by the axis "cluster".
    """
    arrays, input_tree = jax.tree.flatten(inputs)
    types, result_tree = jax.tree.flatten(result_types)

    def kernel(*refs: Ref) -> None:
        rest = iter(refs)
        input_refs = jax.tree.unflatten(input_tree, [next(rest) for _ in arrays])
        result_refs = jax.tree.unflatten(result_tree, [next(rest) for _ in types])
        body(lax.axis_index("block"), input_refs, result_refs, *rest)

    axes: dict[str, Any] = {}
    params = _WITH_GIVEN_LAYOUTS if by_thread or gives_layouts else _PARAMS
    if warpgroups:
        params = replace(params, reduction_scratch_bytes=512)  # These reduce only within warps.
        _check_interpreter_threads()
        axes |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    if cluster > 1:
        axes |= {"cluster": (cluster,), "cluster_names": ("cluster",)}
    rewrites = (by_thread or overlaps) and gpu.is_simulated.value
    with gpu.simulated(detect_races=False) if rewrites else contextlib.nullcontext():
        results = plgpu.kernel(
            kernel,
            out_type=types,
            scratch_types=shared,
            grid=(blocks,),
            grid_names=("block",),
            kernel_name=name,
            compiler_params=params,
            **axes,
        )(*arrays)
    return jax.tree.unflatten(result_tree, results)


def launch_in_place(
    name: str, body: Callable[..., None], *, inputs: Any, updated: Sequence[Array], **options: Any
) -> Sequence[Array]:
    """Runs `body(block, inputs, *updated, *shared)` as `launch` does, and returns `updated`."""
    inputs, updated = compat.unsliced((inputs, list(updated)))

    def kernel(block: Array, refs: Any, no_results: Any, *shared: Ref) -> None:
        body(block, refs[0], *refs[1], *shared)

    def update(refs: Sequence[Ref]) -> None:
        launch(name, kernel, inputs=(inputs, refs), result_types=[], **options)

    return pl.run_state(update)(updated)


def _check_interpreter_threads() -> None:
    if gpu.is_simulated.value and compat.CPU_THREADS < compat.INTERPRETER_THREADS:
        raise ValueError(
            f"interpreting this kernel takes {compat.INTERPRETER_THREADS} CPU threads, and XLA has "
            f"{compat.CPU_THREADS}: set PJRT_NPROC, or import pallas_ops before using JAX"
        )


def warpgroup_index() -> Array:
    return lax.axis_index("warpgroup")


MOST_REGISTERS = {2: (232, 40), 3: (160, 32)}
"""The counts for `share_registers` that give 2 or 3 consumers all that a producer can spare."""


def share_registers(consumer: int, producer: int, *, is_consumer: bool) -> None:
    """Moves registers from a block's producer to its consumers. The counts are for one thread."""
    plgpu.set_max_registers(
        consumer if is_consumer else producer, action="increase" if is_consumer else "decrease"
    )


def persistent_blocks(tiles: int, per_sm: int = 1) -> int:
    """The grid of a persistent kernel. Interpreted, it is small, so that a block takes several."""
    return min(tiles, 2 if gpu.is_simulated.value else per_sm * gpu.sm_count())


def share_blocks(block: Array, jobs: Sequence[tuple[int, Callable[[Array], None]]]) -> None:
    """Gives each job its number of consecutive blocks, and calls it with the index among them."""
    if len(jobs) == 1:
        return jobs[0][1](block)
    (blocks, job), *others = jobs
    lax.cond(block < blocks, lambda: job(block), lambda: share_blocks(block - blocks, others))


def split_index(index: Array, size: Array | int) -> tuple[Array, Array]:
    """`divmod` for an index that is never negative, without the corrections for one that is."""
    return lax.div(index, size), lax.rem(index, size)


def ceil_div(count: Array | int, size: Array | int) -> Array:
    """Divides a count that is never negative, and rounds up."""
    return lax.div(count + size - 1, size)


def real_rows_from(row: Array, counts_ref: Ref, total_rows: int) -> Array:
    """How many real rows there are from `row` to the end of the group that shares its count."""
    group, offset = split_index(row, total_rows // counts_ref.size)
    return jnp.maximum(counts_ref[group], 0) - offset
