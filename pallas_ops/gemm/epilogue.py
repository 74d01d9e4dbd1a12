"""The dense GEMM's epilogue: the split-K sum, the scale, the gate, the residual and the store."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.gemm.config import STRIP, Config
from pallas_ops.gemm.formats.base import Weight
from pallas_ops.gemm.scheduler import DenseTile
from pallas_ops.mosaic import registers, sm90, tma
from pallas_ops.mosaic.activations import silu
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.runtime import gpu


class Epilogue(NamedTuple):
    """The epilogue's shared memory.

    Attributes:
      partials: Every warpgroup that shares a strip, but the first, leaves its accumulator here.
      y: The result leaves through this buffer, where a residual lands first.
    """

    partials: Ref
    has_partials: Barrier
    y: Ref
    has_residual: Barrier | None

    @classmethod
    def scratch(cls, config: Config, dtype: DTypeLike, adds_residual: bool) -> Self:
        strips, others = config.block_strips, config.partials - 1
        partials = plgpu.SMEM(
            (others, config.matrices, strips, STRIP, config.tile_m),
            jnp.float32,
            transforms=tma.swizzled(math.gcd(config.tile_m, 32), jnp.float32),
        )
        return cls(
            partials if others else None,
            plgpu.Barrier(num_arrivals=others * config.all_strips) if others else None,
            plgpu.SMEM((strips, config.tile_m, STRIP), dtype),
            plgpu.Barrier(num_arrivals=strips) if adds_residual else None,
        )

    def load_residual(self, tile: DenseTile, residual_ref: Ref) -> None:
        for strip in range(tile.config.block_strips):
            window = _window(tile, residual_ref, strip)
            plgpu.copy_gmem_to_smem(window, self.y.at[strip], self.has_residual)

    def run(
        self,
        tile: DenseTile,
        consumer: Array,
        accumulators: Sequence[Array],
        scale: Array | float,
        weight: Weight,
        y_ref: Ref,
    ) -> None:
        """The first of the warpgroups that share a strip adds the others' sums in a fixed order."""
        config, strips = tile.config, tile.strips(consumer)
        rank = tile.split * config.consumers_k + lax.div(consumer, config.consumers_n)
        if adds := self.has_residual is not None:
            plgpu.barrier_wait(self.has_residual)

        def hand_over() -> None:
            for place, accumulator in zip(strips, accumulators, strict=True):
                self._send(config, accumulator, self.partials.at[rank - 1, *place])

        def total(place: tuple[int, Array], value: Array) -> Array:
            for other in range(config.partials - 1):
                ref = self.partials.at[other, *place]
                value += plgpu.load(ref, layout=sm90.MATRIX, optimized=False)
            return value * scale

        def store() -> None:
            totals = map(total, strips, accumulators)
            for _, strip in strips[:: config.matrices]:
                y = next(totals) if config.matrices == 1 else silu(next(totals)) * next(totals)
                registers.store_transposed(self.y.at[strip], y, weight.column_of, adds)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(self.y.at[strip], _window(tile, y_ref, strip))
            plgpu.wait_smem_to_gmem(0, wait_read_only=not gpu.is_simulated.value)

        def add_up() -> None:
            plgpu.barrier_wait(self.has_partials)
            store()

        store() if config.partials == 1 else lax.cond(rank == 0, add_up, hand_over)

    def _send(self, config: Config, value: Array, ref: Ref) -> None:
        """Stores `value` in the first block of the cluster, and arrives on its barrier."""
        if config.split_k == 1:
            ref[...] = value
            plgpu.barrier_arrive(self.has_partials)
        else:
            first = {"cluster_idx": jnp.int32(0), "cluster_dim": "cluster"}
            plgpu.async_store_smem(value, ref, self.has_partials, optimized=False, **first)


def _window(tile: DenseTile, ref: Ref, strip: Array | int) -> Ref:
    columns = pl.ds((tile.first_strip + strip) * STRIP, STRIP)
    return ref.at[pl.ds(tile.first_token, tile.config.tile_m), columns]
