"""Attention at the head shapes of real models."""

from typing import Any

from pallas_ops.attention.api import paged_attention, varlen_attention
from pallas_ops.check.case import BF16, E4M3, F16, F32, Case, integers, normal, offsets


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


def _varlen(label: str, *sizes: Any, kernel: str = "pallas", **options: Any) -> Case:
    def arguments(rows: int) -> dict[str, Any]:
        return packed(rows, *sizes, **options)

    return Case(varlen_attention, label, arguments, kernel, rounds_weights=sizes[-1] != F32)


def _paged(label: str, *sizes: Any, **options: Any) -> Case:
    return Case(paged_attention, label, lambda n: paged(n, *sizes, **options), rounds_weights=True)


CASES = (
    _varlen("4/2 x 64, window", (4, 2), 64, window=16),
    _varlen("4/1 x 128, causal with lse", (4, 1), 128, causal=True, return_lse=True),
    _varlen("2/2 x 256 f16, rope", (2, 2), 256, F16, rotary=64, window=(40, 3)),
    _varlen("3/3 x 96 and 40, rope", (3, 3), 96, value_dim=40, rotary=96, out_dtype=F32),
    _varlen("12/12 x 64 f32, rope", (12, 12), 64, F32, kernel="triton", rotary=64, window=64),
    _varlen("8/2 x 128, causal", (8, 2), 128, kernel="triton", causal=True, return_lse=True),
    _varlen("2/1 x 250 f32", (2, 1), 250, F32, kernel="triton", value_dim=7, rotary=6),
    _paged("4/2 x 64", (4, 2), 64, pages=5),
    _paged("32/1 x 128 f16, 3 queries", (32, 1), 128, F16, queries=3, page_size=128, pages=2),
    _paged("8/1 x 256, window", (8, 1), 256, queries=8, page_size=32, window=70),
    _paged("4/1 x 128, FP8 cache", (4, 1), 128, stored=E4M3, page_size=64, pages=2),
    _paged("4/1 x 64, FP8 cache, 4 queries", (4, 1), 64, stored=E4M3, queries=4, pages=5),
)
