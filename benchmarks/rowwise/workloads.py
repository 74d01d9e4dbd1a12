"""The row ops on many rows of bf16, where memory bounds them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import pallas_ops as po
from benchmarks import timing
from benchmarks.ops import COPY, XLA, OpWorkload, Peer, least_bytes
from pallas_ops.activation.cases import biased, fused
from pallas_ops.check.case import Case, Random
from pallas_ops.norm.cases import add, dual, layer, rms
from pallas_ops.quant.cases import codes, floats
from pallas_ops.rope.cases import cached, rope

_ROWS = 16384


def _prefill(tokens: int, **arguments: Any) -> dict[str, Any]:
    """Returns `cached` with the consecutive slots that fill the pages of a prompt."""
    slots = Random((tokens,), np.int32, lambda rng, size: np.arange(size))
    return cached(tokens, **arguments) | {"slots": slots}


def at_width(width: int) -> Iterator[Case]:
    def case(op: Any, arguments: Any, label: str = "", **options: Any) -> Case:
        return Case(op, f"{width} {label}".strip(), partial(arguments, width=width, **options))

    def heads(op: Any, arguments: Any, label: str = "", **options: Any) -> Case:
        label = f"{width // 128}+8 x 128 {label}".strip()
        return Case(op, label, partial(arguments, heads=(width // 128, 8), dim=128, **options))

    yield case(po.rms_norm, rms)
    yield case(po.add_rms_norm, add)
    yield case(po.layer_norm, layer)
    yield heads(po.apply_rope, rope)
    yield heads(po.apply_rope, rope, "interleaved", interleaved=True)
    yield heads(po.apply_rope_and_cache, _prefill)
    yield case(po.silu_and_mul, fused)
    yield case(po.gelu_and_mul, fused)
    yield case(po.bias_act, biased, "gelu", activation="gelu")
    yield case(po.silu_and_mul_fp8, fused)
    yield case(po.silu_and_mul_fp8, fused, "transposed", transpose_scales=True)
    yield case(po.quantize_fp8, floats)
    yield case(po.dequantize_fp8, codes)


DUAL = Case(po.dual_rms_norm, "1536+512", partial(dual, widths=(1536, 512)))


def _streamed(case: Case, copy_share: float = 0.95) -> OpWorkload:
    """Within 2% of a peer counts as level with it."""
    return OpWorkload(
        case,
        _ROWS,
        {COPY: copy_share, XLA: 0.98, "torch.compile": 0.98},
        peers=[Peer("torch", "rowwise", "contenders", {"op": case.op.__name__})],
        bytes_moved=least_bytes(case, _ROWS),
        clock=timing.STREAMING,
        reference=XLA,
    )


WORKLOADS = (
    *(
        _streamed(case)
        for pair in zip(at_width(4096), at_width(7168), strict=True)
        for case in pair
    ),
    _streamed(DUAL, copy_share=0.9),
)
