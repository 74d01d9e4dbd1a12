"""Either kind of tensor core, for a kernel that is written once for both."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import sm80, sm90, threads
from pallas_ops.mosaic.refs import Ref

type Start = Array | tuple[int, ...]
"""An accumulator's first value, or its shape if that is zeros."""

type Terms = Iterable[tuple[Array | Ref, Ref]]
"""The left and right operands of some products that add up."""


class Cores(NamedTuple):
    """`wgmma`, or else `mma.sync`."""

    has_wgmma: bool

    def with_accumulators[T](self, starts: Sequence[Start], body: Callable[..., T]) -> T:
        """Calls `body` with an accumulator for each start."""
        if not starts:
            return body()
        with_one: Any = (sm90 if self.has_wgmma else sm80).with_accumulator
        return with_one(starts[0], lambda x: self.with_accumulators(starts[1:], partial(body, x)))

    def sums(self, *wanted: tuple[Start, Terms]) -> list[Array]:
        """Adds products to each start. `wgmma` works on all of them before any is waited for."""

        def multiply(*accumulators: sm90.Accumulator) -> list[Array]:
            for accumulator, (_, terms) in zip(accumulators, wanted, strict=True):
                for left, right in terms:
                    accumulator.mma(left, right)
            return [accumulator.read() for accumulator in accumulators]

        return self.with_accumulators([start for start, _ in wanted], multiply)

    def publish(self) -> None:
        """Lets the warpgroup's products read what its threads wrote to shared memory."""
        plgpu.commit_smem() if self.has_wgmma else threads.synchronize()
