"""Applying experts to their tokens."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.gemm.api import checked_matrices
from pallas_ops.moe import gate, layer
from pallas_ops.references import moe as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.gpu import HOPPER_ONLY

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


_FUSED_MOE = Op(
    references.fused_moe,
    (Kernel("pallas", layer.fused_moe, layer.refuses, architectures=HOPPER_ONLY),),
    axes="...h, ...k, ...k, Egh, Ehi, E -> ...h",
)


def fused_moe(
    x: ArrayLike,
    weights: ArrayLike,
    ids: ArrayLike,
    gate_up: ArrayLike,
    down: ArrayLike,
    *,
    expert_offset: ArrayLike = 0,
    implementation: Implementation | None = None,
) -> Array:
    """`sum(weights[s] * down[e] @ silu_and_mul(gate_up[e] @ x))` over slots, where `e = ids[s]`.

    Only the experts in use are read. Each expert's activations and results are rounded to the
    dtype of `x`, and the sum is in f32.

    Args:
      x: `[..., H]`, like the result.
      weights: `[..., k]`, as the top-k ops give them.
      ids: `[..., k]`. One whose expert is not here, such as -1, adds nothing.
      gate_up: `[E, 2 * I, H]`, gate rows first, with the dtype of `x`.
      down: `[E, H, I]`, with that dtype too.
      expert_offset: The id of the first of these E experts, when the others are on other devices.
        It may be traced.
    """
    check = Check("fused_moe")
    x, weights = check.floats("x", x), check.floats("weights", weights)
    fits = weights.shape[:-1] == x.shape[:-1] and weights.shape[-1] > 0
    needs = f"have one or more slots after the leading axes of x, {x.shape[:-1]}"
    check.that(fits, "weights", needs, f"shape {weights.shape}")
    ids = check.integers("ids", ids, shape=weights.shape)
    gate_up = checked_matrices(check, "gate_up", gate_up, x)
    count, rows, width = gate_up.shape
    check.that(rows % 2 == 0, "gate_up", "have an even number of rows", f"shape {gate_up.shape}")
    down = check.floats("down", down, shape=(count, width, rows // 2), dtypes=[x.dtype])
    first = check.per_row("expert_offset", expert_offset, (), jnp.int32, at_least=0, at_most=2**30)
    # Sharding the experts shards these too, which tells each device where its own begin.
    experts = first + jnp.arange(count, dtype=jnp.int32)
    arrays = x, weights, ids, gate_up, down, experts
    return dispatch(_FUSED_MOE, *arrays, implementation=implementation)
