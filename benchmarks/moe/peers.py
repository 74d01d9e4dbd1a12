"""The same ops on SGLang's kernels, called without its server."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
import triton.language as tl
from sglang.kernels.ops.activation.activation import silu_and_mul
from sglang.kernels.ops.moe import fused_moe_triton_kernels as kernels
from sglang.kernels.ops.moe.moe_align import moe_align_block_size
from sglang.kernels.ops.moe.moe_topk_softmax import topk_softmax as topk_softmax_into

from benchmarks.contest import Rival
from pallas_ops.check.case import Inputs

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
"""By tokens, what SGLang ships for this layer on an H200 with Triton 3.6."""

_NOT_QUANTISED = dict.fromkeys(
    ["use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"],
    False,
)

# A kernel that is launched early would be timed while it waits for the one before.
kernels.is_arch_support_pdl = lambda: False


def _finished(call: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        results = call()
        torch.cuda.synchronize()
        return results

    return run


def _ints(*shape: int) -> Any:
    return torch.empty(shape, dtype=torch.int32, device="cuda")


def topk_softmax(inputs: Inputs, k: int) -> Callable[[], Any]:
    logits = torch.from_dlpack(inputs["logits"])
    results = logits.new_empty(len(logits), k), _ints(len(logits), k)
    return _finished(lambda: topk_softmax_into(*results, logits, renormalize=True) or results)


def _aligned(ids: Any, experts: int, block: int) -> tuple[Any, Any, Any]:
    """The slots in order, padded to blocks; each block's expert; and the padded length."""
    most = min(ids.numel() * block, ids.numel() + (experts + 1) * (block - 1))
    results = _ints(most + -most % 4), _ints(-(-most // block)), _ints(1)
    moe_align_block_size(ids, experts + 1, block, *results, _ints(experts + 2), True)
    return results


def sort_by_expert(inputs: Inputs, experts: int, block: int = 16) -> Rival:
    ids = torch.from_dlpack(inputs["ids"])

    def counts(results: Any) -> Any:
        slots, owners, length = (jnp.from_dlpack(x) for x in results)
        is_real = slots[: length[0]] < ids.numel()
        return jnp.bincount(owners.repeat(block)[: length[0]][is_real], length=experts)

    return Rival(_finished(lambda: _aligned(ids, experts, block)), counts)


def fused_moe(inputs: Inputs) -> Callable[[], Any]:
    names = "x", "weights", "ids", "gate_up", "down"
    x, weights, ids, gate_up, down = (torch.from_dlpack(inputs[name]) for name in names)
    (tokens, k), tuned = ids.shape, dict(zip(_SETTINGS, _TUNED[len(x)], strict=True))

    def call() -> Any:
        blocks = _aligned(ids, len(down), tuned["BLOCK_SIZE_M"])

        def multiply(a: Any, b: Any, *, is_last: bool) -> Any:
            c = x.new_empty(tokens, k, b.shape[1])
            arrays = a, b, None, c, None, None, None, weights, ids, *blocks
            how = is_last, 1 if is_last else k, tuned, tl.bfloat16
            kernels.invoke_fused_moe_kernel(*arrays, *how, **_NOT_QUANTISED, filter_expert=False)
            return c

        hidden = silu_and_mul(multiply(x, gate_up, is_last=False).flatten(0, 1))
        y = torch.empty_like(x)
        kernels.moe_sum_reduce_triton(multiply(hidden, down, is_last=True), y, 1.0)
        return y

    return _finished(call)
