"""The quantised formats at the shapes of real models."""

from functools import partial, wraps
from typing import Any

import numpy as np

from pallas_ops.check.case import BF16, E4M3, F16, F32, Case, Random, distinct, most_of, normal
from pallas_ops.quant import api
from pallas_ops.quant.api import (
    awq_marlin_repack,
    dequantize_fp8,
    gptq_marlin_repack,
    linear,
    quantize_fp8,
)
from pallas_ops.quant.groups import padded_shape


# A case has plain arrays for arguments and results, so these spell the quantised types out.
@wraps(api.quantize_nvfp4)
def quantize_nvfp4(**arguments: Any) -> tuple[Any, Any]:
    array = api.quantize_nvfp4(**arguments)
    return array.packed, array.scales


@wraps(api.dequantize_nvfp4)
def dequantize_nvfp4(packed: Any, scales: Any, global_scale: Any, **options: Any) -> Any:
    return api.dequantize_nvfp4(api.NVFP4Array(packed, scales, global_scale), **options)


@wraps(api.nvfp4_matmul)
def nvfp4_matmul(x: Any, codes: Any, weight_scales: Any, global_scale: Any, **options: Any) -> Any:
    return api.nvfp4_matmul(x, api.NVFP4Array(codes, weight_scales, global_scale), **options)


@wraps(api.marlin_matmul)
def marlin_matmul(
    x: Any, codes: Any, weight_scales: Any, zeros: Any, order: Any, layout: Any, **options: Any
) -> Any:
    weight = api.MarlinWeight(codes, weight_scales, zeros, order, **dict(layout))
    return api.marlin_matmul(x, weight, **options)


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


def _bits(*shape: int, dtype: Any) -> Random:
    limits = np.iinfo(dtype)
    return Random(shape, dtype, lambda rng, size: rng.integers(limits.min, limits.max + 1, size))


_GLOBAL_SCALE = normal(dtype=F32, mean=500, std=20)


def scaled(rows: int, width: int, dtype: Any = BF16) -> dict[str, Any]:
    return floats(rows, width, dtype, global_scale=_GLOBAL_SCALE)


def nvfp4(rows: int, width: int, dtype: Any = BF16) -> dict[str, Any]:
    return {
        "packed": _bits(rows, width // 2, dtype=np.uint8),
        "scales": normal(rows, width // 16, dtype=E4M3, mean=150, std=30),
        "global_scale": _GLOBAL_SCALE,
        "dtype": dtype,
    }


def gptq(count: int, k: int, n: int, bits: int, has_perm: bool = False) -> dict[str, Any]:
    """A stack of `count` weights, whose rows each come in an order of their own."""
    perm = Random((count, k), np.int32, lambda rng, size: rng.permutation(size + k)[:size] % k)
    qweight = _bits(count, k * bits // 32, n, dtype=np.int32)
    return {"qweight": qweight, "perm": perm if has_perm else None, "bits": bits}


def awq(count: int, k: int, n: int) -> dict[str, Any]:
    return {"qweight": _bits(count, k, n // 8, dtype=np.int32)}


def marlin_product(
    tokens: int,
    k: int,
    n: int,
    dtype: Any = BF16,
    *,
    bits: int = 4,
    group_size: int | None = 128,
    scale_dtype: Any = BF16,
    has_zeros: bool = False,
    has_perm: bool = False,
    **more: Any,
) -> dict[str, Any]:
    rows, columns = padded_shape((k, n), group_size)
    by_group = rows // (group_size or rows), columns // 64, 64
    scale = 0.1 / 2**bits
    zeros = Random(by_group, scale_dtype, lambda rng, size: rng.integers(0, 2**bits + 1, size))
    layout = {
        "group_size": group_size,
        "rows": k if has_perm or k < rows else None,
        "columns": n if n < columns else None,
    }
    return {
        "x": normal(tokens, k, dtype=dtype),
        "codes": _bits(rows // 16, columns // 64, 32 * bits, dtype=np.int32),
        "weight_scales": normal(*by_group, dtype=scale_dtype, mean=scale, std=scale / 4),
        "zeros": zeros if has_zeros else None,
        "order": distinct(k, high=k) if has_perm else None,
        "layout": tuple(layout.items()),
    } | more


def nvfp4_product(tokens: int, k: int, n: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    weight = nvfp4(n, k)
    return {
        "x": normal(tokens, k, dtype=dtype),
        "codes": weight["packed"],
        "weight_scales": weight["scales"],
        "global_scale": normal(dtype=F32, mean=20000, std=1000),
    } | more


def linear_product(
    tokens: int, k: int, n: int, dtype: Any = BF16, has_norm: bool = False, **more: Any
) -> dict[str, Any]:
    return {
        "x": normal(tokens, k, dtype=dtype, std=3 if has_norm else 1),
        "weight": normal(n, k, dtype=dtype, std=k**-0.5),
        "norm": normal(k, dtype=dtype, mean=1, std=0.2) if has_norm else None,
    } | more


def _marlin(label: str, *sizes: Any, **options: Any) -> Case:
    return Case(marlin_matmul, label, lambda n: marlin_product(n, *sizes, **options))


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
    _marlin("256x128, 4 bits", 256, 128),
    _marlin("576x192, AWQ", 576, 192, group_size=64, scale_dtype=F16, has_zeros=True),
    _marlin("192x200 f16, act-order", 192, 200, F16, group_size=32, has_perm=True),
    _marlin("1152x64, 8 bits by column", 1152, 64, bits=8, group_size=None),
    _marlin("320x64 f16, 8 bits", 320, 64, F16, bits=8, scale_dtype=F16, has_zeros=True),
    Case(
        marlin_matmul,
        "128x384, gated, residual",
        lambda n: marlin_product(n, 128, 384, gated=True, residual=normal(n, 192, std=0.05)),
    ),
    Case(nvfp4_matmul, "256x128 bf16", lambda n: nvfp4_product(n, 256, 128)),
    Case(nvfp4_matmul, "592x100 f16, gated", lambda n: nvfp4_product(n, 592, 100, F16, gated=True)),
    Case(linear, "256x128 bf16", lambda n: linear_product(n, 256, 128)),
    Case(linear, "576x400 f16, gated", lambda n: linear_product(n, 576, 400, F16, gated=True)),
    Case(
        linear,
        "1088x136, norm, residual",
        lambda n: linear_product(n, 1088, 136, has_norm=True, residual=normal(n, 136, std=0.5)),
        rounds_weights=True,
    ),
)
