"""The rope kernel. A block takes some heads of one token's queries, keys or values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic import fp8, streaming
from pallas_ops.mosaic.launch import launch, real_rows_from, share_blocks, split_index
from pallas_ops.mosaic.tile import THREADS, Tile, is_small, vector_length
from pallas_ops.references.quant import saturating_cast
from pallas_ops.runtime import Padding, compat


class _Heads(NamedTuple):
    """Queries, keys or values: `[tokens, heads, dim]`, or `[tokens, heads, dim / 2, 2]` in pairs.

    Queries have no `kv_cache`. Values have no result, and so no `fill` for its padding.
    """

    x: Any
    fill: Any = None
    kv_cache: Any = None


class _Tokens(NamedTuple):
    """What is known of each token. Under `vmap`, a batch of KV caches lies end to end."""

    positions: Any  # [tokens]
    table: Any  # [max_positions, rotary_dim]
    counts: Any  # [groups], or None
    slots: Any = None  # [caches, tokens / caches]


class _Piece(NamedTuple):
    """Some columns of a block's heads, in registers."""

    tile: Tile
    start: int
    value: Array


def unsupported(q: Any, k: Any, *others: Any, interleaved: bool) -> str | None:
    if interleaved and q.shape[-1] % 2:
        return f"interleaved heads have the odd size {q.shape[-1]}"
    if any(x.size == 0 for x in (k, *others)):
        return "an argument is empty"
    writes_fp8 = any(x.dtype.itemsize == 1 for x in others)
    return fp8.needs_fp8() if writes_fp8 else None


def apply_rope(
    q: Array, k: Array, positions: Array, cache: Array, *, interleaved: bool, padding: Padding
) -> tuple[Array, ...]:
    q_fill, k_fill = padding.fills
    groups = [_by_token(_Heads(q, q_fill), interleaved), _by_token(_Heads(k, k_fill), interleaved)]
    new_q, new_k = _launch("apply_rope", groups, _Tokens(positions.ravel(), cache, padding.counts))
    return new_q.reshape(q.shape), new_k.reshape(k.shape)


def apply_rope_and_cache(
    q: Array,
    k: Array,
    v: Array,
    positions: Array,
    cache: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    interleaved: bool,
    padding: Padding,
) -> tuple[Array, ...]:
    q_fill, k_fill = padding.fills
    queries = _by_token(_Heads(q, q_fill), interleaved)
    keys = _by_token(_Heads(k, k_fill, k_cache), interleaved)
    values = _by_token(_Heads(v, None, v_cache), in_pairs=False)
    tokens = _Tokens(positions.ravel(), cache, padding.counts, slots.reshape(-1, slots.shape[-1]))
    queries, keys, values, tokens = compat.unsliced((queries, keys, values, tokens))

    def update(refs: Any) -> None:
        q_ref, k_ref, k_cache, v_cache = refs
        groups = [queries, keys._replace(kv_cache=k_cache), values._replace(kv_cache=v_cache)]
        q_ref[...], k_ref[...] = _launch("apply_rope_and_cache", groups, tokens)

    # The kernel writes to the caches' refs, and so updates them in place.
    results = pl.run_state(update)((queries.x, keys.x, keys.kv_cache, values.kv_cache))
    return tuple(y.reshape(x.shape) for y, x in zip(results, (q, k, k_cache, v_cache), strict=True))


