"""The public functions of the quant family, one module a format."""

from pallas_ops.quant.api.fp8 import dequantize_fp8, quantize_fp8
from pallas_ops.quant.api.fp8_weight import FP8Weight
from pallas_ops.quant.api.joining import concatenate_weights, stack_weights
from pallas_ops.quant.api.marlin import awq_marlin_repack, gptq_marlin_repack, marlin_permute_scales
from pallas_ops.quant.api.marlin_weight import MarlinWeight
from pallas_ops.quant.api.mxfp4 import MXFP4Array, quantize_mxfp4
from pallas_ops.quant.api.nvfp4 import (
    NVFP4Array,
    dequantize_nvfp4,
    quantize_nvfp4,
    swizzle_scales,
    unswizzle_scales,
)

__all__ = [
    "FP8Weight",
    "MXFP4Array",
    "MarlinWeight",
    "NVFP4Array",
    "awq_marlin_repack",
    "concatenate_weights",
    "dequantize_fp8",
    "dequantize_nvfp4",
    "gptq_marlin_repack",
    "marlin_permute_scales",
    "quantize_fp8",
    "quantize_mxfp4",
    "quantize_nvfp4",
    "stack_weights",
    "swizzle_scales",
    "unswizzle_scales",
]
