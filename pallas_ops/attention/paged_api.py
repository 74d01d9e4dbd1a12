"""Attention to a paged cache: of keys and values, or of MLA's latents."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_ops.attention import arguments, decode_sm80, fwd_sm80, fwd_sm90, paged, persistent
from pallas_ops.references import paged as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.checks import FLOATS, FP8
from pallas_ops.runtime.gpu import HOPPER_ONLY
from pallas_ops.runtime.op import Objection


def _axes(caches: str, cu_seqlens: Any, more: str, return_lse: bool) -> str:
    """Ragged sequences share their rows, and so cannot be sharded."""
    rows, sequences = ("Bn", "B") if cu_seqlens is None else ("n", "b")
    arrays = f"...{rows}Hd, {caches}, ...{sequences}m, ...{sequences}, ...c" + more.format(
        rows=rows
    )
    return f"{arrays} -> ...{rows}He" + f", ...{rows}H" * return_lse


def _paged_axes(q: Any, k_cache: Any, *others: Any, return_lse: bool, **options: Any) -> str:
    heads = arguments.kv_head_axis(k_cache)
    return _axes(f"...ps{heads}d!, ...ps{heads}e!", others[3], ", H, , , ...{rows}x", return_lse)


def _persistent_kernels(op: Callable[..., Any], refuses: Objection) -> tuple[Kernel, ...]:
    return (
        Kernel("pallas", partial(op, fwd_sm90.attend_paged), refuses, architectures=HOPPER_ONLY),
        Kernel("pallas", partial(op, fwd_sm80.attend_paged), refuses),
    )


_PAGED = Op(
    references.paged_attention,
    (
        Kernel(
            "pallas",
            partial(paged.paged_attention, decode_sm80.attend),
            decode_sm80.refuses,
            name="sm80_decode",
        ),
        *_persistent_kernels(paged.paged_attention, persistent.refuses_paged),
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
    cu_seqlens: ArrayLike | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    tree_mask: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Causal `softmax(scale * q @ k.T) @ v` for the last tokens of each sequence in a cache.

    A query with no keys, as in a sequence shorter than its queries, gives zeros. What lies past a
    sequence's length or before its window, in the table or in a page, may be anything.

    Args:
      q: `[..., B, N, Hq, D]`, or `[..., T, Hq, D]` with `cu_seqlens`. The keys and values of these
        tokens are already in the caches.
      k_cache: `[..., pages, page_size, Hk, D]`, as `apply_rope_and_cache` writes it. It may be FP8.
      v_cache: `[..., pages, page_size, Hk, Dv]`.
      page_table: `[..., B, M]`: the pages of each sequence, in order. One out of range is clamped.
      lengths: `[..., B]`, counting the queries' tokens. It is clamped to what the table holds.
      cu_seqlens: `[..., B + 1]`, as for `varlen_attention`: which rows of q each sequence has.
        Prompts, chunks of prompts and decoding steps may be mixed. Other rows give zeros.
      scale: By default `1 / sqrt(D)`.
      window: How many keys a query sees before its own. None or a negative number is no limit.
      softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`. 0 is no cap.
      sinks: `[Hq]`: the logit of one more key, which has no value and is neither scaled nor capped.
      k_scale: A run-time scalar that multiplies the stored keys. `v_scale` is the values'.
      tree_mask: Booleans, `[..., B, N, nodes]` or `[..., T, nodes]`, which replace the causal rule
        among a sequence's new tokens: query `i` sees new token `m` if row `i` says so, as is true
        of itself and its ancestors. For a window, a node's position follows from its depth. A
        ragged sequence with more than `nodes` queries stays causal. The kernels take up to 64.
      layer: A run-time scalar. The caches then have an axis of layers before their pages, and this
        one is read where it lies. One out of range is clamped.
      return_lse: Also return the f32 log of each softmax's sum, sink included: -inf for no keys.
    """
    check = Check("paged_attention")
    q, page_table, lengths, cu_seqlens = _sequences(check, q, page_table, lengths, cu_seqlens)
    axes = ["layers"] * (layer is not None) + ["pages", "page_size", "heads", "dim"]
    k_cache = _cache(check, "k_cache", k_cache, page_table, axes)
    v_cache = check.floats("v_cache", v_cache, min_rank=4, dtypes=FLOATS + FP8)
    arguments.heads(check, q, k_cache, v_cache, "k_cache", "v_cache")
    return dispatch(
        _PAGED,
        q,
        *_in_layer(check, layer, [k_cache, v_cache], page_table),
        lengths,
        cu_seqlens,
        arguments.sinks(check, sinks, q),
        check.scalar("k_scale", k_scale),
        check.scalar("v_scale", v_scale),
        _tree_mask(check, tree_mask, q, cu_seqlens is not None),
        scale=arguments.scale(check, scale, q),
        window=arguments.limit(check, window, page_table.shape[-1] * k_cache.shape[-3]),
        softcap=arguments.softcap(check, softcap),
        return_lse=check.flag("return_lse", return_lse),
        implementation=implementation,
    )


