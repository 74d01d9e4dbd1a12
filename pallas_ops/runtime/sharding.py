"""Running a call on each device's own shard.

Independent axes stay split as they arrive, and the others are gathered. Meshes with explicit axes
carry their shardings in the types, so the call becomes a `shard_map` while it is traced. With
automatic axes only the compiler knows them, and it calls back while it partitions the program.
"""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from pallas_ops.runtime import compat
from pallas_ops.runtime.axes import Labels, is_independent
from pallas_ops.runtime.choice import Choice, Stage
from pallas_ops.runtime.op import Call
from pallas_ops.runtime.padding import real_rows

Run = Callable[..., Sequence[Array]]


class GatherWarning(UserWarning):
    """A weight or a cache is split in a way that its op cannot keep, so each call gathers it."""


class Plan(NamedTuple):
    """How a call is split.

    Attributes:
      summed: The mesh axes over which the devices' results are added.
      gathers: A description of each weight or cache that loses some of its splitting.
    """

    specs: tuple[PartitionSpec, ...]
    result_specs: tuple[PartitionSpec, ...]
    summed: tuple[str, ...]
    gathers: tuple[str, ...]


def explicit_mesh(flat: Sequence[Array]) -> Any:
    """The operands' mesh if it has explicit axes left to split over, else None."""
    meshes = (jax.typeof(x).sharding.mesh for x in flat)
    return next((mesh for mesh in meshes if compat.free_explicit_axes(mesh)), None)


def over_explicit_axes(run: Run, call: Call, flat: Sequence[Array], mesh: Any) -> Sequence[Array]:
    with jax.sharding.use_abstract_mesh(mesh):
        run, flat = _with_local_counts(run, call, flat)
        types = [jax.typeof(x) for x in flat]
        local, specs, result_specs = _split(
            run, call, types, [t.sharding.spec for t in types], mesh
        )
        return jax.shard_map(
            local,
            out_specs=result_specs,
            axis_names=compat.free_explicit_axes(mesh),
        )(*map(jax.sharding.reshard, flat, specs))


def with_leading_axis(arrays: Any, mesh_axes: Any) -> Any:
    """Reshards the first axis of each array over explicit `mesh_axes`, or gathers it for None."""

    def reshard(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        return jax.sharding.reshard(
            x, sharding.update(spec=PartitionSpec(mesh_axes, *sharding.spec[1:]))
        )

    return jax.tree.map(reshard, arrays)


def gathered(x: Array, axes: Iterable[int]) -> Array:
    """`x` with any explicit sharding of `axes` gathered, so that they can be reshaped or cut."""
    sharding, whole = jax.typeof(x).sharding, {axis % x.ndim for axis in axes}
    spec = PartitionSpec(*(None if i in whole else names for i, names in enumerate(sharding.spec)))
    is_split = any(sharding.spec[i] for i in whole)
    return jax.sharding.reshard(x, sharding.update(spec=spec)) if is_split else x


def merge_leading(x: Array, kept: int) -> Array:
    """`x` with all but its last `kept` axes as one. An explicit sharding of those is gathered."""
    split = x.ndim - kept
    return gathered(x, range(split)).reshape(math.prod(x.shape[:split]), *x.shape[split:])


def is_automatic(axis_context: Any) -> bool:
    """Whether the program being lowered has a mesh that the compiler is yet to split it over.

    Under a `shard_map` that leaves some automatic axes, JAX gives a partitioning rule no mesh. A
    kernel is then left to the compiler, which gathers its operands over those axes.
    """
    if not isinstance(axis_context, mlir.ShardingContext):
        return False
    return axis_context.num_devices > 1 and axis_context.abstract_mesh is not None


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
    run, flat = _with_local_counts(run, call, flat)
    labels, result_labels = call.labels(flat), call.axes(flat).results

    def partition(mesh: Any, types: Sequence[Any], result_types: Any) -> tuple[Any, ...]:
        given = [compat.partition_spec(t, mesh) for t in types]
        local, *specs = _split(run, call, types, given, mesh)
        shardings, result_shardings = jax.tree.map(lambda s: NamedSharding(mesh, s), specs)
        return mesh, local, result_shardings, shardings

    # An axis that no mesh axis divides gets a factor of its own in each array. Or the compiler
    # would pass part of a mesh axis along it, such as from 16 query heads to a cache of 2.
    lengths, unique = _common_lengths(labels, flat), itertools.count()
    uneven = {x for x, n in lengths.items() if all(n % size for size in mesh_sizes if size > 1)}

    def factors(arrays: Sequence[Labels]) -> Any:
        def factor(label: str) -> str:
            return f"axis_{label}" + (f"_{next(unique)}" if label in uneven else "")

        return tuple(tuple(map(factor, array)) for array in arrays)

    operands, results = factors(labels), factors(result_labels)
    pairs = zip(
        itertools.chain(*operands, *results), itertools.chain(*labels, *result_labels), strict=True
    )
    label_of, summed = dict(pairs), set(call.axes(flat).summed) - uneven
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
            reduction_factors=tuple(f for f, x in label_of.items() if x in summed),
        ),
    )
    return partitioned(*flat)


