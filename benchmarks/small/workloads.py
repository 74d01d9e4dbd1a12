"""The row ops on the few rows of a decoding step, where the gaps between launches count."""

from dataclasses import replace

import pallas_ops as po
from benchmarks import timing
from benchmarks.ops import XLA, OpWorkload
from benchmarks.rowwise.workloads import DUAL, at_width

_FUSED = po.dual_rms_norm, po.apply_rope_and_cache, po.silu_and_mul_fp8

WORKLOADS = tuple(
    OpWorkload(
        replace(case, label=f"{rows} x {case.label}"),
        rows,
        {XLA: 1.4 if case.op in _FUSED else 0.95},
        clock=timing.IN_LOOP,
        reference=XLA,
    )
    for case in (*at_width(4096), DUAL)
    for rows in (1, 64)
)
