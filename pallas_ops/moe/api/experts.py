"""Applying experts to their tokens."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.gemm import arguments, grouped
from pallas_ops.moe import backward, gate, layer
from pallas_ops.quant.api.weight import WeightLike, checked_weight, shape_of, signature, splits
from pallas_ops.references import moe as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch

_GATE = Op(
    references.shared_expert_gate,
    (Kernel("pallas", gate.shared_expert_gate, gate.refuses),),
    axes="...h, ...h, h -> ...h",
    pad_with=(None,),
)


def shared_expert_gate(
    shared: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    *,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`shared * sigmoid(x @ weight)`, with one gate for each token.

    Args:
      shared: `[..., H]`, the shared expert's result for `x`.
      x: `[..., H]`.
      weight: `[H]`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    check = Check("shared_expert_gate")
    shared = check.floats("shared", shared)
    x = check.floats("x", x, shape=shared.shape)
    arrays = shared, x, check.floats("weight", weight, shape=shared.shape[-1:])
    return dispatch(_GATE, *arrays, num_rows=num_rows, out=out, implementation=implementation)


def _layer_axes(
    x: Any, weights: Any, ids: Any, gate_up: Sequence[Any], down: Any, *others: Any, **options: Any
) -> str:
    """The inner width may be split unless a gate lies beside its up."""
    is_joined = references.is_joined(gate_up, options["activation"])
    is_split = not is_joined and all(splits(w)[0] for w in gate_up) and splits(down)[1]
    i = "I" if is_split else "_"
    matrices = f"{signature(gate_up, 'E', i, '_')}, {signature([down], 'E', '_', i)}"
    biases = ", ".join([f"E{i}"] * len(others[1] or [None]))
    products = ", ...k_, ...k_" if is_joined and options.get("return_products") else ""
    return f"...h, ...k, ...k, {matrices}, E_, {biases}, Eh+, ...h+ -> ...h{products}"


_FUSED_MOE = Op(
    references.fused_moe,
    grouped.kernels(layer.fused_moe, layer.refuses),
    _layer_axes,
    backward=backward.FUSED_MOE,
)


def fused_moe(
    x: ArrayLike,
    weights: ArrayLike,
    ids: ArrayLike,
    gate_up: WeightLike | tuple[WeightLike, WeightLike],
    down: WeightLike,
    *,
    expert_offset: ArrayLike = 0,
    gate_up_bias: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    down_bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: str = "silu",
    limit: float | None = None,
    quantize_input: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """`sum(weights[s] * down[e] @ silu_and_mul(gate_up[e] @ x))` over slots, where `e = ids[s]`.

    Only the experts in use are read. Each expert's activations are rounded to the dtype of `x`, and
    the sum is in f32.

    Args:
      x: `[..., H]`, like the result.
      weights: `[..., k]`, as the top-k ops give them.
      ids: `[..., k]`. One whose expert is not here, such as -1, adds nothing.
      gate_up: `[E, 2 * I, H]`, gate rows first, with the dtype of `x` or quantised. A pair
        `(gate, up)` of `[E, I, H]` can be sharded along I. For "relu2" it is the up alone.
      down: `[E, H, I]`, likewise.
      expert_offset: The id of the first of these E experts, when the others are on other devices.
        It may be traced.
      gate_up_bias: `[E, 2 * I]`, or a pair.
      down_bias: `[E, H]`. The routing weight multiplies it too.
      residual: Like `x`. It is added to the sum before that is rounded.
      activation: As for `linear`, as are `limit` and `quantize_input`.
    """
    check = Check("fused_moe")
    x, weights = check.floats("x", x), check.floats("weights", weights)
    fits = weights.shape[:-1] == x.shape[:-1] and weights.shape[-1] > 0
    needs = f"have one or more slots after the leading axes of x, {x.shape[:-1]}"
    check.that(fits, "weights", needs, f"shape {weights.shape}")
    ids = check.integers("ids", ids, shape=weights.shape)
    first = arguments.one_or_pair(check, "gate_up", gate_up, x, rank=3)
    gated = activation != "relu2" or len(first) == 2
    options = arguments.activation(check, activation, limit, gated=gated)
    count, rows, width = shape = shape_of(first[0])
    inner, rest = divmod(rows * len(first), 1 + gated)
    check.that(rest == 0, "gate_up", "have an even number of rows", f"shape {shape}")
    second, shape = checked_weight(check, "down", down, dtypes=[x.dtype]), (count, width, inner)
    check.that(shape_of(second) == shape, "down", f"have shape {shape}", shape_of(second))
    if residual is not None:
        residual = check.floats("residual", residual, shape=x.shape, dtypes=[x.dtype])
    offset = check.per_row("expert_offset", expert_offset, (), jnp.int32, at_least=0, at_most=2**30)
    return dispatch(
        _FUSED_MOE,
        x,
        weights,
        ids,
        first,
        second,
        # Sharding the experts shards these too, which tells each device where its own begin.
        # As a constant with one axis, they would take a launch, since XLA makes that an iota.
        offset + np.arange(count, dtype=np.int32)[:, None],
        arguments.biases(check, "gate_up_bias", gate_up_bias, first),
        None if down_bias is None else check.floats("down_bias", down_bias, shape=(count, width)),
        residual,
        **options,
        quantize_input=arguments.quantizes_input(check, quantize_input, [*first, second]),
        implementation=implementation,
    )
