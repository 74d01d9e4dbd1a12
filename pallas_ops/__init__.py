"""Inference kernels for JAX on NVIDIA GPUs, as plain functions."""

from pallas_ops.activation.api import bias_act, gelu_and_mul, silu_and_mul, silu_and_mul_fp8
from pallas_ops.attention.api import merge_attention, varlen_attention
from pallas_ops.attention.dot_product import dot_product_attention
from pallas_ops.attention.paged_api import mla_attention, paged_attention
from pallas_ops.gemm.api import grouped_matmul, linear, marlin_matmul, nvfp4_matmul
from pallas_ops.linear_attention.api import causal_conv1d, gated_delta_rule
from pallas_ops.moe.api import (
    ExpertSort,
    fused_moe,
    grouped_topk,
    norm_and_route,
    router_gemm,
    shared_expert_gate,
    sort_by_expert,
    topk_softmax,
)
from pallas_ops.norm.api import (
    add_layer_norm,
    add_rms_norm,
    dual_rms_norm,
    gated_rms_norm,
    layer_norm,
    rms_norm,
)
from pallas_ops.quant.api import (
    FP8Weight,
    MarlinWeight,
    MXFP4Array,
    NVFP4Array,
    awq_marlin_repack,
    concatenate_weights,
    dequantize_fp8,
    dequantize_nvfp4,
    gptq_marlin_repack,
    marlin_permute_scales,
    quantize_fp8,
    quantize_mxfp4,
    quantize_nvfp4,
    stack_weights,
    swizzle_scales,
    unswizzle_scales,
)
from pallas_ops.quant.checkpoint.load import check_quantization, load_weights, open_weights
from pallas_ops.quant.checkpoint.save import save_weights
from pallas_ops.quant.scalar_type import ScalarType, scalar_types
from pallas_ops.rope.api import (
    apply_rope,
    apply_rope_and_cache,
    rope_cache,
    split_rope_and_cache,
    write_cache,
)
from pallas_ops.rows.api import add_type_rows, decision_features, gather_rows, to_float16
from pallas_ops.runtime.choice import FallbackWarning, implementation
from pallas_ops.runtime.explain import explain
from pallas_ops.runtime.sharding import GatherWarning
from pallas_ops.sampling.api import (
    LogProbs,
    apply_penalties,
    sample,
    sampling_probs,
    token_logprobs,
)
from pallas_ops.sampling.speculative import (
    Verified,
    verify_chain_greedy,
    verify_chain_rejection,
    verify_chain_sampling,
    verify_tree_greedy,
    verify_tree_sampling,
)
from pallas_ops.ternary.api import (
    HybridDecision,
    HybridPolicy,
    TernaryArray,
    hybrid_attention,
    quantize_ternary,
    ternary_attention,
    ternary_scores,
)

__version__ = "0.1.0"

__all__ = [
    "ExpertSort",
    "FP8Weight",
    "FallbackWarning",
    "GatherWarning",
    "HybridDecision",
    "HybridPolicy",
    "LogProbs",
    "MXFP4Array",
    "MarlinWeight",
    "NVFP4Array",
    "ScalarType",
    "TernaryArray",
    "Verified",
    "add_layer_norm",
    "add_rms_norm",
    "add_type_rows",
    "apply_penalties",
    "apply_rope",
    "apply_rope_and_cache",
    "awq_marlin_repack",
    "bias_act",
    "causal_conv1d",
    "check_quantization",
    "concatenate_weights",
    "decision_features",
    "dequantize_fp8",
    "dequantize_nvfp4",
    "dot_product_attention",
    "dual_rms_norm",
    "explain",
    "fused_moe",
    "gated_delta_rule",
    "gated_rms_norm",
    "gather_rows",
    "gelu_and_mul",
    "gptq_marlin_repack",
    "grouped_matmul",
    "grouped_topk",
    "hybrid_attention",
    "implementation",
    "layer_norm",
    "linear",
    "load_weights",
    "marlin_matmul",
    "marlin_permute_scales",
    "merge_attention",
    "mla_attention",
    "norm_and_route",
    "nvfp4_matmul",
    "open_weights",
    "paged_attention",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "quantize_ternary",
    "rms_norm",
    "rope_cache",
    "router_gemm",
    "sample",
    "sampling_probs",
    "save_weights",
    "scalar_types",
    "shared_expert_gate",
    "silu_and_mul",
    "silu_and_mul_fp8",
    "sort_by_expert",
    "split_rope_and_cache",
    "stack_weights",
    "swizzle_scales",
    "ternary_attention",
    "ternary_scores",
    "to_float16",
    "token_logprobs",
    "topk_softmax",
    "unswizzle_scales",
    "varlen_attention",
    "verify_chain_greedy",
    "verify_chain_rejection",
    "verify_chain_sampling",
    "verify_tree_greedy",
    "verify_tree_sampling",
    "write_cache",
]
