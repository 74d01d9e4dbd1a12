"""Activation functions in few enough instructions to keep up with memory.

A kernel has about 30 instructions to spend on each bf16 element before arithmetic bounds it. An
IEEE division takes a third of those and CUDA's `erf` nearly all, so neither is used. Every function
here is within 1e-6 * (1 + |y|) of the true value y.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_LOG2_E = math.log2(math.e)

# log2 of the normal tail P(Z > a) as a polynomial in a, highest power first: a minimax fit on
# [0, 8], weighted by the error that it causes in GELU. It keeps falling for all larger a.
_LOG2_NORMAL_TAIL = (
    -6.09589222e-07,
    1.11530981e-05,
    -4.63648066e-05,
    -4.82114643e-04,
    7.51230866e-03,
    -5.27940989e-02,
    -4.59119260e-01,
    -1.15111363e00,
    -1.0,
)


def _over_one_plus_exp2(x: Array | float, exponent: Array) -> Array:
    root = lax.rsqrt(1 + lax.exp2(exponent))
    return x * root * root


def sigmoid(x: Array) -> Array:
    return _over_one_plus_exp2(1.0, x * -_LOG2_E)


def silu(x: Array) -> Array:
    return _over_one_plus_exp2(x, x * -_LOG2_E)


def gelu(x: Array) -> Array:
    magnitude = jnp.abs(x)
    exponent = magnitude * _LOG2_NORMAL_TAIL[0] + _LOG2_NORMAL_TAIL[1]
    for coefficient in _LOG2_NORMAL_TAIL[2:]:
        exponent = exponent * magnitude + coefficient
    tail = lax.exp2(exponent)
    return x * jnp.where(x > 0, 1 - tail, tail)


def gelu_tanh(x: Array) -> Array:
    """Uses (1 + tanh(u)) / 2 = sigmoid(2u), since the hardware's tanh has only 11 good bits."""
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return _over_one_plus_exp2(x, x * (x * x * (0.044715 * slope) + slope))


GATES: dict[str, Callable[[Array], Array]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "gpt_oss": lambda x: _over_one_plus_exp2(x, x * (-1.702 * _LOG2_E)),
}

BY_NAME: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "gelu": gelu,
    "relu": lambda x: jnp.maximum(x, 0),
    "silu": silu,
}
