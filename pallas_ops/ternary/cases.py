"""The ternary ops, with the keys' arrays as arguments of their own."""

from typing import Any

import jax.numpy as jnp

from pallas_ops.check.case import BF16, F16, F32, Case, Random, integers, normal
from pallas_ops.ternary import api


def quantize_ternary(**arguments: Any) -> tuple[Any, ...]:
    array = api.quantize_ternary(**arguments)
    return array.plus, array.minus, array.scales


def ternary_scores(q: Any, plus: Any, minus: Any, key_scales: Any, **more: Any) -> Any:
    return api.ternary_scores(q, api.TernaryArray(plus, minus, key_scales, q.shape[-1]), **more)


def ternary_attention(q: Any, plus: Any, minus: Any, key_scales: Any, **more: Any) -> Any:
    return api.ternary_attention(q, api.TernaryArray(plus, minus, key_scales, q.shape[-1]), **more)


def floats(rows: int, dim: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return {"x": normal(rows, dim, dtype=dtype)} | more


def scored(
    batch: int,
    queries: int,
    keys: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    *,
    is_shared: bool = False,
    **more: Any,
) -> dict[str, Any]:
    """The planes are any bits. One that is set in both counts as 0, as does one past `dim`."""
    rows = (keys, heads[1]) if is_shared else (batch, keys, heads[1])
    plane = Random(
        (*rows, -(-dim // 32)), jnp.uint32, lambda rng, size: rng.integers(2**32, size=size)
    )
    return {
        "q": normal(batch, queries, heads[0], dim, dtype=dtype),
        "plus": plane,
        "minus": plane,
        "key_scales": normal(*rows, dtype=F32, mean=1.5, std=0.2),
    } | more


def attended(
    batch: int, *sizes: Any, value_dim: int | None = None, is_cache: bool = False, **more: Any
) -> dict[str, Any]:
    arguments, (_, keys, heads, dim, *_) = scored(batch, *sizes, **more), sizes
    v = normal(batch, keys, heads[1], value_dim or dim, dtype=arguments["q"].dtype)
    limits = ["lengths", *["offset"] * more.get("causal", False)] if is_cache else []
    return arguments | {"v": v} | dict.fromkeys(limits, integers(batch, high=keys + 1))


def _quantized(label: str, *sizes: Any, has_ties: bool = False, **options: Any) -> Case:
    return Case(quantize_ternary, label, lambda n: floats(n, *sizes, **options), has_ties=has_ties)


def _attention(label: str, *sizes: Any, **options: Any) -> Case:
    def arguments(rows: int) -> dict[str, Any]:
        return attended(rows, *sizes, **options)

    return Case(ternary_attention, label, arguments, rounds_weights=sizes[-1] != F32)


CASES = (
    _quantized("128 bf16", 128),
    _quantized("80 f32, percentile", 80, F32, calibration="percentile", param=60),
    _quantized("200 f16, meanstd", 200, F16, calibration="meanstd", param=-0.3, has_ties=True),
    _quantized("8 bf16, manual", 8, calibration="manual", param=0.5),
    Case(ternary_scores, "4/2 x 128", lambda n: scored(n, 2, 40, (4, 2), 128)),
    Case(
        ternary_scores,
        "3/1 x 72 f32, shared, causal",
        lambda n: scored(n, 3, 130, (3, 1), 72, F32, is_shared=True, causal=True),
    ),
    _attention("4/2 x 64, a cache", 1, 72, (4, 2), 64, is_cache=True),
    _attention("4/1 x 128, causal", 20, 150, (4, 1), 128, causal=True, is_cache=True),
    _attention("4/4 x 64, 9 queries", 9, 70, (4, 4), 64, float_queries=True),
    _attention("1/1 x 200 f16, float", 2, 70, (1, 1), 200, F16, float_queries=True, is_shared=True),
    _attention("2/1 x 80 f32, float", 3, 70, (2, 1), 80, F32, float_queries=True, value_dim=20),
)
