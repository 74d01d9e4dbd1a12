"""Quantised matmuls, beside the same product in bf16."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks import timing
from benchmarks.ops import Form, OpWorkload, Peer, on_sm80
from pallas_ops.check.case import F16, Case, Inputs
from pallas_ops.gemm import cases

BF16, DEEP_GEMM, HUMMING = "bf16", "DeepGEMM", "Humming"
_LARGE, _SQUARE = (8192, 28672), (4096, 4096)


def _in_bf16(tokens: int, weight: Callable[[Inputs], jax.Array]) -> dict[str, Form]:
    """Returns XLA's matmul on the float weight, in both of its layouts.

    At the highest precision, XLA takes a lone token's product as a reduction.
    """
    forms = {
        f"{BF16}, [K, N]": Form(lambda xw: xw[0] @ xw[1], lambda i: (i["x"], weight(i))),
        f"{BF16}, [N, K]": Form(lambda xw: xw[0] @ xw[1].T, lambda i: (i["x"], weight(i).T)),
    }
    reduction = Form(
        lambda xw: jnp.matmul(xw[0], xw[1].T, precision="highest"), lambda i: (i["x"], weight(i).T)
    )
    return forms | ({f"{BF16}, reduction": reduction} if tokens == 1 else {})


def _marlin(
    tokens: int, shape: tuple[int, int], label: str, targets: Any, **how: Any
) -> OpWorkload:
    def weight_of(**inputs: Any) -> po.MarlinWeight:
        arrays: Any = [inputs.get(name) for name in ("codes", "weight_scales", "zeros", "order")]
        return po.MarlinWeight(*arrays, **dict(case.options["layout"]))

    arguments = partial(cases.marlin_product, k=shape[0], n=shape[1], **how)
    case = Case(cases.marlin_matmul, f"{tokens} x {shape[0]} x {shape[1]}{label}", arguments)
    peers = [Peer("humming", "humming", "int4_matmul", {"weight_of": weight_of})]
    if tokens <= 16:
        peers.append(Peer("torch", "pytorch", "int4_matmul", {"weight_of": weight_of}))
    forms = _in_bf16(tokens, lambda inputs: weight_of(**inputs).dequantize(jnp.bfloat16))
    return OpWorkload(case, tokens, targets, forms, [] if how else peers, reference=None)


def _nvfp4(tokens: int, shape: tuple[int, int], targets: Any) -> OpWorkload:
    def weight(inputs: Inputs) -> jax.Array:
        array = po.NVFP4Array(inputs["codes"], inputs["weight_scales"], inputs["global_scale"])
        return po.dequantize_nvfp4(array, jnp.bfloat16).T

    arguments = partial(cases.nvfp4_product, k=shape[0], n=shape[1])
    case = Case(cases.nvfp4_matmul, f"{tokens} x {shape[0]} x {shape[1]}", arguments)
    return OpWorkload(case, tokens, targets, _in_bf16(tokens, weight), reference=None)


def _linear(name: str, stored: Callable[..., Any], tokens: int, k: int, n: int) -> OpWorkload:
    arguments = partial(cases.linear_product, k=k, n=n, weight=stored(n, k))
    case = Case(po.linear, f"{tokens} x {k} x {n}, {name}", arguments)
    forms = _in_bf16(tokens, lambda inputs: inputs["weight"].dequantize(jnp.bfloat16).T)
    return OpWorkload(case, tokens, forms=forms, reference=None)


def _fp8(tokens: int, k: int, n: int, quantize_input: bool) -> OpWorkload:
    """The tokens are exact in FP8, so that all compute the same. Only the matmul is timed."""
    workload = _linear("W8A8" if quantize_input else "FP8 blocks", cases.fp8, tokens, k, n)
    own = {"x": cases.exact_in_fp8(tokens, k), "quantize_input": quantize_input}
    case = replace(workload.case, arguments=lambda rows: workload.case.arguments(rows) | own)
    peers, targets = [Peer("deep_gemm", "deep_gemm", "fp8_matmul")], {DEEP_GEMM: 1.0}
    targets = targets if tokens <= 128 else {DEEP_GEMM: 0.9}
    return replace(workload, case=case, targets=targets, peers=peers, clock=timing.LAST_LAUNCH)


def _with_last_wave(tokens: int, *shape: Any) -> OpWorkload:
    """At these sizes, whole tiles would leave much of the GPU idle in the last wave."""
    return _marlin(tokens, shape, "", {HUMMING: 1} | ({BF16: 0.85} if tokens >= 256 else {}))


def _drawn() -> Iterator[OpWorkload]:
    """Shapes that the rules for tiles were not tuned on. They may be a tenth short of a target."""
    rng = np.random.default_rng(6)
    kinds = list(zip((16, 16, 128, 128, 1024, 2048, 4096, 4096), itertools.cycle(("int4", "W8A8"))))
    kinds += 3 * [(16, "FP8 blocks")] + [(2**i, "W8A8") for i in range(7, 13)]
    for most, kind in kinds:
        tokens, (k, n) = int(rng.integers(most // 4, most)), (256 * rng.integers(8, 48, 2)).tolist()
        shape = tokens, k, n
        row = _with_last_wave(*shape) if kind == "int4" else _fp8(*shape, kind == "W8A8")
        case = replace(row.case, label=f"{row.case.label}, drawn")
        yield replace(row, case=case, targets={name: 0.9 * x for name, x in row.targets.items()})


WORKLOADS = (
    _marlin(1, _LARGE, "", {BF16: 2.9, HUMMING: 1}),
    _marlin(16, _LARGE, "", {BF16: 2.6, HUMMING: 1}),
    _marlin(128, _LARGE, "", {BF16: 1.1}),
    _marlin(4096, _LARGE, "", {BF16: 0.85}),
    _marlin(1, _SQUARE, "", {BF16: 1.4}),
    _marlin(16, _SQUARE, "", {BF16: 1.4}),
    _marlin(128, _SQUARE, "", {}),
    *(_with_last_wave(tokens, *_SQUARE) for tokens in (384, 768)),
    *(_with_last_wave(tokens, 4096, 6144) for tokens in (384, 512, 768)),
    _with_last_wave(512, 2048, 5120),
    _with_last_wave(256, 14336, 4096),
    _with_last_wave(64, 3584, 37888),
    _marlin(16, _LARGE, ", zero points", {}, has_zeros=True, scale_dtype=F16),
    _marlin(16, _LARGE, ", act-order", {}, has_perm=True),
    _marlin(16, _LARGE, ", 8 bits", {}, bits=8),
    _nvfp4(1, _LARGE, {BF16: 2.2}),
    _nvfp4(16, _LARGE, {BF16: 2.2}),
    _nvfp4(4096, _LARGE, {}),
    _nvfp4(1, _SQUARE, {}),
    *(_fp8(tokens, *shape, False) for shape in [(7168, 4096), _LARGE] for tokens in (1, 16)),
    _fp8(9, 6400, 8704, False),
    _fp8(8, 7168, 2112, False),
    _linear("FP8 blocks", cases.fp8, 4096, 7168, 4096),
    *(_fp8(tokens, *shape, True) for shape in [(7168, 4096), _LARGE] for tokens in (16, 128, 4096)),
    *(_fp8(tokens, 7168, 2112, True) for tokens in (512, 1024, 4096)),
    *(_linear("MXFP4", cases.mxfp4, tokens, *_LARGE) for tokens in (1, 16)),
    *_drawn(),
    *(on_sm80(_marlin(tokens, _LARGE, "", {}), {BF16: 2.5}) for tokens in (1, 16)),
)
