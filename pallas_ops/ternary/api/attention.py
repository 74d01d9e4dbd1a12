"""Scores and attention with ternary keys."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.attention.arguments import kv_head_axis
from pallas_ops.references import ternary as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.gpu import HOPPER_ONLY
from pallas_ops.ternary import decode_sm80, fwd_sm90, quantize, scores
from pallas_ops.ternary.api.array import TernaryArray, checked


def _key_axes(q: Any, plus: Any) -> str:
    rows = f"{'...' * (plus.ndim == q.ndim)}s{kv_head_axis(plus)}"
    return f"{rows}w, {rows}w, {rows}"


def checked_keys(check: Check, q: Array, keys: TernaryArray) -> tuple[Array, Array, Array]:
    arrays, (*batch, _, heads, dim) = checked(check, "keys", keys), q.shape
    fits = len(keys.shape) >= 3 and keys.shape[:-3] in (tuple(batch), ()) and keys.dim == dim
    needs = f"be [keys, heads, {dim}], alone or after the leading axes of q, {tuple(batch)}"
    check.that(fits, "keys", needs, f"shape {keys.shape}")
    divides, needs = keys.shape[-2] > 0 and heads % keys.shape[-2] == 0, f"divides q's, {heads}"
    check.that(divides, "keys", f"have a number of heads that {needs}", f"shape {keys.shape}")
    return arrays


def checked_values(check: Check, q: Array, keys: TernaryArray, v: ArrayLike) -> Array:
    v, rows = check.floats("v", v), (*q.shape[:-3], *keys.shape[-3:-1])
    fits = v.shape[:-1] == rows and v.shape[-1] > 0
    check.that(fits, "v", f"have the axes {rows} and then a head size", f"shape {v.shape}")
    return v


def checked_scale(check: Check, scale: Any, q: Array) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else check.number("scale", scale)


_SCORES = Op(
    references.ternary_scores,
    (Kernel("pallas", scores.ternary_scores, quantize.refuses),),
    axes=lambda q, plus, *_, **__: f"...nHd, {_key_axes(q, plus)} -> ...Hns",
)


def ternary_scores(
    q: ArrayLike,
    keys: TernaryArray,
    *,
    scale: float | None = None,
    causal: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """`(trits(q) @ trits(keys).T) * keys.scales * scale`, where the product is an exact integer.

    A query's trits are its signs where `|q| > 0.5`, and 0 elsewhere. Its magnitude is lost, so
    these scores do not approximate `q @ k.T`.

    Args:
      q: `[..., Sq, Hq, D]`. The result is f32 `[..., Hq, Sq, Sk]`.
      keys: `[..., Sk, Hk, D]`, or `[Sk, Hk, D]` for the whole batch. Query head `h` uses key head
        `h // (Hq / Hk)`.
      scale: By default `1 / sqrt(D)`.
      causal: Whether to add -1e9 to query `i`'s scores for the keys after key `i`.
    """
    check = Check("ternary_scores")
    q = check.floats("q", q, min_rank=3)
    return dispatch(
        _SCORES,
        q,
        *checked_keys(check, q, keys),
        scale=checked_scale(check, scale, q),
        causal=check.flag("causal", causal),
        implementation=implementation,
    )


def _attention_axes(q: Any, plus: Any, *others: Any, **options: Any) -> str:
    return f"...nHd, {_key_axes(q, plus)}, ...s{kv_head_axis(plus)}e, ...?, ...? -> ...nHe"


_ATTENTION = Op(
    references.ternary_attention,
    (
        Kernel(
            "pallas",
            decode_sm80.ternary_attention,
            decode_sm80.refuses,
            architectures=HOPPER_ONLY,
            name="sm80_decode",
        ),
        Kernel("pallas", fwd_sm90.ternary_attention, fwd_sm90.refuses, architectures=HOPPER_ONLY),
    ),
    axes=_attention_axes,
)


def ternary_attention(
    q: ArrayLike,
    keys: TernaryArray,
    v: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = False,
    offset: ArrayLike = 0,
    lengths: ArrayLike | None = None,
    float_queries: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """`softmax(ternary_scores(q, keys)) @ v`, storing neither the scores nor unpacked keys.

    A query that sees no key gives zeros.

    Args:
      q, keys, scale: As `ternary_scores` takes them.
      v: `[..., Sk, Hk, Dv]`. The result is `[..., Sq, Hq, Dv]`, in its dtype.
      causal: Whether query `i` sees only the keys up to `i + offset`.
      offset: A run-time integer, or one for each sequence, `[...]`.
      lengths: The same for how many keys are real. The other keys and values may hold anything.
      float_queries: Use `q` as it is, and not its trits. The result is then ordinary attention to
        `keys.dequantize()`.
    """
    check = Check("ternary_attention")
    q, causal = check.floats("q", q, min_rank=3), check.flag("causal", causal)
    planes = checked_keys(check, q, keys)
    is_default = isinstance(offset, int) and offset == 0
    check.that(causal or is_default, "offset", "come with causal=True", "it alone")

    def limit(name: str, value: Any) -> Array:
        anything = {"at_least": -math.inf, "at_most": math.inf}
        return check.per_row(name, value, q.shape[:-3], jnp.int32, **anything)

    return dispatch(
        _ATTENTION,
        q,
        *planes,
        checked_values(check, q, keys, v),
        limit("offset", offset) if causal else None,
        None if lengths is None else limit("lengths", lengths),
        scale=checked_scale(check, scale, q),
        float_queries=check.flag("float_queries", float_queries),
        implementation=implementation,
    )
