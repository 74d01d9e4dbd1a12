"""The row ops in PyTorch, for `torch.compile` and Liger."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers.pytorch import finished, tensors
from benchmarks.runner import Calls


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x.float() + residual
    return rms_norm(total, weight).to(x.dtype), total.to(x.dtype)


def dual_rms_norm(
    x1: Tensor, weight1: Tensor, x2: Tensor, weight2: Tensor
) -> tuple[Tensor, Tensor]:
    return rms_norm(x1, weight1), rms_norm(x2, weight2)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def apply_rope(
    q: Tensor, k: Tensor, positions: Tensor, cache: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    cos, sin = cache[positions, None].chunk(2, -1)

    def rotate(x: Tensor) -> Tensor:
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        halves = [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)]
        return torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)

    return rotate(q), rotate(k)


def apply_rope_and_cache(
    v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **rope: Any
) -> tuple[Tensor, ...]:
    q, k = apply_rope(**rope)
    k_cache.flatten(0, 1)[slots] = k
    v_cache.flatten(0, 1)[slots] = v
    return q, k, k_cache, v_cache


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def gelu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


def bias_act(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    return getattr(F, activation)(x + bias).to(x.dtype)


def quantize_fp8(x: Tensor, transpose_scales: bool = False) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1).clamp(min=1e-10) / 448
    q = (blocks * (1 / scales[..., None])).clamp(-448, 448).to(torch.float8_e4m3fn)
    return q.flatten(-2), scales.mT.contiguous() if transpose_scales else scales


def silu_and_mul_fp8(x: Tensor, transpose_scales: bool = False) -> tuple[Tensor, Tensor]:
    return quantize_fp8(silu_and_mul(x.float()), transpose_scales)


def dequantize_fp8(q: Tensor, scales: Tensor, **defaults: Any) -> Tensor:
    return (q.float().unflatten(-1, (-1, 128)) * scales[..., None]).flatten(-2).bfloat16()


def _liger(op: str, t: dict[str, Any]) -> Callable[[], Any] | None:
    """Liger's forward pass, where it has the op. Its inputs are laid out for it beforehand."""
    from liger_kernel.ops import fused_add_rms_norm, geglu, layer_norm, rms_norm, rope, swiglu

    def norm(x: Tensor, weight: Tensor) -> Any:
        return rms_norm.rms_norm_forward(x, weight, 1e-6, 0.0, "gemma", None)[0]

    match op:
        case "rms_norm":
            return partial(norm, **t)
        case "dual_rms_norm":
            return lambda: (norm(t["x1"], t["weight1"]), norm(t["x2"], t["weight2"]))
        case "add_rms_norm":
            arguments = t["x"], t["residual"], t["weight"], 1e-6, 0.0, "gemma"
            return lambda: fused_add_rms_norm.fused_add_rms_norm_forward(*arguments)[:2]
        case "layer_norm":
            return lambda: layer_norm.layer_norm_forward(t["x"], t["weight"], t["bias"], 1e-5)[0]
        case "silu_and_mul" | "gelu_and_mul":  # Its GELU is the tanh form.
            forward = swiglu.swiglu_forward if op == "silu_and_mul" else geglu.geglu_forward
            gate, up = (half.contiguous() for half in t["x"].chunk(2, -1))
            return lambda: forward(gate, up)[-1]
        case "apply_rope" if not t.get("interleaved"):  # In place, from angles already gathered.
            cos, sin = (x.repeat(1, 2).bfloat16() for x in t["cache"][t["positions"]].chunk(2, -1))
            q, k = (t[name].clone()[None].transpose(1, 2) for name in "qk")
            return lambda: tuple(
                x[0].transpose(0, 1) for x in rope.rope_forward(q, k, cos, sin)[:2]
            )
    return None


@cache
def _compiled(op: str) -> Callable[..., Any]:
    return torch.compile(globals()[op], dynamic=False)


def contenders(op: str, **arguments: Any) -> Calls:
    own = tensors(arguments)
    calls = {"torch.compile": finished(_compiled(op), **own)}
    if importlib.util.find_spec("liger_kernel") and (liger := _liger(op, own)):
        calls["Liger"] = finished(liger)
    return calls
