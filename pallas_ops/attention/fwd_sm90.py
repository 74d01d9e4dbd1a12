"""The `wgmma` forward kernel on Hopper: the persistent kernel, with Hopper's tiles and loaders."""

from jax import Array

from pallas_ops.attention import packed, paged, persistent
from pallas_ops.attention.config import Config
from pallas_ops.attention.kv import fixups


def refuses_packed(q: Array, k: Array, v: Array, table: Array | None = None) -> str | None:
    if table is not None and table.shape[1] % fixups.ROTARY_MULTIPLE:
        return f"the Pallas kernel takes a multiple of {fixups.ROTARY_MULTIPLE} rotary channels"
    return packed.refuses_halves(q, k, v)


def attend_packed(problem: packed.Problem) -> list[Array]:
    dims, rotates = (problem.q.shape[2], problem.v.shape[2]), problem.rope_cache is not None
    config = Config.for_contiguous(*dims, problem.mask, rotates)
    return persistent.attend_contiguous(problem, config)


def attend_paged(problem: paged.Problem) -> list[Array]:
    dims = problem.sources.q.shape[1], problem.value_dim
    if problem.is_latent:
        return persistent.attend_paged("mla_attention", problem, Config.for_latents(*dims))
    is_fp8 = any(cache.dtype.itemsize == 1 for cache in problem.sources.caches)
    config = Config.for_pages(*dims, problem.gqa.rows, is_fp8=is_fp8)
    return persistent.attend_paged("paged_attention", problem, config)
