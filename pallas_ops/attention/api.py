"""Attention for packed sequences, and for a paged KV cache."""

import math
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.attention import decode_sm80, fwd_sm90, fwd_triton, paged_sm90
from pallas_ops.references import attention as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.checks import FLOATS, FP8
from pallas_ops.runtime.gpu import HOPPER_ONLY


def kv_head_axis(k: Any) -> str:
    """The label of the KV heads, which are sharded with the query heads unless there is one."""
    return "H" if k.shape[-2] > 1 else "h"


def _varlen_axes(q: Any, k: Any, *others: Any, return_lse: bool, **options: Any) -> str:
    heads = kv_head_axis(k)
    return f"...nHd, ...n{heads}d, ...n{heads}e, ...s, pr -> ...nHe" + ", ...nH" * return_lse


_VARLEN = Op(
    references.varlen_attention,
    (
        Kernel("pallas", fwd_sm90.varlen_attention, fwd_sm90.refuses, architectures=HOPPER_ONLY),
        Kernel(
            "triton",
            fwd_triton.varlen_attention,
            fwd_triton.refuses,
            load=lambda: None,
            missing=fwd_triton.missing,
        ),
    ),
    axes=_varlen_axes,
)


def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens: ArrayLike,
    *,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    rope_cache: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` within each of several packed sequences.

    Rows outside every sequence are padding. They may hold anything, and come back as zeros.

    Args:
      q: `[..., T, Hq, D]`.
      k: `[..., T, Hk, D]` in the same dtype. Query head `h` uses key head `h // (Hq / Hk)`.
      v: `[..., T, Hk, Dv]` in the same dtype.
      cu_seqlens: `[..., S + 1]`: sequence `i` is the rows from entry `i` up to entry `i + 1`. An
        entry below an earlier one counts as that one, so 0 or -1 pads it. One past T counts as T.
      causal: Whether a query sees no later key.
      window: How many keys a query sees before and after its own, as one number or a pair. None or
        a negative number is no limit.
      scale: By default `1 / sqrt(D)`.
      rope_cache: A table from `rope_cache`, to rotate q and k as `apply_rope` does, by their
        positions in their sequence. A position past its end gives NaN.
      return_lse: Also return the f32 log of each softmax's sum, `[..., T, Hq]`: -inf for padding.
    """
    check = Check("varlen_attention")
    q = check.floats("q", q, min_rank=3)
    k, v = (check.floats(name, x, min_rank=3, dtypes=[q.dtype]) for name, x in (("k", k), ("v", v)))
    needs = f"have the leading axes and the tokens of q, {q.shape[:-2]}"
    check.that(k.shape[:-2] == q.shape[:-2], "k", needs, f"shape {k.shape}")
    _check_heads(check, q, k, v, "k", "v")
    cu_seqlens = check.offsets("cu_seqlens", cu_seqlens, q.shape[:-3])
    if rope_cache is not None:
        rope_cache = check.floats("rope_cache", rope_cache)
        *rows, rotary = rope_cache.shape
        fits = len(rows) == 1 and rope_cache.size > 0 and rotary % 2 == 0 and rotary <= q.shape[-1]
        needs = f"be [positions, an even width of at most {q.shape[-1]}]"
        check.that(fits, "rope_cache", needs, f"shape {rope_cache.shape}")

    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    check.that(len(sides) == 2, "window", "be a number or a pair (left, right)", window)
    left, right = (_limit(check, side, q.shape[-3]) for side in sides)
    return dispatch(
        _VARLEN,
        q,
        k,
        v,
        cu_seqlens,
        rope_cache,
        window=(left, 0 if check.flag("causal", causal) else right),
        scale=_scale(check, scale, q),
        out_dtype=q.dtype if out_dtype is None else check.dtype("out_dtype", out_dtype),
        return_lse=check.flag("return_lse", return_lse),
        implementation=implementation,
    )


def _paged_axes(q: Any, k_cache: Any, *others: Any, **options: Any) -> str:
    heads = kv_head_axis(k_cache)
    return f"...BnHd, ...ps{heads}d, ...ps{heads}e, ...Bm, ...B -> ...BnHe"


_PAGED = Op(
    references.paged_attention,
    (
        Kernel(
            "pallas",
            decode_sm80.paged_attention,
            decode_sm80.refuses,
            architectures=HOPPER_ONLY,
            name="sm80_decode",
        ),
        Kernel("pallas", paged_sm90.paged_attention, paged_sm90.refuses, architectures=HOPPER_ONLY),
    ),
    axes=_paged_axes,
)


def paged_attention(
    q: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    scale: float | None = None,
    window: int | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Causal `softmax(scale * q @ k.T) @ v` for the last N tokens of each sequence in a cache.

    A query with no keys, as in a sequence shorter than N, gives zeros. What lies past a sequence's
    length, in the table or in its last page, may be anything.

    Args:
      q: `[..., B, N, Hq, D]`. The keys and values of these tokens are already in the caches.
      k_cache: `[..., pages, page_size, Hk, D]`, as `apply_rope_and_cache` writes it. It may be FP8.
      v_cache: `[..., pages, page_size, Hk, Dv]`.
      page_table: `[..., B, M]`: the pages of each sequence, in order. One out of range is clamped.
      lengths: `[..., B]`, counting the N tokens. It is clamped to what the table holds.
      scale: By default `1 / sqrt(D)`.
      window: How many keys a query sees before its own. None or a negative number is no limit.
    """
    check = Check("paged_attention")
    q = check.floats("q", q, min_rank=4)
    k_cache, v_cache = (
        check.floats(name, x, min_rank=4, dtypes=FLOATS + FP8)
        for name, x in (("k_cache", k_cache), ("v_cache", v_cache))
    )
    needs = f"be [pages, page_size, heads, dim] after the leading axes of q, {q.shape[:-4]}"
    fits = k_cache.shape[:-4] == q.shape[:-4] and 0 not in k_cache.shape[-4:]
    check.that(fits, "k_cache", needs, f"shape {k_cache.shape}")
    _check_heads(check, q, k_cache, v_cache, "k_cache", "v_cache")
    page_table = check.integers("page_table", page_table)
    fits = (
        page_table.ndim > 1 and page_table.shape[:-1] == q.shape[:-3] and page_table.shape[-1] > 0
    )
    needs = f"have a row of pages for each of the {q.shape[:-3]} sequences of q"
    check.that(fits, "page_table", needs, f"shape {page_table.shape}")
    return dispatch(
        _PAGED,
        q,
        k_cache,
        v_cache,
        page_table,
        check.integers("lengths", lengths, shape=q.shape[:-3]),
        scale=_scale(check, scale, q),
        window=_limit(check, window, page_table.shape[-1] * k_cache.shape[-3]),
        implementation=implementation,
    )


def _check_heads(check: Check, q: Array, k: Array, v: Array, k_name: str, v_name: str) -> None:
    (heads, dim), got = q.shape[-2:], f"shape {k.shape}"
    check.that(k.shape[-1] == dim > 0, k_name, f"have the head size of q, {dim}", got)
    divides = k.shape[-2] > 0 and heads % k.shape[-2] == 0
    check.that(divides, k_name, f"have a number of heads that divides q's, {heads}", got)
    needs = f"have the shape of {k_name} but for its head size, {k.shape[:-1]}"
    check.that(v.shape[:-1] == k.shape[:-1] and v.shape[-1] > 0, v_name, needs, f"shape {v.shape}")


def _limit(check: Check, side: Any, tokens: Any) -> int | None:
    """One side of a window, or None where it excludes nothing."""
    keys = -1 if side is None else check.integer("window", side)
    return None if keys < 0 or (isinstance(tokens, int) and keys >= tokens) else keys


def _scale(check: Check, scale: Any, q: Array) -> float:
    if scale is None:
        return 1 / math.sqrt(q.shape[-1])
    return check.number("scale", scale, at_least=1e-30)
