"""Running a call on each device's own shard.

Independent axes stay split as they arrive, and the others are gathered. Meshes with explicit axes
carry their shardings in the types, so the call becomes a `shard_map` while it is traced.
`partitioning` carries out the same plan for automatic axes.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from pallas_ops.runtime import compat
from pallas_ops.runtime.axes import Labels, is_independent
from pallas_ops.runtime.backward import BackwardCall
from pallas_ops.runtime.op import Call
from pallas_ops.runtime.padding import real_rows

Run = Callable[..., Sequence[Array]]


class GatherWarning(UserWarning):
    """A weight or a cache is split in a way that its op cannot keep, so each call gathers it."""


class Plan(NamedTuple):
    """How a call is split.

    Attributes:
      summed: The mesh axes over which the devices' results are added.
      added: The operands that are terms of that sum, which only one device may add.
      gathers: A description of each weight or cache that loses some of its splitting.
    """

    specs: tuple[PartitionSpec, ...]
    result_specs: tuple[PartitionSpec, ...]
    summed: tuple[str, ...]
    added: Sequence[int]
    gathers: tuple[str, ...]


class Split(NamedTuple):
    """What each device runs, and the specs of its operands and results."""

    local: Run
    specs: tuple[PartitionSpec, ...]
    result_specs: tuple[PartitionSpec, ...]


def explicit_mesh(flat: Sequence[Array]) -> Any:
    """The operands' mesh if it has explicit axes left to split over, else None."""
    meshes = (jax.typeof(x).sharding.mesh for x in flat)
    return next((mesh for mesh in meshes if compat.free_explicit_axes(mesh)), None)


def over_explicit_axes(run: Run, call: Call, flat: Sequence[Array], mesh: Any) -> Sequence[Array]:
    with jax.sharding.use_abstract_mesh(mesh):
        run, flat = with_local_counts(run, call, flat)
        types = [jax.typeof(x) for x in flat]
        local, specs, result_specs = split_call(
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


def common_lengths(labels: Sequence[Labels], types: Sequence[Any]) -> dict[str, int]:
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
    lengths, resident = common_lengths(labels, types), call.positions(types, axes.resident)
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
    added = call.positions(types, axes.added)
    return Plan(specs(labels), specs(axes.results), summed, added, tuple(dict.fromkeys(gathers)))


def split_call(
    run: Run, call: Call, types: Sequence[Any], given: Sequence[Any], mesh: Any
) -> Split:
    own = plan(call, types, given, mesh)
    if own.gathers:
        gathers = "; ".join(own.gathers)
        message = f"every call of {call.op.name} gathers a weight or a cache: {gathers}"
        warnings.warn(f"{message}. docs/sharding.md says what stays split.", GatherWarning, 2)

    def local(*shards: Array) -> tuple[Array, ...]:
        return lax.psum(tuple(run(*_added_once(shards, own))), own.summed)

    return Split(local, own.specs, own.result_specs)


def split_backward(backward: BackwardCall, types: Sequence[Any], given: Any, mesh: Any) -> Split:
    """Splits a backward pass as its forward call. Devices that share an operand add its cotangents.

    Each shard of a sum finds the whole cotangent of a term that only one of them adds.
    """
    own = plan(backward.as_run, backward.parts(types)[0], backward.parts(given)[0], mesh)
    in_use = list(dict.fromkeys(name for spec in own.specs for name in _names(*spec)))

    def shared_over(i: int) -> tuple[str, ...]:
        apart = *_names(*own.specs[i]), *(own.summed if i in own.added else ())
        return tuple(name for name in in_use if name not in apart)

    def local(*shards: Array) -> tuple[Array, ...]:
        cotangents = backward(*_added_once(shards, own))
        return tuple(map(lax.psum, cotangents, map(shared_over, backward.wanted)))

    return Split(local, *backward.laid_out(own.specs, own.result_specs))


def _added_once(shards: Sequence[Array], own: Plan) -> Iterator[Array]:
    """Yields the shards, with zeros for an added term on all but the first device of a sum."""
    for i, shard in enumerate(shards):
        copies = tuple(x for x in own.summed if i in own.added and x not in _names(*own.specs[i]))
        yield jnp.where(lax.axis_index(copies) == 0, shard, 0) if copies else shard


def _described(x: Any) -> str:
    return f"{jnp.dtype(x.dtype).name}{list(x.shape)}"


def _names(*entries: Any) -> tuple[str, ...]:
    """The mesh axes in some entries of a `PartitionSpec`."""
    return tuple(jax.tree.leaves(entries))


def with_local_counts(run: Run, call: Call, flat: Sequence[Array]) -> tuple[Run, Sequence[Array]]:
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
