"""What the kernels for contiguous q, k and v share: a call's description, and its schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_ops.attention import list_tiles, query_tiles
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.query_tiles import Offsets, QueryTile
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic.launch import persistent_blocks
from pallas_ops.mosaic.sm90 import refuses_f32
from pallas_ops.references.attention import Window


@dataclass(frozen=True)
class Problem:
    """A call, with all its buckets taken as one: q, k and v are `[tokens, heads, D]`.

    Attributes:
      bounds: The offsets of packed sequences, or padded sequences themselves.
      most_keys: The keys in one bucket.
    """

    q: Array
    k: Array
    v: Array
    bounds: Offsets | QueryTile
    most_keys: int
    rope_cache: Array | None
    mask: Mask
    variant: Variant
    out_dtype: DTypeLike
    return_lse: bool

    @cached_property
    def sequences(self) -> QueryTile:
        return self.bounds.sequences() if isinstance(self.bounds, Offsets) else self.bounds

    def query_tiles(self, tile_m: int) -> Array:
        return query_tiles.query_tiles(self.sequences, len(self.q), tile_m)

    def balanced_tiles(self, tile_m: int) -> Array:
        """The same for persistent blocks: longest first, if they differ and take several waves."""
        if isinstance(self.bounds, Offsets) and list_tiles.takes(self.bounds):
            return list_tiles.list_tiles(self.bounds, self.mask, tile_m)
        tiles = self.query_tiles(tile_m)
        count = len(tiles) * self.q.shape[1]
        is_uneven = self.mask.left is None and jnp.size(self.sequences.row) > 3
        if is_uneven and count > persistent_blocks(count):
            return query_tiles.longest_first(tiles, self.mask, tile_m)
        return tiles

    def result_types(self) -> list[jax.ShapeDtypeStruct]:
        """The output, and the log-sum-exp with one axis."""
        tokens, heads, _ = self.q.shape
        out = jax.ShapeDtypeStruct((tokens, heads, self.v.shape[-1]), self.out_dtype)
        return [out, jax.ShapeDtypeStruct((tokens * heads,), jnp.float32)]


type Attend = Callable[[Problem], list[Array]]


def refuses_shapes(q: Array, k: Array, v: Array, *others: Any) -> str | None:
    if max(q.shape[-1], v.shape[-1]) > 256:
        return "the kernel takes head sizes up to 256"
    return "there are no keys" if k.size == 0 else None


def refuses_halves(q: Array, k: Array, v: Array, *others: Any, **options: Any) -> str | None:
    """Why a kernel that takes only bf16 and f16 cannot take these arrays."""
    return refuses_shapes(q, k, v) or refuses_f32(q)


def varlen_attention(
    attend: Attend,
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    rope_cache: Array | None,
    cu_seqlens_k: Array | None,
    sinks: Array | None,
    *,
    window: Window,
    scale: float,
    softcap: float | None,
    **options: Any,
) -> list[Array]:
    offsets = cu_seqlens.reshape(math.prod(q.shape[:-3]), -1)
    key_offsets = offsets if cu_seqlens_k is None else cu_seqlens_k.reshape(offsets.shape)
    bounds = Offsets(offsets, q.shape[-3], key_offsets, k.shape[-3])
    variant = Variant(scale, softcap, sinks).as_input()
    return _run(attend, q, k, v, bounds, rope_cache, Mask(*window), variant, **options)


def dot_product_attention(
    attend: Attend,
    q: Array,
    k: Array,
    v: Array,
    q_lengths: Array,
    kv_lengths: Array,
    *refused: None,
    window: Window,
    scale: float,
    return_lse: bool,
) -> list[Array]:
    lengths = q_lengths.ravel(), q.shape[-3], kv_lengths.ravel(), k.shape[-3]
    sequences, options = query_tiles.padded_sequences(*lengths), (q.dtype, return_lse)
    return _run(attend, q, k, v, sequences, None, Mask(*window), Variant(scale), *options)


def _run(
    attend: Attend, q: Array, k: Array, v: Array, bounds: Any, *rest: Any, **options: Any
) -> list[Array]:
    flat_q, flat_k, flat_v = (x.reshape(-1, *x.shape[-2:]) for x in (q, k, v))
    problem = Problem(flat_q, flat_k, flat_v, bounds, k.shape[-3], *rest, **options)
    results = attend(problem)[: 1 + problem.return_lse]
    return [x.reshape(*q.shape[:-1], *x.shape[2:]) for x in results]
