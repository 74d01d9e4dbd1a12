"""The derivatives of a call: its reference's, unless they are transposed and the op has a backward.

The tangents of such an op pass through a primitive of their own. It acts as the reference's `jvp`
under every transformation but one: its transpose, which is what `grad` runs, is the backward pass.
That is a primitive too, so that it is lowered whole, and can be split as its forward call was.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_ops.runtime import compat
from pallas_ops.runtime.backward import (
    BackwardCall,
    needs_results,
    reference_of,
    saving,
    split_operands,
)
from pallas_ops.runtime.op import Call

_tangent_p, backward_p = Primitive("pallas_op_tangent"), Primitive("pallas_op_backward")


def jvp(
    op_p: Primitive, primals: Sequence[Array], tangents: Sequence[Any], *, call: Call
) -> tuple[Sequence[Array], Sequence[Any]]:
    """The values always come from the chosen implementation."""
    moving = {
        i: tangent
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if not _takes_backward(call, primals):
        return op_p.bind(*primals, call=call), _reference_tangents(call, primals, moving)
    saves = needs_results(call, primals)
    results = op_p.bind(*primals, call=saving(call) if saves else call)
    saved = results if saves else ()
    linear = _Linear(call, tuple(moving), len(saved))
    operands = _varying_alike([*primals, *saved, *moving.values()])
    result_tangents = _tangent_p.bind(*operands, function=linear)
    return results[: len(result_tangents)], result_tangents


def _takes_backward(call: Call, primals: Sequence[Array]) -> bool:
    sizes = [size for x in primals for size in x.shape]
    is_odd = any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes)
    return call.op.backward is not None and not is_odd


def _reference_tangents(call: Call, primals: Sequence[Array], moving: dict[int, Any]) -> Any:
    reference = reference_of(call, primals, list(moving))
    return jax.jvp(reference, [primals[i] for i in moving], list(moving.values()))[1]


def _varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map` this transposes to the sum of a shared operand's cotangents."""
    own = [compat.varying_axes(x) for x in arrays]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    pairs = zip(arrays, missing, strict=True)
    return [lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]


@dataclass(frozen=True)
class _Linear:
    """Its operands are those of `call`, some `saved` results, and the tangents of the `moving`."""

    call: Call
    moving: tuple[int, ...]
    saved: int

    def __repr__(self) -> str:
        return repr(self.call)

    def __call__(self, *operands: Array) -> Sequence[Array]:
        primals, _, tangents = split_operands(self.call, self.saved, operands)
        return _reference_tangents(
            self.call, primals, dict(zip(self.moving, tangents, strict=True))
        )


def _transpose(cotangents: Sequence[Any], *operands: Any, function: _Linear) -> list[Array | None]:
    primals, saved, tangents = split_operands(function.call, function.saved, operands)
    pairs = zip(function.moving, tangents, strict=True)
    wanted = tuple(i for i, tangent in pairs if ad.is_undefined_primal(tangent))
    backward = BackwardCall(function.call, len(saved), len(cotangents), wanted)
    given = _varying_alike([*primals, *saved, *map(ad.instantiate_zeros, cotangents)])
    found = dict(zip(wanted, _bind_backward(backward, *given), strict=True))
    return [*[None] * (len(primals) + len(saved)), *map(found.get, function.moving)]


@partial(jax.jit, static_argnums=0, inline=True)
def _bind_backward(backward: BackwardCall, *operands: Array) -> Sequence[Array]:
    if backward.forward.is_interpreted:  # That has effects, and is never split.
        return backward(*operands)
    return backward_p.bind(*operands, function=backward, jaxpr=jax.make_jaxpr(backward)(*operands))


def _evaluate(*operands: Array, function: Any, **_: Any) -> Sequence[Array]:
    return function(*operands)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, function: Any, **_: Any) -> Any:
    return jax.jvp(function, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _vmap(axis: Any, operands: Sequence[Array], dims: Any, *, function: Any, **_: Any) -> Any:
    results = jax.vmap(function, tuple(dims), axis_size=axis.size)(*operands)
    return results, [0] * len(results)


for _primitive in (_tangent_p, backward_p):
    _primitive.multiple_results = True
    _primitive.def_impl(_evaluate)
    ad.primitive_jvps[_primitive] = _jvp
    batching.fancy_primitive_batchers[_primitive] = _vmap

_tangent_p.def_abstract_eval(lambda *types, function: jax.make_jaxpr(function)(*types).out_avals)
backward_p.def_abstract_eval(lambda *types, function, jaxpr: jaxpr.out_avals)
compat.lowers_its_own_jaxpr(backward_p)
ad.primitive_transposes[_tangent_p] = _transpose
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate))
