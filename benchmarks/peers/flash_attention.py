"""Packed and paged attention in FlashAttention-3."""

from typing import Any

import flash_attn_interface as fa3
import jax
import numpy as np

from benchmarks.peers.pytorch import finished, tensors
from benchmarks.runner import Calls


def varlen(
    cu_seqlens: jax.Array, window: int | None = None, causal: bool = False, **arrays: Any
) -> Calls:
    """Sequences of one length can also take its batched call."""
    *qkv, offsets = tensors([*(arrays[name] for name in "qkv"), cu_seqlens])
    lengths = np.diff(cu_seqlens)
    longest = int(lengths.max())
    mask = {"causal": causal, "window_size": (-1, -1) if window is None else (window, window)}
    packed = finished(fa3.flash_attn_varlen_func, *qkv, offsets, offsets, longest, longest, **mask)
    if lengths.min() < longest:
        return {"FA3": packed}
    batches = (x.unflatten(0, (len(lengths), longest)) for x in qkv)
    return {"FA3, packed": packed, "FA3, batched": finished(fa3.flash_attn_func, *batches, **mask)}


def paged(cu_seqlens: jax.Array | None = None, **arrays: Any) -> Calls:
    """Its schedule serves all the layers of a step, so making it is not timed."""
    names = "q", "k_cache", "v_cache", "page_table", "lengths"
    q, k, v, table, lengths, offsets = tensors([*(arrays[name] for name in names), cu_seqlens])
    (heads, dim), (_, page_size, kv_heads, _) = q.shape[-2:], k.shape
    queries = q.shape[1] if cu_seqlens is None else int(np.diff(cu_seqlens).max())
    sizes = len(lengths), queries, table.shape[1] * page_size, heads, kv_heads, dim
    longest = {} if cu_seqlens is None else {"max_seqlen_q": queries}

    def with_splits(splits: int) -> Any:
        options = {"causal": True, "num_splits": splits, "cu_seqlens_q": offsets}
        plan = fa3.get_scheduler_metadata(*sizes, lengths, page_size=page_size, **options)
        cache = {"cache_seqlens": lengths, "page_table": table, "scheduler_metadata": plan}
        return finished(fa3.flash_attn_with_kvcache, q, k, v, **cache, **options, **longest)

    return {"FA3, its own splits": with_splits(0), "FA3, 32 splits": with_splits(32)}
