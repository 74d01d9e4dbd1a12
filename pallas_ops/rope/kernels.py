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
from pallas_ops.runtime import Padding


class _Heads(NamedTuple):
    """Queries, keys or values: `[tokens, heads, dim]`, or `[tokens, heads, dim / 2, 2]` in pairs.

    Values have no `fill` and no result, and queries have no `kv_cache`.
    """

    x: Any
    fill: Any = None
    kv_cache: Any = None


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
    view = functools.partial(_by_token, in_pairs=interleaved)
    groups = [_Heads(view(x), view(fill)) for x, fill in zip((q, k), padding.fills, strict=True)]
    new_q, new_k = _launch("apply_rope", groups, positions, cache, None, padding.counts)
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
    view = functools.partial(_by_token, in_pairs=interleaved)
    keys, values = jax.new_ref(view(k_cache)), jax.new_ref(_by_token(v_cache))
    q_fill, k_fill = padding.fills
    groups = [
        _Heads(view(q), view(q_fill)),
        _Heads(view(k), view(k_fill), keys),
        _Heads(_by_token(v), None, values),
    ]
    slots = slots.reshape(-1, slots.shape[-1])
    new_q, new_k = _launch("apply_rope_and_cache", groups, positions, cache, slots, padding.counts)
    results = new_q, new_k, jax.freeze(keys), jax.freeze(values)
    return tuple(y.reshape(x.shape) for y, x in zip(results, (q, k, k_cache, v_cache), strict=True))


def _by_token(x: Array | None, *, in_pairs: bool = False) -> Any:
    if x is None:
        return None
    *_, heads, dim = x.shape
    return x.reshape(-1, heads, dim // 2, 2) if in_pairs else x.reshape(-1, heads, dim)


def _launch(
    name: str,
    groups: Sequence[_Heads],
    positions: Array,
    cache: Array,
    slots: Array | None,
    counts: Array | None,
) -> Sequence[Array]:
    """`slots` is `[caches, tokens]`: under `vmap` the KV caches of a batch lie end to end."""
    tokens, half = positions.size, cache.shape[1] // 2
    widths = (half, half, groups[-1].x.shape[2])
    is_streamed = streaming.is_streamed(groups[0].x)
    shares = [
        (i, dataclasses.replace(tile, is_streamed=is_streamed), starts)
        for i, group in enumerate(groups)
        for tile, starts in _shares(group.x, widths[i])
    ]
    blocks_per_token = sum(len(starts) for *_, starts in shares)

    def body(index: Array, inputs: Any, results: Any) -> None:
        groups, positions, cache, slots, counts = inputs
        token, part = split_index(index, blocks_per_token)

        def angles() -> Any:
            return cache.at[jnp.clip(positions[token], 0, cache.shape[0] - 1)]

        def run(i: int, tile: Tile, starts: range, part: Array) -> None:
            (x, fill, kv_cache), is_values = groups[i], i == len(results)
            heads = pl.ds(starts.start + part * starts.step, tile.rows)

            def compute() -> None:
                if kv_cache is not None:
                    slot, is_in_range = _slot(slots, token, kv_cache.shape[0])
                if is_values:
                    pieces = _unchanged(tile, x.at[token, heads])
                else:
                    pieces = _rotated(tile, x.at[token, heads], angles)
                    _store(results[i].at[token, heads], pieces)
                if kv_cache is not None:
                    pl.when(is_in_range)(lambda: _store(kv_cache.at[slot, heads], pieces))

            def pad() -> None:
                if not is_values:
                    _store(results[i].at[token, heads], _unchanged(tile, fill.at[token, heads]))

            if counts is None:
                compute()
            else:
                lax.cond(real_rows_from(token, counts, tokens) > 0, compute, pad)

        share_blocks(part, [(len(share[-1]), functools.partial(run, *share)) for share in shares])

    return launch(
        name,
        body,
        blocks=tokens * blocks_per_token,
        inputs=(
            groups,
            positions.ravel(),
            cache,
            slots,
            None if counts is None else counts.ravel(),
        ),
        result_types=[jax.ShapeDtypeStruct(g.x.shape, g.x.dtype) for g in groups[:2]],
    )


def _shares(x: Array, width: int) -> Iterator[tuple[Tile, range]]:
    """Tiles of fewer and fewer heads, and the heads that they start at, until all are covered."""
    start, heads = 0, x.shape[1]
    while start < heads:
        tile = _tile(x, heads - start, width)
        end = heads - (heads - start) % tile.rows
        yield tile, range(start, end, tile.rows)
        start = end


def _slot(slots: Any, token: Array, total_slots: int) -> tuple[Array, Array]:
    """The row of the KV caches that a token goes to, and whether its slot is in range."""
    caches, tokens = slots.shape
    size = total_slots // caches
    which, index = split_index(token, tokens)
    slot = slots[which, index]
    return which * size + slot, (slot >= 0) & (slot < size)


class _Piece(NamedTuple):
    """Some columns of a block's heads, in registers."""

    tile: Tile
    start: int
    value: Array


def _tile(x: Array, heads: int, width: int) -> Tile:
    """A tile for `width` columns, or pairs, of at most `heads` heads."""
    is_paired = x.ndim == 4
    vector, sweeps = (
        math.gcd(4, vector_length(x) // 2 if is_paired else 4, x.shape[2]),
        1 if is_small(x) else 2,
    )
    tile = Tile.fit(heads, width, vector=vector, lanes=THREADS, row_sweeps=sweeps)
    return dataclasses.replace(tile, is_paired=is_paired)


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
    tile = dataclasses.replace(tile, lanes=THREADS // min(tile.rows, THREADS)).resized(
        tile.rows, width
    )
    return [_Piece(tile, start, tile.read(x.at[:, pl.ds(start, width)]))]


def _store(ref: Any, pieces: Sequence[_Piece]) -> None:
    for tile, start, value in pieces:
        tile.store(ref.at[:, pl.ds(start, tile.width)], saturating_cast(value, ref.dtype))
