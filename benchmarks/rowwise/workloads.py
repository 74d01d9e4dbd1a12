"""What is timed, and the targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

import pallas_ops as po
from pallas_ops.activation.cases import biased, fused
from pallas_ops.check.case import Case, Inputs, Random
from pallas_ops.norm.cases import add, dual, layer, rms
from pallas_ops.quant.cases import codes, floats
from pallas_ops.rope.cases import cached, rope

LARGE_ROWS = 16384
SMALL_ROWS = (1, 8, 64)


@dataclass(frozen=True)
class Workload:
    """A case in bf16.

    Attributes:
      copy_share: The target at `LARGE_ROWS`, as a share of the copy bandwidth.
      small_speedup: The target at `SMALL_ROWS`: XLA's time over that of the default choice.
    """

    case: Case
    copy_share: float = 0.95
    small_speedup: float = 1 / 1.05

    def bytes_moved(self, rows: int) -> int:
        """The least traffic possible: each input read once, and each result written once."""
        inputs: Inputs = self.case.types(rows)
        results = jax.eval_shape(self.case.function("xla"), inputs)
        if "k_cache" in inputs:  # Of a KV cache, only the new rows are touched.
            results = (*results[:2], inputs["k"], inputs["v"])
        read = [x for name, x in inputs.items() if name not in self.case.in_place]
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((read, results)))


def _prefill(tokens: int, **arguments: Any) -> dict[str, Any]:
    """`cached`, with the consecutive slots that fill the pages of a prompt."""
    slots = Random((tokens,), np.int32, lambda rng, size: np.arange(size))
    return cached(tokens, **arguments) | {"slots": slots}


def _at_width(width: int) -> Iterator[Workload]:
    def case(op: Any, arguments: Any, label: str = "", **options: Any) -> Case:
        return Case(op, f"{width} {label}".strip(), partial(arguments, width=width, **options))

    def heads(op: Any, arguments: Any, label: str = "", **options: Any) -> Case:
        label = f"{width // 128}+8 x 128 {label}".strip()
        return Case(op, label, partial(arguments, heads=(width // 128, 8), dim=128, **options))

    yield Workload(case(po.rms_norm, rms))
    yield Workload(case(po.add_rms_norm, add))
    yield Workload(case(po.layer_norm, layer))
    yield Workload(heads(po.apply_rope, rope))
    yield Workload(heads(po.apply_rope, rope, "interleaved", interleaved=True))
    yield Workload(heads(po.apply_rope_and_cache, _prefill), small_speedup=1.4)
    yield Workload(case(po.silu_and_mul, fused))
    yield Workload(case(po.gelu_and_mul, fused))
    yield Workload(case(po.bias_act, biased, "gelu", activation="gelu"))
    yield Workload(case(po.silu_and_mul_fp8, fused), small_speedup=1.4)
    yield Workload(
        case(po.silu_and_mul_fp8, fused, "transposed", transpose_scales=True), small_speedup=1.4
    )
    yield Workload(case(po.quantize_fp8, floats))
    yield Workload(case(po.dequantize_fp8, codes))


_DUAL = Case(po.dual_rms_norm, "1536+512", partial(dual, widths=(1536, 512)))

WORKLOADS = (
    *(w for pair in zip(_at_width(4096), _at_width(7168), strict=True) for w in pair),
    Workload(_DUAL, copy_share=0.9, small_speedup=1.4),
)
