"""Attention at the head shapes of real models."""

from dataclasses import replace
from typing import Any

from pallas_ops.attention.api import varlen_attention
from pallas_ops.attention.dot_product import dot_product_attention
from pallas_ops.attention.paged_api import mla_attention, paged_attention
from pallas_ops.check.case import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    Case,
    Random,
    integers,
    normal,
    offsets,
)


def packed(
    tokens: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    *,
    sequences: int = 3,
    value_dim: int | None = None,
    rotary: int = 0,
    **more: Any,
) -> dict[str, Any]:
    return {
        "q": normal(tokens, heads[0], dim, dtype=dtype),
        "k": normal(tokens, heads[1], dim, dtype=dtype),
        "v": normal(tokens, heads[1], value_dim or dim, dtype=dtype),
        "cu_seqlens": offsets(sequences, tokens),
        "rope_cache": normal(tokens + 1, rotary, dtype=F32, std=0.7) if rotary else None,
    } | more


def paged(
    sequences: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    *,
    queries: int = 1,
    page_size: int = 16,
    pages: int = 12,
    stored: Any = None,
    **more: Any,
) -> dict[str, Any]:
    """Sequences of up to `pages`, which come from a pool of 64."""
    cache = normal(64, page_size, heads[1], dim, dtype=stored or dtype)
    return {
        "q": normal(sequences, queries, heads[0], dim, dtype=dtype),
        "k_cache": cache,
        "v_cache": cache,
        "page_table": integers(sequences, pages, high=64),
        "lengths": integers(sequences, low=1, high=pages * page_size + 1),
    } | more


def ragged(tokens: int, *sizes: Any, sequences: int = 4, **options: Any) -> dict[str, Any]:
    """The arguments of `paged`, with the queries of all its sequences packed in `tokens` rows."""
    return _packed_queries(paged(sequences, *sizes, **options), tokens)


def latent(
    sequences: int, heads: int, rank: int = 512, rope: int = 64, **options: Any
) -> dict[str, Any]:
    arguments = paged(sequences, (heads, 1), rank + rope, rank=rank, scale=0.06, **options)
    cache, _ = arguments.pop("k_cache"), arguments.pop("v_cache")
    return arguments | {"cache": replace(cache, shape=(*cache.shape[:2], rank + rope))}


