"""Attention over packed sequences in Triton, for f32 and for GPUs other than Hopper."""

import importlib.util
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_ops.attention.tiles import tiles_of
from pallas_ops.references.attention import Window
from pallas_ops.runtime import gpu


def refuses(q: Array, k: Array, v: Array, *others: Any, **_: Any) -> str | None:
    if max(q.shape[-1], v.shape[-1]) > 256:
        return "the Triton kernel takes head sizes up to 256"
    if not importlib.util.find_spec("jax_triton"):
        return "the Triton kernel needs the triton extra"
    return None


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    rope_cache: Array | None,
    *,
    window: Window,
    scale: float,
    out_dtype: DTypeLike,
    return_lse: bool,
) -> list[Array]:
    import jax_triton

    from pallas_ops.attention.portable_kernel import attend

    *batch, tokens, heads, dim = q.shape
    padded, value_padded = (max(pl.next_power_of_2(x.shape[-1]), 16) for x in (q, v))
    # Ada has the least shared memory, 99 KiB.
    row_bytes = max(padded, value_padded) * (4 if rope_cache is not None else q.dtype.itemsize)
    queries, keys = (64, 64) if row_bytes <= 256 else (32, 32) if row_bytes <= 512 else (16, 16)
    tiles = tiles_of(cu_seqlens.reshape(math.prod(batch), -1), tokens, queries)
    positions, rotary = (0, 0) if rope_cache is None else rope_cache.shape
    major, minor = gpu.compute_capability()
    results = jax_triton.triton_call(
        tiles,
        q,
        k,
        v,
        tiles if rope_cache is None else rope_cache,
        kernel=attend,
        out_type=[
            jax.ShapeDtypeStruct((*q.shape[:-1], v.shape[-1]), out_dtype),
            jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32),
        ],
        grid=len(tiles) * heads,
        name="varlen_attention",
        compute_capability=10 * major + minor,
        num_stages=2,
        # Triton would write PTX for its own assembler, and it is that of CUDA 13 that reads it.
        backend_options={"ptx_version": 90, "enable_fp_fusion": True},
        HEADS=heads,
        KEY_HEADS=k.shape[-2],
        DIM=dim,
        VALUE_DIM=v.shape[-1],
        PADDED=padded,
        VALUE_PADDED=value_padded,
        QUERIES=queries,
        KEYS=keys,
        LEFT=tokens if window[0] is None else window[0],
        RIGHT=tokens if window[1] is None else window[1],
        SCALE=scale * math.log2(math.e),
        POSITIONS=positions,
        HALF=rotary // 2,
    )
    return results[: 1 + return_lse]