_MLA = Op(
    references.mla_attention,
    _persistent_kernels(paged.mla_attention, persistent.refuses_latent),
    axes=lambda *arrays, return_lse, **_: _axes("...psd!", arrays[4], "", return_lse),
)


def mla_attention(
    q: ArrayLike,
    cache: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    scale: float,
    rank: int = 512,
    cu_seqlens: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """Causal `softmax(scale * q @ cache.T) @ cache[:, :rank]`: multi-head latent attention.

    This is the absorbed form, in which every head attends to the same cached row. The arguments
    that are not listed here are as for `paged_attention`.

    Args:
      q: `[..., B, N, H, rank + rope]`, or `[..., T, H, rank + rope]` with `cu_seqlens`: each head
        times its keys' up-projection, followed by its rotated channels.
      cache: `[..., pages, page_size, rank + rope]`, as `write_cache` writes it. It may be FP8.
      scale: The model's own, which follows from its heads before absorption and not from these.

    Returns:
      `[..., H, rank]` for each query, which the values' up-projection has yet to multiply.
    """
    check = Check("mla_attention")
    q, page_table, lengths, cu_seqlens = _sequences(check, q, page_table, lengths, cu_seqlens)
    axes = ["layers"] * (layer is not None) + ["pages", "page_size", "dim"]
    cache, width = _cache(check, "cache", cache, page_table, axes), q.shape[-1]
    needs = f"have rows as wide as the heads of q, {width}"
    check.that(cache.shape[-1] == width, "cache", needs, f"shape {cache.shape}")
    rank = check.size("rank", rank)
    check.that(rank <= width, "rank", f"be at most the width of the cache, {width}", rank)
    return dispatch(
        _MLA,
        q,
        *_in_layer(check, layer, [cache], page_table),
        lengths,
        cu_seqlens,
        scale=check.number("scale", scale, at_least=1e-30),
        rank=rank,
        return_lse=check.flag("return_lse", return_lse),
        implementation=implementation,
    )


def _sequences(
    check: Check, q: Any, page_table: Any, lengths: Any, cu_seqlens: Any
) -> tuple[Array, Array, Array, Array | None]:
    q = check.floats("q", q, min_rank=4 if cu_seqlens is None else 3)
    sequences = q.shape[:-3]
    if cu_seqlens is not None:
        cu_seqlens = check.offsets("cu_seqlens", cu_seqlens, sequences)
        sequences = (*sequences, cu_seqlens.shape[-1] - 1)
    page_table = check.integers("page_table", page_table)
    fits = page_table.ndim > 1 and page_table.shape[:-1] == sequences and page_table.shape[-1] > 0
    needs = f"have a row of pages for each of the {sequences} sequences of q"
    check.that(fits, "page_table", needs, f"shape {page_table.shape}")
    return q, page_table, check.integers("lengths", lengths, shape=sequences), cu_seqlens


def _tree_mask(check: Check, value: Any, q: Array, is_ragged: bool) -> Array | None:
    if value is None:
        return None
    mask, fewest = jnp.asarray(value), 1 if is_ragged else max(q.shape[-3], 1)
    if mask.dtype != bool:
        raise TypeError(f"{check.op}: tree_mask must hold booleans, got {mask.dtype}")
    needs = f"have a row of at least {fewest} nodes for each of the {q.shape[:-2]} queries"
    fits = mask.shape[:-1] == q.shape[:-2] and mask.shape[-1] >= fewest
    check.that(fits, "tree_mask", needs, f"shape {mask.shape}")
    return mask


def _cache(check: Check, name: str, value: Any, page_table: Array, axes: Sequence[str]) -> Array:
    cache, batch = check.floats(name, value, dtypes=FLOATS + FP8), page_table.shape[:-2]
    own = cache.shape[len(batch) :]
    fits = cache.shape[: len(batch)] == batch and len(own) == len(axes) and 0 not in own
    needs = f"be [{', '.join(axes)}] after the leading axes of q, {batch}"
    check.that(fits, name, needs, f"shape {cache.shape}")
    return cache


def _in_layer(check: Check, layer: Any, caches: Sequence[Array], page_table: Array) -> list[Array]:
    """The caches with all their layers as one pool, and a table of the pages of one layer there."""
    if layer is None:
        return [*caches, page_table]
    axis = page_table.ndim - 2
    layers, pages = caches[0].shape[axis : axis + 2]
    first = check.integers("layer", layer, shape=()).clip(0, layers - 1) * pages
    pools = [lax.collapse(cache, axis, axis + 2) for cache in caches]
    return [*pools, first + page_table.clip(0, pages - 1)]
