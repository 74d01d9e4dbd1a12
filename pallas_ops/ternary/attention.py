"""What the two kernels of `ternary_attention` share: a call's sizes, and the code around a launch.

The tensor cores take an f32 query or value as three bf16 terms that add up to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.attention.kv.ternary import PIECE, TernaryLoader, padded_for_tma
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.ternary import QUERY_THRESHOLD
from pallas_ops.ternary import split_kv
from pallas_ops.ternary.scheduler import Scheduler, WorkTile

TERMS = 3
"""How many bf16 numbers it takes to add up to any f32."""


@dataclass(frozen=True)
class Problem:
    """A call's sizes and options. A key has `words` in each plane."""

    gqa: PackGQA
    keys: int
    words: int
    head_size: int
    has_f32: bool
    variant: Variant
    float_queries: bool

    def loader(self, packed: Any, v: Any, work: WorkTile) -> TernaryLoader:
        return TernaryLoader(packed, v, self.words, work.sequence, work.kv_head, work.first)


def as_trits(queries: Array) -> Array:
    """The signs of the f32 queries that pass the threshold, and zeros for the others."""
    return jnp.where(jnp.abs(queries) > QUERY_THRESHOLD, jnp.where(queries > 0, 1.0, -1.0), 0.0)


def _rounded(x: Array) -> Array:
    return x.astype(jnp.bfloat16).astype(jnp.float32)


def as_terms(x: Array, rounded: Callable[[Array], Array] = _rounded) -> list[Array]:
    """Splits f32 into bf16 terms that add up to it, largest first. Other dtypes are one term."""
    if x.dtype != jnp.float32:
        return [x]
    terms = []
    for _ in range(TERMS):
        terms.append(rounded(x))
        x -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in terms]


def ternary_attention(
    schedule: Callable[[Problem], Scheduler],
    run: Callable[[Problem, Scheduler, Any, Any], list[Array]],
    q: Array,
    plus: Array,
    minus: Array,
    scales: Array,
    v: Array,
    offset: Array | None,
    lengths: Array | None,
    *,
    float_queries: bool,
    **options: Any,
) -> Array:
    """Calls `run(problem, scheduler, inputs, result_types)`, and combines its KV splits."""
    dim, (keys, kv_heads, value_dim), words = q.shape[-1], v.shape[-3:], plus.shape[-1]
    result = jax.ShapeDtypeStruct((*q.shape[:-1], value_dim), v.dtype)
    if not keys:
        return jnp.zeros_like(result)
    gqa, has_f32 = PackGQA.of(q, kv_heads), jnp.float32 in (q.dtype, v.dtype)
    head_size, variant = max(dim, value_dim), Variant(**options)
    problem = Problem(gqa, keys, words, head_size, has_f32, variant, float_queries)
    scheduler = schedule(problem)

    # XLA may skip a conversion to bf16 and back, but not `reduce_precision`.
    rounded = partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    v = padded_for_tma(v.reshape(gqa.sequences, keys, kv_heads, -1), 8)
    arrays = zip((plus, minus, scales), (words, words, 1), strict=True)
    inputs = (
        jnp.pad(q.reshape(-1, dim), [(0, 0), (0, -dim % ATOM)]),
        [padded_for_tma(x.reshape(-1, keys, kv_heads * size), PIECE) for x, size in arrays],
        jnp.concatenate(as_terms(v, rounded)),
        [None if x is None else x.reshape(-1) for x in (offset, lengths)],
    )
    types = split_kv.result_types(scheduler.splits, gqa.total_rows, v.shape[-1], result.dtype)
    out = split_kv.combine(run(problem, scheduler, inputs, types), scheduler.splits)
    return out[:, :value_dim].astype(result.dtype).reshape(result.shape)