def padded(
    batch: int,
    tokens: int,
    keys: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    **more: Any,
) -> dict[str, Any]:
    return {
        "query": normal(batch, tokens, heads[0], dim, dtype=dtype),
        "key": normal(batch, keys, heads[1], dim, dtype=dtype),
        "value": normal(batch, keys, heads[1], dim, dtype=dtype),
        "query_seq_lengths": integers(batch, low=tokens // 2, high=tokens + 1),
        "key_value_seq_lengths": integers(batch, low=keys // 2, high=keys + 1),
    } | more


def sinks(heads: int) -> Random:
    return normal(heads, dtype=F32, mean=2, std=2)


def trees(*rows: int, nodes: int) -> Random:
    """A `tree_mask` of any bits, which a kernel must apply as it would a real tree's."""
    return Random((*rows, nodes), bool, lambda rng, size: rng.random(size) < 0.5)


def cache_scales() -> dict[str, Random]:
    return {
        "k_scale": normal(dtype=F32, mean=0.6, std=0.1),
        "v_scale": normal(dtype=F32, mean=3, std=0.1),
    }


def _packed_queries(arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    sequences, _, *heads = (q := arguments["q"]).shape
    packed = {"q": replace(q, shape=(tokens, *heads)), "cu_seqlens": offsets(sequences, tokens)}
    return arguments | packed


def _case(op: Any, label: str, build: Any, *sizes: Any, **options: Any) -> Case:
    return Case(op, label, lambda n: build(n, *sizes, **options), rounds_weights=True)


def _cross(tokens: int, *sizes: Any, **options: Any) -> dict[str, Any]:
    keys = packed(tokens + 90, *sizes)
    own = {"k": keys["k"], "v": keys["v"], "cu_seqlens_k": keys["cu_seqlens"]}
    return packed(tokens, *sizes, **options) | own


def _varlen(label: str, *sizes: Any, kernel: str = "pallas", **options: Any) -> Case:
    def arguments(rows: int) -> dict[str, Any]:
        return packed(rows, *sizes, **options)

    return Case(varlen_attention, label, arguments, kernel, rounds_weights=sizes[-1] != F32)


def _paged(label: str, *sizes: Any, **options: Any) -> Case:
    return _case(paged_attention, label, paged, *sizes, **options)


CASES = (
    _varlen("4/2 x 64, window", (4, 2), 64, window=16),
    _varlen("4/1 x 128, causal with lse", (4, 1), 128, causal=True, return_lse=True),
    _varlen("2/2 x 256 f16, rope", (2, 2), 256, F16, rotary=64, window=(40, 3)),
    _varlen("3/3 x 96 and 40, rope", (3, 3), 96, value_dim=40, rotary=96, out_dtype=F32),
    _varlen("12/12 x 64 f32, rope", (12, 12), 64, F32, kernel="triton", rotary=64, window=64),
    _varlen("8/2 x 128, causal", (8, 2), 128, kernel="triton", causal=True, return_lse=True),
    _varlen("2/1 x 250 f32", (2, 1), 250, F32, kernel="triton", value_dim=7, rotary=6),
    _varlen(
        "4/2 x 100, soft-cap, sinks",
        (4, 2),
        100,
        causal=True,
        softcap=2.0,
        sinks=sinks(4),
        return_lse=True,
    ),
    _varlen(
        "2/1 x 80 f32, soft-cap, sinks",
        (2, 1),
        80,
        F32,
        kernel="triton",
        softcap=2.0,
        sinks=sinks(2),
    ),
    _case(
        varlen_attention,
        "2/1 x 192, key offsets",
        _cross,
        (2, 1),
        192,
        causal=True,
        return_lse=True,
    ),
    _paged("4/2 x 64", (4, 2), 64, pages=5),
    _paged("32/1 x 128 f16, 3 queries", (32, 1), 128, F16, queries=3, page_size=128, pages=2),
    _paged("8/1 x 256, window", (8, 1), 256, queries=8, page_size=32, window=70),
    _paged("4/1 x 128, FP8 cache", (4, 1), 128, stored=E4M3, page_size=64, pages=2),
    _paged("4/1 x 64, FP8 cache, 4 queries", (4, 1), 64, stored=E4M3, queries=4, pages=5),
    _paged("8/1 x 64, sinks, window, lse", (8, 1), 64, sinks=sinks(8), window=127, return_lse=True),
    _paged(
        "4/2 x 128, FP8 scales, soft-cap", (4, 2), 128, stored=E4M3, softcap=3.0, **cache_scales()
    ),
    _paged("14/2 x 100, pages of 1", (14, 2), 100, queries=2, page_size=1, pages=300),
    _paged(
        "3/1 x 160 f16, E5M2 scales, pages of 24",
        (3, 1),
        160,
        F16,
        stored=E5M2,
        page_size=24,
        **cache_scales(),
    ),
    _case(paged_attention, "ragged 6/2 x 128, lse", ragged, (6, 2), 128, pages=24, return_lse=True),
    _case(
        paged_attention,
        "ragged 4/1 x 64, sinks, soft-cap, window",
        ragged,
        (4, 1),
        64,
        sinks=sinks(4),
        softcap=3.0,
        window=40,
    ),
    _case(
        paged_attention,
        "ragged 2/1 x 128, FP8 scales",
        ragged,
        (2, 1),
        128,
        stored=E4M3,
        **cache_scales(),
    ),
    _case(
        paged_attention,
        "2/1 x 64, tree of 4",
        lambda n: paged(n, (2, 1), 64, queries=4, tree_mask=trees(n, 4, nodes=4)),
    ),
    _case(
        paged_attention,
        "ragged 4/2 x 64, trees, window",
        lambda n: ragged(n, (4, 2), 64, window=20, tree_mask=trees(n, nodes=40)),
    ),
    _case(mla_attention, "16 heads", latent, 16, pages=10),
    _case(
        mla_attention,
        "40 heads f16, 2 queries, lse",
        latent,
        40,
        dtype=F16,
        queries=2,
        page_size=64,
        pages=3,
        return_lse=True,
    ),
    _case(
        mla_attention,
        "ragged, rank 64, FP8",
        lambda n: _packed_queries(latent(3, 3, 64, 16, stored=E4M3), n),
    ),
    _case(dot_product_attention, "4/2 x 64, causal", padded, 20, 20, (4, 2), 64, is_causal=True),
    _case(
        dot_product_attention,
        "2/2 x 80 f16, cross, window",
        padded,
        9,
        40,
        (2, 2),
        80,
        F16,
        local_window_size=(3, 20),
    ),
)
