"""The `wgmma` forward kernel on Hopper: the persistent kernel, with Hopper's tiles and loaders."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_ops.attention import packed, paged, persistent
from pallas_ops.attention.config import Config
from pallas_ops.attention.epilogue import TmaEpilogue
from pallas_ops.attention.kv import fixups
from pallas_ops.attention.kv.contiguous import ContiguousLoader
from pallas_ops.attention.query_tiles import longest_first
from pallas_ops.attention.scheduler import WorkTile, heads_in_l2
from pallas_ops.mosaic.launch import persistent_blocks


def refuses_packed(q: Array, k: Array, v: Array, table: Array | None = None) -> str | None:
    if table is not None and table.shape[1] % fixups.ROTARY_MULTIPLE:
        return f"the Pallas kernel takes a multiple of {fixups.ROTARY_MULTIPLE} rotary channels"
    return packed.refuses_halves(q, k, v)


def attend_packed(problem: packed.Problem) -> list[Array]:
    """A work tile is one query head. TMA needs heads of whole 16 bytes, so others are padded."""
    value_dim, rotates = problem.v.shape[-1], problem.rope_cache is not None
    q, k, v = (
        jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 8)])
        for x in (problem.q, problem.k, problem.v)
    )
    config, heads = Config.for_heads(q.shape[2], v.shape[2]), q.shape[1]
    tiles, kv_heads = problem.query_tiles(config.tile_m), k.shape[1]
    is_uneven = problem.mask.left is None and jnp.size(problem.sequences.row) > 3
    if is_uneven and len(tiles) * heads > persistent_blocks(len(tiles) * heads):
        tiles = longest_first(tiles, problem.mask, config.tile_m)
    live_keys = (
        problem.most_keys if problem.mask.left is None else problem.mask.left + config.tile_m
    )
    section = heads_in_l2(kv_heads, live_keys * (q.shape[2] + v.shape[2]) * q.dtype.itemsize)

    def store(results: Any, through: TmaEpilogue, consumer: Array, work: WorkTile, *x: Any) -> None:
        through.store(results, consumer, (work.tile.row, work.tile.row_stop, work.head), *x)

    table = problem.rope_cache
    table = None if table is None else fixups.padded_table(table, problem.most_keys)
    out, *lse = persistent.PersistentKernel(config, heads, 1, section * heads // kv_heads).launch(
        "varlen_attention",
        (tiles, problem.mask, problem.variant, [q, k, v, table]),
        replace(problem, v=v).result_types()[: 1 + problem.return_lse],
        ContiguousLoader.scratch(config, q.dtype, rotates),
        ContiguousLoader.helpers(rotates),
        persistent.forward(store),
        TmaEpilogue.scratch(config.consumers, config.v_chunks, problem.out_dtype),
    )
    return [out[..., :value_dim], *lse]


def attend_paged(problem: paged.Problem) -> list[Array]:
    dims = problem.sources.q.shape[1], problem.value_dim
    if problem.is_latent:
        return persistent.attend_paged("mla_attention", problem, Config.for_latents(*dims))
    config = Config.for_pages(*dims, problem.gqa.rows)
    return persistent.attend_paged("paged_attention", problem, config)
