"""The rope kernel. A block takes some heads of one token, or all of them if they are small."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic import streaming
from pallas_ops.mosaic.launch import launch, real_rows_from, share_blocks, split_index
from pallas_ops.mosaic.tile import THREADS, Tile, is_small, vector_length
from pallas_ops.references.quant import saturating_cast
from pallas_ops.runtime import Padding, compat
from pallas_ops.runtime.gpu import FROM_ADA

_SMALL_TOKEN = 4096  # Bytes. Blocks that each read a part of so few leave memory waiting.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Heads:
    """Queries, keys or values: `[tokens, heads, dim]`, or `[tokens, heads, dim / 2, 2]` in pairs.

    Attributes:
      own: Which heads of `x` they are.
      fill: The padding of their result, or None for zeros.
      scale: What they are divided by on their way to `kv_cache`, as `[1]`.
      norm_weight: The weight of an RMSNorm, if one comes first.
    """

    x: Any
    own: range = dataclasses.field(metadata={"static": True})
    fill: Any = None
    kv_cache: Any = None
    scale: Any = None
    norm_weight: Any = None
    eps: float = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def all_of(cls, x: Array, fill: Any = None, kv_cache: Any = None, scale: Any = None) -> Self:
        return cls(x, range(x.shape[-2]), fill, kv_cache, scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[0], len(self.own), *self.x.shape[2:]

    def by_token(self, in_pairs: bool) -> Self:
        def flat(x: Array) -> Array:
            *_, heads, dim = x.shape
            return x.reshape((-1, heads, dim // 2, 2) if in_pairs else (-1, heads, dim))

        arrays = {"x": self.x, "fill": self.fill, "kv_cache": self.kv_cache}
        scale = jax.tree.map(jnp.ravel, self.scale)
        return dataclasses.replace(self, scale=scale, **jax.tree.map(flat, arrays))


class _Tokens(NamedTuple):
    """What is known of each token. Under `vmap`, the batch's KV caches are packed as one."""

    positions: Any  # [tokens]
    table: Any  # [max_positions, rotary_dim]
    counts: Any  # [groups], or None
    slots: Any = None  # [caches, tokens / caches]


class _Piece(NamedTuple):
    """Some columns of a block's heads, in registers."""

    tile: Tile
    start: int
    value: Array


_Read = Callable[[Tile, int], Array]
"""A tile of a block's heads, from a column on."""


def unsupported(q: Any, k: Any, *others: Any, interleaved: bool) -> str | None:
    if interleaved and q.shape[-1] % 2:
        return f"interleaved heads have the odd size {q.shape[-1]}"
    is_empty = any(x.size == 0 for x in jax.tree.leaves((k, others)))
    return "an argument is empty" if is_empty else None


def lacks_fp8(*arrays: Any, **options: Any) -> str | None:
    writes_fp8 = any(x.dtype.itemsize == 1 for x in jax.tree.leaves(arrays))
    return FROM_ADA.refusal("converting FP8") if writes_fp8 else None


def unsupported_split(qkv: Any, *others: Any, eps: float, interleaved: bool) -> str | None:
    *arrays, q_norm, k_norm, _, _ = others
    if (q_norm is not None or k_norm is not None) and interleaved:
        return "the kernel does not norm interleaved heads"
    return unsupported(*qkv, *arrays, interleaved=interleaved)


def apply_rope(
    q: Array, k: Array, positions: Array, cache: Array, *, interleaved: bool, padding: Padding
) -> tuple[Array, ...]:
    q_fill, k_fill = padding.fills
    groups = [_Heads.all_of(*x).by_token(interleaved) for x in ((q, q_fill), (k, k_fill))]
    tokens = _Tokens(positions.ravel(), cache, padding.counts)
    new_q, new_k = _launch("apply_rope", groups, tokens, results=2)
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
    k_scale: Array | None,
    v_scale: Array | None,
    *,
    interleaved: bool,
    padding: Padding,
) -> tuple[Array, ...]:
    q_fill, k_fill = padding.fills
    groups = (
        _Heads.all_of(q, q_fill),
        _Heads.all_of(k, k_fill, k_cache, k_scale),
        _Heads.all_of(v, None, v_cache, v_scale),
    )
    tokens = _Tokens(positions, cache, padding.counts, slots)
    return _with_caches("apply_rope_and_cache", groups, tokens, interleaved, results=2)


