"""The routing and the experts on SGLang's kernels, called without its server."""

import importlib.util
import sys
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch
import triton.language as tl

from benchmarks.ops import Rival
from benchmarks.peers.pytorch import finished, installed_file, tensors
from benchmarks.runner import Calls

_SETTINGS = [
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "num_warps",
    "num_stages",
]
_TUNED = {
    1: (16, 64, 64, 1, 4, 5),
    16: (16, 64, 256, 1, 4, 2),
    512: (64, 128, 64, 1, 4, 3),
    4096: (128, 256, 64, 16, 8, 4),
}
"""By tokens, these are the tiles that SGLang ships for this layer on an H200 with Triton 3.6."""

_NOT_QUANTISED = dict.fromkeys(
    ["use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"],
    False,
)

_SERVER = """
    kernels.jit.utils kernels.ops.quantization.fp8_kernel kernels.ops.quantization.int8_kernel
    srt.batch_invariant_ops srt.environ srt.layers.moe.utils srt.utils
"""


def _triton_kernels() -> Any:
    """Imports that one file, with stand-ins for what it asks the server about the machine.

    Dependent launches are off, as a kernel that starts early would be timed while it waits.
    """
    server = mock.Mock()
    answers = dict.fromkeys(["is_cpu", "is_hip", "cpu_has_amx_support"], False)
    answers |= dict.fromkeys(["is_arch_support_pdl", "is_batch_invariant_mode_enabled"], False)
    answers |= {"envs.SGLANG_USE_AITER.get": False, "get_moe_padding_size": False}
    answers |= {"is_cuda": True, "is_sm90_supported": True}
    server.configure_mock(**{f"{name}.return_value": answer for name, answer in answers.items()})
    sys.modules.update({f"sglang.{name}": server for name in _SERVER.split()})
    path = installed_file("sglang", "sglang/kernels/ops/moe/fused_moe_triton_kernels.py")
    spec: Any = importlib.util.spec_from_file_location("sglang_moe_kernels", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


torch.ops.load_library(installed_file("sglang-kernel", "sgl_kernel/sm90/common_ops.abi3.so"))
_CUDA, _TRITON = torch.ops.sgl_kernel, _triton_kernels()


def _ints(*shape: int) -> Any:
    return torch.empty(shape, dtype=torch.int32, device="cuda")


def topk_softmax(logits: jax.Array, k: int, **defaults: Any) -> Calls:
    scores = tensors(logits)
    results = scores.new_empty(len(scores), k), _ints(len(scores), k)
    choose = finished(_CUDA.topk_softmax, *results, scores, True, 0.0, None)
    return {"SGLang": Rival(choose, lambda _: results)}


def _aligned(ids: Any, experts: int, block: int) -> tuple[Any, Any, Any]:
    """Returns the slots in order and padded to blocks, each block's expert, and the length."""
    most = min(ids.numel() * block, ids.numel() + (experts + 1) * (block - 1))
    results = _ints(most + -most % 4), _ints(-(-most // block)), _ints(1)
    _CUDA.moe_align_block_size(ids, experts + 1, block, *results, _ints(experts + 2), True)
    return results


def sort_by_expert(ids: jax.Array, num_experts: int, block: int = 16) -> Calls:
    def counts(results: Any) -> Any:
        slots, owners, length = (jnp.from_dlpack(x) for x in results)
        is_real = slots[: length[0]] < ids.size
        return jnp.bincount(owners.repeat(block)[: length[0]][is_real], length=num_experts)

    return {"SGLang": Rival(finished(_aligned, tensors(ids), num_experts, block), counts)}


def fused_moe(**arguments: Any) -> Calls:
    names = "x", "weights", "ids", "gate_up", "down"
    x, weights, ids, gate_up, down = tensors([arguments[name] for name in names])
    (tokens, k), tuned = ids.shape, dict(zip(_SETTINGS, _TUNED[len(x)], strict=True))

    def call() -> Any:
        blocks = _aligned(ids, len(down), tuned["BLOCK_SIZE_M"])

        def multiply(a: Any, b: Any, *, is_last: bool) -> Any:
            c = x.new_empty(tokens, k, b.shape[1])
            arrays = a, b, None, c, None, None, None, weights, ids, *blocks
            how = is_last, 1 if is_last else k, tuned, tl.bfloat16
            _TRITON.invoke_fused_moe_kernel(*arrays, *how, **_NOT_QUANTISED, filter_expert=False)
            return c

        hidden, y = x.new_empty(tokens * k, down.shape[2]), torch.empty_like(x)
        _CUDA.silu_and_mul(hidden, multiply(x, gate_up, is_last=False).flatten(0, 1))
        _TRITON.moe_sum_reduce_triton(multiply(hidden, down, is_last=True), y, 1.0)
        return y

    return {"SGLang": finished(call)}
