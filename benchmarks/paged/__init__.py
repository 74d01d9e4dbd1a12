"""Paged attention, beside cuDNN on a cache with no pages."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.attention import CUDNN, cudnn, fixed
from benchmarks.contest import COPY, Calls, Workload
from pallas_ops.check.case import E4M3, Case, Inputs, distinct, normal


def _paged(
    label: str, batch: int, context: int, targets: Any, queries: int = 1, **how: Any
) -> Workload:
    pages = batch * context // 16
    cache = normal(pages, 16, 8, 128, **how)

    def arguments(rows: int) -> Inputs:
        return {
            "q": normal(batch, queries, 32, 128),
            "k_cache": cache,
            "v_cache": cache,
            "page_table": distinct(batch, context // 16, high=pages),
            "lengths": fixed([context] * batch),
        }

    def rivals(inputs: Inputs) -> Calls:
        if queries > 1 or how:  # JAX aligns a causal mask at the first key.
            return {}
        k, v = (
            inputs[name][inputs["page_table"]].reshape(batch, context, 8, 128)
            for name in ("k_cache", "v_cache")
        )
        return {CUDNN: partial(cudnn, inputs["q"], k, v)}

    size = 2 * np.prod(cache.shape) * jnp.dtype(cache.dtype).itemsize
    return Workload(Case(po.paged_attention, label, arguments), batch, rivals, targets, int(size))


WORKLOADS = (
    _paged("32 x 4096", 32, 4096, {CUDNN: 0.97}),
    _paged("32 x 4096, 8 queries", 32, 4096, {}, queries=8),
    _paged("32 x 4096, FP8", 32, 4096, {}, dtype=E4M3),
    _paged("1 x 32768", 1, 32768, {COPY: 0.75}),
    _paged("16 x 1024", 16, 1024, {}),
    _paged("1 x 1024", 1, 1024, {}),
)
