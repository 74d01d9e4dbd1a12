"""What the kernels that use Hopper's copy engine and `wgmma` share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.runtime import compat, gpu

ROWS = 64
"""Of a `wgmma`'s result."""

RUN = 64
"""The halves in a row of a swizzled tile."""

MATRIX, PER_ROW = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)

_Tiling: Any = plgpu.TilingTransform
_Swizzle: Any = plgpu.SwizzleTransform


def refuses(x: Array, *others: Any, **options: Any) -> str | None:
    if x.dtype == jnp.float32:
        return "the Pallas kernel takes bf16 or f16, not f32"
    return gpu.needs_hopper("the Pallas kernel")


def roles(count: int, name: str) -> dict[str, Any]:
    """The arguments of `plgpu.kernel` for `count` warpgroups that wait for each other."""
    if gpu.is_simulated.value and compat.CPU_THREADS < compat.INTERPRETER_THREADS:
        raise ValueError(
            f"interpreting this kernel takes {compat.INTERPRETER_THREADS} CPU threads, and XLA has "
            f"{compat.CPU_THREADS}: set PJRT_NPROC, or import pallas_ops before using JAX"
        )
    return {"num_threads": count, "thread_name": name}


def swizzled(width: int, dtype: DTypeLike, rows: int = 8) -> tuple[Any, Any]:
    """The transforms of shared memory that `wgmma` reads: tiles of `rows` by `width`."""
    return _Tiling((rows, width)), _Swizzle(width * jnp.dtype(dtype).itemsize)


def swizzled_offset(row: Array, piece: Array) -> Array:
    """In bytes, of one of the eight pieces of a row in swizzled `[rows, RUN]` halves."""
    return 2 * (row * RUN + (piece ^ row & 7) * 8)


def landing_for(tiled: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Shared memory under two names: one to copy to, in pieces `RUN` wide, and then `tiled`.

    A copy to tiles must start and end on a tile of its source. The same bytes, named as plain
    swizzled rows, take any rows. The interpreter has no bytes, and gets `tiled` alone.
    """
    if gpu.is_simulated.value:
        return [tiled]
    rows = plgpu.SMEM(shape or tiled.shape, tiled.dtype, transforms=swizzled(RUN, tiled.dtype)[1:])
    return plgpu.RefUnion(rows, tiled)


def chunk(index: int, traced: Array) -> Any:
    """The channels of a head's chunk. A slice may pass their end only if its start is traced."""
    return pl.ds(traced * 0 + index * RUN, RUN)


class Ring(NamedTuple):
    """Slots of shared memory that a producer fills and consumers empty. Turns count from 0."""

    slots: Any
    is_full: Any
    is_free: Any

    @classmethod
    def of(cls, slots: Any, count: int, *, copies: int, consumers: int) -> Self:
        return cls(
            slots,
            plgpu.Barrier(num_arrivals=copies, num_barriers=count),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=count),
        )

    def slot(self, turn: Array) -> Array:
        return lax.rem(turn, self.is_full.shape[0])

    def claim(self, turn: Array) -> tuple[Array, Any]:
        """For the producer: the slot, once it is free, and the barrier for its copies."""
        slot = self.slot(turn)
        pl.when(turn >= self.is_full.shape[0])(lambda: plgpu.barrier_wait(self.is_free.at[slot]))
        return slot, self.is_full.at[slot]

    def close(self, turns: Array | int) -> None:
        """For the producer, at the end. The interpreter wants every arrival to be waited for."""
        if gpu.is_simulated.value:
            pl.loop(turns, turns + self.is_full.shape[0])(lambda turn: self.claim(turn) and None)

    def wait(self, turn: Array) -> Array:
        slot = self.slot(turn)
        plgpu.barrier_wait(self.is_full.at[slot])
        return slot

    def release(self, turn: Array) -> None:
        """Once all that was read from the slot has been used."""
        if gpu.is_simulated.value:  # It cannot tell that the reads are over.
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.is_free.at[self.slot(turn)])


@dataclass
class Sum:
    """An f32 sum of matrix products, which the tensor cores add to in the background.

    The interpreter cannot start an accumulator from a value, so there it is a plain array.
    """

    total: Any

    def add(self, a: Any, b: Any, columns: slice = slice(None)) -> None:
        """`a` is in registers or in shared memory, and `b` in shared memory."""
        if gpu.is_simulated.value:
            added = self.total[:, columns] + a[...].astype(jnp.float32) @ b[...].astype(jnp.float32)
            self.total = lax.dynamic_update_slice_in_dim(self.total, added, columns.start or 0, 1)
        else:
            plgpu.wgmma(self.total.at[:, columns], a, b)

    def read(self, pending: int = 0) -> Array:
        """Waits for all the warpgroup's products but the last `pending`."""
        if gpu.is_simulated.value:
            return self.total
        return plgpu.wgmma_accumulator_load(self.total, wait_n=pending)


def with_sum[T](start: Array | tuple[int, int], body: Callable[[Sum], T]) -> T:
    """Calls `body` with a sum that starts from an array, or from zeros of a shape."""
    if gpu.is_simulated.value:
        return body(Sum(jnp.zeros(start, jnp.float32) if isinstance(start, tuple) else start))

    def run(ref: Any) -> T:
        if not isinstance(start, tuple):
            ref[...] = start
        return body(Sum(ref))

    rows, columns = start if isinstance(start, tuple) else start.shape
    return pl.run_scoped(run, plgpu.ACC((rows, columns)))


def filled(shape: tuple[int, ...], value: float) -> Array:
    """f32, as a `wgmma`'s result is held, or one value for each of its rows."""
    layout = MATRIX if len(shape) == 2 else PER_ROW
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def row_index() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=PER_ROW)


def spread(per_row: Array, like: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, like.shape, [0]), MATRIX)
