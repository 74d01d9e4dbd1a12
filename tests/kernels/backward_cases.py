"""The backward kernels as cases, with no forward kernel beside them."""

import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops as po
from pallas_ops.attention import backward
from pallas_ops.attention.cases import packed
from pallas_ops.check.case import Case, Random, integers, normal
from pallas_ops.gemm import api
from pallas_ops.runtime import dispatch


def attention_backward(q, k, v, cu_seqlens, rope_cache, d_out, implementation):
    """The cotangents of q, k and v, as the heads of one array."""
    options = {"scale": 0.1, "softcap": 2.0, "return_lse": True}
    saved = po.varlen_attention(q, k, v, cu_seqlens, causal=True, **options, implementation="xla")
    options |= {"window": (None, 0), "out_dtype": q.dtype, "implementation": implementation}
    arrays = q, k, v, cu_seqlens, None, None, None
    saved = lax.optimization_barrier(saved)  # Or XLA spares the reference the rounding of `out`.
    cotangents = d_out, jnp.full_like(saved[1], 0.1)
    return jnp.concatenate(backward.VARLEN.run(arrays, saved, cotangents, **options)[:3], 1)


def grouped_matmul_backward(x, dy, sizes, rows, implementation):
    return dispatch(api.WEIGHT_GRADIENT, x, dy, sizes, rows, None, implementation=implementation)


def grouped_matmul_transposed(dy, weights, sizes, rows, implementation):
    return dispatch(api.INPUT_GRADIENT, dy, weights, sizes, rows, implementation=implementation)


def _given(*values):
    return Random((len(values),), np.int32, lambda rng, size: np.array(values))


def _attention(dim):
    offsets = _given(0, 1, 5, 12, 20, 550)
    arguments = packed(560, (2, 1), dim, cu_seqlens=offsets, d_out=normal(560, 2, dim))
    return Case(attention_backward, str(dim), lambda _: arguments, rounds_weights=True)


_GROUPS = {"x": normal(50, 128), "dy": normal(450, 136), "sizes": _given(37, 0, 400)}
_GROUPS["rows"] = integers(450, high=50)

_TRANSPOSED = {"dy": normal(40, 1160), "weights": normal(2, 1160, 72), "sizes": _given(9, 27)}
_TRANSPOSED["rows"] = integers(44, high=40)

BACKWARD_CASES = {
    _attention(128): 5,
    Case(grouped_matmul_backward, "", lambda _: _GROUPS): 1,
    Case(grouped_matmul_transposed, "", lambda _: _TRANSPOSED): 1,
}
"""Each with the number of its pipelines that wrap twice."""

WIDE_HEADS = [_attention(dim) for dim in (64, 192, 256)]
