"""The rows family, at the width of ModernBERT-base."""

from functools import partial

import pallas_ops as po
from benchmarks.ops import OpWorkload
from pallas_ops.check.case import Case
from pallas_ops.rows import cases

_ROWS, _WIDTH = 16384, 768
_ELEMENTS, _LABEL = _ROWS * _WIDTH, f"{_ROWS} x {_WIDTH}"

_GATHER = Case(po.gather_rows, f"{_LABEL} bf16", partial(cases.gathered, width=_WIDTH, size=50368))
_ADD = Case(po.add_type_rows, f"{_LABEL} f32", partial(cases.typed, width=_WIDTH, sequences=32))
_FEATURES = Case(
    po.decision_features, "32 sequences", partial(cases.marked, width=_WIDTH, sequences=32)
)
_NARROW = Case(po.to_float16, f"{_LABEL} f32", partial(cases.floats, width=_WIDTH))

WORKLOADS = (
    OpWorkload(_GATHER, _ROWS, bytes_moved=4 * _ELEMENTS),
    OpWorkload(_ADD, _ROWS, bytes_moved=8 * _ELEMENTS),
    OpWorkload(_FEATURES, _ROWS),
    OpWorkload(_NARROW, _ROWS, bytes_moved=6 * _ELEMENTS),
)
