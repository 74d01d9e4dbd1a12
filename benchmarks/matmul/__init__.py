"""Quantised matmuls, beside the same product in bf16."""

import importlib.util
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import pallas_ops as po
from benchmarks.contest import Calls, Workload
from pallas_ops.check.case import F16, Case, Inputs
from pallas_ops.gemm import cases

PEERS = ("torch", "humming")
BF16, HUMMING = "bf16", "Humming"
_LARGE, _SQUARE = (8192, 28672), (4096, 4096)

_product, _product_with_transpose = jax.jit(jnp.matmul), jax.jit(lambda x, w: x @ w.T)


def _in_bf16(x: jax.Array, w: jax.Array) -> Calls:
    return {
        f"{BF16}, [K, N]": partial(_product, x, w),
        f"{BF16}, [N, K]": partial(_product_with_transpose, x, w.T),
    }


def _marlin(tokens: int, shape: tuple[int, int], label: str, targets: Any, **how: Any) -> Workload:
    def rivals(inputs: Inputs) -> Calls:
        arrays = (inputs.get(name) for name in ("codes", "weight_scales", "zeros", "order"))
        weight = po.MarlinWeight(*arrays, **dict(case.options["layout"]))  # type: ignore[arg-type]
        x, w = inputs["x"], weight.dequantize(jnp.bfloat16)
        if how or not importlib.util.find_spec("humming"):
            return _in_bf16(x, w)
        from benchmarks.matmul import peers

        return _in_bf16(x, w) | {HUMMING: peers.humming(x, w, weight.group_size)}

    arguments = partial(cases.marlin_product, k=shape[0], n=shape[1], **how)
    case = Case(cases.marlin_matmul, f"{tokens} x {shape[0]} x {shape[1]}{label}", arguments)
    return Workload(case, tokens, rivals, targets)


def _nvfp4(tokens: int, shape: tuple[int, int], targets: Any) -> Workload:
    def rivals(inputs: Inputs) -> Calls:
        weight = po.NVFP4Array(inputs["codes"], inputs["weight_scales"], inputs["global_scale"])
        return _in_bf16(inputs["x"], po.dequantize_nvfp4(weight, jnp.bfloat16).T)

    arguments = partial(cases.nvfp4_product, k=shape[0], n=shape[1])
    case = Case(cases.nvfp4_matmul, f"{tokens} x {shape[0]} x {shape[1]}", arguments)
    return Workload(case, tokens, rivals, targets)


WORKLOADS = (
    _marlin(1, _LARGE, "", {BF16: 2.9, HUMMING: 1}),
    _marlin(16, _LARGE, "", {BF16: 2.6, HUMMING: 1}),
    _marlin(128, _LARGE, "", {BF16: 1.1}),
    _marlin(4096, _LARGE, "", {BF16: 0.85}),
    _marlin(1, _SQUARE, "", {BF16: 1.4}),
    _marlin(16, _SQUARE, "", {BF16: 1.4}),
    _marlin(128, _SQUARE, "", {}),
    _marlin(16, _LARGE, ", zero points", {}, has_zeros=True, scale_dtype=F16),
    _marlin(16, _LARGE, ", act-order", {}, has_perm=True),
    _marlin(16, _LARGE, ", 8 bits", {}, bits=8),
    _nvfp4(1, _LARGE, {BF16: 2.2}),
    _nvfp4(16, _LARGE, {BF16: 2.2}),
    _nvfp4(4096, _LARGE, {}),
    _nvfp4(1, _SQUARE, {}),
)