def split_rope_and_cache(
    parts: Sequence[Array],
    positions: Array,
    cache: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    q_norm: Array | None,
    k_norm: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
    *,
    eps: float,
    interleaved: bool,
    padding: Padding,
) -> tuple[Array, ...]:
    qkv = jnp.concatenate(parts, -2)  # XLA sees when they are the slices of one array.
    heads, kv_heads = range(qkv.shape[-2]), k_cache.shape[-2]
    q_fill, k_fill, v_fill = padding.fills
    groups = (
        _Heads(qkv, heads[: -2 * kv_heads], q_fill, None, None, q_norm, eps),
        _Heads(qkv, heads[-2 * kv_heads : -kv_heads], k_fill, k_cache, k_scale, k_norm, eps),
        _Heads(qkv, heads[-kv_heads:], v_fill, v_cache, v_scale),
    )
    tokens = _Tokens(positions, cache, padding.counts, slots)
    return _with_caches("split_rope_and_cache", groups, tokens, interleaved, results=3)


def _with_caches(
    name: str, groups: Sequence[_Heads], tokens: _Tokens, interleaved: bool, results: int
) -> tuple[Array, ...]:
    """The first `results` of the groups, and then both caches."""
    shapes = [(*g.x.shape[:-2], len(g.own), g.x.shape[-1]) for g in groups[:results]]
    shapes += [group.kv_cache.shape for group in groups[1:]]
    slots = tokens.slots.reshape(-1, tokens.slots.shape[-1])
    groups, tokens = compat.unsliced(
        (
            [group.by_token(interleaved and i < 2) for i, group in enumerate(groups)],
            tokens._replace(positions=tokens.positions.ravel(), slots=slots),
        )
    )

    def update(refs: Any) -> None:
        new, caches = refs
        held = [dataclasses.replace(g, kv_cache=ref) for g, ref in zip(groups, caches, strict=True)]
        for ref, result in zip(new, _launch(name, held, tokens, results), strict=True):
            ref[...] = result

    # The kernel writes to the caches' refs, and so updates them in place.
    new = [jnp.zeros(group.shape, group.x.dtype) for group in groups[:results]]
    final = pl.run_state(update)((new, [group.kv_cache for group in groups]))
    return tuple(map(jnp.reshape, jax.tree.leaves(final), shapes))


def _launch(name: str, groups: Sequence[_Heads], tokens: _Tokens, results: int) -> Sequence[Array]:
    """`groups` is the queries, the keys, and perhaps the values."""
    half = tokens.table.shape[1] // 2
    is_streamed = streaming.is_streamed(groups[0].x)
    shares = [
        (i, dataclasses.replace(tile, is_streamed=is_streamed), starts)
        for i, group in enumerate(groups)
        for tile, starts in _shares(group, half if i < 2 else group.x.shape[2])
    ]
    token_bytes = sum(math.prod(g.shape[1:]) * g.x.dtype.itemsize for g in groups)
    has_norm = any(g.norm_weight is not None for g in groups)  # Jobs cannot share a weight's load.
    takes_all = token_bytes <= _SMALL_TOKEN and not is_small(groups[0].x) and not has_norm
    blocks_per_token = 1 if takes_all else sum(len(starts) for *_, starts in shares)

    def body(index: Array, inputs: Any, refs: Any) -> None:
        groups, tokens = inputs
        token, part = split_index(index, blocks_per_token)

        def job(i: int, tile: Tile, head: Array | int) -> _Job:
            result = refs[i] if i < results else None
            return _Job(tile, token, head, tokens, groups[i], result, is_rotated=i < 2)

        def run(i: int, tile: Tile, starts: range, part: Array) -> None:
            _run(token, tokens, [job(i, tile, starts.start + part * starts.step)])

        if takes_all:
            _run(
                token, tokens, [job(i, tile, head) for i, tile, starts in shares for head in starts]
            )
        else:
            share_blocks(part, [(len(s[-1]), functools.partial(run, *s)) for s in shares])

    return launch(
        name,
        body,
        blocks=tokens.positions.size * blocks_per_token,
        inputs=(groups, tokens._replace(counts=jax.tree.map(jnp.ravel, tokens.counts))),
        result_types=[jax.ShapeDtypeStruct(g.shape, g.x.dtype) for g in groups[:results]],
    )


