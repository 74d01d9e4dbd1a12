"""Paged and latent attention, beside FlashAttention-3, FlashMLA, and cuDNN with no pages."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks import timing
from benchmarks.attention.workloads import CUDNN, FA3, cudnn, drawn_heads, log_uniform
from benchmarks.ops import COPY, Form, OpWorkload, Peer, fixed, on_sm80
from pallas_ops.attention.cases import sinks
from pallas_ops.check.case import BF16, E4M3, Case, Inputs, Random, normal

FLASH_MLA = "FlashMLA"
_LATENT = 576


def _pages(lengths: Sequence[int], page_size: int, capacity: int | None) -> tuple[int, Inputs]:
    """Returns the size of a pool that just holds the sequences, and their shuffled pages."""
    counts = -(-np.array(lengths) // page_size)
    table = np.zeros((len(lengths), capacity // page_size if capacity else counts.max()), int)
    is_used = np.arange(table.shape[1]) < counts[:, None]
    table[is_used] = np.random.default_rng(0).permutation(counts.sum())
    return int(counts.sum()), {"page_table": fixed(table), "lengths": fixed(lengths)}


def _paged(
    label: str,
    lengths: Sequence[int],
    shape: tuple[int, int, int] = (32, 8, 128),
    *,
    queries: int | Sequence[int] = 1,
    capacity: int | None = None,
    dtype: Any = BF16,
    targets: Mapping[str, float] | None = None,
    **options: Any,
) -> OpWorkload:
    """`shape` is the query heads, the KV heads and their size. A list of `queries` is ragged."""
    (heads, kv_heads, dim), (pages, tables) = shape, _pages(lengths, 16, capacity)
    cache = normal(pages, 16, kv_heads, dim, dtype=dtype)
    arguments = {"k_cache": cache, "v_cache": cache} | tables | options
    if isinstance(queries, int):
        arguments["q"] = normal(len(lengths), queries, heads, dim)
    else:
        arguments["q"] = normal(sum(queries), heads, dim)
        arguments["cu_seqlens"] = fixed(np.cumsum([0, *queries]))

    def unpaged(inputs: Inputs) -> Inputs:
        k, v = (
            inputs[name][inputs["page_table"]].reshape(len(lengths), -1, kv_heads, dim)
            for name in ("k_cache", "v_cache")
        )
        return {"query": inputs["q"], "key": k, "value": v}

    # JAX aligns a causal mask at the first key, so cuDNN cannot take several queries.
    has_peers = dtype == BF16 and not options
    is_uniform = has_peers and queries == 1 and len(set(lengths)) == 1 and capacity is None
    label += "" if shape == (32, 8, 128) else f", {heads}/{kv_heads} x {dim}"
    return OpWorkload(
        Case(po.paged_attention, label, lambda rows: arguments),
        len(lengths),
        targets or ({FA3: 1} if has_peers else {}),
        forms={CUDNN: Form(cudnn, unpaged)} if is_uniform else {},
        peers=[Peer("flash_attn_interface", "flash_attention", "paged")] * has_peers,
        bytes_moved=2 * sum(lengths) * kv_heads * dim * jnp.dtype(dtype).itemsize,
        clock=timing.SCHEDULED,
        reference=None,
    )


def _latent(sequences: int, length: int, heads: int, target: float) -> OpWorkload:
    pages, tables = _pages([length] * sequences, 64, None)
    arrays = {"q": normal(sequences, 1, heads, _LATENT), "cache": normal(pages, 64, _LATENT)}
    arguments = arrays | tables | {"scale": 192**-0.5}
    return OpWorkload(
        Case(po.mla_attention, f"{sequences} x {length}, {heads} heads", lambda rows: arguments),
        sequences,
        {FLASH_MLA: target},
        peers=[Peer("sgl_kernel", "flash_mla", "decode")],
        bytes_moved=2 * sequences * length * _LATENT,
        clock=timing.SCHEDULED,
        reference=None,
    )


def _drawn(seed: int) -> OpWorkload:
    """A step that the rules for tiles and splits were not tuned on."""
    rng = np.random.default_rng([2, seed])
    (heads, dim), shortest = drawn_heads(rng), int(rng.integers(16, 1024))
    lengths = log_uniform(shortest, shortest * int(rng.integers(2, 64)), rng.integers(2, 99), seed)
    label = f"drawn, {sum(lengths)} in {len(lengths)}"
    return _paged(label, lengths, (*heads, dim), targets={FA3: 0.9})


_EVEN, _SHORT, _ONE_LONG = [4096] * 32, [512] * 128, [32768] + [512] * 31
_MIXED, _WIDE = log_uniform(64, 16384, 64), 131072
_TREES = Random(
    (32, 16, 16), bool, lambda rng, size: np.tri(16) * (rng.random((32, 16, 16)) < 0.3) + np.eye(16)
)

WORKLOADS = (
    _paged("32 x 4096", _EVEN, targets={CUDNN: 0.97, FA3: 1}),
    _paged("32 x 4096", _EVEN, (16, 8, 256)),
    _paged("32 x 4096, 8 queries", _EVEN, queries=8),
    _paged("32 x 4096, FP8", _EVEN, dtype=E4M3),
    _paged("32 x 4096, sinks", _EVEN, sinks=sinks(32)),
    _paged("32 x 4096, soft-cap", _EVEN, softcap=50.0),
    _paged("1 x 32768", [32768], targets={COPY: 0.75, FA3: 1}),
    _paged("1 x 1024", [1024]),
    _paged("1 x 1024, wide table", [1024], capacity=_WIDE),
    *(
        _paged(f"128 x 512{', wide table' * bool(capacity)}", _SHORT, shape, capacity=capacity)
        for shape in [(32, 8, 128), (64, 4, 128)]
        for capacity in (None, _WIDE)
    ),
    *(
        _paged("64 mixed", _MIXED, shape, capacity=32768)
        for shape in [(32, 8, 128), (64, 8, 64), (64, 4, 128), (16, 1, 128)]
    ),
    *(
        _paged("32768 and 31 x 512", _ONE_LONG, shape)
        for shape in [(32, 8, 128), (64, 4, 128), (8, 1, 128)]
    ),
    _paged("2048 new of 10240", [10240], queries=[2048]),
    _paged("60 x 1 and 2 x 1024 new of 4096", [4096] * 62, queries=[1] * 60 + [1024] * 2),
    *(
        _latent(*size, heads, target)
        for size in [(32, 4096), (1, 32768)]
        for heads, target in [(16, 1), (128, 0.9)]
    ),
    _paged("32 x 4096, 16 queries", _EVEN, queries=16),
    _paged("32 x 4096, a tree of 16", _EVEN, queries=16, tree_mask=_TREES),
    on_sm80(_paged("32 x 4096", _EVEN), {COPY: 0.8}),
    *map(_drawn, range(6)),
)
