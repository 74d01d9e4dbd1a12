"""The norms at the widths of real models, and at awkward ones."""

from typing import Any

from pallas_ops.check.case import BF16, F16, F32, Case, most_of, normal
from pallas_ops.norm.api import (
    add_layer_norm,
    add_rms_norm,
    dual_rms_norm,
    gated_rms_norm,
    layer_norm,
    rms_norm,
)


def rms(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    arrays = {"x": normal(rows, width, dtype=dtype), "weight": normal(width, dtype=dtype, mean=1)}
    return arrays | more


def add(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return rms(rows, width, dtype, residual=normal(rows, width, dtype=dtype)) | more


def dual(rows: int, widths: tuple[int, int], dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    first, second = (rms(rows, width, dtype) for width in widths)
    arrays = {f"{name}1": x for name, x in first.items()} | {
        f"{name}2": x for name, x in second.items()
    }
    return arrays | more


def layer(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    x = normal(rows, width, dtype=dtype, mean=3)
    return rms(rows, width, dtype, x=x, bias=normal(width, dtype=dtype)) | more


def add_layer(rows: int, width: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    return layer(rows, width, dtype, residual=normal(rows, width, dtype=dtype)) | more


def gated(*shape: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    rows = normal(*shape, dtype=dtype)
    return rms(shape[0], shape[-1], dtype) | {"x": rows, "gate": rows} | more


CASES = (
    Case(rms_norm, "4096 bf16", lambda n: rms(n, 4096)),
    Case(rms_norm, "7168 f16", lambda n: rms(n, 7168, F16)),
    Case(rms_norm, "576 f32", lambda n: rms(n, 576, F32, eps=1e-5)),
    Case(rms_norm, "1152 Gemma", lambda n: rms(n, 1152, weight_offset=1.0)),
    Case(rms_norm, "16384 bf16", lambda n: rms(n, 16384)),
    Case(rms_norm, "3 heads of 128", lambda n: rms(n, 128, x=normal(n, 3, 128))),
    Case(rms_norm, "2880 padded", lambda n: rms(n, 2880, num_rows=most_of(n))),
    Case(add_rms_norm, "7168 bf16", lambda n: add(n, 7168)),
    Case(add_rms_norm, "2880 f16", lambda n: add(n, 2880, F16)),
    Case(
        add_rms_norm, "768 f32 residual", lambda n: add(n, 768, residual=normal(n, 768, dtype=F32))
    ),
    Case(add_rms_norm, "576 f32 padded", lambda n: add(n, 576, F32, num_rows=most_of(n))),
    Case(dual_rms_norm, "1536+512 bf16", lambda n: dual(n, (1536, 512))),
    Case(dual_rms_norm, "128+64 f16", lambda n: dual(n, (128, 64), F16, eps=1e-5)),
    Case(
        dual_rms_norm, "256+128 f32 padded", lambda n: dual(n, (256, 128), F32, num_rows=most_of(n))
    ),
    Case(gated_rms_norm, "4 heads of 128", lambda n: gated(n, 4, 128)),
    Case(
        gated_rms_norm, "200 f32, sigmoid", lambda n: gated(n, 200, dtype=F32, activation="sigmoid")
    ),
    Case(layer_norm, "4096 bf16", lambda n: layer(n, 4096)),
    Case(layer_norm, "768 f32 to f16", lambda n: layer(n, 768, F32, bias=None, out_dtype=F16)),
    Case(layer_norm, "1001 f16 to f32", lambda n: layer(n, 1001, F16, out_dtype=F32)),
    Case(
        layer_norm,
        "200 f32 padded with out",
        lambda n: layer(n, 200, F32, num_rows=most_of(n), out=normal(n, 200, dtype=F32)),
    ),
    Case(add_layer_norm, "1024 bf16", lambda n: add_layer(n, 1024)),
    Case(
        add_layer_norm,
        "768 f32 residual padded",
        lambda n: add_layer(
            n, 768, residual=normal(n, 768, dtype=F32), bias=None, num_rows=most_of(n)
        ),
    ),
)
