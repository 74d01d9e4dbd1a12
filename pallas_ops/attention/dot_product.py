"""A replacement for `jax.nn.dot_product_attention` and for Flax's attention functions."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.attention import arguments, backward, packed
from pallas_ops.attention.api import packed_kernels
from pallas_ops.references import attention as references
from pallas_ops.runtime import Check, Implementation, Op, dispatch

_PER_PAIR = "bias", "mask", "dropout"


def _axes(q: Any, k: Any, v: Any, *others: Any, return_lse: bool, **options: Any) -> str:
    heads, pairs = arguments.kv_head_axis(k), others[2:]
    terms = [f"...{'H' if x is not None and x.shape[-3] > 1 else 'a'}" for x in pairs]
    own = ", ".join(term + axes for term, axes in zip(terms, ("bc", "fg", "ij"), strict=True))
    arrays = f"...nHd, ...m{heads}d, ...m{heads}e, ..., ..., {own}"
    return arrays + " -> ...nHe" + ", ...nH" * return_lse


def _refusal(refuses: Callable[..., Any], *arrays: Any, **options: Any) -> str | None:
    for name, x in zip(_PER_PAIR, arrays[5:], strict=True):
        if x is not None:
            return f"the kernels take is_causal, a window and lengths, but no {name}"
    return refuses(*arrays[:3])


_DOT_PRODUCT = Op(
    references.dot_product_attention,
    packed_kernels(packed.dot_product_attention, _refusal),
    axes=_axes,
    backward=backward.DOT_PRODUCT,
)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
    implementation: Implementation | Literal["cudnn"] | None = None,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value`, with the arguments of `jax.nn`'s and Flax's.

    Causal masks, windows, lengths and cross-attention run on a kernel. A `bias`, a `mask` or
    dropout runs on the reference, with a `FallbackWarning` on a GPU.

    Args:
      query: `[..., T, Hq, D]`.
      key: `[..., S, Hk, D]`, and `value` is `[..., S, Hk, Dv]`.
      bias: Broadcasts to `[..., Hq, T, S]`, as does `mask`, which hides a key where it is zero.
      is_causal: Whether query `i` sees no key after key `i`.
      query_seq_lengths: `[...]`. The queries after that many give zeros.
      key_value_seq_lengths: `[...]`. The keys after that many may hold anything. A query that the
        lengths and the window leave no key gives zeros, where `jax.nn` averages the padding.
      local_window_size: How many keys a query sees before and after its own.
      return_residual: Also return the log-sum-exp, `[..., T, Hq]`, in the output's dtype.
      dropout_rng: As in Flax, with `dropout_rate`, `broadcast_dropout` and `deterministic`.
      dtype: What the inputs are converted to. By default it is the type that they promote to.
      precision: Changes nothing, since products of f32 are always at full precision.
      module: Refused unless None, as are Flax's two einsums, since the weights are never stored.
      implementation: As for every op. "cudnn" is taken for None.
    """
    check = Check("dot_product_attention")
    unsupported = {
        "module": module,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, x in unsupported.items():
        check.that(x is None, name, "be None, as the weights are never stored", type(x).__name__)
    named = {"query": query, "key": key, "value": value}
    arrays = [check.floats(name, x, min_rank=3) for name, x in named.items()]
    with jax.numpy_dtype_promotion("standard"):
        dtype = check.dtype("dtype", jnp.result_type(*arrays) if dtype is None else dtype)
    q, k, v = (x.astype(dtype) for x in arrays)
    (*batch, tokens, heads, _), keys = q.shape, k.shape[-3]
    needs = f"have the leading axes of query, {q.shape[:-3]}"
    check.that(k.shape[:-3] == q.shape[:-3], "key", needs, f"shape {k.shape}")
    arguments.heads(check, q, k, v, "key", "value")

    sides = jax.tree.leaves(local_window_size)
    is_window = all(check.integer("local_window_size", side) >= 0 for side in sides)
    check.that(is_window, "local_window_size", "not be negative", local_window_size)
    if isinstance(scale, jax.core.Tracer) or (
        scale is not None and check.number("scale", scale) <= 0
    ):
        factor: Any = check.scalar("scale", scale)
        q, scale = (q.astype(jnp.float32) * factor).astype(dtype), 1.0

    def lengths(name: str, value: Any, full: int) -> Array:
        if value is None:
            return jnp.full_like(q, full, jnp.int32, shape=batch)
        return _broadcast(check, name, check.integers(name, value), batch, [])

    def per_pair(name: str, x: Array | None) -> Array | None:
        return None if x is None else _broadcast(check, name, x, batch, [heads, tokens, keys])

    dropout = None
    if check.number("dropout_rate", dropout_rate, at_least=0, at_most=1) and not deterministic:
        shape = [1] * (len(batch) + 1) if broadcast_dropout else [*batch, heads]
        rng, kept = check.key("dropout_rng", dropout_rng), 1 - dropout_rate
        is_kept = jax.random.bernoulli(rng, kept, (*shape, tokens, keys))
        dropout = jnp.where(is_kept, jnp.float32(1 / (kept or 1)), 0)
    causal = check.flag("is_causal", is_causal)
    results = dispatch(
        _DOT_PRODUCT,
        q,
        k,
        v,
        lengths("query_seq_lengths", query_seq_lengths, tokens),
        lengths("key_value_seq_lengths", key_value_seq_lengths, keys),
        per_pair("bias", None if bias is None else jnp.asarray(bias).astype(jnp.float32)),
        per_pair("mask", None if mask is None else jnp.asarray(mask).astype(bool)),
        per_pair("dropout", dropout),
        window=arguments.window(check, local_window_size, tokens + keys, causal=causal),
        scale=arguments.scale(check, scale, q),
        return_lse=check.flag("return_residual", return_residual),
        implementation=None if implementation == "cudnn" else implementation,
    )
    return (results[0], lax.stop_gradient(results[1]).astype(dtype)) if return_residual else results


def _broadcast(check: Check, name: str, x: Array, batch: list[int], last: list[int]) -> Array:
    """`x` with all the `batch` axes. Of the `last` axes it keeps those that have a length of 1."""
    full = (*batch, *last)
    shape = (1,) * (len(full) - x.ndim) + x.shape
    extra, own = shape[: len(shape) - len(full)], shape[len(shape) - len(full) :]
    fits = all(size in (1, wanted) for size, wanted in zip(own, full, strict=True))
    check.that(fits and set(extra) <= {1}, name, f"broadcast to {full}", f"shape {x.shape}")
    return jnp.broadcast_to(x.reshape(own), (*batch, *own[len(batch) :]))
