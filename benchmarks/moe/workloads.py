"""DeepSeek-V3's router, and layers of experts: Qwen3-30B-A3B's, gpt-oss-20b's and others."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.moe import xla
from benchmarks.ops import COPY, XLA, Form, OpWorkload, Peer, fixed, is_within, on_sm80
from pallas_ops.check.case import BF16, F32, Case, Inputs
from pallas_ops.gemm.cases import fp8, grouped, int4, mxfp4
from pallas_ops.moe import cases

SGLANG, HUMMING = "SGLang", "Humming"
_ROUTED, _K = 256, 8
_FORMATS: dict[str, Callable[..., Any]] = {
    "int4": int4,
    "FP8 blocks": fp8,
    "W8A8": fp8,
    "MXFP4": mxfp4,
}


class Layer(NamedTuple):
    experts: int
    k: int
    width: int
    inner: int


QWEN3 = _EXPERTS, _, _WIDTH, _INNER = Layer(128, _K, 2048, 768)
_GPT_OSS = Layer(32, 4, 2880, 2880)


def _sglang(function: str, **options: Any) -> list[Peer]:
    return [Peer("sglang", "sglang", function, options)]


def _form(function: Callable[..., Any], **options: Any) -> Form:
    return Form(lambda inputs: function(**inputs, **options))


def _choices(tokens: int, experts: int, k: int = _K) -> np.ndarray:
    """Every set of experts is as likely as any other."""
    return np.random.default_rng(0).random((tokens, experts)).argsort()[:, :k]


def _ids(tokens: int, experts: int, k: int = _K) -> Inputs:
    return {"ids": fixed(_choices(tokens, experts, k))}


def _router(tokens: int, dtype: Any, targets: Any) -> OpWorkload:
    arguments = partial(cases.projected, experts=_ROUTED, width=7168, weight_dtype=dtype)
    case = Case(po.router_gemm, f"{tokens} x 7168, {jnp.dtype(dtype).name} weights", arguments)
    forms = {f"{XLA}, reduction": _form(xla.router_gemm)}
    return OpWorkload(case, tokens, targets, forms, reference=f"{XLA}, matmul")


def _topk(tokens: int, speedup: float) -> OpWorkload:
    case = Case(po.topk_softmax, f"{tokens}", partial(cases.scored, experts=_ROUTED, k=_K))
    forms = {XLA: _form(xla.topk_softmax, k=_K)}
    return OpWorkload(case, tokens, {XLA: speedup}, forms, _sglang("topk_softmax"))


def _norm_and_route(tokens: int, layer: Layer) -> OpWorkload:
    def apart(x: Any, norm: Any, weight: Any) -> Any:
        y = po.rms_norm(x, norm)
        return y, *po.topk_softmax(po.router_gemm(y, weight), layer.k)

    arguments = partial(cases.normed, experts=layer.experts, width=layer.width, k=layer.k)
    case = Case(
        po.norm_and_route, f"{tokens} x {layer.width}, {layer.k} of {layer.experts}", arguments
    )
    return OpWorkload(case, tokens, forms={"three calls": _form(apart)})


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
    return cases.routed(tokens, *layer) | _ids(tokens, layer.experts, layer.k)


def _layer(tokens: int, targets: Any) -> OpWorkload:
    touched, each = len(np.unique(_choices(tokens, _EXPERTS))), 3 * _WIDTH * _INNER
    forms = {f"{XLA}, {name}": _form(layer) for name, layer in xla.layers(tokens).items()}
    case = Case(po.fused_moe, f"{tokens}", layer_arguments)
    peers, moved = _sglang("fused_moe"), 2 * touched * each
    return OpWorkload(case, tokens, targets, forms, peers, moved, reference=None)


def _quantised(tokens: int, name: str, layer: Layer, label: str = "") -> OpWorkload:
    """With FP8 weights the peers round the tokens too, which only W8A8 does on our side."""
    block, is_w8a8, stored = 32 if name == "MXFP4" else 128, name == "W8A8", _FORMATS[name]
    experts, k, width, inner = *layer[:2], *(n + -n % block for n in layer[2:])
    stacks = {"gate_up": stored(experts, 2 * inner, width), "down": stored(experts, width, inner)}

    def arguments(rows: int) -> Inputs:
        own = layer_arguments(rows, Layer(experts, k, width, inner))
        return own | stacks | {"quantize_input": is_w8a8}

    def is_right(contender: str, *others: Any) -> bool:
        is_rounded = stored is fp8 and contender in (HUMMING, SGLANG)
        return is_within(0.06 if is_rounded else 0.02 if is_w8a8 else 0.01)(contender, *others)

    peers = {HUMMING: [Peer("humming", "humming", "fused_moe")]}
    peers |= {SGLANG: _sglang("fused_moe")} if stored is fp8 else {}
    peers = {} if name == "FP8 blocks" and tokens > 16 else peers
    case = Case(po.fused_moe, f"{tokens}, {name}{label}", arguments)
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(case.types(1))) // experts
    return OpWorkload(
        case,
        tokens,
        dict.fromkeys(peers, (1.1 if tokens <= 16 else 1) * (0.9 if "drawn" in label else 1)),
        peers=[peer for [peer] in peers.values()],
        bytes_moved=len(np.unique(_choices(tokens, experts, k))) * each,
        is_right=is_right,
        reference=None,
    )


def _drawn() -> Iterator[OpWorkload]:
    """Layers that the rules for tiles were not tuned on."""
    rng = np.random.default_rng(5)
    few = (1, "MXFP4"), (16, "int4"), (16, "MXFP4"), (16, "FP8 blocks")
    for tokens, name in *few, (4096, "W8A8"), (4096, "int4"):
        sizes = [16, 32, 64, 96], [2, 4, 6], range(1024, 4097, 256), range(512, 2049, 128)
        layer = Layer(*(int(rng.choice(size)) for size in sizes))
        label = f", drawn, {layer.k} of {layer.experts}, {layer.width} x {layer.inner}"
        yield _quantised(tokens, name, layer, label)


WORKLOADS = (
    *(_router(tokens, dtype, {XLA: 1}) for dtype in (F32, BF16) for tokens in (1, 4, 16)),
    _topk(64, 2),
    _topk(8192, 6),
    *(_norm_and_route(tokens, layer) for layer in (_GPT_OSS, QWEN3) for tokens in (1, 16)),
    *map(_grouped_topk, (64, 8192)),
    _sort(64, 2),
    _sort(8192, 4),
    *map(_gate, (16, 16384)),
    _grouped_matmul(32768),
    _layer(1, {XLA: 1}),
    _layer(16, {COPY: 0.9, SGLANG: 1}),
    _layer(512, {}),
    _layer(4096, {SGLANG: 1.4}),
    *(
        _quantised(tokens, name, *layer)
        for layer in [(QWEN3, ""), (_GPT_OSS, ", gpt-oss")]
        for name in _FORMATS
        for tokens in (1, 16, 4096)
    ),
    *_drawn(),
    on_sm80(replace(_layer(16, {}), forms={}, peers=()), {COPY: 0.8}),
)
