"""The quantised formats at the shapes of real models."""

from functools import partial, wraps
from typing import Any

import numpy as np

from pallas_ops.check.case import BF16, E4M3, F16, F32, Case, Random, most_of, normal
from pallas_ops.quant import api
from pallas_ops.quant.api import (
    awq_marlin_repack,
    dequantize_fp8,
    gptq_marlin_repack,
    quantize_fp8,
)


# A case has plain arrays for arguments and results, so these spell the quantised types out.
@wraps(api.quantize_nvfp4)
def quantize_nvfp4(**arguments: Any) -> tuple[Any, Any]:
    array = api.quantize_nvfp4(**arguments)
    return array.packed, array.scales


@wraps(api.dequantize_nvfp4)
def dequantize_nvfp4(packed: Any, scales: Any, global_scale: Any, **options: Any) -> Any:
    return api.dequantize_nvfp4(api.NVFP4Array(packed, scales, global_scale), **options)


def floats(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return {"x": normal(rows, width, dtype=dtype)} | more


def codes(
    rows: int, width: int, dtype: Any = BF16, transpose_scales: bool = False, **more: Any
) -> dict[str, Any]:
    shape = (width // 128, rows) if transpose_scales else (rows, width // 128)
    return {
        "q": normal(rows, width, dtype=E4M3, std=50),
        "scales": normal(*shape, dtype=F32, mean=0.01, std=0.002),
        "dtype": dtype,
        "transpose_scales": transpose_scales,
    } | more


def random_bits(*shape: int, dtype: Any) -> Random:
    limits = np.iinfo(dtype)
    return Random(shape, dtype, lambda rng, size: rng.integers(limits.min, limits.max + 1, size))


_GLOBAL_SCALE = normal(dtype=F32, mean=500, std=20)


def scaled(rows: int, width: int, dtype: Any = BF16) -> dict[str, Any]:
    return floats(rows, width, dtype, global_scale=_GLOBAL_SCALE)


def nvfp4(rows: int, width: int, dtype: Any = BF16) -> dict[str, Any]:
    return {
        "packed": random_bits(rows, width // 2, dtype=np.uint8),
        "scales": normal(rows, width // 16, dtype=E4M3, mean=150, std=30),
        "global_scale": _GLOBAL_SCALE,
        "dtype": dtype,
    }


def gptq(count: int, k: int, n: int, bits: int, has_perm: bool = False) -> dict[str, Any]:
    """A stack of `count` weights, whose rows each come in an order of their own."""
    perm = Random((count, k), np.int32, lambda rng, size: rng.permutation(size + k)[:size] % k)
    qweight = random_bits(count, k * bits // 32, n, dtype=np.int32)
    return {"qweight": qweight, "perm": perm if has_perm else None, "bits": bits}


def awq(count: int, k: int, n: int) -> dict[str, Any]:
    return {"qweight": random_bits(count, k, n // 8, dtype=np.int32)}


_cuda = partial(Case, kernel="cuda")

CASES = (
    Case(quantize_fp8, "7168 bf16", lambda n: floats(n, 7168)),
    Case(
        quantize_fp8, "1152 f16 transposed", lambda n: floats(n, 1152, F16, transpose_scales=True)
    ),
    Case(
        quantize_fp8,
        "256 f32 padded with out",
        lambda n: floats(
            n,
            256,
            F32,
            num_rows=most_of(n),
            out=(normal(n, 256, dtype=E4M3), normal(n, 2, dtype=F32)),
        ),
    ),
    Case(dequantize_fp8, "4096 bf16", lambda n: codes(n, 4096)),
    Case(
        dequantize_fp8, "1152 f16 transposed", lambda n: codes(n, 1152, F16, transpose_scales=True)
    ),
    Case(dequantize_fp8, "256 f32 padded", lambda n: codes(n, 256, F32, num_rows=most_of(n))),
    Case(quantize_nvfp4, "576 bf16", lambda n: scaled(n, 576)),
    Case(quantize_nvfp4, "7168 f16", lambda n: scaled(n, 7168, F16)),
    Case(quantize_nvfp4, "1040 f32", lambda n: scaled(n, 1040, F32)),
    Case(dequantize_nvfp4, "576 bf16", lambda n: nvfp4(n, 576)),
    Case(dequantize_nvfp4, "7168 f16", lambda n: nvfp4(n, 7168, F16)),
    Case(dequantize_nvfp4, "80 f32", lambda n: nvfp4(n, 80, F32)),
    _cuda(gptq_marlin_repack, "32x128, 4 bits, act-order", lambda n: gptq(n, 32, 128, 4, True)),
    _cuda(gptq_marlin_repack, "576x1536, 4 bits", lambda n: gptq(n, 576, 1536, 4)),
    _cuda(gptq_marlin_repack, "192x2880, 8 bits", lambda n: gptq(n, 192, 2880, 8)),
    _cuda(gptq_marlin_repack, "1536x576, 8 bits, act-order", lambda n: gptq(n, 1536, 576, 8, True)),
    _cuda(awq_marlin_repack, "48x64", lambda n: awq(n, 48, 64)),
    _cuda(awq_marlin_repack, "576x2880", lambda n: awq(n, 576, 2880)),
)
