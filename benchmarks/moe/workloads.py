"""DeepSeek-V3's router, and a layer of Qwen3-30B-A3B's experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.moe import xla
from benchmarks.ops import COPY, XLA, Form, OpWorkload, Peer, is_within, on_sm80
from pallas_ops.check.case import BF16, F32, Case, Inputs, Random
from pallas_ops.gemm.cases import fp8, grouped, int4, mxfp4
from pallas_ops.moe import cases

SGLANG = "SGLang"
_ROUTED, _K = 256, 8
_FORMATS: dict[str, Callable[..., Any]] = {"int4": int4, "FP8 blocks": fp8, "MXFP4": mxfp4}


class Layer(NamedTuple):
    experts: int
    k: int
    width: int
    inner: int


QWEN3 = _EXPERTS, _, _WIDTH, _INNER = Layer(128, _K, 2048, 768)


def _sglang(function: str, **options: Any) -> list[Peer]:
    return [Peer("sglang", "sglang", function, options)]


def _form(function: Callable[..., Any], **options: Any) -> Form:
    return Form(lambda inputs: function(**inputs, **options))


def _choices(tokens: int, experts: int) -> np.ndarray:
    """Every set of experts is as likely as any other."""
    return np.random.default_rng(0).random((tokens, experts)).argsort()[:, :_K]


def _ids(tokens: int, experts: int) -> Inputs:
    return {"ids": Random((tokens, _K), jnp.int32, lambda rng, size: _choices(tokens, experts))}


def _router(tokens: int, dtype: Any, targets: Any) -> OpWorkload:
    arguments = partial(cases.projected, experts=_ROUTED, width=7168, weight_dtype=dtype)
    case = Case(po.router_gemm, f"{tokens} x 7168, {jnp.dtype(dtype).name} weights", arguments)
    forms = {f"{XLA}, reduction": _form(xla.router_gemm)}
    return OpWorkload(case, tokens, targets, forms, reference=f"{XLA}, matmul")


def _topk(tokens: int, speedup: float) -> OpWorkload:
    case = Case(po.topk_softmax, f"{tokens}", partial(cases.scored, experts=_ROUTED, k=_K))
    forms = {XLA: _form(xla.topk_softmax, k=_K)}
    return OpWorkload(case, tokens, {XLA: speedup}, forms, _sglang("topk_softmax"))


def _grouped_topk(tokens: int) -> OpWorkload:
    arguments = partial(cases.scored, experts=_ROUTED, k=_K, **cases.DEEPSEEK)
    return OpWorkload(Case(po.grouped_topk, f"{tokens}", arguments), tokens)


def _sort(tokens: int, speedup: float) -> OpWorkload:
    case = Case(
        po.sort_by_expert, f"{tokens}", lambda n: _ids(n, _ROUTED) | {"num_experts": _ROUTED}
    )
    plain = Form(lambda inputs: xla.sort_by_expert(inputs["ids"], _ROUTED), as_ours=lambda y: y[0])
    return OpWorkload(case, tokens, {XLA: speedup}, {XLA: plain}, _sglang("sort_by_expert"))


def _gate(tokens: int) -> OpWorkload:
    case = Case(po.shared_expert_gate, f"{tokens} x {_WIDTH}", partial(cases.gated, width=_WIDTH))
    return OpWorkload(case, tokens, bytes_moved=6 * tokens * _WIDTH)


def _grouped_matmul(rows: int) -> OpWorkload:
    arguments = partial(grouped, groups=_EXPERTS, k=_WIDTH, n=2 * _INNER)
    case = Case(po.grouped_matmul, f"{rows} rows, uneven", arguments)
    return OpWorkload(case, rows, forms={XLA: _form(xla.grouped_matmul)})


def layer_arguments(tokens: int, layer: Layer = QWEN3) -> Inputs:
    return cases.routed(tokens, *layer) | _ids(tokens, layer.experts)


def _layer(tokens: int, targets: Any) -> OpWorkload:
    touched, each = len(np.unique(_choices(tokens, _EXPERTS))), 3 * _WIDTH * _INNER
    forms = {f"{XLA}, {name}": _form(layer) for name, layer in xla.layers(tokens).items()}
    case = Case(po.fused_moe, f"{tokens}", layer_arguments)
    peers, moved = _sglang("fused_moe"), 2 * touched * each
    return OpWorkload(case, tokens, targets, forms, peers, moved, reference=None)


def _quantised(name: str, stored: Callable[..., Any], tokens: int, **options: Any) -> OpWorkload:
    stacks = options | {
        "gate_up": stored(_EXPERTS, 2 * _INNER, _WIDTH),
        "down": stored(_EXPERTS, _WIDTH, _INNER),
    }
    case = Case(po.fused_moe, f"{tokens}, {name}", lambda rows: layer_arguments(rows) | stacks)
    return OpWorkload(case, tokens, reference=None)


WORKLOADS = (
    *(_router(tokens, dtype, {XLA: 1}) for dtype in (F32, BF16) for tokens in (1, 4, 16)),
    _topk(64, 2),
    _topk(8192, 6),
    *map(_grouped_topk, (64, 8192)),
    _sort(64, 2),
    _sort(8192, 4),
    *map(_gate, (16, 16384)),
    _grouped_matmul(32768),
    _layer(1, {XLA: 1}),
    _layer(16, {COPY: 0.9, SGLANG: 1}),
    _layer(512, {}),
    _layer(4096, {SGLANG: 1.4}),
    *(_quantised(*kind, tokens) for kind in _FORMATS.items() for tokens in (1, 16, 4096)),
    *(
        replace(_quantised("W8A8", fp8, tokens, quantize_input=True), is_right=is_within(0.02))
        for tokens in (1, 16, 4096)
    ),
    on_sm80(replace(_layer(16, {}), forms={}, peers=()), {COPY: 0.8}),
)
