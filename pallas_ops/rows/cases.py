"""The row ops at the widths of real encoders."""

from typing import Any

from pallas_ops.check.case import BF16, F16, F32, Case, integers, most_of, normal, offsets
from pallas_ops.rows.api import add_type_rows, decision_features, gather_rows, to_float16


def gathered(
    rows: int, width: int, dtype: Any = BF16, size: int = 50, **more: Any
) -> dict[str, Any]:
    ids = integers(rows, low=-(size // 50), high=size + size // 50)
    return {"ids": ids, "table": normal(size, width, dtype=dtype)} | more


def typed(
    rows: int, width: int, dtype: Any = F32, sequences: int = 3, **more: Any
) -> dict[str, Any]:
    return {
        "x": normal(rows, width, dtype=dtype),
        "table": normal(3, width, dtype=F32),
        "types": integers(sequences, high=3),
        "cu_seqlens": offsets(sequences, rows),
    } | more


def marked(
    rows: int, width: int, dtype: Any = F32, sequences: int = 7, **more: Any
) -> dict[str, Any]:
    return {
        "hidden": normal(rows, width, dtype=dtype),
        "logits": normal(4 * sequences, dtype=dtype, std=3),
        "cu_seqlens": offsets(sequences, rows),
        "cu_markers": offsets(sequences, 4 * sequences),
    } | more


def floats(rows: int, width: int, dtype: Any = F32, **more: Any) -> dict[str, Any]:
    return {"x": normal(rows, width, dtype=dtype)} | more


CASES = (
    Case(gather_rows, "768 bf16", lambda n: gathered(n, 768)),
    Case(gather_rows, "200 f32 padded", lambda n: gathered(n, 200, F32, num_rows=most_of(n))),
    Case(add_type_rows, "768 f32", lambda n: typed(n, 768)),
    Case(add_type_rows, "96 f16 padded", lambda n: typed(n, 96, F16, num_rows=most_of(n))),
    Case(decision_features, "768 f32", lambda n: marked(n, 768)),
    Case(
        decision_features,
        "50 bf16 padded with out",
        lambda n: marked(n, 50, BF16, num_sequences=most_of(7), out=normal(7, 54, dtype=F32)),
    ),
    Case(to_float16, "768 f32", lambda n: floats(n, 768)),
    Case(to_float16, "1000 bf16 padded", lambda n: floats(n, 1000, BF16, num_rows=most_of(n))),
)