def _shares(group: _Heads, width: int) -> Iterator[tuple[Tile, range]]:
    """Tiles of fewer and fewer heads, and the heads that they start at, until all are covered."""
    x, is_paired = group.x, group.x.ndim == 4
    # Four columns to a thread make its f32 cosines one load, which two sweeps of heads then share.
    vector = math.gcd(4, vector_length(x) // (2 if is_paired else 1), x.shape[2])
    sweeps = 1 if is_small(x) else 2
    start, heads = 0, len(group.own)
    while start < heads:
        tile = Tile.fit(heads - start, width, vector=vector, lanes=THREADS, row_sweeps=sweeps)
        end = heads - (heads - start) % tile.rows
        yield dataclasses.replace(tile, is_paired=is_paired), range(start, end, tile.rows)
        start = end


@dataclasses.dataclass(frozen=True)
class _Job:
    """The heads of a tile, from `head` on."""

    tile: Tile
    token: Array
    head: Array | int
    tokens: _Tokens
    group: _Heads
    result: Any
    is_rotated: bool

    def compute(self) -> Callable[[], None]:
        """Gives the function that stores what it has computed."""
        kv_cache, width = self.group.kv_cache, self.group.x.shape[2]
        if kv_cache is not None:
            slot, is_in_range = _slot(self.tokens.slots, self.token, kv_cache.shape[0])
        if self.is_rotated:
            pieces = _rotated(self.tile, self._read, width, self._angles)
        else:
            pieces = _unchanged(self.tile, self._read, 0, width)

        stored = pieces
        if self.group.scale is not None:
            scale = self.group.scale[0]
            stored = [x._replace(value=x.value.astype(jnp.float32) / scale) for x in pieces]

        def store() -> None:
            if self.result is not None:
                _store(self.result.at[self.token, self._heads], pieces)
            if kv_cache is not None:
                pl.when(is_in_range)(lambda: _store(kv_cache.at[slot, self._heads], stored))

        return store

    def pad(self) -> None:
        def fill(tile: Tile, start: int) -> Array:
            if self.group.fill is None:
                return jnp.zeros((*tile.shape, *self.group.x.shape[3:]), jnp.float32)
            return tile.read(self.group.fill.at[self.token, self._heads])

        if self.result is not None:
            pieces = _unchanged(self.tile, fill, 0, self.group.x.shape[2])
            _store(self.result.at[self.token, self._heads], pieces)

    @property
    def _heads(self) -> Any:
        return pl.ds(self.head, self.tile.rows)

    def _read(self, tile: Tile, start: int) -> Array:
        group, columns = self.group, pl.ds(start, tile.width)
        head = group.own.start + self.head
        if group.norm_weight is not None and tile is not self.tile:
            head = lax.optimization_barrier(head)  # It loads whole heads too, in another layout.
        x = group.x.at[self.token, pl.ds(head, self.tile.rows)]
        if group.norm_weight is None:
            return tile.read(x.at[:, columns])
        whole = tile.resized(tile.rows, x.shape[1])
        factor = lax.rsqrt(whole.mean(jnp.square(whole.load(x))) + group.eps)
        return (
            tile.load(x.at[:, columns])
            * tile.spread(factor)
            * tile.load(group.norm_weight.at[columns])
        )

    def _angles(self) -> Any:
        table, position = self.tokens.table, self.tokens.positions[self.token]
        # Without the barrier, jobs that need different layouts are made to share one load.
        return table.at[lax.optimization_barrier(jnp.clip(position, 0, table.shape[0] - 1))]


def _run(token: Array, tokens: _Tokens, jobs: Sequence[_Job]) -> None:
    def compute() -> None:
        for store in [job.compute() for job in jobs]:  # A store would hold later loads back.
            store()

    def pad() -> None:
        for job in jobs:
            job.pad()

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


def _rotated(tile: Tile, read: _Read, width: int, angles: Callable[[], Any]) -> list[_Piece]:
    half = tile.width
    first, second = pl.ds(0, half), pl.ds(half, half)
    if tile.is_paired:
        a, b = tile.unzip(read(tile, 0).astype(jnp.float32))
    else:
        a, b = (read(tile, start).astype(jnp.float32) for start in (0, half))
    rest = _unchanged(tile, read, half if tile.is_paired else 2 * half, width)
    row = angles()  # Last, so that the other loads are in flight while the position is awaited.
    cos, sin = tile.load(row.at[first]), tile.load(row.at[second])
    a, b = a * cos - b * sin, b * cos + a * sin
    if tile.is_paired:
        return [_Piece(tile, 0, tile.zip(a, b)), *rest]
    return [_Piece(tile, 0, a), _Piece(tile, half, b), *rest]


def _unchanged(tile: Tile, read: _Read, start: int, stop: int) -> list[_Piece]:
    """Reads the columns from `start` to `stop` for the heads of `tile`."""
    if start == stop:
        return []
    tile = dataclasses.replace(tile, lanes=THREADS // tile.rows).resized(tile.rows, stop - start)
    return [_Piece(tile, start, read(tile, start))]


def _store(ref: Any, pieces: Sequence[_Piece]) -> None:
    for tile, start, value in pieces:
        tile.store(ref.at[:, pl.ds(start, tile.width)], saturating_cast(value, ref.dtype))
