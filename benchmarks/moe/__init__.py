"""DeepSeek-V3's router, and a layer of Qwen3-30B-A3B's experts."""

import importlib.util
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.contest import COPY, Calls, Rival, Workload
from benchmarks.moe import xla
from pallas_ops.check.case import BF16, F32, Case, Inputs, Random
from pallas_ops.gemm.cases import grouped
from pallas_ops.moe import cases

PEERS = ("torch", "sglang")
XLA, SGLANG, RATE = "XLA", "SGLang", "450 TFLOP/s"
_ROUTED, _K = 256, 8
_EXPERTS, _WIDTH, _INNER = 128, 2048, 768


def _sglang(name: str, *arguments: Any) -> Calls:
    if not importlib.util.find_spec("sglang"):
        return {}
    return {SGLANG: getattr(importlib.import_module("benchmarks.moe.peers"), name)(*arguments)}


def _choices(tokens: int, experts: int) -> np.ndarray:
    """Every set of experts is as likely as any other."""
    return np.random.default_rng(0).random((tokens, experts)).argsort()[:, :_K]


def _ids(tokens: int, experts: int) -> Inputs:
    return {"ids": Random((tokens, _K), jnp.int32, lambda rng, size: _choices(tokens, experts))}


def _router(tokens: int, dtype: Any, targets: Any) -> Workload:
    def rivals(inputs: Inputs) -> Calls:
        return {
            f"{XLA}, matmul": partial(jax.jit(case.function("xla")), inputs),
            f"{XLA}, reduction": partial(xla.router_gemm, **inputs),
        }

    arguments = partial(cases.projected, experts=_ROUTED, width=7168, weight_dtype=dtype)
    case = Case(po.router_gemm, f"{tokens} x 7168, {jnp.dtype(dtype).name} weights", arguments)
    return Workload(case, tokens, rivals, targets)


def _topk(tokens: int, speedup: float) -> Workload:
    def rivals(inputs: Inputs) -> Calls:
        plain = partial(xla.topk_softmax, inputs["logits"], _K)
        return {XLA: plain, **_sglang("topk_softmax", inputs, _K)}

    case = Case(po.topk_softmax, f"{tokens}", partial(cases.scored, experts=_ROUTED, k=_K))
    return Workload(case, tokens, rivals, {XLA: speedup})


def _grouped_topk(tokens: int) -> Workload:
    arguments = partial(cases.scored, experts=_ROUTED, k=_K, **cases.DEEPSEEK)
    return Workload(Case(po.grouped_topk, f"{tokens}", arguments), tokens)


def _sort(tokens: int, speedup: float) -> Workload:
    def rivals(inputs: Inputs) -> Calls:
        plain = Rival(partial(xla.sort_by_expert, inputs["ids"], _ROUTED), lambda both: both[0])
        return {XLA: plain, **_sglang("sort_by_expert", inputs, _ROUTED)}

    case = Case(
        po.sort_by_expert, f"{tokens}", lambda n: _ids(n, _ROUTED) | {"num_experts": _ROUTED}
    )
    return Workload(case, tokens, rivals, {XLA: speedup})


def _gate(tokens: int) -> Workload:
    case = Case(po.shared_expert_gate, f"{tokens} x {_WIDTH}", partial(cases.gated, width=_WIDTH))
    return Workload(case, tokens, bytes_moved=6 * tokens * _WIDTH)


def _grouped_matmul(rows: int) -> Workload:
    arguments = partial(grouped, groups=_EXPERTS, k=_WIDTH, n=2 * _INNER)
    case = Case(po.grouped_matmul, f"{rows} rows, uneven", arguments)
    return Workload(case, rows, lambda inputs: {XLA: partial(xla.grouped_matmul, **inputs)})


def _layer(tokens: int, targets: Any) -> Workload:
    def arguments(rows: int) -> Inputs:
        return cases.routed(rows, _EXPERTS, _K, _WIDTH, _INNER) | _ids(rows, _EXPERTS)

    def rivals(inputs: Inputs) -> Calls:
        return {
            f"{XLA}, ragged": partial(xla.ragged_layer, **inputs),
            f"{XLA}, dense": partial(xla.dense_layer, **inputs),
            **_sglang("fused_moe", inputs),
        }

    touched, each = len(np.unique(_choices(tokens, _EXPERTS))), 3 * _WIDTH * _INNER
    rate = {RATE: 2 * tokens * _K * each / 450e6} if RATE in targets else {}
    case = Case(po.fused_moe, f"{tokens}", arguments)
    return Workload(case, tokens, rivals, targets, 2 * touched * each, rate)


WORKLOADS = (
    *(_router(tokens, dtype, {XLA: 1}) for dtype in (F32, BF16) for tokens in (1, 4, 16)),
    _topk(64, 2),
    _topk(8192, 6),
    *map(_grouped_topk, (64, 8192)),
    _sort(64, 2),
    _sort(8192, 4),
    *map(_gate, (16, 16384)),
    _grouped_matmul(32768),
    _layer(1, {}),
    _layer(16, {COPY: 0.9, SGLANG: 1}),
    _layer(512, {}),
    _layer(4096, {RATE: 1, SGLANG: 1}),
)
