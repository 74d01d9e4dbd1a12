"""Attention over packed sequences in Triton, for f32 and for GPUs other than Hopper."""

import importlib.util
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_ops.attention.query_tiles import query_tiles
from pallas_ops.attention.variant import Variant
from pallas_ops.references.attention import Window
from pallas_ops.runtime import gpu


def refuses(q: Array, k: Array, v: Array, *others: Any, **_: Any) -> str | None:
    if max(q.shape[-1], v.shape[-1]) > 256:
        return "the Triton kernel takes head sizes up to 256"
    return None


def missing() -> str | None:
    is_installed = importlib.util.find_spec("jax_triton")
    return None if is_installed else "the Triton kernel needs the triton extra"


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    rope_cache: Array | None,
    *,
    window: Window,
    out_dtype: DTypeLike,
    return_lse: bool,
    **options: Any,
) -> list[Array]:
    import jax_triton

    from pallas_ops.attention.fwd_triton_kernel import forward

    *batch, tokens, heads, dim = q.shape
    padded, value_padded = (max(pl.next_power_of_2(x.shape[-1]), 16) for x in (q, v))
    row_bytes = max(padded, value_padded) * (4 if rope_cache is not None else q.dtype.itemsize)
    tile_m, tile_n = (64, 64) if row_bytes <= 256 else (32, 32) if row_bytes <= 512 else (16, 16)
    # Two stages take up to 72 KiB of shared memory, and twice that for f32 with a rope table.
    is_large = rope_cache is not None and q.dtype == jnp.float32
    stages = 1 if is_large and gpu.smem_bytes() < 144 * 1024 else 2
    tiles = query_tiles(cu_seqlens.reshape(math.prod(batch), -1), tokens, tile_m)
    positions, rotary = (0, 0) if rope_cache is None else rope_cache.shape
    major, minor = gpu.compute_capability()
    results = jax_triton.triton_call(
        tiles,
        q,
        k,
        v,
        tiles if rope_cache is None else rope_cache,
        kernel=forward,
        out_type=[
            jax.ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), out_dtype),
            jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32),
        ],
        grid=len(tiles) * heads,
        name="varlen_attention",
        compute_capability=10 * major + minor,
        num_stages=stages,
        # Triton would write PTX for its own assembler, and it is that of CUDA 13 that reads it.
        backend_options={"ptx_version": 90, "enable_fp_fusion": True},
        HEADS=heads,
        KV_HEADS=k.shape[-2],
        DIM=dim,
        VALUE_DIM=v.shape[-1],
        PADDED=padded,
        VALUE_PADDED=value_padded,
        TILE_M=tile_m,
        TILE_N=tile_n,
        LEFT=tokens if window[0] is None else window[0],
        RIGHT=tokens if window[1] is None else window[1],
        SCALE=Variant(**options).scale_log2,
        POSITIONS=positions,
        HALF=rotary // 2,
    )
    return results[: 1 + return_lse]
