"""The 4-bit matmul of Humming."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from humming.layer import HummingLayer

import pallas_ops as po
from benchmarks.peers.pytorch import finished, tensors
from benchmarks.runner import Calls


def int4_matmul(x: jax.Array, weight_of: Callable[..., po.MarlinWeight], **arrays: Any) -> Calls:
    """It quantises the float weight itself, which gives back the codes that this came from."""
    weight = weight_of(**arrays)
    layer = HummingLayer(
        shape_n=weight.shape[1],
        shape_k=weight.shape[0],
        weight_config={"dtype": "uint4", "group_size": weight.group_size},
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_unquantized(tensors(weight.dequantize(x.dtype).T))
    layer.transform()
    return {"Humming": finished(layer, tensors(x))}
