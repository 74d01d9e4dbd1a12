"""The routing and the experts on SGLang's kernels, called without its server."""

import importlib.util
import sys
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch
import triton.language as tl

import pallas_ops as po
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

_TUNED_FOR_FP8 = {
    1: (16, 64, 128, 1, 4, 5),
    16: (16, 128, 128, 32, 4, 3),
    4096: (64, 128, 128, 16, 4, 4),
}
_FP8_BLOCK = 128

_NOT_QUANTISED = dict.fromkeys(
    ["use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"],
    False,
)

_SERVER = """
    kernels.jit.utils kernels.ops.quantization.fp8_kernel kernels.ops.quantization.int8_kernel
    srt.batch_invariant_ops srt.environ srt.layers.moe.utils srt.utils
"""


def _triton_kernels(name: str) -> Any:
    """Imports one file, with stand-ins for what it asks the server about the machine.

    Dependent launches are off, as a kernel that starts early would be timed while it waits.
    """
    server = mock.Mock()
    answers: dict[str, Any] = dict.fromkeys(["is_cpu", "is_hip", "cpu_has_amx_support"], False)
    answers |= dict.fromkeys(["is_arch_support_pdl", "is_batch_invariant_mode_enabled"], False)
    answers |= {"envs.SGLANG_USE_AITER.get": False, "get_moe_padding_size": False}
    answers |= {"is_cuda": True, "is_sm90_supported": True, "get_device_capability": (9, 0)}
    server.configure_mock(**{f"{name}.return_value": answer for name, answer in answers.items()})
    sys.modules.update({f"sglang.{name}": server for name in _SERVER.split()})
    path = installed_file("sglang", f"sglang/kernels/ops/moe/{name}.py")
    spec: Any = importlib.util.spec_from_file_location(f"sglang_{name}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


torch.ops.load_library(installed_file("sglang-kernel", "sgl_kernel/sm90/common_ops.abi3.so"))
_CUDA, _TRITON = torch.ops.sgl_kernel, _triton_kernels("fused_moe_triton_kernels")
weighted_sum = _triton_kernels("moe_fused_mul_sum").moe_fused_mul_sum


def _ints(*shape: int) -> Any:
    return torch.empty(shape, dtype=torch.int32, device="cuda")


def topk_softmax(logits: jax.Array, k: int, **defaults: Any) -> Calls:
    scores = tensors(logits)
    results = scores.new_empty(len(scores), k), _ints(len(scores), k)
    choose = finished(_CUDA.topk_softmax, *results, scores, True, 0.0, None)
    return {"SGLang": Rival(choose, lambda _: results)}


def aligned(ids: Any, experts: int, block: int) -> tuple[Any, Any, Any]:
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

    return {"SGLang": Rival(finished(aligned, tensors(ids), num_experts, block), counts)}


def silu_and_mul(x: Any) -> Any:
    y = x.new_empty(len(x), x.shape[1] // 2)
    _CUDA.silu_and_mul(y, x)
    return y


def _in_fp8(x: Any) -> tuple[Any, Any]:
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // _FP8_BLOCK, dtype=torch.float32)
    options = _FP8_BLOCK, 1e-10, -448.0, 448.0, False, False, None
    _CUDA.sgl_per_token_group_quant_8bit_v2(x, codes, scales, *options)
    return codes, scales


def fused_moe(**arguments: Any) -> Calls:
    """With weights in FP8 it rounds the tokens to FP8 too."""
    names = "x", "weights", "ids", "gate_up", "down"
    x, weights, ids, gate_up, down = tensors([arguments[name] for name in names])
    (tokens, k), is_fp8 = ids.shape, isinstance(down, po.FP8Weight)
    tuned = dict(zip(_SETTINGS, (_TUNED_FOR_FP8 if is_fp8 else _TUNED)[tokens], strict=True))
    options: dict[str, Any] = _NOT_QUANTISED | {"filter_expert": False}
    options |= {"use_fp8_w8a8": True, "block_shape": [_FP8_BLOCK] * 2} if is_fp8 else {}

    def call() -> Any:
        blocks = aligned(ids, down.shape[0], tuned["BLOCK_SIZE_M"])

        def multiply(a: Any, b: Any, *, is_last: bool) -> Any:
            c = x.new_empty(tokens, k, b.shape[1])
            (a, a_scales), (b, b_scales) = (
                (_in_fp8(a), (b.codes, b.scales)) if is_fp8 else ((a, None), (b, None))
            )
            arrays = a, b, None, c, a_scales, b_scales, None, weights, ids, *blocks
            how = is_last, 1 if is_last else k, tuned, tl.bfloat16
            _TRITON.invoke_fused_moe_kernel(*arrays, *how, **options)
            return c

        hidden = silu_and_mul(multiply(x, gate_up, is_last=False).flatten(0, 1))
        y = torch.empty_like(x)
        _TRITON.moe_sum_reduce_triton(multiply(hidden, down, is_last=True), y, 1.0)
        return y

    return {"SGLang": finished(call)}
