"""What the two kernels of `paged_attention` share: a call's sizes, and the code around a launch.

A block takes one KV head of one sequence, or one KV split of that, with its query heads packed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_ops.attention import split_kv
from pallas_ops.attention.kv.paged import PagedLayout
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.attention.seqlen import KeyRange
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic import sm90


@dataclass(frozen=True)
class Problem:
    gqa: PackGQA
    layout: PagedLayout
    mask: Mask
    variant: Variant

    @property
    def most_keys(self) -> int:
        """The most keys that the queries of one sequence can see between them."""
        window, capacity = self.mask.left, self.layout.capacity
        return capacity if window is None else min(capacity, window + self.gqa.queries)

    def key_range(self, length: Array) -> KeyRange:
        """The keys that any query of a sequence sees. The queries are its last tokens."""
        keys = KeyRange(jnp.int32(0), jnp.clip(length, 0, self.layout.capacity))
        return self.mask.key_range(keys, self.position(keys, 0), self.gqa.queries)

    def position(self, keys: KeyRange, query: Array | int) -> Array:
        return keys.stop - self.gqa.queries + query


def refuses_dtypes(q: Array, k_cache: Array, v_cache: Array) -> str | None:
    if any(x.dtype != q.dtype and x.dtype.itemsize > 1 for x in (k_cache, v_cache)):
        return "the kernel takes caches in the dtype of q, or in FP8"
    return sm90.refuses_f32(q)


def paged_attention(
    num_splits: Callable[[Problem], int],
    run: Callable[[Problem, Any, Any], list[Array]],
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    window: int | None,
    **options: Any,
) -> Array:
    """Calls `run(problem, inputs, result_types)` on flattened arrays, and combines its splits."""
    gqa, value_dim = PackGQA.of(q, k_cache.shape[-2]), v_cache.shape[-1]
    layout = PagedLayout.of(k_cache, v_cache, page_table)
    problem = Problem(gqa, layout, Mask(window, 0), Variant(**options))
    inputs = (
        q.reshape(gqa.total_rows, -1),
        [x.reshape(-1, gqa.kv_heads * x.shape[-1]) for x in (k_cache, v_cache)],
        page_table.reshape(gqa.sequences, -1),
        lengths.ravel(),
    )
    splits = num_splits(problem)
    types = split_kv.result_types(splits, gqa.total_rows, value_dim, q.dtype)
    out = split_kv.combine(run(problem, inputs, types), splits)
    return out.astype(q.dtype).reshape(*q.shape[:-1], value_dim)
