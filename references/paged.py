"""Attention to a paged cache.

Its memory is bounded and its time follows the lengths, whatever the page table could hold. A few
tiles of queries at a time go through their keys in steps, and each step's result is merged in.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .attention import attend_to, boundaries, merge_attention, no_keys, sequence_of_rows, with_sinks

_QUERIES, _TILES, _KEYS = 64, 8, 256  # In a tile, in a group of tiles, and in a step.


class Visible(NamedTuple):
    """The keys that each query sees: those from `start` up to `stop`.

    In a tree, it sees key `first_node + m` only if `nodes[..., m]`.
    """

    start: Array
    stop: Array
    first_node: Array | None = None
    nodes: Array | None = None


class _Tiles(NamedTuple):
    """Tiles of queries, each from one sequence."""

    q: Array
    sequence: Array
    visible: Visible


class _Cache(NamedTuple):
    """Both caches as `[slots, heads, dim]`. Without `v`, the values are the keys' first columns."""

    k: Array
    v: Array | None
    k_scale: Array | None
    v_scale: Array | None
    first_slots: Array  # [sequences, pages]


class _Options(NamedTuple):
    page_size: int
    value_dim: int
    window: int | None
    scale: float
    softcap: float | None


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    lengths: Array,
    cu_seqlens: Array | None = None,
    sinks: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    tree_mask: Array | None = None,
    *,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> tuple[Array, ...]:
    pages, page_size = k_cache.shape[-4:-2]
    k, v = (lax.collapse(x, 0, x.ndim - 2) for x in (k_cache, v_cache))
    cache = _Cache(k, v, k_scale, v_scale, _first_slots(page_table, pages, page_size))
    options = _Options(page_size, v.shape[-1], window, scale, softcap)
    return _attend(q, cache, lengths, cu_seqlens, sinks, tree_mask, options)[: 1 + return_lse]


def mla_attention(
    q: Array,
    cache: Array,
    page_table: Array,
    lengths: Array,
    cu_seqlens: Array | None = None,
    *,
    scale: float,
    rank: int,
    return_lse: bool = False,
) -> tuple[Array, ...]:
    pages, page_size = cache.shape[-3:-1]
    rows = lax.collapse(cache, 0, cache.ndim - 1)[:, None]
    latent = _Cache(rows, None, None, None, _first_slots(page_table, pages, page_size))
    options = _Options(page_size, rank, None, scale, None)
    return _attend(q, latent, lengths, cu_seqlens, None, None, options)[: 1 + return_lse]


def visible_keys(
    length: Array, count: Array, query: Array, token: Array, window: Any, tree_mask: Array | None
) -> Visible:
    """What `query` of a sequence's last `count` tokens sees. It is row `token` of `tree_mask`."""
    first_node = length - count
    start, stop = (first_node + query - window).clip(0), (first_node + query + 1).clip(0)
    if tree_mask is None:
        return Visible(start, stop)
    rows, most = lax.collapse(tree_mask, 0, tree_mask.ndim - 1), tree_mask.shape[-1]
    node = jnp.arange(most, dtype=jnp.int32).reshape(*[1] * query.ndim, most)
    exists, is_tree = node < count[..., None], count <= most
    nodes = rows.take(token, 0, mode="clip") & exists
    depth = nodes.sum(-1, dtype=jnp.int32) - 1
    of_nodes = rows.take((token - query)[..., None] + node, 0, mode="clip") & exists[..., None, :]
    nodes &= of_nodes.sum(-1, dtype=jnp.int32) - 1 >= (depth - window)[..., None]
    tree_start = (first_node + jnp.minimum(depth.clip(0) - window, 0)).clip(0)
    start, stop = jnp.where(is_tree, tree_start, start), jnp.where(is_tree, length, stop)
    return Visible(start, stop, jnp.where(is_tree, first_node, stop), nodes)


def _first_slots(page_table: Array, pages: int, page_size: int) -> Array:
    """Where each page starts, when the pools of all the leading axes are taken as one."""
    batch = page_table.shape[:-2]
    pool = jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1, 1)
    slots = (pool * pages + page_table.clip(0, pages - 1)) * page_size
    return lax.collapse(slots, 0, slots.ndim - 1)


