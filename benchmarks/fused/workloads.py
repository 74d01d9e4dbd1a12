"""The fused ops, at the sizes that the whole models give them."""

from functools import partial

import pallas_ops as po
from benchmarks.ops import OpWorkload
from pallas_ops.check.case import F32, Case, Inputs, normal
from pallas_ops.gemm.cases import linear_product
from pallas_ops.norm.cases import add_layer
from pallas_ops.rope.cases import joined, rope

_ROWS, _WIDTH = 16384, 768


def _linear(tokens: int, k: int, n: int, *fused: str) -> OpWorkload:
    options: Inputs = {
        "has_norm": "norm" in fused,
        "gated": "gated" in fused,
        "residual": normal(tokens, n) if "residual" in fused else None,
        "out_dtype": F32 if "to f32" in fused else None,
    }
    label = ", ".join([f"{tokens} x {k} x {n}", *fused])
    case = Case(po.linear, label, partial(linear_product, k=k, n=n, **options))
    size = 2 * k * n if tokens <= 16 else None
    return OpWorkload(case, tokens, bytes_moved=size, implementation="pallas")


def _split(tokens: int, key_heads: int, *, norms: bool = False) -> OpWorkload:
    label = f"{tokens} x 32+{key_heads} x 128{', norms' * norms}"
    arguments = partial(joined, heads=(32, key_heads), dim=128, norms=norms)
    size = 2 * tokens * 128 * (2 * 32 + 6 * key_heads)
    return OpWorkload(Case(po.split_rope_and_cache, label, arguments), tokens, bytes_moved=size)


_NORM = Case(po.add_layer_norm, f"{_ROWS} x {_WIDTH}", partial(add_layer, width=_WIDTH))
_ROPE = Case(po.apply_rope, f"{_ROWS} x 12+12 x 64", partial(rope, heads=(12, 12), dim=64))

WORKLOADS = (
    _linear(1, 4096, 6144, "norm"),
    _linear(16, 4096, 28672, "norm", "gated"),
    _linear(16, 14336, 4096, "residual"),
    *(_linear(tokens, 4096, 128256, "to f32") for tokens in (1, 16)),
    _linear(4096, 4096, 4096, "residual"),
    _split(16, 8),
    _split(_ROWS, 4, norms=True),
    OpWorkload(_NORM, _ROWS, bytes_moved=8 * _ROWS * _WIDTH),
    OpWorkload(_ROPE, _ROWS, bytes_moved=8 * _ROWS * _WIDTH),
)
