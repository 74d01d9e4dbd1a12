"""What the peers on PyTorch share, and PyTorch's own 4-bit matmul."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import pallas_ops as po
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


def int4_matmul(x: jax.Array, weight_of: Callable[..., po.MarlinWeight], **arrays: Any) -> Calls:
    """A group's largest weight in magnitude is 8 steps, which gives back its codes."""
    weight = weight_of(**arrays)
    size = weight.group_size or x.shape[1]
    groups = weight.dequantize(jnp.float32).T.reshape(weight.shape[1], -1, size)
    scales = jnp.abs(groups).max(-1) / 8
    codes = (jnp.round(groups / scales[..., None]) + 8).clip(0, 15).astype(jnp.uint8)
    pairs = codes.reshape(len(codes), -1, 2)
    table = jnp.stack([scales.T, jnp.zeros_like(scales.T)], -1).astype(x.dtype)
    tokens, packed, table = tensors((x, pairs[..., 0] << 4 | pairs[..., 1], table))
    repacked = torch._convert_weight_to_int4pack(packed, 8)
    return {"PyTorch int4": finished(torch._weight_int4pack_mm, tokens, repacked, size, table)}
