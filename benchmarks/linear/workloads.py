"""The ops of a Qwen3-Next linear layer, beside FLA."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import pallas_ops as po
from benchmarks.attention.workloads import PROMPTS, log_uniform
from benchmarks.ops import COPY, XLA, OpWorkload, Peer, fixed, least_bytes
from pallas_ops.check.case import Case, Inputs
from pallas_ops.linear_attention import cases
from pallas_ops.norm.cases import gated

FLA = "FLA"
_HEADS, _DIM, _ROWS = (16, 32), 128, 16384


def _delta_rule(
    label: str, lengths: Sequence[int], targets: Mapping[str, float], heads: Any = _HEADS
) -> OpWorkload:
    def arguments(rows: int) -> Inputs:
        inputs = cases.recurring(rows, heads, _DIM, sequences=len(lengths))
        return inputs | {"cu_seqlens": fixed(np.cumsum([0, *lengths]))}

    case, states = Case(po.gated_delta_rule, label, arguments), len(lengths) * heads[1] * _DIM**2
    tokens = sum(lengths) * 2 * sum(heads) * _DIM
    return OpWorkload(
        case,
        int(sum(lengths)),
        targets,
        peers=[Peer("fla", "fla", "gated_delta_rule")],
        bytes_moved=2 * 4 * states + 2 * tokens if COPY in targets else None,
        reference=XLA,
    )


def _by_row(op: Any, label: str, arguments: Any) -> OpWorkload:
    case = Case(op, f"{_ROWS} x {label}", arguments)
    return OpWorkload(
        case,
        _ROWS,
        {COPY: 0.9},
        bytes_moved=least_bytes(case, _ROWS),
        reference=XLA,
    )


def _convolved(rows: int) -> Inputs:
    offsets = {"cu_seqlens": fixed(np.cumsum([0, *PROMPTS]))}
    return cases.convolved(rows, 8192, sequences=len(PROMPTS)) | offsets


def _drawn(seed: int) -> OpWorkload:
    """Heads and lengths that nothing was tuned on."""
    rng = np.random.default_rng([2, seed])
    keys = int(rng.integers(4, 24))
    heads, count = (keys, keys * int(rng.integers(1, 4))), int(rng.integers(2, 24))
    lengths = [1] * count if seed % 2 else log_uniform(32, 2048, count, seed)
    label = f"drawn, {sum(lengths)} in {count}, {heads[0]}/{heads[1]} heads"
    return _delta_rule(label, lengths, {}, heads)


WORKLOADS = (
    _delta_rule("4096", [4096], {FLA: 1.3}),
    _delta_rule("prompts", PROMPTS, {FLA: 1.3}),
    _delta_rule("a step of 1", [1], {FLA: 1}),
    _delta_rule("a step of 32", [1] * 32, {COPY: 0.95}),
    *map(_drawn, range(2)),
    _by_row(po.causal_conv1d, "8192", _convolved),
    _by_row(po.gated_rms_norm, "32 x 128", lambda rows: gated(rows, _HEADS[1], _DIM)),
)
