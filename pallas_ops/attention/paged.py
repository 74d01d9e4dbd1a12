"""What the kernels for a paged cache share: a call's description, and the code around a launch.

A tile has the packed query heads of one KV head, and one KV split of their keys.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_ops.attention.kv.paged import PagedLayout, Sources
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.attention.query_tiles import QueryTile, cached_sequences, query_tiles
from pallas_ops.attention.split_kv import SplitKV
from pallas_ops.attention.tree_mask import MOST_NODES, TreeMask
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic import sm90
from pallas_ops.references.paged import visible_keys


@dataclass(frozen=True)
class Problem:
    """A call. With a single cache, the values are the first `value_dim` columns of the keys.

    Attributes:
      gqa: The shape of q. If the queries are ragged, a whole bucket counts as a sequence there.
    """

    sources: Sources
    sequences: QueryTile
    is_ragged: bool
    gqa: PackGQA
    layout: PagedLayout
    value_dim: int
    mask: Mask
    variant: Variant
    return_lse: bool
    out_dtype: DTypeLike

    @property
    def is_latent(self) -> bool:
        return len(self.sources.caches) == 1

    @property
    def most_keys(self) -> int:
        """The most keys that the queries of one sequence can see between them."""
        left, right, capacity = self.mask.left, self.mask.right, self.layout.capacity
        if left is None or right is None:
            return capacity
        return min(capacity, left + self.gqa.queries + right)

    def split(self, tile_m: int, tile_n: int, shares: int, waves: int = 1) -> SplitKV:
        """The splits for tiles of these sizes, when `shares` equal blocks would fill the GPU."""
        rows, each = min(tile_m, self.gqa.rows), max(shares // self.gqa.kv_heads, 1)
        return SplitKV(self.gqa, rows, tile_n, self.most_keys, each, waves)

    def schedule(self, split: SplitKV) -> tuple[Array, int]:
        """The list of tiles, and how many of its first may be KV splits."""
        rows = self.gqa.sequences * self.gqa.rows
        tiles = query_tiles(self.sequences, rows, split.tile_m, are_equal=not self.is_ragged)
        return split.schedule(tiles, self.mask), split.slots(len(tiles))

    def result_types(self, width: int) -> list[jax.ShapeDtypeStruct]:
        rows = self.gqa.total_rows
        out = jax.ShapeDtypeStruct((rows, width), self.out_dtype)
        return [out, jax.ShapeDtypeStruct((rows,), jnp.float32)][: 1 + self.return_lse]


type Attend = Callable[[Problem], list[Array]]
"""A kernel. It may return more columns than the values have."""


def refuses_arrays(
    q: Array, caches: Sequence[Array], page_table: Array, tree_mask: Any = None
) -> str | None:
    if tree_mask is not None and tree_mask.shape[-1] > MOST_NODES:
        return f"the kernel takes trees of up to {MOST_NODES} nodes"
    if any(x.dtype != q.dtype and x.dtype.itemsize > 1 for x in caches):
        return "the kernel takes caches in the dtype of q, or in FP8"
    if any(x.shape[-1] * x.dtype.itemsize % 4 for x in caches):
        return "the kernel takes heads of a multiple of 4 bytes"
    return "there are no sequences" if page_table.size == 0 else sm90.refuses_f32(q)


def paged_attention(
    attend: Attend,
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    lengths: Array,
    cu_seqlens: Array | None,
    sinks: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
    tree_mask: Array | None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    return_lse: bool,
) -> list[Array]:
    variant = Variant(scale, softcap, sinks, k_scale, v_scale).as_input()
    options = v_cache.shape[-1], Mask(window, 0), variant, return_lse, q.dtype
    problem = _problem(q, [k_cache, v_cache], page_table, lengths, cu_seqlens, *options)
    return _run(attend, problem if tree_mask is None else _with_tree(problem, tree_mask), q)


def mla_attention(
    attend: Attend, q: Array, cache: Array, *tables: Any, scale: float, rank: int, return_lse: bool
) -> list[Array]:
    options = rank, Mask(None, 0), Variant(scale), return_lse, q.dtype
    return _run(attend, _problem(q, [cache[..., None, :]], *tables, *options), q)


def _problem(
    q: Array,
    caches: Sequence[Array],
    page_table: Array,
    lengths: Array,
    cu_seqlens: Array | None,
    *options: Any,
) -> Problem:
    gqa, layout = PackGQA.of(q, caches[0].shape[-2]), PagedLayout.of(caches, page_table)
    sources = Sources(
        q.reshape(gqa.total_rows, -1),
        [x.reshape(-1, math.prod(x.shape[-2:])) for x in caches],
        page_table.reshape(lengths.size, -1),
    )
    offsets = None if cu_seqlens is None else cu_seqlens.reshape(gqa.sequences, -1)
    lengths = lengths.ravel().clip(0, layout.capacity)
    sequences = cached_sequences(lengths, offsets, gqa.queries, gqa.group)
    return Problem(sources, sequences, offsets is not None, gqa, layout, *options)


def _with_tree(problem: Problem, tree_mask: Array) -> Problem:
    gqa, window, sequences = problem.gqa, problem.mask.left, problem.sequences
    first, end = (x.ravel() // gqa.group for x in (sequences.row, sequences.row_stop))
    length, token = sequences.key_stop.ravel(), jnp.arange(gqa.sequences * gqa.queries)
    own = (
        jnp.searchsorted(end, token, "right", method="compare_all")
        if problem.is_ragged
        else token // gqa.queries
    )
    reach = problem.layout.capacity + gqa.queries if window is None else window
    visible = visible_keys(
        length[own], (end - first)[own], token - first[own], token, reach, tree_mask
    )
    start = (length - (end - first) - reach).clip(0).reshape(sequences.row.shape)
    return replace(
        problem, mask=TreeMask.of(visible, window), sequences=sequences._replace(key_start=start)
    )


def _run(attend: Attend, problem: Problem, q: Array) -> list[Array]:
    out, *lse = attend(problem)
    results = [out[:, : problem.value_dim], *lse]
    return [x.reshape(*q.shape[:-1], *x.shape[1:]) for x in results]
