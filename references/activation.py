"""Gated activations, and an activation after a bias."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .quant import quantize_fp8


def _gelu(x: Array) -> Array:
    """GELU is computed with `erf`, which XLA runs twice as fast as the `erfc` in `jax.nn.gelu`."""
    return x / 2 * (1 + lax.erf(x * math.sqrt(0.5)))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "gelu": _gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


GATES: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": _gelu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gpt_oss": lambda gate: gate * jax.nn.sigmoid(1.702 * gate),
}
_GPT_OSS_LIMIT = 7.0


def gated_unit(
    gate: Array,
    up: Array,
    activation: str,
    limit: float | None,
    *,
    gates: Mapping[str, Callable[[Array], Array]] = GATES,
) -> Array:
    """`activation(gate) * up` in f32. `limit` clamps `gate` from above, and `up` on both sides."""
    gate, up, is_gpt_oss = gate.astype(jnp.float32), up.astype(jnp.float32), activation == "gpt_oss"
    limit = _GPT_OSS_LIMIT if limit is None and is_gpt_oss else limit
    if limit is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return gates[activation](gate) * (up + 1 if is_gpt_oss else up)


def _gated(activation: Callable[[Array], Array], x: Array, up: Array | None) -> Array:
    gate, up = jnp.split(x, 2, axis=-1) if up is None else (x, up)
    return activation(gate.astype(jnp.float32)) * up.astype(jnp.float32)


def silu_and_mul(x: Array, up: Array | None = None) -> Array:
    return _gated(jax.nn.silu, x, up).astype(x.dtype)


def gelu_and_mul(
    x: Array,
    up: Array | None = None,
    *,
    approximate: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Array:
    y = _gated(partial(jax.nn.gelu, approximate=True) if approximate else _gelu, x, up)
    return y.astype(x.dtype if out_dtype is None else out_dtype)


def bias_act(x: Array, bias: Array | None = None, *, activation: str = "identity") -> Array:
    wide = x.astype(jnp.float32)
    if bias is not None:
        wide += jnp.broadcast_to(bias.astype(jnp.float32), x.shape)
    return ACTIVATIONS[activation](wide).astype(x.dtype)


def silu_and_mul_fp8(x: Array, *, transpose_scales: bool = False) -> tuple[Array, Array]:
    return quantize_fp8(_gated(jax.nn.silu, x, None), transpose_scales=transpose_scales)
