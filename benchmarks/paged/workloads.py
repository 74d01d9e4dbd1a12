"""Paged attention, beside FlashAttention-3, and cuDNN on a cache with no pages."""

from typing import Any

import jax.numpy as jnp

import pallas_ops as po
from benchmarks.attention.workloads import CUDNN, FA3, cudnn
from benchmarks.ops import COPY, Form, OpWorkload, Peer, fixed
from pallas_ops.check.case import BF16, E4M3, Case, Inputs, distinct, normal

_PAGE, _DIM = 16, 128


def _paged(
    label: str,
    lengths: list[int],
    targets: Any,
    *,
    queries: int = 1,
    heads: tuple[int, int] = (32, 8),
    dtype: Any = BF16,
) -> OpWorkload:
    batch, width = len(lengths), max(lengths) // _PAGE
    cache = normal(batch * width, _PAGE, heads[1], _DIM, dtype=dtype)

    def arguments(rows: int) -> Inputs:
        return {
            "q": normal(batch, queries, heads[0], _DIM),
            "k_cache": cache,
            "v_cache": cache,
            "page_table": distinct(batch, width, high=batch * width),
            "lengths": fixed(lengths),
        }

    def unpaged(inputs: Inputs) -> Inputs:
        k, v = (
            inputs[name][inputs["page_table"]].reshape(batch, -1, heads[1], _DIM)
            for name in ("k_cache", "v_cache")
        )
        return {"query": inputs["q"], "key": k, "value": v}

    # JAX aligns a causal mask at the first key, so cuDNN cannot take several queries.
    is_plain = queries == 1 and dtype == BF16 and len(set(lengths)) == 1
    return OpWorkload(
        Case(po.paged_attention, label, arguments),
        batch,
        targets,
        forms={CUDNN: Form(cudnn, unpaged)} if is_plain else {},
        peers=[Peer("flash_attn_interface", "flash_attention", "paged")] * (dtype == BF16),
        bytes_moved=2 * sum(lengths) * heads[1] * _DIM * jnp.dtype(dtype).itemsize,
    )


WORKLOADS = (
    _paged("32 x 4096", [4096] * 32, {CUDNN: 0.97, FA3: 1}),
    _paged("32 x 4096, 8 queries", [4096] * 32, {FA3: 1}, queries=8),
    _paged("32 x 4096, FP8", [4096] * 32, {}, dtype=E4M3),
    _paged("1 x 32768", [32768], {COPY: 0.75, FA3: 1}),
    _paged("16 x 1024", [1024] * 16, {FA3: 1}),
    _paged("1 x 1024", [1024], {FA3: 1}),
    _paged("32768 and 31 x 512, 64/4 heads", [32768] + [512] * 31, {FA3: 1}, heads=(64, 4)),
)
