"""The loader for packed q, k and v, `[tokens, heads, D]`.

A producer warpgroup has one warp for each array, which issues its TMA copies. With rope, a second
warpgroup rotates each stage of Q and K before the consumers may read it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention.config import Config
from pallas_ops.attention.kv import fixups
from pallas_ops.attention.kv.stream import Helper, Stream
from pallas_ops.attention.scheduler import TileScheduler, WorkTile
from pallas_ops.mosaic import tma
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import gpu


class ContiguousLoader(NamedTuple):
    """The three pipelines. A stage of Q or K is `[chunks, rows, ATOM]`, and one of V a matrix."""

    q: Stream
    k: Stream
    v: Stream

    @classmethod
    def scratch(cls, config: Config, dtype: DTypeLike, rotates: bool) -> Self:
        def in_chunks(stages: int, rows: int) -> Stream:
            smem = tma.swizzled_smem((stages, config.qk_chunks, rows, ATOM), dtype)
            return Stream.scratch(
                config, tma.with_tma_view(smem), stages, config.qk_chunks, rotates
            )

        squares = config.tile_n // ATOM, config.v_chunks
        matrices = plgpu.SMEM(
            (config.kv_stages, config.tile_n, config.v_chunks * ATOM),
            dtype,
            transforms=tma.swizzled(ATOM, dtype, rows=ATOM),
        )
        values = tma.with_tma_view(matrices, (config.kv_stages, *squares, ATOM, ATOM))
        return cls(
            q=in_chunks(config.q_stages, config.tile_m),
            k=in_chunks(config.kv_stages, config.tile_n),
            v=Stream.scratch(config, values, config.kv_stages, math.prod(squares), is_fixed=False),
        )

    @classmethod
    def helpers(cls, rotates: bool) -> list[Helper]:
        return [Helper(32, cls._produce), *[Helper(64, cls._rotate)] * rotates]

    def values(self, config: Config, step: Array, consumer: Array, live: Array) -> list[Ref]:
        """One `wgmma` may name no more registers than a thread starts with. Rope leaves fewer."""
        tile, width = fixups.cleared(self.v.tile(step), live), config.width
        most = ATOM if not config.has_wgmma else width if self.k.fixed is None else 128
        parts = [slice(i, min(i + most, width)) for i in range(0, width, most)]
        return [(tile if gpu.is_simulated.value else tile.at)[:, part] for part in parts]

    def _produce(self, scheduler: TileScheduler, sources: Sequence[Ref]) -> None:
        plgpu.warp_map(partial(self._copy, scheduler, sources[:3]))

    def _copy(self, scheduler: TileScheduler, sources: Sequence[Ref], warp: Array) -> None:
        """Runs one warp of the producer. TMA pads a head to whole chunks with zeros."""
        (q, k, v), config = sources, scheduler.config

        def copy_chunks(pipeline: Pipeline, ref: Ref, head: Array, step: Array, row: Array) -> None:
            (stage, barrier), smem = pipeline.producer_acquire(step), pipeline.smem[0]
            for i in range(config.qk_chunks):
                source = ref.at[pl.ds(row, smem.shape[2]), head, tma.chunk(i, warp)]
                plgpu.copy_gmem_to_smem(source, smem.at[stage, i], barrier)

        def copy_squares(
            pipeline: Pipeline, ref: Ref, head: Array, step: Array, row: Array
        ) -> None:
            stage, barrier = pipeline.producer_acquire(step)
            for i, j in np.ndindex(config.tile_n // ATOM, config.v_chunks):
                source = ref.at[pl.ds(row + i * ATOM, ATOM), head, tma.chunk(j, warp)]
                in_matrix = pl.ds(i * ATOM, ATOM), pl.ds(j * ATOM, ATOM)
                place = in_matrix if gpu.is_simulated.value else (i, j)
                plgpu.copy_gmem_to_smem(source, pipeline.smem[0].at[stage, *place], barrier)

        def load_q() -> None:
            def visit(work: WorkTile) -> None:
                copy_chunks(self.q.pipeline, q, work.head, work.q_step, work.tile.row)

            self.q.pipeline.producer_tail(scheduler.each_tile(visit)[1])

        def load_kv(copy: Callable[..., None], pipeline: Pipeline, ref: Ref) -> None:
            def visit(work: WorkTile) -> None:
                kv_head = lax.div(work.head, q.shape[1] // k.shape[1])
                scheduler.each_step(work, partial(copy, pipeline, ref, kv_head))

            pipeline.producer_tail(scheduler.each_tile(visit)[0])

        pl.when(warp == 0)(load_q)
        pl.when(warp == 1)(partial(load_kv, copy_chunks, self.k.pipeline, k))
        pl.when(warp == 2)(partial(load_kv, copy_squares, self.v.pipeline, v))

    def _rotate(self, scheduler: TileScheduler, sources: Sequence[Ref]) -> None:
        def visit(work: WorkTile) -> None:
            def rotate(stream: Stream, step: Array, row: Array) -> None:
                position = row - work.tile.key_start
                stream.fix_up(step, partial(fixups.rotate, table=sources[3], position=position))

            rotate(self.q, work.q_step, work.tile.row)
            scheduler.each_step(work, partial(rotate, self.k))

        scheduler.each_tile(visit)
