"""Launching a kernel that streams between global memory and registers."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper
from pallas_ops.runtime import gpu

_PARAMS = plgpu.CompilerParams(approx_math=True, unsafe_no_auto_barriers=True)

WITH_GIVEN_LAYOUTS = replace(_PARAMS, lowering_semantics=plgpu.LoweringSemantics.Lane)
"""Inferring layouts would take five times as long as compiling."""


def launch(
    name: str,
    body: Callable[..., None],
    *,
    blocks: int,
    inputs: Any,
    result_types: Any,
    shared: Sequence[Any] = (),
    by_thread: bool = False,
    warpgroups: int | None = None,
) -> Any:
    """Runs `body(block, inputs, results, *shared)` on `blocks` warpgroups, with refs in pytrees.

    The grid has one axis, since CUDA's other two stop at 65,535. The body must not read what it
    writes: the barriers that would order the two are left out.

    Args:
      by_thread: For a body written with `threads`, which leaves no layout to infer. Interpreted,
        it scatters by rewriting a whole array, which must not be taken for a race between blocks.
      warpgroups: Of a block, for a body that tells them apart by the axis "warpgroup".
    """
    arrays, input_tree = jax.tree.flatten(inputs)
    types, result_tree = jax.tree.flatten(result_types)

    def kernel(*refs: Any) -> None:
        rest = iter(refs)
        input_refs = jax.tree.unflatten(input_tree, [next(rest) for _ in arrays])
        result_refs = jax.tree.unflatten(result_tree, [next(rest) for _ in types])
        body(lax.axis_index("block"), input_refs, result_refs, *rest)

    rewrites = by_thread and gpu.is_simulated.value
    with gpu.simulated(detect_races=False) if rewrites else contextlib.nullcontext():
        results = plgpu.kernel(
            kernel,
            out_type=types,
            scratch_types=shared,
            grid=(blocks,),
            grid_names=("block",),
            kernel_name=name,
            compiler_params=WITH_GIVEN_LAYOUTS if by_thread else _PARAMS,
            **(hopper.roles(warpgroups, "warpgroup") if warpgroups else {}),
        )(*arrays)
    return jax.tree.unflatten(result_tree, results)


def share_blocks(block: Array, jobs: Sequence[tuple[int, Callable[[Array], None]]]) -> None:
    """Gives each job its number of consecutive blocks, and calls it with the index among them."""
    if len(jobs) == 1:
        return jobs[0][1](block)
    (blocks, job), *others = jobs
    lax.cond(block < blocks, lambda: job(block), lambda: share_blocks(block - blocks, others))


def split_index(index: Array, size: Array | int) -> tuple[Array, Array]:
    """`divmod` for an index that is never negative, without the corrections for one that is."""
    return lax.div(index, size), lax.rem(index, size)


def ceil_div(count: Array, size: int) -> Array:
    """For a count that is never negative."""
    return lax.div(count + size - 1, size)


def real_rows_from(row: Array, counts_ref: Any, total_rows: int) -> Array:
    """How many real rows there are from `row` to the end of the group that shares its count."""
    group, offset = split_index(row, total_rows // counts_ref.size)
    return jnp.maximum(counts_ref[group], 0) - offset
