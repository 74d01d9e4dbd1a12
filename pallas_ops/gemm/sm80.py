"""The GEMM's producer and `mma.sync` mainloop, for every card from Ampere on.

The producer copies the weights and the tokens by `cp.async`. In each step a consumer loads a chunk
of tokens into its registers once, and multiplies each of its strips by it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jax import Array, lax

from pallas_ops.gemm import config as configs
from pallas_ops.gemm.config import STRIP, GroupedConfig, GroupedProblem
from pallas_ops.gemm.formats.base import Packed, Window
from pallas_ops.gemm.grouped import Block, Steps
from pallas_ops.gemm.scheduler import GroupedTile
from pallas_ops.mosaic import copies, gather, sm80, sm90
from pallas_ops.mosaic.refs import Barrier, Ref


@dataclass(frozen=True)
class SM80(Block):
    has_tma = False

    @staticmethod
    def choose(problem: GroupedProblem) -> GroupedConfig:
        return configs.choose_sm80(problem)

    def start_copy(self, ref: Ref, window: Window, views: Sequence[Ref], full: Barrier) -> None:
        is_swizzled = not isinstance(self.weights.format, Packed)
        copies.start_copy(ref, window, views[-1], is_swizzled=is_swizzled)

    def commit(self, step: Array) -> None:
        self.shared.pipeline.producer_commit_gathers(step)

    def finish_producing(self, steps: Array) -> None:
        gather.finish_gathers(pending=0)  # A thread must outlive its copies.

    def mainloop(
        self, consumer: Array, tile: GroupedTile, steps: Steps, height: int
    ) -> list[Array]:
        pipeline, (first, end) = self.shared.pipeline, steps

        def multiply(step: Array, sums: list[Array]) -> list[Array]:
            stage = pipeline.consumer_wait(step)
            operands = self.operands(consumer, tile, stage, step - first)
            for chunk, lefts in enumerate(zip(*operands, strict=True)):
                x = sm80.load_right(pipeline.smem[0].at[stage, chunk, :height].transpose((1, 0)))
                sums = [sm80.matmul(acc, left, x) for acc, left in zip(sums, lefts, strict=True)]
            pipeline.consumer_release(step)
            return sums

        zeros = [sm90.filled((STRIP, height), 0)] * self.config.slots
        return lax.fori_loop(first, end, multiply, zeros)
