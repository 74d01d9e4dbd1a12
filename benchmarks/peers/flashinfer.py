"""The same work in FlashInfer, which draws its own random numbers."""

from functools import partial
from typing import Any

import torch
from flashinfer import sampling
from torch import Tensor

from benchmarks.peers.pytorch import finished, tensors
from benchmarks.runner import Calls


def _verify_chain_sampling(
    candidates: Tensor, target_probs: Tensor, **unused: Any
) -> dict[str, Any]:
    """It always reads a draft's probabilities. Given one-hot ones, its rule is ours."""
    drafts = candidates[:, 1:].contiguous()
    one_hot = torch.zeros_like(target_probs[:, 1:]).scatter_(-1, drafts[..., None].long(), 1)
    counts = [torch.zeros_like(drafts[:, 0]) for _ in range(2)]
    verify = partial(sampling.chain_speculative_sampling, one_hot, drafts, target_probs, *counts)
    return {"chain": lambda: verify()[0]}


def _sample(logits: Tensor, key: Any, top_k: int = 0, top_p: float = 1) -> dict[str, Any]:
    if top_k:
        draw = partial(sampling.top_k_top_p_sampling_from_logits, logits, top_k, top_p)
        return {
            order: partial(draw, filter_apply_order=order) for order in ("top_k_first", "joint")
        }
    if top_p < 1:
        return {
            "top-p": lambda: sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p)
        }
    return {
        "from logits": partial(sampling.sampling_from_logits, logits),
        "from softmax": lambda: sampling.sampling_from_probs(sampling.softmax(logits)),
    }


def _sampling_probs(logits: Tensor, top_k: int, top_p: float) -> dict[str, Any]:
    def renormalised() -> Tensor:
        probs = sampling.softmax(sampling.top_k_mask_logits(logits, top_k))
        return sampling.top_p_renorm_probs(probs, top_p)

    return {"renorm": renormalised}


def contenders(op: str, **arguments: Any) -> Calls:
    """Returns a call for each way that FlashInfer has of doing `op`."""
    forms = globals().get(f"_{op}", lambda **_: {})(**tensors(arguments))
    return {f"FlashInfer, {name}": finished(call) for name, call in forms.items()}
