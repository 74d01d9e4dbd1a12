"""Multi-head latent attention in FlashMLA, and in the build of FA3 that has its head sizes."""

import importlib
from typing import Any

import torch

from benchmarks.peers.pytorch import finished, installed_file, tensors
from benchmarks.runner import Calls


def decode(scale: float, **arrays: Any) -> Calls:
    """FlashMLA's schedule serves all the layers of a step, so making it is not timed."""
    torch.ops.load_library(installed_file("sglang-kernel", "sgl_kernel/flashmla_ops.abi3.so"))
    ops, names = torch.ops.sgl_kernel, ("q", "cache", "page_table", "lengths")
    q, cache, table, lengths = tensors([arrays[name] for name in names])
    plan = ops.get_mla_decoding_metadata(lengths, q.shape[2], 1, None, False, None)
    arguments = q, cache[:, :, None], 512, lengths, table, scale, False, *plan, False, *[None] * 6
    return {"FlashMLA": finished(ops.fwd_kvcache_mla, *arguments)}


def prefill(**arrays: Any) -> Calls:
    """Takes one causal sequence."""
    q, k, v = tensors([arrays[name][None] for name in "qkv"])
    attend = importlib.import_module("fa3_fwd_interface").flash_attn_func
    return {"FA3": finished(attend, q, k, v, causal=True)}
