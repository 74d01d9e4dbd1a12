"""Splitting a call, or its backward pass, over automatic mesh axes.

Only the compiler knows the shardings, so it calls back for the plan while it partitions a program.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from pallas_ops.runtime import compat, sharding
from pallas_ops.runtime.axes import Labels, is_independent
from pallas_ops.runtime.backward import BackwardCall
from pallas_ops.runtime.choice import Choice, Stage
from pallas_ops.runtime.op import Call
from pallas_ops.runtime.sharding import Run, Split


def automatic_axes(axis_context: Any) -> Sequence[int] | None:
    """Returns the shape of any mesh that the compiler is yet to split the lowered program over.

    Under a `shard_map` that leaves some automatic axes, JAX gives a partitioning rule no mesh. A
    kernel is then left to the compiler, which gathers its operands over those axes.
    """
    if not isinstance(axis_context, mlir.ShardingContext) or axis_context.num_devices == 1:
        return None
    return None if axis_context.abstract_mesh is None else axis_context.abstract_mesh.axis_sizes


def follows_signature(call: Call, types: Sequence[Any], chosen: Choice, stage: Stage) -> bool:
    """Whether automatic axes split a call by its signature, and not as the compiler sees fit.

    That is so for a kernel, and for a reference that stands in for one on a weight or a cache,
    whose loops the compiler would gather those for. An exported program cannot hold the rule.
    """
    stands_in = chosen.is_fallback and stage != "export" and any(call.axes(types).resident)
    return (chosen.kernel is not None or stands_in) and not (call.is_interpreted or call.is_shard)


def over_automatic_axes(
    run: Run, call: Call, flat: Sequence[Array], mesh_sizes: Sequence[int]
) -> Sequence[Array]:
    run, flat = sharding.with_local_counts(run, call, flat)
    axes, split = call.axes(flat), partial(sharding.split_call, run, call)
    return _partitioned(run, split, flat, mesh_sizes, call.labels(flat), axes.results, axes.summed)


def backward_over_automatic_axes(
    backward: BackwardCall, mesh_sizes: Sequence[int], *flat: Array
) -> Sequence[Array]:
    call, primals = backward.as_run, backward.parts(flat)[0]
    labels = backward.laid_out(call.labels(primals), call.axes(primals).results)
    split = partial(sharding.split_backward, backward)
    return _partitioned(backward, split, flat, mesh_sizes, *labels)


def _partitioned(
    run: Run,
    split: Callable[..., Split],
    flat: Sequence[Array],
    mesh_sizes: Sequence[int],
    labels: Sequence[Labels],
    result_labels: Sequence[Labels],
    summed: Labels = (),
) -> Sequence[Array]:
    def partition(mesh: Any, types: Sequence[Any], result_types: Any) -> tuple[Any, ...]:
        given = [compat.partition_spec(t, mesh) for t in types]
        local, *specs = split(types, given, mesh)
        shardings, result_shardings = jax.tree.map(lambda s: NamedSharding(mesh, s), specs)
        return mesh, local, result_shardings, shardings

    # An axis that no mesh axis divides gets a factor of its own in each array. Or the compiler
    # would pass part of a mesh axis along it, such as from 16 query heads to a cache of 2.
    lengths, unique = sharding.common_lengths(labels, flat), itertools.count()
    uneven = {x for x, n in lengths.items() if all(n % size for size in mesh_sizes if size > 1)}

    def factors(arrays: Sequence[Labels]) -> Any:
        def factor(label: str) -> str:
            return f"axis_{label}" + (f"_{next(unique)}" if label in uneven else "")

        return tuple(tuple(map(factor, array)) for array in arrays)

    operands, results = factors(labels), factors(result_labels)
    pairs = zip(
        itertools.chain(*operands, *results), itertools.chain(*labels, *result_labels), strict=True
    )
    label_of, reduced = dict(pairs), set(summed) - uneven
    partitioned = custom_partitioning(lambda *arrays: tuple(run(*arrays)))
    partitioned.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=SdyShardingRule(
            operands,
            results,
            need_replication_factors=tuple(
                f for f, x in label_of.items() if x in uneven or not is_independent(x)
            ),
            reduction_factors=tuple(f for f, x in label_of.items() if x in reduced),
        ),
    )
    return partitioned(*flat)
