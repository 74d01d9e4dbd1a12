"""Following shardings from a traced function's arguments to its ops, without compiling it.

The compiler works out every array's. This follows only the ways that a weight or a cache travels.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec

from pallas_ops.runtime.derivatives import backward_p
from pallas_ops.runtime.op import Call
from pallas_ops.runtime.primitive import op_p
from pallas_ops.runtime.sharding import plan

type Found = tuple[Call, list[Any], tuple[str, ...]]
type Shardings = Sequence[Any]
"""A `NamedSharding` for each array that is known to have one, and None for the others."""

_RUN_ON_SHARDS = "shard_map", backward_p.name
_KEEP_THE_ORDER = (
    "reshape",
    "squeeze",
    "broadcast_in_dim",
    "convert_element_type",
    "bitcast_convert_type",
)


def op_calls(jaxpr: Jaxpr, shardings: Shardings) -> Iterator[Found]:
    """Each call of an op in program order, with its operands' types and what it would gather."""
    return _follow(jaxpr, [x if isinstance(x, NamedSharding) else None for x in shardings])


def _follow(jaxpr: Jaxpr, given: Shardings) -> Generator[Found, None, Shardings]:
    known = dict(zip(jaxpr.invars, given, strict=False))

    def of(atoms: Sequence[Any]) -> Shardings:
        return [known.get(x) if isinstance(x, Var) else None for x in atoms]

    for eqn in jaxpr.eqns:
        results = yield from _through(eqn, of(eqn.invars))
        known.update(zip(eqn.outvars, results, strict=False))
    return of(jaxpr.outvars)


def _through(eqn: JaxprEqn, given: Shardings) -> Generator[Found, None, Shardings]:
    name, types = eqn.primitive.name, [x.aval for x in eqn.invars]
    if eqn.primitive is op_p:
        call, mesh = eqn.params["call"], next((x.mesh for x in given if x), None)
        if mesh is None:
            yield call, types, call.gathers
            return []
        split = plan(call, types, [x.spec if x else PartitionSpec() for x in given], mesh)
        yield call, types, split.gathers
        return [NamedSharding(mesh, spec) for spec in split.result_specs]
    if name == "sharding_constraint":
        return [eqn.params["sharding"]]
    if name in _KEEP_THE_ORDER:
        return [_reshaped(given[0], types[0], eqn.outvars[0].aval)]
    results: Shardings = []
    for inner in jaxprs_in_params(eqn.params):
        # A body's arguments are the last of the operands.
        count = len(inner.invars) * (name not in _RUN_ON_SHARDS)
        pairs = zip(given[::-1][:count], types[::-1], inner.invars[::-1], strict=False)
        own = [_reshaped(x, t, var.aval, may_index=True) for x, t, var in pairs]
        results = yield from _follow(inner, own[::-1])
        ends: Any = zip(results, inner.outvars, eqn.outvars, strict=False)
        results = [x if x and a.aval.shape == b.aval.shape else None for x, a, b in ends]
    return results


def _reshaped(sharding: Any, old: Any, new: Any, *, may_index: bool = False) -> Any:
    """A split axis goes to the new axis that starts where it did."""
    if sharding is None:
        return None
    spec, shape = tuple(sharding.spec), old.shape
    if may_index and old.ndim == new.ndim + 1:  # As a `scan` takes one item of an array.
        spec, shape = spec[1:], shape[1:]
    starts = {math.prod(new.shape[:i]): i for i in range(new.ndim)}
    moved = {starts.get(math.prod(shape[:i])): names for i, names in enumerate(spec) if names}
    return NamedSharding(sharding.mesh, PartitionSpec(*map(moved.get, range(new.ndim))))
