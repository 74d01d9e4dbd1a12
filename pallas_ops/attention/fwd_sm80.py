"""The `mma.sync` forward kernel, for every card from Ampere on.

It is the persistent kernel with its serial mainloop. The paged loader needs only `cp.async`. Packed
keys come by TMA where the card has that and room for its stages, and are otherwise a cache without
a page table.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pallas_ops.attention import packed, paged, persistent
from pallas_ops.attention.config import Config
from pallas_ops.attention.kv.paged import PagedLayout, Sources
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.attention import rotated
from pallas_ops.runtime import gpu


def attend_paged(problem: paged.Problem) -> list[Array]:
    name = "mla_attention" if problem.is_latent else "paged_attention"
    return _attend(name, problem)


def attend_packed(problem: packed.Problem) -> list[Array]:
    q, k = (problem.q, problem.k) if problem.rope_cache is None else _rotated(problem)
    config = Config.for_sm80(q.shape[2], problem.v.shape[2], len(q), is_latent=False)
    if gpu.has_tma() and config.tile_n == ATOM:
        return persistent.attend_contiguous(replace(problem, q=q, k=k, rope_cache=None), config)
    q, k, v = (jnp.pad(x, [(0, 0), (0, 0), (0, x.shape[2] % 2)]) for x in (q, k, problem.v))
    gqa = PackGQA.of(q, k.shape[1])
    token_bytes = (k.shape[2] + v.shape[2]) * k.dtype.itemsize
    as_paged = paged.Problem(
        Sources(q.reshape(gqa.total_rows, -1), [x.reshape(len(x), -1) for x in (k, v)], None),
        problem.sequences.with_gqa_packing(gqa.group),
        is_ragged=True,
        gqa=gqa,
        layout=PagedLayout(1, len(k), 1, problem.most_keys, token_bytes),
        value_dim=v.shape[2],
        mask=problem.mask,
        variant=problem.variant,
        return_lse=problem.return_lse,
        out_dtype=problem.out_dtype,
    )
    out, *lse = _attend("varlen_attention", as_paged)
    return [out[:, : problem.v.shape[2]].reshape(*q.shape[:2], -1), *lse]


def _attend(name: str, problem: paged.Problem) -> list[Array]:
    shape = problem.sources.q.shape[1], problem.value_dim, problem.gqa.rows
    config = Config.for_sm80(*shape, is_latent=problem.is_latent)
    return persistent.attend_paged(name, problem, config)


def _rotated(problem: packed.Problem) -> tuple[Array, Array]:
    """XLA applies rope beforehand."""
    assert problem.rope_cache is not None
    token, sequences = jnp.arange(len(problem.q)), problem.sequences
    own = jnp.searchsorted(sequences.row_stop.ravel(), token, "right", method="scan_unrolled")
    return rotated(problem.q, problem.k, token - sequences.row.ravel()[own], problem.rope_cache)
