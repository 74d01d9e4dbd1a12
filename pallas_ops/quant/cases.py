"""Block-scaled FP8 at the widths of real models."""

from typing import Any

from pallas_ops.check.case import BF16, E4M3, F16, F32, Case, most_of, normal
from pallas_ops.quant.api import dequantize_fp8, quantize_fp8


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
)
