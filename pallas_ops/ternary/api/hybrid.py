"""Choosing between ternary and ordinary attention, by the keys' sparsity and number."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_ops.attention.api import varlen_attention
from pallas_ops.attention.paged_api import paged_attention
from pallas_ops.runtime import Check, Implementation, exportable
from pallas_ops.ternary.api.array import TernaryArray
from pallas_ops.ternary.api.attention import (
    checked_keys,
    checked_scale,
    checked_values,
    ternary_attention,
)

Mode = Literal["auto", "ternary", "full_precision"]

_SPARSITY_WHEN_LONG = 0.5


@exportable
@jax.tree_util.register_static
@dataclass(frozen=True)
class HybridPolicy:
    """In mode "auto", ternary attention runs if the keys' sparsity is at least
    `sparsity_threshold`, or if it is at least 0.5 and they number at least `length_threshold`.

    `accuracy_tolerance` is a record for the caller. Nothing consults it, or holds to it.
    """

    sparsity_threshold: float = 0.8
    length_threshold: int = 1024
    accuracy_tolerance: float = 0.02
    mode: Mode = "auto"

    def __post_init__(self) -> None:
        check = Check("HybridPolicy")
        check.number("sparsity_threshold", self.sparsity_threshold, at_least=0, at_most=1)
        check.integer("length_threshold", self.length_threshold)
        check.one_of("mode", self.mode, get_args(Mode))

    @classmethod
    def speed(cls) -> Self:
        return cls(0.7, 512, 0.05)

    @classmethod
    def balanced(cls) -> Self:
        return cls()

    @classmethod
    def accuracy(cls) -> Self:
        return cls(0.9, 2048, 0.01)

    @classmethod
    def force_ternary(cls) -> Self:
        return cls(mode="ternary")

    @classmethod
    def force_full_precision(cls) -> Self:
        return cls(mode="full_precision")

    def least_sparsity(self, length: int) -> float:
        """What mode "auto" asks of `length` keys."""
        is_long = length >= self.length_threshold
        return min(self.sparsity_threshold, _SPARSITY_WHEN_LONG if is_long else 1)


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HybridDecision:
    """What ran on `length` keys. Once it has left `jit`, `mode` and `reason` can be read."""

    is_ternary: Array
    sparsity: Array
    length: int = field(metadata={"static": True})
    policy: HybridPolicy = field(metadata={"static": True})

    @property
    def mode(self) -> Mode:
        return "ternary" if self.is_ternary else "full_precision"

    @property
    def reason(self) -> str:
        name, sparsity = self.mode.replace("_", " "), f"{float(self.sparsity):.1%}"
        if self.policy.mode != "auto":
            return f"{name}, forced by the policy: {self.length} keys, {sparsity} sparse"
        needed = self.policy.least_sparsity(self.length)
        return f"{name}: {self.length} keys are {sparsity} sparse, and ternary needs {needed:.1%}"


_BALANCED = HybridPolicy.balanced()


def hybrid_attention(
    q: ArrayLike,
    keys: TernaryArray,
    k: ArrayLike,
    v: ArrayLike,
    *,
    policy: HybridPolicy = _BALANCED,
    scale: float | None = None,
    causal: bool = False,
    float_queries: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Array, HybridDecision]:
    """`ternary_attention(q, keys, v)` or `softmax(scale * q @ k.T) @ v`, as `policy` decides.

    The decision is one for the whole batch, made on the device. Only the chosen side runs.

    Args:
      q, keys, v, causal, float_queries: As `ternary_attention` takes them, with one dtype.
      k: What `keys` was quantised from, in that dtype too.
      scale: Positive, and by default `1 / sqrt(D)`.
    """
    check = Check("hybrid_attention")
    check.instance("policy", policy, HybridPolicy)
    q = check.floats("q", q, min_rank=3)
    checked_keys(check, q, keys)
    v, k = checked_values(check, q, keys, v), check.floats("k", k, dtypes=[q.dtype])
    check.dtype("v", v.dtype, [q.dtype])
    shape = (*v.shape[:-1], keys.dim)
    check.that(k.shape in (shape, shape[-3:]), "k", f"have shape {shape} or {shape[-3:]}", k.shape)
    scale = check.number("scale", checked_scale(check, scale, q), at_least=1e-30)
    is_static = not any(map(jax.export.is_symbolic_dim, keys.shape))
    check.that(is_static, "keys", "have a static shape, which the policy reads", keys.shape)
    options: dict[str, Any] = {"scale": scale, "implementation": implementation}
    causal, length = check.flag("causal", causal), shape[-3]

    def ternary() -> Array:
        return ternary_attention(q, keys, v, causal=causal, float_queries=float_queries, **options)

    def full_precision() -> Array:
        return _ordinary(q, jnp.broadcast_to(k, shape), v, causal, options)

    if policy.mode == "auto":  # By counts, since a ratio that meets its threshold may round below.
        most = (1 - Fraction(str(policy.least_sparsity(length)))) * math.prod(keys.shape)
        is_ternary = keys.nonzeros() <= float(math.floor(most))
        out = lax.cond(is_ternary, ternary, full_precision)
    else:
        is_ternary = jnp.array(policy.mode == "ternary")
        out = ternary() if policy.mode == "ternary" else full_precision()
    return out, HybridDecision(is_ternary, keys.sparsity(), length, policy)


def _ordinary(q: Array, k: Array, v: Array, causal: bool, options: dict[str, Any]) -> Array:
    """`varlen_attention` wants a key for each query. Any other query sees all the keys."""
    queries, keys = q.shape[-3], k.shape[-3]
    if 0 in (q.size, keys):
        return jnp.zeros((*q.shape[:-1], v.shape[-1]), v.dtype)
    if not causal and queries != keys:
        return _to_all_keys(q, k, v, options)
    count = min(queries, keys)
    own_q, own_k, own_v = (_padded(x[..., :count, :, :], 8) for x in (q, k, v))
    offsets = jnp.broadcast_to(jnp.array([0, count]), (*q.shape[:-3], 2))
    out = varlen_attention(own_q, own_k, own_v, offsets, causal=causal, **options)
    rest = [_to_all_keys(q[..., count:, :, :], k, v, options)] if queries > keys else []
    return jnp.concatenate([out[..., : v.shape[-1]], *rest], -3)


def _to_all_keys(q: Array, k: Array, v: Array, options: dict[str, Any]) -> Array:
    """Attends as a decoding step on a cache of one page, with the queries as further heads."""
    (*batch, queries, heads, _), keys = q.shape, k.shape[-3]
    as_heads = _padded(q, 64).swapaxes(-2, -3).reshape(*batch, 1, 1, heads * queries, -1)
    k_page, v_page = (_padded(_padded(x, 64), 64, axis=-3)[..., None, :, :, :] for x in (k, v))
    table, lengths = jnp.zeros((*batch, 1, 1), jnp.int32), jnp.full((*batch, 1), keys, jnp.int32)
    out = paged_attention(as_heads, k_page, v_page, table, lengths, **options)
    return out.reshape(*batch, heads, queries, -1).swapaxes(-2, -3)[..., : v.shape[-1]]


def _padded(x: Array, multiple: int, axis: int = -1) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths)
