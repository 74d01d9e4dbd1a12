"""Attention over packed sequences in Triton, which is the kernel for f32."""

import importlib.util

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.attention.packed import Problem
from pallas_ops.runtime import gpu


def missing() -> str | None:
    is_installed = importlib.util.find_spec("jax_triton")
    return None if is_installed else "the Triton kernel needs the triton extra"


def attend(problem: Problem) -> list[Array]:
    import jax_triton

    from pallas_ops.attention.fwd_triton_kernel import forward

    q, k, v, rope_cache = problem.q, problem.k, problem.v, problem.rope_cache
    (_, heads, dim), mask, variant = q.shape, problem.mask, problem.variant
    padded, value_padded = (max(pl.next_power_of_2(x.shape[-1]), 16) for x in (q, v))
    row_bytes = max(padded, value_padded) * (4 if rope_cache is not None else q.dtype.itemsize)
    tile_m, tile_n = (64, 64) if row_bytes <= 256 else (32, 32) if row_bytes <= 512 else (16, 16)
    # Two stages take up to 72 KiB of shared memory, and twice that for f32 with a rope table.
    is_large = rope_cache is not None and q.dtype == jnp.float32
    stages = 1 if is_large and gpu.smem_bytes() < 144 * 1024 else 2
    tiles = problem.query_tiles(tile_m)
    positions, rotary = (0, 0) if rope_cache is None else rope_cache.shape
    major, minor = gpu.compute_capability()
    return jax_triton.triton_call(
        tiles,
        q,
        k,
        v,
        tiles if rope_cache is None else rope_cache,
        tiles if variant.sinks is None else variant.sinks,
        kernel=forward,
        out_type=problem.result_types(),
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
        LEFT=-1 if mask.left is None else mask.left,
        RIGHT=-1 if mask.right is None else mask.right,
        SCALE=variant.scale_log2,
        SCALE_IN_CAP=variant.scale / variant.softcap if variant.softcap else 0.0,
        HAS_SINKS=variant.sinks is not None,
        POSITIONS=positions,
        HALF=rotary // 2,
    )
