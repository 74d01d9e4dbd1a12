"""What the persistent kernel asks of a loader: a stream of tiles for each of Q, K and V."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.config import Config
from pallas_ops.attention.scheduler import TileScheduler
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.runtime import compat, gpu


class Stream(NamedTuple):
    """A pipeline, and if its stages need a fix-up, the barriers that say when they have had it."""

    pipeline: Pipeline
    fixed: Barrier | None

    @classmethod
    def scratch(cls, config: Config, smem: Any, stages: int, copies: int, is_fixed: bool) -> Self:
        pipeline = Pipeline.scratch(smem, stages, arrivals=copies, consumers=config.consumers)
        return cls(pipeline, plgpu.Barrier(num_barriers=stages) if is_fixed else None)

    def wait(self, step: Array) -> None:
        pipeline = self.pipeline if self.fixed is None else self.pipeline._replace(full=self.fixed)
        pipeline.consumer_wait(step)

    def tile(self, step: Array) -> Ref:
        """The step's stage, as the tensor cores read it."""
        return self.pipeline.smem[-1].at[self.pipeline.stage(step)]

    def release(self, step: Array) -> None:
        """With three consumers, an arrival from every thread would slow shared memory."""
        empty: Any = self.pipeline.empty
        if empty.dtype.num_arrivals > 2 and not gpu.is_simulated.value:
            return compat.arrive_by_warp(empty, self.pipeline.stage(step))
        self.pipeline.consumer_release(step)

    def fix_up(self, step: Array, change: Callable[[Ref], None]) -> None:
        if self.fixed is not None:
            stage = self.pipeline.consumer_wait(step)
            change(self.tile(step))
            plgpu.barrier_arrive(self.fixed.at[stage])


class Helper(NamedTuple):
    """A warpgroup that serves the consumers: `run(loader, scheduler, sources)` on `registers`."""

    registers: int
    run: Callable[[Any, TileScheduler, Any], None]


class Loader(Protocol):
    """The streams of a block. A stage of Q or K is `[chunks, rows, ATOM]`."""

    @property
    def q(self) -> Stream: ...

    @property
    def k(self) -> Stream: ...

    @property
    def v(self) -> Stream: ...

    def values(self, config: Config, step: Array, consumer: Array, live: Array) -> list[Ref]:
        """The step's values as matrices that, side by side, have the consumer's columns.

        The rows from `live` on are past the sequence's end, and must be zeros.
        """
