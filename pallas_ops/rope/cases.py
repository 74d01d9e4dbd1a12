"""Rope at the head counts and sizes of real models, and at awkward rotary widths."""

from typing import Any

from pallas_ops.check.case import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    Case,
    distinct,
    integers,
    most_of,
    normal,
    updated,
)
from pallas_ops.rope.api import apply_rope, apply_rope_and_cache, split_rope_and_cache

_POSITIONS = 4096
_PAGE = 16


def rope(
    tokens: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    rotary: int | None = None,
    **more: Any,
) -> dict[str, Any]:
    return {
        "q": normal(tokens, heads[0], dim, dtype=dtype),
        "k": normal(tokens, heads[1], dim, dtype=dtype),
        "positions": integers(tokens, high=_POSITIONS),
        "cache": normal(_POSITIONS, rotary or dim, dtype=F32),
    } | more


def cached(
    tokens: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    stored: Any = None,
    value_dim: int | None = None,
    **more: Any,
) -> dict[str, Any]:
    pages, value_dim = tokens // _PAGE + 1, value_dim or dim
    return {
        "v": normal(tokens, heads[1], value_dim, dtype=dtype),
        "k_cache": updated(normal(pages, _PAGE, heads[1], dim, dtype=stored or dtype)),
        "v_cache": updated(normal(pages, _PAGE, heads[1], value_dim, dtype=stored or dtype)),
        "slots": distinct(tokens, low=-1, high=pages * _PAGE + 1),
    } | rope(tokens, heads, dim, dtype, **more)


def joined(
    tokens: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    norms: bool = False,
    **more: Any,
) -> dict[str, Any]:
    apart = cached(tokens, heads, dim, dtype, **more)
    weights = {name: normal(dim, dtype=dtype, mean=1) for name in ("q_norm", "k_norm") if norms}
    qkv = normal(tokens, heads[0] + 2 * heads[1], dim, dtype=dtype)
    return (
        {"qkv": qkv}
        | {name: x for name, x in apart.items() if name not in ("q", "k", "v")}
        | weights
    )


_SCALES = {
    name: normal(dtype=F32, mean=x, std=x / 9) for name, x in (("k_scale", 0.01), ("v_scale", 3))
}

CASES = (
    Case(apply_rope, "32+8 x 128 bf16", lambda n: rope(n, (32, 8), 128)),
    Case(
        apply_rope,
        "32+8 x 128 f16 interleaved",
        lambda n: rope(n, (32, 8), 128, F16, interleaved=True),
    ),
    Case(apply_rope, "9+3 x 64 f32", lambda n: rope(n, (9, 3), 64, F32)),
    Case(apply_rope, "8+1 x 512 f16", lambda n: rope(n, (8, 1), 512, F16)),
    Case(apply_rope, "16+2 x 256, rotary 192", lambda n: rope(n, (16, 2), 256, rotary=192)),
    Case(apply_rope, "3+3 x 64, rotary 6", lambda n: rope(n, (3, 3), 64, rotary=6)),
    Case(
        apply_rope,
        "28+4 x 128 f32, rotary 96 interleaved padded",
        lambda n: rope(n, (28, 4), 128, F32, rotary=96, interleaved=True, num_rows=most_of(n)),
    ),
    Case(apply_rope_and_cache, "32+8 x 128 bf16", lambda n: cached(n, (32, 8), 128)),
    Case(
        apply_rope_and_cache,
        "9+3 x 64 f32 padded",
        lambda n: cached(n, (9, 3), 64, F32, num_rows=most_of(n)),
    ),
    Case(apply_rope_and_cache, "32+8 x 128 e4m3", lambda n: cached(n, (32, 8), 128, stored=E4M3)),
    Case(
        apply_rope_and_cache,
        "4+4 x 192/128 f16 e5m2, rotary 64 interleaved",
        lambda n: cached(n, (4, 4), 192, F16, E5M2, value_dim=128, rotary=64, interleaved=True),
    ),
    Case(
        apply_rope_and_cache,
        "8+2 x 64 e4m3 with scales",
        lambda n: cached(n, (8, 2), 64, stored=E4M3) | _SCALES,
    ),
    Case(
        split_rope_and_cache, "32+4 x 128 with norms", lambda n: joined(n, (32, 4), 128, norms=True)
    ),
    Case(
        split_rope_and_cache,
        "9+3 x 64 f16 interleaved padded",
        lambda n: joined(n, (9, 3), 64, F16, interleaved=True, num_rows=most_of(n)),
    ),
    Case(
        split_rope_and_cache,
        "6+1 x 128 e4m3, rotary 64 with norms",
        lambda n: joined(n, (6, 1), 128, norms=True, stored=E4M3, rotary=64),
    ),
    Case(
        split_rope_and_cache,
        "4+2 x 64 e4m3 with scales",
        lambda n: joined(n, (4, 2), 64, stored=E4M3) | _SCALES,
    ),
)
