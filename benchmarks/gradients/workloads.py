"""Attention and experts, forward and backward together, beside cuDNN and PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import pallas_ops as po
from benchmarks.attention.workloads import CUDNN, FA2, PROMPTS, cudnn, log_uniform
from benchmarks.moe.workloads import QWEN3, Layer, layer_arguments
from benchmarks.ops import XLA, Form, OpWorkload, Peer, fixed, is_within
from pallas_ops.attention.cases import packed
from pallas_ops.check.case import Case, Inputs, normal
from pallas_ops.gemm.cases import grouped

PYTORCH = "PyTorch"


def _with_gradients(op: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """The op, followed by the cotangents that `dy` gives the named arguments."""

    def both(dy: jax.Array, **arguments: Any) -> list[jax.Array]:
        def of(*primals: jax.Array) -> jax.Array:
            return op(**arguments | dict(zip(names, primals, strict=True)))

        y, pull_back = jax.vjp(of, *(arguments[name] for name in names))
        return [y, *pull_back(dy)]

    both.__name__ = f"{op.__name__}_and_grad"
    return both


def _workload(case: Case, rows: int, targets: Mapping[str, float], peer: str, **how: Any) -> Any:
    peers = [Peer("torch", "pytorch", peer)]
    how |= {"is_right": is_within(0.02), "reference": XLA}
    return OpWorkload(case, rows, targets, peers=peers, **how)


def _on_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, **others: Any) -> jax.Array:
    return cudnn({"query": q[None], "key": k[None], "value": v[None]}, is_causal=True)[0]


def _attention(label: str, lengths: Sequence[int], targets: Mapping[str, float]) -> OpWorkload:
    def arguments(rows: int) -> Inputs:
        own = {"cu_seqlens": fixed(np.cumsum([0, *lengths])), "dy": normal(rows, 32, 128)}
        return packed(rows, (32, 8), 128, causal=True) | own

    case = Case(_with_gradients(po.varlen_attention, *"qkv"), label, arguments)
    on_cudnn = Form(lambda inputs: _with_gradients(_on_cudnn, *"qkv")(**inputs))
    forms = {CUDNN: on_cudnn} if len(lengths) == 1 else {}
    return _workload(case, int(sum(lengths)), targets, "flash_attention_2", forms=forms)


def _grouped(rows: int) -> Inputs:
    experts, _, width, inner = QWEN3
    sizes = np.random.default_rng(0).multinomial(rows, np.full(experts, 1 / experts))
    own = {"group_sizes": fixed(sizes), "dy": normal(rows, 2 * inner)}
    return grouped(rows, experts, width, 2 * inner) | own


def _layer(label: str, rows: int, layer: Layer, speedup: float) -> OpWorkload:
    op = _with_gradients(po.fused_moe, "x", "weights", "gate_up", "down")
    case = Case(op, label, lambda n: layer_arguments(n, layer) | {"dy": normal(n, layer.width)})
    return _workload(case, rows, {PYTORCH: speedup}, "fused_moe")


_PRODUCT = Case(_with_gradients(po.grouped_matmul, "x", "weights"), "32768 rows", _grouped)

WORKLOADS = (
    _attention("causal 4096", [4096], {CUDNN: 1}),
    _attention("causal prompts", PROMPTS, {FA2: 1.7}),
    _attention("causal, drawn", log_uniform(200, 3000, 7, 4), {FA2: 1.53}),
    _workload(_PRODUCT, 32768, {PYTORCH: 1.2}, "grouped_matmul"),
    _layer("4096", 4096, QWEN3, 1.5),
    _layer("3000, drawn, 6 of 48, 2560 x 1280", 3000, Layer(48, 6, 2560, 1280), 1.35),
)
