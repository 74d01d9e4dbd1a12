"""The matmuls of Humming, dense and for experts."""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from humming.config import GemmType
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import pallas_ops as po
from benchmarks.peers.pytorch import finished, int4_codes, tensors
from benchmarks.runner import Calls
from pallas_ops.quant.api.weight import shape_of

_FP8 = {"dtype": "float8e4m3", "group_size": 128}
_FORMATS: dict[type, dict[str, Any]] = {
    po.MarlinWeight: {"dtype": "uint4", "group_size": 128},
    po.FP8Weight: _FP8 | {"group_size_n": 128},
    po.MXFP4Array: {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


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


def fused_moe(**arguments: Any) -> Calls:
    """It runs between SGLang's small kernels, and takes tokens in FP8 if the weights are."""
    from benchmarks.peers import sglang

    x, weights, ids = tensors([arguments[name] for name in ("x", "weights", "ids")])
    layers, slots = [_experts(arguments[name]) for name in ("gate_up", "down")], ids.numel()
    tunings = [
        next(
            config
            for fewest, most, config in get_heuristics_config(
                layer.humming_config, gemm_type=GemmType.INDEXED
            )
            if fewest < slots <= most
        )
        for layer in layers
    ]
    heights = [tuning["block_shape"][0] for tuning in tunings]
    options = {"valid_shape_m": slots, "use_pdl": False}
    options |= {"compute_config": json.dumps({"use_f16_accum": False, "gemm_type": "indexed"})}

    def call() -> Any:
        blocks = {n: sglang.aligned(ids, layers[0].num_experts, n) for n in set(heights)}

        def multiply(i: int, a: Any, top_k: int) -> Any:
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            own = options | dict(zip(names, blocks[heights[i]], strict=True))
            y = x.new_empty(slots, layers[i].shape_n)
            return layers[i](a, y, top_k=top_k, tuning_config=json.dumps(tunings[i]), **own)

        y = multiply(1, sglang.silu_and_mul(multiply(0, x, ids.shape[1])), 1)
        return sglang.weighted_sum(y.view(*ids.shape, -1), weights)

    return {"Humming": finished(call)}


def _experts(stack: Any) -> Any:
    if isinstance(stack, po.MarlinWeight):
        pairs, scales = int4_codes(stack)
        codes, scales = tensors((pairs[..., 0] | pairs[..., 1] << 4, scales.astype(jnp.bfloat16)))
    else:
        codes, scales = tensors(jax.tree.leaves(stack))
    experts, n, k = shape_of(stack)
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config=dict(_FORMATS[type(stack)]),
        input_config=dict(_FP8) if isinstance(stack, po.FP8Weight) else None,
        num_experts=experts,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        torch_dtype=torch.bfloat16,
    ).cuda()
    scales = scales.view(torch.float8_e8m0fnu) if isinstance(stack, po.MXFP4Array) else scales
    layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scales})
    layer.transform()
    return layer
