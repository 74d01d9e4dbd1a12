"""The public functions of the quant family, one module a format."""

from pallas_ops.quant.api.fp8 import dequantize_fp8, quantize_fp8
from pallas_ops.quant.api.marlin import awq_marlin_repack, gptq_marlin_repack, marlin_permute_scales
from pallas_ops.quant.api.marlin_weight import MarlinWeight
from pallas_ops.quant.api.nvfp4 import (
    NVFP4Array,
    dequantize_nvfp4,
    quantize_nvfp4,
    swizzle_scales,
    unswizzle_scales,
)

__all__ = [
    "MarlinWeight",
    "NVFP4Array",
    "awq_marlin_repack",
    "dequantize_fp8",
    "dequantize_nvfp4",
    "gptq_marlin_repack",
    "marlin_permute_scales",
    "quantize_fp8",
    "quantize_nvfp4",
    "swizzle_scales",
    "unswizzle_scales",
]
