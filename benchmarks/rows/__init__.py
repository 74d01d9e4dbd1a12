"""The rows family at the width of ModernBERT-base, and fused ops at the sizes of their models."""

from functools import partial

import pallas_ops as po
from benchmarks.contest import Workload
from pallas_ops.check.case import Case
from pallas_ops.norm.cases import add_layer
from pallas_ops.rope.cases import joined, rope
from pallas_ops.rows import cases

_ROWS, _WIDTH = 16384, 768
_ELEMENTS, _LABEL = _ROWS * _WIDTH, f"{_ROWS} x {_WIDTH}"

_GATHER = Case(po.gather_rows, f"{_LABEL} bf16", partial(cases.gathered, width=_WIDTH, size=50368))
_ADD = Case(po.add_type_rows, f"{_LABEL} f32", partial(cases.typed, width=_WIDTH, sequences=32))
_FEATURES = Case(
    po.decision_features, "32 sequences", partial(cases.marked, width=_WIDTH, sequences=32)
)
_NARROW = Case(po.to_float16, f"{_LABEL} f32", partial(cases.floats, width=_WIDTH))
_NORM = Case(po.add_layer_norm, f"{_LABEL} bf16", partial(add_layer, width=_WIDTH))
_ROPE = Case(po.apply_rope, f"{_ROWS} x 12+12 x 64", partial(rope, heads=(12, 12), dim=64))


def _split(tokens: int, key_heads: int, norms: bool) -> Workload:
    label = f"{tokens} x 32+{key_heads} x 128{' with norms' * norms}"
    arguments = partial(joined, heads=(32, key_heads), dim=128, norms=norms)
    size = 2 * tokens * 128 * (2 * 32 + 6 * key_heads)
    return Workload(Case(po.split_rope_and_cache, label, arguments), tokens, bytes_moved=size)


WORKLOADS = (
    Workload(_GATHER, _ROWS, bytes_moved=4 * _ELEMENTS),
    Workload(_ADD, _ROWS, bytes_moved=8 * _ELEMENTS),
    Workload(_FEATURES, _ROWS),
    Workload(_NARROW, _ROWS, bytes_moved=6 * _ELEMENTS),
    Workload(_NORM, _ROWS, bytes_moved=8 * _ELEMENTS),
    Workload(_ROPE, _ROWS, bytes_moved=8 * _ELEMENTS),
    _split(16, 8, norms=False),
    _split(_ROWS, 8, norms=False),
    _split(_ROWS, 4, norms=True),
)
