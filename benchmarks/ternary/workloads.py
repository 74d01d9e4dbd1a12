"""Ternary keys, beside ordinary attention to the same keys in bf16."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.attention.workloads import CUDNN
from benchmarks.ops import XLA, Form, OpWorkload
from pallas_ops.check.case import BF16, Case, Inputs, Random
from pallas_ops.references.ternary import QUERY_THRESHOLD, trits
from pallas_ops.ternary import cases

_HEADS, _DIM = (32, 8), 128


def _in_bf16(inputs: Inputs, float_queries: bool) -> tuple[jax.Array, ...]:
    q, k = (
        inputs["q"],
        trits(inputs["plus"], inputs["minus"], _DIM) * inputs["key_scales"][..., None],
    )
    q = q if float_queries else jnp.sign(q) * (jnp.abs(q) > QUERY_THRESHOLD)
    return q, k.astype(BF16), inputs["v"]


def _attention(
    batch: int, queries: int, keys: int, targets: Any, floats: bool = False
) -> OpWorkload:
    causal = queries > 1

    def arguments(rows: int) -> Inputs:
        """The scales are ones that bf16 holds, so that the rivals have the same keys."""
        given = cases.attended(
            rows, queries, keys, _HEADS, _DIM, causal=causal, float_queries=floats
        )
        scales = given["key_scales"]
        rounded = Random(scales.shape, scales.dtype, lambda *how: scales.sample(*how).astype(BF16))
        return given | {"key_scales": rounded}

    def ordinary(backend: Any) -> Form:
        attend = partial(jax.nn.dot_product_attention, is_causal=causal, implementation=backend)
        return Form(lambda qkv: attend(*qkv), partial(_in_bf16, float_queries=floats))

    label = f"causal {keys}" if causal else f"{batch} x {keys}"
    case = Case(cases.ternary_attention, label + ", float queries" * floats, arguments)
    size = None if causal else batch * keys * _HEADS[1] * (2 * _DIM + _DIM // 4 + 4)
    return OpWorkload(
        case, batch, targets, {CUDNN: ordinary("cudnn"), XLA: ordinary("xla")}, bytes_moved=size
    )


def _scores(label: str, batch: int, queries: int, keys: int) -> OpWorkload:
    case = Case(cases.ternary_scores, label, lambda n: cases.scored(n, queries, keys, _HEADS, _DIM))
    return OpWorkload(case, batch)


def _quantized(rows: int, calibration: str, param: float) -> OpWorkload:
    arguments = partial(cases.floats, dim=_DIM, calibration=calibration, param=param)
    return OpWorkload(Case(cases.quantize_ternary, f"{rows} rows, {calibration}", arguments), rows)


WORKLOADS = (
    _attention(32, 1, 4096, {CUDNN: 1.5}),
    _attention(32, 1, 4096, {CUDNN: 1.5}, floats=True),
    _attention(1, 1, 65536, {}),
    _attention(1, 4096, 4096, {CUDNN: 0.7, XLA: 5}),
    _attention(1, 4096, 4096, {CUDNN: 0.7, XLA: 5}, floats=True),
    _scores("32 x 4096", 32, 1, 4096),
    _scores("4096 x 4096", 1, 4096, 4096),
    _quantized(256, "absmax", 0.7),
    _quantized(32768, "absmax", 0.7),
    _quantized(32768, "percentile", 50),
)
