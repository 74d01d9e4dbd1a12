"""The grouped GEMM's producer and mainloop on Hopper.

The producer loads the weights by TMA, and the tokens by `cp.async`. A consumer's `wgmma` on a bf16
or f16 weight runs on into the next step. On a quantised one, it overlaps the unpacking.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm import config as configs
from pallas_ops.gemm.config import STRIP, GroupedConfig, GroupedProblem
from pallas_ops.gemm.formats.base import Packed, Window
from pallas_ops.gemm.grouped import Block, Steps
from pallas_ops.gemm.scheduler import GroupedTile
from pallas_ops.gemm.sm90 import multiply_strip
from pallas_ops.mosaic import gather
from pallas_ops.mosaic.refs import AccumulatorRef, Barrier, Ref


@dataclass(frozen=True)
class SM90(Block):
    has_tma = True

    @staticmethod
    def choose(problem: GroupedProblem) -> GroupedConfig:
        return configs.choose_grouped(problem)

    def share_registers(self, *, is_consumer: bool) -> None:
        if self.config.consumers > 1:
            plgpu.set_max_registers(
                216 if is_consumer else 72, action="increase" if is_consumer else "decrease"
            )

    def start_copy(self, ref: Ref, window: Window, views: Sequence[Ref], full: Barrier) -> None:
        plgpu.copy_gmem_to_smem(ref.at[*window], views[0], full)

    def commit(self, step: Array) -> None:
        gather.finish_gathers(pending=self._lag)
        pl.when(step >= self._lag)(lambda: self.shared.pipeline.producer_commit(step - self._lag))

    def finish_producing(self, steps: Array) -> None:
        gather.finish_gathers(pending=0)
        pl.loop(jnp.maximum(steps - self._lag, 0), steps)(self.shared.pipeline.producer_commit)

    def mainloop(
        self, consumer: Array, tile: GroupedTile, steps: Steps, height: int
    ) -> list[Array]:
        loop = self._unpacking if isinstance(self.weights.format, Packed) else self._overlapped

        def run(*accumulators: AccumulatorRef) -> list[Array]:
            loop(partial(self.operands, consumer, tile), consumer, *steps, accumulators)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(run, *[plgpu.ACC((STRIP, height))] * self.config.slots)

    def _overlapped(
        self, operands: Any, consumer: Array, first: Array, end: Array, accumulators: Any
    ) -> None:
        pipeline = self.shared.pipeline

        def release_before(step: Array, pending: int) -> None:
            plgpu.wgmma_wait(pending)
            pl.when(step > first)(lambda: pipeline.consumer_release(step - 1))

        @pl.loop(first, end)
        def _(step: Array) -> None:
            stage = pipeline.consumer_wait(step)
            chunks = operands(stage, step - first)
            for chunk, slot in np.ndindex(self.config.chunks, self.config.slots):
                tokens = pipeline.smem[0].at[stage, chunk, : accumulators[0].shape[1]]
                plgpu.wgmma(accumulators[slot], next(chunks[slot]), tokens.transpose((1, 0)))
                if chunk == slot == 0:
                    release_before(step, pending=1)

        release_before(end, pending=0)

    def _unpacking(
        self, operands: Any, consumer: Array, first: Array, end: Array, accumulators: Any
    ) -> None:
        pipeline, height = self.shared.pipeline, accumulators[0].shape[1]

        @pl.loop(first, end)
        def _(step: Array) -> None:
            stage = pipeline.consumer_wait(step)
            x = [pipeline.smem[0].at[stage, i, :height] for i in range(self.config.chunks)]
            for accumulator, own in zip(accumulators, operands(stage, step - first), strict=True):
                multiply_strip(accumulator, own, x, self.shared.operands, consumer)
            plgpu.wgmma_wait(0)
            pipeline.consumer_release(step)

    @property
    def _lag(self) -> int:
        """Gathers are committed this many steps late. Any later, they would wait for themselves."""
        return self.config.stages - 2
