"""The routers of real models, and layers small enough to interpret."""

from typing import Any

from pallas_ops.check.case import BF16, F16, F32, Case, integers, most_of, normal
from pallas_ops.gemm.cases import mxfp4
from pallas_ops.moe.api import (
    fused_moe,
    grouped_topk,
    norm_and_route,
    router_gemm,
    shared_expert_gate,
    sort_by_expert,
    topk_softmax,
)


def projected(
    rows: int,
    experts: int,
    width: int,
    dtype: Any = BF16,
    weight_dtype: Any = F32,
    bias: bool = False,
) -> dict[str, Any]:
    x, weight = normal(rows, width, dtype=dtype), normal(experts, width, dtype=weight_dtype)
    return {"x": x, "weight": weight} | ({"bias": normal(experts, dtype=dtype)} if bias else {})


def normed(
    rows: int, experts: int, width: int, k: int, dtype: Any = BF16, bias: bool = False, **more: Any
) -> dict[str, Any]:
    return (
        projected(rows, experts, width, dtype, bias=bias)
        | {
            "norm": normal(width, dtype=dtype, mean=1, std=0.2),
            "weight": normal(experts, width, std=width**-0.5),
            "k": k,
        }
        | more
    )


def scored(
    rows: int, experts: int, k: int, dtype: Any = F32, bias: float = 0, **more: Any
) -> dict[str, Any]:
    biased = {"bias": normal(experts, dtype=F32, std=bias)} if bias else {}
    return {"logits": normal(rows, experts, dtype=dtype), "k": k} | biased | more


def chosen(rows: int, experts: int, k: int) -> dict[str, Any]:
    return {"ids": integers(rows, k, low=-1, high=experts + 1), "num_experts": experts}


def gated(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    tokens, weight = normal(rows, width, dtype=dtype), normal(width, dtype=dtype, std=width**-0.5)
    return {"shared": tokens, "x": tokens, "weight": weight} | more


def routed(
    rows: int, experts: int, k: int, width: int, inner: int, dtype: Any = BF16, **more: Any
) -> dict[str, Any]:
    return {
        "x": normal(rows, width, dtype=dtype),
        "weights": normal(rows, k, dtype=F32),
        "ids": integers(rows, k, low=-1, high=experts + more.get("expert_offset", 0) + 1),
        "gate_up": normal(experts, 2 * inner, width, dtype=dtype, std=width**-0.5),
        "down": normal(experts, width, inner, dtype=dtype, std=inner**-0.5),
    } | more


def gpt_oss(rows: int, experts: int, k: int, width: int) -> dict[str, Any]:
    return routed(rows, experts, k, width, width, activation="gpt_oss") | {
        "gate_up": mxfp4(experts, 2 * width, width),
        "down": mxfp4(experts, width, width),
        "gate_up_bias": normal(experts, 2 * width),
        "down_bias": normal(experts, width, std=0.1),
        "residual": normal(rows, width, std=0.1),
    }


_LONGCAT: dict[str, Any] = {
    "bias": 0.01,
    "renormalize": False,
    "scale": 6.0,
    "num_real_experts": 512,
}
DEEPSEEK: dict[str, Any] = {"bias": 0.1, "num_groups": 8, "top_groups": 4, "scale": 2.5}

CASES = (
    Case(router_gemm, "32x1024 bf16, f32", lambda n: projected(n, 32, 1024)),
    Case(router_gemm, "7x2884 f32, f16, bias", lambda n: projected(n, 7, 2884, F32, F16, True)),
    Case(topk_softmax, "8 of 256", lambda n: scored(n, 256, 8)),
    Case(topk_softmax, "4 of 60 bf16", lambda n: scored(n, 60, 4, BF16, renormalize=False)),
    Case(topk_softmax, "12 of 768, bias", lambda n: scored(n, 768, 12, **_LONGCAT), has_ties=True),
    # In half, a token's last bit could differ from the reference's, and move its weights.
    Case(
        norm_and_route,
        "4 of 32x1152 f32, bias",
        lambda n: normed(n, 32, 1152, 4, F32, bias=True),
        has_ties=True,
    ),
    Case(
        norm_and_route,
        "3 of 7x200 f32, offset",
        lambda n: normed(n, 7, 200, 3, F32, norm_offset=1.0, renormalize=False),
        has_ties=True,
    ),
    Case(grouped_topk, "8 of 256", lambda n: scored(n, 256, 8, **DEEPSEEK), has_ties=True),
    Case(sort_by_expert, "8 of 256", lambda n: chosen(n, 256, 8)),
    Case(sort_by_expert, "12 of 896", lambda n: chosen(n, 896, 12)),
    Case(shared_expert_gate, "2048 bf16", lambda n: gated(n, 2048)),
    Case(shared_expert_gate, "200 f32 padded", lambda n: gated(n, 200, F32, num_rows=most_of(n))),
    Case(fused_moe, "2 of 8, 128x64 bf16", lambda n: routed(n, 8, 2, 128, 64), rounds_weights=True),
    Case(
        fused_moe,
        "3 of 4, 200x72 f16, offset",
        lambda n: routed(n, 4, 3, 200, 72, F16, expert_offset=2),
        rounds_weights=True,
    ),
    Case(fused_moe, "2 of 4, MXFP4, biases", lambda n: gpt_oss(n, 4, 2, 160), rounds_weights=True),
)
