"""The activations at the widths of real models, and at awkward ones."""

from typing import Any

from pallas_ops.activation.api import bias_act, gelu_and_mul, silu_and_mul, silu_and_mul_fp8
from pallas_ops.check.case import BF16, F16, F32, Case, integers, most_of, normal


def fused(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return {"x": normal(rows, 2 * width, dtype=dtype, std=2)} | more


def apart(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return dict.fromkeys(("x", "up"), normal(rows, width, dtype=dtype, std=2)) | more


def biased(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return {"x": normal(rows, width, dtype=dtype, std=2), "bias": normal(width, dtype=F32)} | more


def experts(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return {
        "x": normal(3, rows, 2 * width, dtype=dtype),
        "counts": integers(3, high=rows + 1),
    } | more


CASES = (
    Case(silu_and_mul, "7168 bf16", lambda n: fused(n, 7168)),
    Case(silu_and_mul, "1536 f32 apart", lambda n: apart(n, 1536, F32)),
    Case(silu_and_mul, "3420 f16", lambda n: fused(n, 3420, F16)),
    Case(silu_and_mul, "2880 padded", lambda n: fused(n, 2880, num_rows=most_of(n))),
    Case(gelu_and_mul, "1152 bf16", lambda n: fused(n, 1152)),
    Case(gelu_and_mul, "2624 f32", lambda n: fused(n, 2624, F32)),
    Case(gelu_and_mul, "768 f32 tanh apart", lambda n: apart(n, 768, F32, approximate=True)),
    Case(
        gelu_and_mul,
        "1500 f32 to f16 padded",
        lambda n: fused(n, 1500, F32, out_dtype=F16, num_rows=most_of(n)),
    ),
    Case(bias_act, "4096 bf16 gelu", lambda n: biased(n, 4096, activation="gelu")),
    Case(bias_act, "768 f32 identity", lambda n: biased(n, 768, F32)),
    Case(bias_act, "333 silu, no bias", lambda n: biased(n, 333, bias=None, activation="silu")),
    Case(
        bias_act,
        "3000 f16 relu padded",
        lambda n: biased(n, 3000, F16, activation="relu", num_rows=most_of(n)),
    ),
    Case(silu_and_mul_fp8, "2048 bf16", lambda n: fused(n, 2048)),
    Case(
        silu_and_mul_fp8, "768 f32 transposed", lambda n: fused(n, 768, F32, transpose_scales=True)
    ),
    Case(silu_and_mul_fp8, "256 f16 experts", lambda n: experts(n, 256, F16)),
    Case(
        silu_and_mul_fp8, "384 experts transposed", lambda n: experts(n, 384, transpose_scales=True)
    ),
)
