"""The FP8 matmul of DeepGEMM."""

from typing import Any

import deep_gemm
import jax
import jax.numpy as jnp
import torch

import pallas_ops as po
from benchmarks.ops import Rival
from benchmarks.peers.pytorch import finished, tensors
from benchmarks.runner import Calls

_GROUP = 128


def fp8_matmul(x: jax.Array, weight: po.FP8Weight, **others: Any) -> Calls:
    """Its tokens are in FP8 already, with their scales by column, which is not timed."""
    groups = x.astype(jnp.float32).reshape(len(x), -1, _GROUP)
    scales = jnp.abs(groups).max(-1) / float(jnp.finfo(weight.codes.dtype).max)
    codes = (groups / scales[..., None]).astype(weight.codes.dtype).reshape(x.shape)
    by_column = tensors(jnp.pad(scales.T, [(0, 0), (0, -len(x) % 4)])).T[: len(x)]
    y = torch.empty(len(x), len(weight.codes), dtype=torch.bfloat16, device="cuda")
    operands = (tensors(codes), by_column), tensors((weight.codes, weight.scales))
    multiply = finished(deep_gemm.fp8_gemm_nt, *operands, y, compiled_dims="nk")
    return {"DeepGEMM": Rival(multiply, lambda _: y)}
