"""The public functions of the moe family: routing tokens, and applying their experts."""

from pallas_ops.moe.api.experts import fused_moe, shared_expert_gate
from pallas_ops.moe.api.routing import (
    ExpertSort,
    grouped_topk,
    norm_and_route,
    router_gemm,
    sort_by_expert,
    topk_softmax,
)

__all__ = [
    "ExpertSort",
    "fused_moe",
    "grouped_topk",
    "norm_and_route",
    "router_gemm",
    "shared_expert_gate",
    "sort_by_expert",
    "topk_softmax",
]
