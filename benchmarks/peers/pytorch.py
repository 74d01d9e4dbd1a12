"""What the peers on PyTorch share, and PyTorch's own kernels."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import pallas_ops as po
from benchmarks.ops import Rival
from benchmarks.runner import Call, Calls


def installed_file(distribution: str, path: str) -> str:
    return str(importlib.metadata.distribution(distribution).locate_file(path))


def tensors(arguments: Any) -> Any:
    """Copies every JAX array in a pytree to a tensor."""

    def convert(x: Any) -> Any:
        return torch.from_dlpack(x).clone() if isinstance(x, jax.Array) else x

    return jax.tree.map(convert, arguments)


def finished(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Call:
    """Returns a call that waits for its kernels."""

    def call() -> Any:
        results = function(*arguments, **options)
        torch.cuda.synchronize()
        return results

    return call


@jax.jit
def int4_codes(weight: po.MarlinWeight) -> tuple[jax.Array, jax.Array]:
    """Returns `[..., N, K / 2, 2]` codes and their scales. A group's largest weight is 8 steps."""
    floats = weight.dequantize(jnp.float32).mT
    groups = floats.reshape(*floats.shape[:-1], -1, weight.group_size or floats.shape[-1])
    scales = jnp.abs(groups).max(-1) / 8
    codes = (jnp.round(groups / scales[..., None]) + 8).clip(0, 15).astype(jnp.uint8)
    return codes.reshape(*floats.shape[:-1], -1, 2), scales


def int4_matmul(x: jax.Array, weight_of: Callable[..., po.MarlinWeight], **arrays: Any) -> Calls:
    pairs, scales = int4_codes(weight_of(**arrays))
    size = x.shape[1] // scales.shape[1]
    table = jnp.stack([scales.T, jnp.zeros_like(scales.T)], -1).astype(x.dtype)
    tokens, packed, table = tensors((x, pairs[..., 0] << 4 | pairs[..., 1], table))
    repacked = torch._convert_weight_to_int4pack(packed, 8)
    return {"PyTorch int4": finished(torch._weight_int4pack_mm, tokens, repacked, size, table)}


def flash_attention_2(cu_seqlens: jax.Array, causal: bool, **arrays: Any) -> Calls:
    """With a cotangent `dy`, it gives the gradients too. One sequence can also be a batch."""
    offsets, longest = tensors(cu_seqlens), int(jnp.diff(cu_seqlens).max())

    def packed(*qkv: Any, offsets: Any = offsets) -> Any:
        lengths = offsets, offsets, longest, longest
        return torch.ops.aten._flash_attention_forward(*qkv, *lengths, 0.0, causal, False)[0]

    def call(attend: Callable[..., Any]) -> Call:
        qkv = [arrays[name] for name in "qkv"]
        if "dy" in arrays:
            return _with_gradients(attend, qkv, arrays["dy"])
        return finished(attend, *tensors(qkv))

    if len(cu_seqlens) > 2:
        return {"FA2": call(packed)}
    batched = call(lambda *qkv: packed(*(x[None] for x in qkv), offsets=None)[0])
    return {"FA2, packed": call(packed), "FA2, batched": batched}


def grouped_matmul(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, dy: Any) -> Calls:
    ends = tensors(group_sizes.cumsum())
    return {
        "PyTorch": _with_gradients(lambda x, w: torch._grouped_mm(x, w.mT, ends), [x, weights], dy)
    }


def fused_moe(ids: jax.Array, dy: jax.Array, **arrays: Any) -> Calls:
    choices, experts = tensors((ids, jnp.arange(len(arrays["down"]))))

    def layer(x: Any, weights: Any, gate_up: Any, down: Any) -> Any:
        in_order, order = choices.flatten().sort()
        ends = torch.searchsorted(in_order, experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
        y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
        by_token = torch.empty_like(y).index_copy(0, order, y).unflatten(0, ids.shape)
        return torch.einsum("tk,tkh->th", weights.to(y.dtype), by_token)

    primals = [arrays[name] for name in ("x", "weights", "gate_up", "down")]
    return {"PyTorch": _with_gradients(layer, primals, dy)}


def _with_gradients(function: Callable[..., Any], primals: Any, dy: jax.Array) -> Call:
    primals, cotangent = [x.requires_grad_() for x in tensors(primals)], tensors(dy)

    def both() -> list[Any]:
        y = function(*primals)
        return [y.detach(), *torch.autograd.grad(y, primals, cotangent)]

    return Rival(finished(both), lambda results: [x.contiguous() for x in results])