def _by_token(group: _Heads, in_pairs: bool) -> _Heads:
    *_, heads, dim = group.x.shape
    shape = (-1, heads, dim // 2, 2) if in_pairs else (-1, heads, dim)
    return jax.tree.map(lambda x: x.reshape(shape), group)


def _launch(name: str, groups: Sequence[_Heads], tokens: _Tokens) -> Sequence[Array]:
    """`groups` is the queries, the keys, and perhaps the values."""
    half = tokens.table.shape[1] // 2
    is_streamed = streaming.is_streamed(groups[0].x)
    shares = [
        (i, dataclasses.replace(tile, is_streamed=is_streamed), starts)
        for i, group in enumerate(groups)
        for tile, starts in _shares(group.x, half if i < 2 else group.x.shape[2])
    ]
    blocks_per_token = sum(len(starts) for *_, starts in shares)

    def body(index: Array, inputs: Any, results: Any) -> None:
        groups, tokens = inputs
        token, part = split_index(index, blocks_per_token)

        def run(i: int, tile: Tile, starts: range, part: Array) -> None:
            heads = pl.ds(starts.start + part * starts.step, tile.rows)
            _run_block(tile, token, heads, tokens, groups[i], results[i] if i < 2 else None)

        share_blocks(part, [(len(share[-1]), functools.partial(run, *share)) for share in shares])

    return launch(
        name,
        body,
        blocks=tokens.positions.size * blocks_per_token,
        inputs=(groups, tokens._replace(counts=jax.tree.map(jnp.ravel, tokens.counts))),
        result_types=[jax.ShapeDtypeStruct(group.x.shape, group.x.dtype) for group in groups[:2]],
    )


def _shares(x: Array, width: int) -> Iterator[tuple[Tile, range]]:
    """Tiles of fewer and fewer heads, and the heads that they start at, until all are covered."""
    is_paired = x.ndim == 4
    # Four columns to a thread make its f32 cosines one load, which two sweeps of heads then share.
    vector = math.gcd(4, vector_length(x) // (2 if is_paired else 1), x.shape[2])
    sweeps = 1 if is_small(x) else 2
    start, heads = 0, x.shape[1]
    while start < heads:
        tile = Tile.fit(heads - start, width, vector=vector, lanes=THREADS, row_sweeps=sweeps)
        end = heads - (heads - start) % tile.rows
        yield dataclasses.replace(tile, is_paired=is_paired), range(start, end, tile.rows)
        start = end


def _run_block(
    tile: Tile, token: Array, heads: Any, tokens: _Tokens, group: _Heads, result: Any
) -> None:
    def angles() -> Any:
        return tokens.table.at[jnp.clip(tokens.positions[token], 0, tokens.table.shape[0] - 1)]

    def compute() -> None:
        if group.kv_cache is not None:
            slot, is_in_range = _slot(tokens.slots, token, group.kv_cache.shape[0])
        if result is None:
            pieces = _unchanged(tile, group.x.at[token, heads])
        else:
            pieces = _rotated(tile, group.x.at[token, heads], angles)
            _store(result.at[token, heads], pieces)
        if group.kv_cache is not None:
            pl.when(is_in_range)(lambda: _store(group.kv_cache.at[slot, heads], pieces))

    def pad() -> None:
        if result is not None:
            _store(result.at[token, heads], _unchanged(tile, group.fill.at[token, heads]))

    if tokens.counts is None:
        compute()
    else:
        lax.cond(real_rows_from(token, tokens.counts, tokens.positions.size) > 0, compute, pad)


def _slot(slots: Any, token: Array, total_slots: int) -> tuple[Array, Array]:
    """The row of the KV caches that a token goes to, and whether its slot is in range."""
    caches, tokens = slots.shape
    size = total_slots // caches
    which, index = split_index(token, tokens)
    slot = slots[which, index]
    return which * size + slot, (slot >= 0) & (slot < size)


def _rotated(tile: Tile, x: Any, angles: Callable[[], Any]) -> list[_Piece]:
    half = tile.width
    first, second = pl.ds(0, half), pl.ds(half, half)
    if tile.is_paired:
        a, b = tile.unzip(tile.load(x.at[:, first]))
    else:
        a, b = tile.load(x.at[:, first]), tile.load(x.at[:, second])
    rest = _unchanged(tile, x, half if tile.is_paired else 2 * half)
    row = angles()  # Last, so that the other loads are in flight while the position is awaited.
    cos, sin = tile.load(row.at[first]), tile.load(row.at[second])
    a, b = a * cos - b * sin, b * cos + a * sin
    if tile.is_paired:
        return [_Piece(tile, 0, tile.zip(a, b)), *rest]
    return [_Piece(tile, 0, a), _Piece(tile, half, b), *rest]


def _unchanged(tile: Tile, x: Any, start: int = 0) -> list[_Piece]:
    """The columns of `x` from `start` on, for the heads of `tile`."""
    width = x.shape[1] - start
    if not width:
        return []
    tile = dataclasses.replace(tile, lanes=THREADS // tile.rows).resized(tile.rows, width)
    return [_Piece(tile, start, tile.read(x.at[:, pl.ds(start, width)]))]


def _store(ref: Any, pieces: Sequence[_Piece]) -> None:
    for tile, start, value in pieces:
        tile.store(ref.at[:, pl.ds(start, tile.width)], saturating_cast(value, ref.dtype))
