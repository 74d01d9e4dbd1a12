"""The public names of the ternary family."""

from pallas_ops.ternary.api.array import TernaryArray, quantize_ternary
from pallas_ops.ternary.api.attention import ternary_attention, ternary_scores
from pallas_ops.ternary.api.hybrid import HybridDecision, HybridPolicy, hybrid_attention

__all__ = [
    "HybridDecision",
    "HybridPolicy",
    "TernaryArray",
    "hybrid_attention",
    "quantize_ternary",
    "ternary_attention",
    "ternary_scores",
]
