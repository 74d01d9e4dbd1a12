"""The ops of a linear layer at Qwen3-Next's head size, on pools of states."""

from typing import Any

from pallas_ops.check.case import BF16, F16, F32, Case, Random, distinct, normal, offsets, updated
from pallas_ops.linear_attention.api import causal_conv1d, gated_delta_rule


def pooled(tokens: int, sequences: int, *shape: int, dtype: Any) -> dict[str, Any]:
    return {
        "cu_seqlens": offsets(sequences, tokens),
        "state": updated(normal(sequences + 1, *shape, dtype=dtype)),
        "slots": distinct(sequences, high=sequences + 1),
    }


def convolved(
    tokens: int, channels: int, dtype: Any = BF16, taps: int = 4, sequences: int = 3, **more: Any
) -> dict[str, Any]:
    arrays = {
        "x": normal(tokens, channels, dtype=dtype),
        "weight": normal(channels, taps, dtype=dtype),
    }
    return arrays | pooled(tokens, sequences, channels, taps - 1, dtype=dtype) | more


def recurring(
    tokens: int,
    heads: tuple[int, int],
    dim: int,
    dtype: Any = BF16,
    sequences: int = 3,
    **more: Any,
) -> dict[str, Any]:
    keys, gates = normal(tokens, heads[0], dim, dtype=dtype), (tokens, heads[1])
    arrays = {
        "q": keys,
        "k": keys,
        "v": normal(*gates, dim, dtype=dtype),
        "g": Random(gates, F32, lambda rng, size: -rng.exponential(0.05, size)),
        "beta": Random(gates, F32, lambda rng, size: rng.random(size)),
    }
    return arrays | pooled(tokens, sequences, heads[1], dim, dim, dtype=F32) | more


CASES = (
    Case(causal_conv1d, "256 bf16", lambda n: convolved(n, 256)),
    Case(causal_conv1d, "1030 f16, bias", lambda n: convolved(n, 1030, F16, 3, bias=normal(1030))),
    Case(gated_delta_rule, "2/2 x 64 bf16", lambda n: recurring(n, (2, 2), 64), is_recurrent=True),
    Case(
        gated_delta_rule,
        "1/2 x 128 f16",
        lambda n: recurring(n, (1, 2), 128, F16),
        is_recurrent=True,
    ),
)
