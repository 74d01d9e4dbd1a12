"""The derivatives of a call: its reference's, unless they are transposed and the op has a backward.

The tangents of such an op pass through a primitive of their own. It acts as the reference's `jvp`
under every transformation but one: its transpose, which is what `grad` runs, is the backward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_ops.runtime import compat
from pallas_ops.runtime.op import Call
from pallas_ops.runtime.padding import padded_reference

_tangent_p = Primitive("pallas_op_tangent")
_tangent_p.multiple_results = True


def jvp(
    op_p: Primitive, primals: Sequence[Array], tangents: Sequence[Any], *, call: Call
) -> tuple[Sequence[Array], Sequence[Any]]:
    """The values always come from the chosen implementation."""
    moving = {
        i: tangent
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if (backward := call.op.backward) is None or not _takes_backward(call, primals):
        return op_p.bind(*primals, call=call), _reference_tangents(call, primals, moving)
    options = tuple((dict(call.options) | dict(backward.saves or {})).items())
    results = op_p.bind(*primals, call=replace(call, options=options))
    saved = () if backward.saves is None else results
    linear = _Linear(call, tuple(moving), len(saved))
    operands = _varying_alike([*primals, *saved, *moving.values()])
    result_tangents = _tangent_p.bind(*operands, linear=linear)
    return results[: len(result_tangents)], result_tangents


def _takes_backward(call: Call, primals: Sequence[Array]) -> bool:
    assert call.op.backward is not None
    sizes = [size for x in primals for size in x.shape]
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes):
        return False
    return call.apply(call.op.backward.applies, call.operands(primals).arrays)


def _reference_tangents(call: Call, primals: Sequence[Array], moving: dict[int, Any]) -> Any:
    def reference(values: dict[int, Array]) -> Sequence[Array]:
        return padded_reference(call, *(values.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(reference, [{i: primals[i] for i in moving}], [moving])[1]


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
        primals, _, tangents = self.split(operands)
        return _reference_tangents(
            self.call, primals, dict(zip(self.moving, tangents, strict=True))
        )

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        count = self.call.tree.num_leaves
        return (
            operands[:count],
            operands[count : count + self.saved],
            operands[count + self.saved :],
        )


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Linear) -> list[Array | None]:
    call, (primals, saved, tangents) = linear.call, linear.split(operands)
    assert call.op.backward is not None
    gradients = call.op.backward.run(
        call.operands(primals).arrays,
        saved,
        _varying_alike([primals[0], *map(ad.instantiate_zeros, cotangents)])[1:],
        implementation=call.implementation,
        **dict(call.options),
    )
    found: dict[int, Array] = {}

    def record(gradient: Array | None, index: int) -> None:
        if gradient is not None:
            found[index] = jnp.astype(gradient, primals[index].dtype)

    places = call.operands(range(len(primals))).arrays
    jax.tree.map(record, gradients, places, is_leaf=lambda x: x is None)
    pairs = zip(linear.moving, tangents, strict=True)
    wanted = [found[i] if ad.is_undefined_primal(tangent) else None for i, tangent in pairs]
    return [None] * (len(primals) + len(saved)) + wanted


def _jvp_of_tangents(primals: Sequence[Array], tangents: Sequence[Any], *, linear: _Linear) -> Any:
    return jax.jvp(linear, list(primals), list(map(ad.instantiate_zeros, tangents)))


def _vmap(axis: Any, operands: Sequence[Array], dims: Sequence[Any], *, linear: _Linear) -> Any:
    results = jax.vmap(linear, tuple(dims), axis_size=axis.size)(*operands)
    return results, [0] * len(results)


def _evaluate(*operands: Array, linear: _Linear) -> Sequence[Array]:
    return linear(*operands)


_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *types, linear: jax.make_jaxpr(linear)(*types).out_avals)
ad.primitive_jvps[_tangent_p] = _jvp_of_tangents
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _vmap
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate))
