"""The public functions of the linear attention family."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.linear_attention import conv, delta_rule
from pallas_ops.references import linear_attention as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.checks import FLOATS
from pallas_ops.runtime.op import tensor_core_kernels

_DELTA_RULE = Op(
    references.gated_delta_rule,
    tensor_core_kernels(delta_rule.gated_delta_rule, delta_rule.refuses),
    axes="...nHd, ...nHd, ...nHe, ...nH, ...nH, ...c, ...sHde!, ...b, ...b -> ...nHe, ...sHde",
)


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    cu_seqlens: ArrayLike,
    *,
    state: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    fresh: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`S = exp(g) * S`, then `S += outer(k, beta * (v - k @ S))` and `out = q @ S`, for each token.

    `q` and `k` are first scaled to unit length, and `q` then by `Dk ** -0.5`. One call takes
    prompts, chunks of them and decoding steps together. Rows outside every sequence give zeros.

    Args:
      q: `[..., T, Hk, Dk]`, as is `k`.
      v: `[..., T, Hv, Dv]`, like the result. Value head `h` uses key head `h // (Hv / Hk)`.
      g: `[..., T, Hv]`, the logarithm of the decay, as is `beta`, the strength of the update.
      cu_seqlens: `[..., B + 1]`, where each sequence starts, and then where the last ends.
      state: f32 `[..., B, Hv, Dk, Dv]`, or zeros. An empty sequence keeps its own.
      slots: `[..., B]`, distinct. `state` is then a pool of any size, and these are the sequences'
        places in it. A sequence whose slot is out of range, such as -1, is skipped.
      fresh: Bools `[..., B]`, for the sequences that start from zeros whatever their state holds.

    Returns:
      The result and the states, which are updated in place when donated or carried by a loop.
    """
    check = Check("gated_delta_rule")
    q, v = check.floats("q", q, min_rank=3), check.floats("v", v, min_rank=3)
    (*rows, key_heads, dim), (heads, value_dim) = q.shape, v.shape[-2:]
    fits = list(v.shape[:-2]) == rows and key_heads > 0 and heads % key_heads == 0
    needs = f"have the tokens of q, {(*rows,)}, and a multiple of its {key_heads} heads"
    check.that(fits, "v", needs, f"shape {v.shape}")
    own = heads, dim, value_dim
    return dispatch(
        _DELTA_RULE,
        q,
        check.floats("k", k, shape=q.shape),
        v,
        check.floats("g", g, shape=v.shape[:-1]),
        check.floats("beta", beta, shape=v.shape[:-1]),
        *_states(check, cu_seqlens, state, slots, fresh, q.shape[:-3], own, [jnp.float32]),
        implementation=implementation,
    )


_CONV = Op(
    references.causal_conv1d,
    (Kernel("pallas", conv.causal_conv1d, conv.refuses),),
    axes="...nC, Cw, ...c, ...sCk!, ...b, ...b, C -> ...nC, ...sCk",
)


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    cu_seqlens: ArrayLike,
    *,
    state: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    fresh: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: str | None = "silu",
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`y[t] = activation(sum(weight[:, j] * x[t + j - (W - 1)]) + bias)`, within each sequence.

    Args:
      x: `[..., T, C]`, like the result.
      weight: `[C, W]`, or `[C, 1, W]` as PyTorch stores it. Its last tap meets the current token.
      state: `[..., B, C, W - 1]`, the inputs before each sequence, oldest first, or zeros.
      slots: As for `gated_delta_rule`, as are `cu_seqlens` and `fresh`.
      bias: `[C]`.
      activation: "silu", or None or "identity" for none.

    Returns:
      The result, and each sequence's last `W - 1` inputs.
    """
    check = Check("causal_conv1d")
    x, weight = check.floats("x", x, min_rank=2), check.floats("weight", weight)
    channels, taps = x.shape[-1], weight.shape[-1]
    fits = weight.shape[:-1] in ((channels,), (channels, 1)) and taps > 0
    check.that(fits, "weight", f"be [{channels}, taps]", f"shape {weight.shape}")
    own, dtypes = (channels, taps - 1), list(dict.fromkeys([x.dtype, *map(jnp.dtype, FLOATS)]))
    activation = "identity" if activation is None else activation
    return dispatch(
        _CONV,
        x,
        weight.reshape(channels, taps),
        *_states(check, cu_seqlens, state, slots, fresh, x.shape[:-2], own, dtypes),
        None if bias is None else check.floats("bias", bias, shape=[channels]),
        activation=check.one_of("activation", activation, ("silu", "identity")),
        implementation=implementation,
    )


def _states(
    check: Check,
    cu_seqlens: Any,
    state: Any,
    slots: Any,
    fresh: Any,
    batch: tuple[int, ...],
    own: tuple[int, ...],
    dtypes: Sequence[DTypeLike],
) -> tuple[Array | None, ...]:
    """`own` is the shape of one sequence's state, which by default has the first of `dtypes`."""
    cu_seqlens = check.offsets("cu_seqlens", cu_seqlens, batch)
    each = *batch, cu_seqlens.shape[-1] - 1
    check.that(each[-1] > 0, "cu_seqlens", "have a sequence", f"shape {cu_seqlens.shape}")
    check.that(slots is None or state is not None, "slots", "come with a pool as state", "none")
    state = jnp.zeros(each + own, dtypes[0]) if state is None else state
    state, pool = check.floats("state", state, min_rank=len(each), dtypes=dtypes), each[-1]
    if slots is not None:
        slots, pool = check.integers("slots", slots, shape=each), state.shape[len(batch)] or 1
    if fresh is not None:
        fresh = check.floats("fresh", fresh, shape=each, dtypes=[jnp.bool_])
    return cu_seqlens, check.floats("state", state, shape=(*batch, pool, *own)), slots, fresh
