"""The backward passes of `varlen_attention` and `dot_product_attention`.

Both keep only their output and its log-sum-exp, and call one op for the cotangents of q, k and v.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops.attention import bwd, packed
from pallas_ops.references.attention import rotated, sequence_of_rows
from pallas_ops.references.attention_backward import attention_backward, delta_of
from pallas_ops.references.batching import over_leading_axes
from pallas_ops.runtime import Op, dispatch
from pallas_ops.runtime.choice import nearest
from pallas_ops.runtime.op import Backward, backward_kernels


def _axes(q: Any, k: Any, *others: Any, **options: Any) -> str:
    """A lone KV head's cotangents would be sums over the shards of q, so q is then whole too."""
    arguments = "...nHd, ...mHd, ...mHe, ...nHe, ...nHe, ...nH, ...nH, ...s, ...s"
    signature = f"{arguments} -> ...nHd, ...mHd, ...mHe"
    return signature if k.shape[-2] > 1 else signature.replace("nH", "ng").replace("H", "h")


_BACKWARD = Op(
    attention_backward, backward_kernels(bwd.attention_backward, packed.refuses_halves), _axes
)


def _varlen(
    arrays: Sequence[Any],
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    *,
    out_dtype: Any,
    **options: Any,
) -> tuple[Array | None, ...]:
    q, k, v, cu_seqlens, rope_cache, cu_seqlens_k, sinks = arrays
    offsets = cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    (q, k), unrotate = jax.vjp(partial(_rotated, cu_seqlens), q, k, rope_cache)
    dq, dk, dv = _gradients((q, k, v), offsets, saved, cotangents, aligns_ends=True, **options)
    (dq, dk, d_table), d_sinks = unrotate((dq, dk)), None
    if sinks is not None:
        delta = delta_of(
            cotangents[0], saved[0], saved[1], cotangents[1] if options["return_lse"] else None
        )
        lse, logits = saved[1], jnp.broadcast_to(sinks.astype(jnp.float32), delta.shape)
        probs = jnp.exp(jnp.where(lse == -jnp.inf, -jnp.inf, logits - lse))
        d_sinks = -(probs * delta).sum(range(delta.ndim - 1))
    return dq, dk, dv, None, d_table, None, d_sinks


def _dot_product(
    arrays: Sequence[Any], saved: Sequence[Array], cotangents: Sequence[Array], **options: Any
) -> tuple[Array | None, ...]:
    offsets = [jnp.stack([jnp.zeros_like(lengths), lengths], -1) for lengths in arrays[3:5]]
    options |= {"aligns_ends": False, "softcap": None}
    return *_gradients(arrays[:3], offsets, saved, cotangents, **options), *[None] * 5


def _gradients(
    qkv: Sequence[Array],
    offsets: Sequence[Array],
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    *,
    return_lse: bool,
    implementation: str | None,
    **options: Any,
) -> tuple[Array, ...]:
    d_out, d_lse = cotangents[0].astype(qkv[0].dtype), cotangents[1] if return_lse else None
    chosen = nearest(_BACKWARD, implementation)
    return dispatch(
        _BACKWARD, *qkv, d_out, *saved, d_lse, *offsets, **options, implementation=chosen
    )


def _rotated(cu_seqlens: Array, q: Array, k: Array, table: Array | None) -> tuple[Array, Array]:
    def rotate(cu_seqlens: Array, q: Array, k: Array) -> tuple[Array, Array]:
        sequence, position = sequence_of_rows(cu_seqlens, len(q))
        q, k = (jnp.where(sequence[:, None, None] >= 0, x, 0) for x in (q, k))
        assert table is not None
        return rotated(q, k, position, table)

    if table is None:
        return q, k
    return over_leading_axes(rotate, q.ndim - 3)(cu_seqlens, q, k)


def _has_nothing_per_pair(*arrays: Any, **options: Any) -> bool:
    return all(x is None for x in arrays[5:])


VARLEN = Backward(_varlen, saves={"return_lse": True})
DOT_PRODUCT = Backward(_dot_product, _has_nothing_per_pair, saves={"return_lse": True})