def _attend(
    q: Array,
    cache: _Cache,
    lengths: Array,
    cu_seqlens: Array | None,
    sinks: Array | None,
    tree_mask: Array | None,
    options: _Options,
) -> tuple[Array, Array]:
    if q.size == 0 or lengths.size == 0:
        out, lse = no_keys(q, options.value_dim)
        return out.astype(q.dtype), lse
    flat, most = lax.collapse(q, 0, q.ndim - 2), q.shape[-3]
    if cu_seqlens is None:
        first = jnp.arange(lengths.size, dtype=jnp.int32) * most
        count, is_real = jnp.full_like(first, most), jnp.ones(flat.shape[0], bool)
    else:
        first, count, is_real = _ragged(lax.collapse(cu_seqlens, 0, cu_seqlens.ndim - 1), most)

    size = jax.core.min_dim(_QUERIES, most)
    enough = lengths.size * ((most - 1) // size + 1)
    enough = enough if cu_seqlens is None else flat.shape[0] // size + lengths.size
    sequence, query = _cut_into_tiles(count, size, enough)
    own_count, capacity = count[sequence, None], cache.first_slots.shape[1] * options.page_size
    length = lengths.ravel().clip(0, capacity)[sequence, None]
    token = jnp.where(query < own_count, first[sequence, None] + query, flat.shape[0])
    window = capacity + most if options.window is None else options.window
    visible = visible_keys(length, own_count, query, token, window, tree_mask)
    visible = visible._replace(stop=jnp.where(query < own_count, visible.stop, 0))
    tiles = _Tiles(flat.at[token].get(mode="fill", fill_value=0), sequence, visible)

    def by_token(empty: Array, tiled: Array) -> Array:
        return empty.at[token].set(tiled, mode="drop")

    out, lse = map(by_token, no_keys(flat, options.value_dim), _in_groups(options, tiles, cache))
    out, lse = with_sinks(out, lse, sinks, is_real)
    return out.astype(q.dtype).reshape(*q.shape[:-1], out.shape[-1]), lse.reshape(q.shape[:-1])


def _ragged(cu_seqlens: Array, tokens: int) -> tuple[Array, Array, Array]:
    """Each sequence's first token and number of tokens, and whether each token is in a sequence."""
    edges = boundaries(cu_seqlens, tokens)[:, 1:-1]
    edges += tokens * jnp.arange(edges.shape[0], dtype=jnp.int32)[:, None]
    sequence, _ = jax.vmap(sequence_of_rows, (0, None))(cu_seqlens, tokens)
    return edges[:, :-1].ravel(), jnp.diff(edges).ravel(), sequence.ravel() >= 0


def _cut_into_tiles(counts: Array, size: int, tiles: int) -> tuple[Array, Array]:
    """Each tile's sequence, and which of that sequence's queries it has. Spare tiles have none."""
    needed, tile = -(-counts // size), jnp.arange(tiles, dtype=jnp.int32)
    ends = needed.cumsum(dtype=jnp.int32)
    sequence = jnp.searchsorted(ends, tile, side="right").clip(0, counts.shape[0] - 1)
    first = (tile - (ends - needed)[sequence]) * size
    return sequence, first[:, None] + jnp.arange(size, dtype=jnp.int32)[None]


def _in_groups(options: _Options, tiles: _Tiles, cache: _Cache) -> tuple[Array, Array]:
    """A group takes as many steps as its longest tile, so tiles of like lengths go together."""
    count = tiles.q.shape[0]
    groups, size = (count - 1) // _TILES + 1, jax.core.min_dim(_TILES, count)
    order = jnp.argsort(_keys_seen(tiles)[1])
    members = order.take(jnp.arange(groups * size), mode="clip").reshape(groups, size)
    grouped = jax.tree.map(lambda x: x[members], tiles)
    results = lax.map(lambda group: _all_steps(options, group, cache), grouped)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[jnp.argsort(order)], results)


def _keys_seen(tiles: _Tiles) -> tuple[Array, Array]:
    """The first key that each tile sees, and the steps that it takes from there."""
    start, stop, *_ = tiles.visible
    first = jnp.where(start < stop, start, stop.max(1, keepdims=True)).min(1)
    return first, -((first - stop.max(1)) // _KEYS)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _all_steps(options: _Options, tiles: _Tiles, cache: _Cache) -> tuple[Array, Array]:
    step, start = partial(_step, options, tiles, cache), no_keys(tiles.q, options.value_dim)
    return lax.fori_loop(0, _keys_seen(tiles)[1].max(), step, start)


@_all_steps.defjvp
def _all_steps_jvp(options: _Options, primals: Any, tangents: Any) -> Any:
    """A loop of a run-time length cannot be transposed, so this one skips its spare steps."""

    def all_steps(tiles: _Tiles, cache: _Cache) -> tuple[Array, Array]:
        most = (cache.first_slots.shape[1] * options.page_size - 1) // _KEYS + 1
        steps = _keys_seen(tiles)[1].max()

        @jax.checkpoint
        def step(i: Array, merged: Any) -> Any:
            take = partial(_step, options, tiles, cache, i)
            return lax.cond(i < steps, take, lambda merged: merged, merged)

        start = no_keys(tiles.q, options.value_dim)
        return lax.scan(lambda x, i: (step(i, x), None), start, jnp.arange(most, dtype=jnp.int32))[
            0
        ]

    return jax.jvp(all_steps, primals, tangents)


def _step(options: _Options, tiles: _Tiles, cache: _Cache, i: Array, merged: Any) -> Any:
    """Merges in each tile's attention to its `i`th run of keys."""

    def attend(tile: _Tiles, first: Array) -> tuple[Array, Array]:
        key = first + jnp.arange(_KEYS, dtype=jnp.int32)
        start, stop, first_node, nodes = tile.visible
        is_seen = (key[None] >= start[:, None]) & (key[None] < stop[:, None])
        if first_node is not None and nodes is not None:
            node = key[None] - first_node[:, None]
            is_seen &= (node < 0) | jnp.take_along_axis(nodes, node.clip(0), 1, mode="clip")
        page, offset = jnp.divmod(key, options.page_size)
        slots = cache.first_slots.at[tile.sequence, page].get(mode="clip") + offset

        def read(stored: Array, scale: Array | None) -> Array:
            x = jnp.where(is_seen.any(0)[:, None, None], stored[slots].astype(jnp.float32), 0)
            return x if scale is None else x * scale

        k = read(cache.k, cache.k_scale)
        v = k[..., : options.value_dim] if cache.v is None else read(cache.v, cache.v_scale)
        return attend_to(tile.q, k, v, is_seen, options.scale, options.softcap)

    first = _keys_seen(tiles)[0] + i.astype(jnp.int32) * _KEYS
    return merge_attention(merged[0], merged[1], *jax.vmap(attend)(tiles, first))
