"""A block's shared memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention.varlen.plan import Shape
from pallas_ops.mosaic import hopper
from pallas_ops.mosaic.hopper import ROWS, RUN, Ring


class Stream(NamedTuple):
    """A ring, and where its slots need preparing, the barrier that says when they have been."""

    ring: Ring
    is_ready: Any

    def wait(self, turn: Array) -> None:
        barriers = self.ring.is_full if self.is_ready is None else self.is_ready
        plgpu.barrier_wait(barriers.at[self.ring.slot(turn)])

    def block(self, turn: Array) -> Any:
        """The slot, as `wgmma` reads it."""
        return self.ring.slots[-1].at[self.ring.slot(turn)]

    def prepare(self, turn: Array, change: Callable[[Any], None]) -> None:
        if self.is_ready is not None:
            slot = self.ring.wait(turn)
            change(self.block(turn))
            plgpu.barrier_arrive(self.is_ready.at[slot])


class Shared(NamedTuple):
    """A slot of q or k is `[chunks, rows, RUN]`, and one of v is a matrix.

    Results in half precision leave through `out`.
    """

    q: Stream
    k: Stream
    v: Stream
    out: Any

    @classmethod
    def types(cls, shape: Shape, dtype: DTypeLike, out_dtype: DTypeLike, rotates: bool) -> Self:
        def stream(slots: Any, count: int, copies: int, is_prepared: bool) -> Stream:
            ring = Ring.of(slots, count, copies=copies, consumers=shape.workers)
            return Stream(ring, plgpu.Barrier(num_barriers=count) if is_prepared else None)

        def runs(leading: tuple[int, ...], dtype: DTypeLike) -> Any:
            tiles = hopper.swizzled(RUN, dtype)
            return hopper.landing_for(plgpu.SMEM((*leading, RUN), dtype, transforms=tiles))

        def in_chunks(count: int, rows: int) -> Stream:
            return stream(runs((count, shape.chunks, rows), dtype), count, shape.chunks, rotates)

        squares = shape.keys // RUN, shape.value_chunks
        matrices = plgpu.SMEM(
            (shape.slots, shape.keys, shape.value_chunks * RUN),
            dtype,
            transforms=hopper.swizzled(RUN, dtype, rows=RUN),
        )
        values = hopper.landing_for(matrices, (shape.slots, *squares, RUN, RUN))
        out = shape.workers, min(shape.value_chunks, 2), ROWS
        return cls(
            q=in_chunks(shape.query_slots, shape.queries),
            k=in_chunks(shape.slots, shape.keys),
            v=stream(values, shape.slots, math.prod(squares), is_prepared=True),
            out=None if out_dtype == jnp.float32 else runs(out, out_dtype),
        )
