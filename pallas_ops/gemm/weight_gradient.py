"""The gradient of a grouped GEMM's weights: for each group, `dy.T @ x` over its own rows.

A block has one tile of one group's matrix. Its producer warpgroup copies that group's rows by
`cp.async`, and its two consumers add them up in order, on `wgmma` or on `mma.sync`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import STRIP
from pallas_ops.gemm.formats.base import padded
from pallas_ops.mosaic import copies, gather, indexed, sm80, sm90, tma
from pallas_ops.mosaic.launch import ceil_div, launch, split_index, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.moe import group_ends

_CONSUMERS, _STAGES, _ROWS = 2, 3, 64


def refuses(x: Array, dy: Array, group_sizes: Array) -> str | None:
    if group_sizes.size * dy.shape[-1] * pl.cdiv(x.shape[-1], ATOM) >= 2**31:
        return "the kernel takes gradients of fewer than 2**37 elements"
    return sm90.refuses_f32(x)


def grouped_matmul_backward(has_wgmma: bool, x: Array, dy: Array, group_sizes: Array) -> Array:
    (rows, k), n = x.shape[-2:], dy.shape[-1]
    ends = group_ends(group_sizes.reshape(-1, group_sizes.shape[-1]), rows)
    edges = jnp.pad(ends, [(0, 0), (1, 0)]) + rows * jnp.arange(len(ends))[:, None]
    x, dy = padded(x.reshape(-1, k), ATOM), padded(dy.reshape(-1, n), gather.PIECE)
    chunks = 1 + (x.shape[1] % (2 * ATOM) == 0)
    down, across = pl.cdiv(n, _CONSUMERS * STRIP), x.shape[1] // (chunks * ATOM)

    def kernel(block: Array, inputs: Any, result: Ref, pipeline: Pipeline) -> None:
        (x, dy, starts, stops), warpgroup = inputs, warpgroup_index()
        group, tile = split_index(block, down * across)
        (tile_n, tile_k), start, stop = split_index(tile, across), starts[group], stops[group]
        steps = ceil_div(stop - start, _ROWS)

        @pl.when(warpgroup == _CONSUMERS)
        def _() -> None:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage, _ = pipeline.producer_acquire(step)
                for ref, tile, smem in zip((dy, x), (tile_n, tile_k), pipeline.smem, strict=True):
                    for chunk in range(smem.shape[1]):
                        columns = pl.ds((tile * smem.shape[1] + chunk) * ATOM, ATOM)
                        window = pl.ds(start + step * _ROWS, _ROWS), columns
                        target = smem.at[stage, chunk]
                        copies.start_copy(ref, window, target, is_swizzled=True, stop=stop)
                pipeline.producer_commit_gathers(step)

            gather.finish_gathers(0)  # A thread must outlive its copies.
            pipeline.producer_tail(steps)

        @pl.when(warpgroup < _CONSUMERS)
        def _() -> None:
            total = _mainloop(has_wgmma, pipeline, warpgroup, steps)
            row = (tile_n * _CONSUMERS + warpgroup) * STRIP + sm90.row_index()
            index = jnp.where(row < n, (group * n + row) * across + tile_k, -1)
            indexed.store_rows(result, index, total)

    smem = [tma.swizzled_smem((_STAGES, i, _ROWS, ATOM), x.dtype) for i in (_CONSUMERS, chunks)]
    result = launch(
        "grouped_matmul_backward",
        kernel,
        blocks=group_sizes.size * down * across,
        inputs=(x, dy, edges[:, :-1].ravel(), edges[:, 1:].ravel()),
        result_types=jax.ShapeDtypeStruct((group_sizes.size * n * across, chunks * ATOM), x.dtype),
        shared=[Pipeline.scratch(smem, _STAGES, arrivals=1, consumers=_CONSUMERS)],
        gives_layouts=True,
        warpgroups=_CONSUMERS + 1,
    )
    return result.reshape(*group_sizes.shape, n, -1)[..., :k]


def _mainloop(has_wgmma: bool, pipeline: Pipeline, consumer: Array, steps: Array) -> Array:
    dy, x = pipeline.smem

    def step(i: Array, total: Array) -> Array:
        def multiply(acc: sm90.Accumulator) -> Array:
            for chunk in range(x.shape[1]):
                columns = slice(chunk * ATOM, (chunk + 1) * ATOM)
                acc.mma(dy.at[stage, consumer].transpose((1, 0)), x.at[stage, chunk], columns)
            return acc.read()

        stage = pipeline.consumer_wait(i)
        total = (sm90 if has_wgmma else sm80).with_accumulator(total, multiply)
        pipeline.consumer_release(i)
        return total

    return lax.fori_loop(0, steps, step, sm90.filled((STRIP, x.shape[1] * ATOM), 0))
