"""Converting weights between formats, which must match the reference bit for bit."""

from functools import partial

import pallas_ops as po
from benchmarks import timing
from benchmarks.ops import COPY, OpWorkload, is_equal, least_bytes
from pallas_ops.check.case import Case
from pallas_ops.quant import cases


def _streamed(case: Case, rows: int, copy_share: float | None = 0.8) -> OpWorkload:
    return OpWorkload(
        case,
        rows,
        {COPY: copy_share} if copy_share else {},
        bytes_moved=least_bytes(case, rows),
        clock=timing.STREAMING,
        is_right=is_equal,
    )


def _gptq(label: str, bits: int, has_perm: bool = False) -> Case:
    arguments = partial(cases.gptq, k=8192, n=28672, bits=bits, has_perm=has_perm)
    return Case(po.gptq_marlin_repack, f"8192x28672, {label}", arguments, "cuda")


_AWQ = Case(po.awq_marlin_repack, "8192x28672", partial(cases.awq, k=8192, n=28672), "cuda")
_QUANTIZE = partial(Case, cases.quantize_nvfp4)

WORKLOADS = (
    _streamed(_gptq("4 bits", 4), 1),
    _streamed(_gptq("8 bits", 8), 1),
    _streamed(_gptq("4 bits, act-order", 4, has_perm=True), 1, None),
    _streamed(_AWQ, 1),
    _streamed(_QUANTIZE("8192x8192", lambda n: cases.scaled(n, 8192)), 8192),
    _streamed(
        _QUANTIZE("8192x8192, swizzled", lambda n: cases.scaled(n, 8192) | {"swizzle": True}),
        8192,
        None,
    ),
    _streamed(_QUANTIZE("8192x8192, default scale", lambda n: cases.floats(n, 8192)), 8192, None),
    _streamed(Case(cases.dequantize_nvfp4, "8192x8192", lambda n: cases.nvfp4(n, 8192)), 8192),
)