def _common_lengths(labels: Sequence[Labels], types: Sequence[Any]) -> dict[str, int]:
    """The greatest common divisor of each label's lengths."""
    lengths: dict[str, int] = defaultdict(int)
    for array, t in zip(labels, types, strict=True):
        for label, size in zip(array, t.shape, strict=True):
            lengths[label] = math.gcd(lengths[label], size)
    return lengths


def plan(
    call: Call, types: Sequence[Any], given: Sequence[PartitionSpec | None], mesh: Any
) -> Plan:
    """Each label is split as in the first operand that splits it: rows, then weights and caches.

    An operand whose splitting no spec describes has None in `given`, and splits nothing.
    """
    labels, axes = call.labels(types), call.axes(types)
    lengths, resident = _common_lengths(labels, types), call.positions(types, axes.resident)
    wishes = [
        (i, axis, label, _names(entry))
        for i, (array, spec) in enumerate(zip(labels, given, strict=True))
        for axis, (label, entry) in enumerate(zip(array, spec or (), strict=False))
    ]
    split: dict[str, tuple[str, ...]] = {}
    for *_, label, names in sorted(
        wishes, key=lambda w: (w[2] not in axes.rows, w[0] not in resident)
    ):
        beside = {x for other in (*labels, *axes.results) if label in other for x in other}
        if label in axes.summed:  # A mesh axis cannot both split the results and add them up.
            beside.update(*axes.results, axes.summed)
        elif any(label in result for result in axes.results):
            beside.update(axes.summed)
        is_free = not any(name in split.get(x, ()) for x in beside for name in names)
        is_even = lengths[label] % math.prod(mesh.shape[name] for name in names) == 0
        if names and is_independent(label) and is_free and is_even:
            split.setdefault(label, names)

    def specs(arrays: Sequence[Labels]) -> tuple[PartitionSpec, ...]:
        return tuple(PartitionSpec(*map(split.get, array)) for array in arrays)

    gathers = [
        f"axis {axis} of {_described(types[i])} over {name!r}"
        for i, axis, label, names in wishes
        for name in names
        if i in resident and name not in split.get(label, ()) and mesh.shape[name] > 1
    ]
    gathers += [
        f"{_described(types[i])} over part of a mesh axis" for i in resident if given[i] is None
    ]
    summed = tuple(name for label in axes.summed for name in split.get(label, ()))
    return Plan(specs(labels), specs(axes.results), summed, tuple(dict.fromkeys(gathers)))


def _split(
    run: Run, call: Call, types: Sequence[Any], given: Sequence[Any], mesh: Any
) -> tuple[Run, tuple[PartitionSpec, ...], tuple[PartitionSpec, ...]]:
    """What each device runs, and the specs of its operands and results."""
    specs, result_specs, summed, gathers = plan(call, types, given, mesh)
    added = call.positions(types, call.axes(types).added)
    if gathers:
        message = f"every call of {call.op.name} gathers a weight or a cache: {'; '.join(gathers)}"
        warnings.warn(f"{message}. docs/sharding.md says what stays split.", GatherWarning, 2)

    def once(i: int, shard: Array) -> Array:
        copies = tuple(x for x in summed if not any(x in _names(entry) for entry in specs[i]))
        return jnp.where(lax.axis_index(copies) == 0, shard, 0) if i in added and copies else shard

    def local(*shards: Array) -> tuple[Array, ...]:
        return lax.psum(tuple(run(*(once(*shard) for shard in enumerate(shards)))), summed)

    return local, specs, result_specs


def _described(x: Any) -> str:
    return f"{jnp.dtype(x.dtype).name}{list(x.shape)}"


def _names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _with_local_counts(run: Run, call: Call, flat: Sequence[Array]) -> tuple[Run, Sequence[Array]]:
    """Trades `num_rows` for a mask, which splits as the rows do, and has each shard count its part.

    A shard keeps its rows in their global order, so its real rows still come first.
    """
    operands = call.operands(flat)
    if operands.num_rows is None:
        return run, flat
    rows = flat[0].shape[: len(call.axes(flat).rows)]
    counted = tuple(range(operands.num_rows.ndim, len(rows)))

    def run_with_counts(*shards: Array) -> Sequence[Array]:
        local = call.operands(shards)
        counts = local.num_rows.sum(counted, dtype=jnp.int32)
        return run(*jax.tree.leaves(local._replace(num_rows=counts)))

    mask = real_rows(operands.num_rows, rows)
    return run_with_counts, jax.tree.leaves(operands._replace(num_rows=mask))
