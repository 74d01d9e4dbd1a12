"""RMSNorm and LayerNorm over the last axis."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def _per_column(vector: Array, x: Array) -> Array:
    return jnp.broadcast_to(vector.astype(jnp.float32), x.shape)


def rms_norm(x: Array, weight: Array, *, eps: float = 1e-6, weight_offset: float = 0.0) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (normed * (_per_column(weight, x) + weight_offset)).astype(x.dtype)


def gated_rms_norm(
    x: Array, gate: Array, weight: Array, *, eps: float = 1e-6, activation: str = "silu"
) -> Array:
    opening = jax.nn.silu if activation == "silu" else jax.nn.sigmoid
    y = rms_norm(x.astype(jnp.float32), weight, eps=eps) * opening(gate.astype(jnp.float32))
    return y.astype(x.dtype)


def add_rms_norm(
    x: Array, residual: Array, weight: Array, *, eps: float = 1e-6, weight_offset: float = 0.0
) -> tuple[Array, Array]:
    total = x.astype(jnp.float32) + residual.astype(jnp.float32)
    y = rms_norm(total, weight, eps=eps, weight_offset=weight_offset)
    return y.astype(x.dtype), total.astype(sum_dtype(x, residual))


def dual_rms_norm(
    x1: Array, weight1: Array, x2: Array, weight2: Array, *, eps: float = 1e-6
) -> tuple[Array, Array]:
    return rms_norm(x1, weight1, eps=eps), rms_norm(x2, weight2, eps=eps)


def layer_norm(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: DTypeLike | None = None,
) -> Array:
    wide = x.astype(jnp.float32)
    centred = wide - jnp.mean(wide, axis=-1, keepdims=True)
    y = rms_norm(centred, weight, eps=eps)
    if bias is not None:
        y += _per_column(bias, x)
    return y.astype(x.dtype if out_dtype is None else out_dtype)


def add_layer_norm(
    x: Array, residual: Array, weight: Array, bias: Array | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array]:
    total = x.astype(jnp.float32) + residual.astype(jnp.float32)
    y = layer_norm(total, weight, bias, eps=eps, out_dtype=x.dtype)
    return y, total.astype(sum_dtype(x, residual))


def sum_dtype(x: Array, residual: Array) -> DTypeLike:
    """The dtype of a norm's sum is f32, unless its terms have the same one."""
    return x.dtype if x.dtype == residual.dtype else jnp.float32
