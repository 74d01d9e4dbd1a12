"""Split-K, where the first of the warpgroups that share a strip adds the others' sums in order."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STRIP, Config
from pallas_ops.gemm.scheduler import DenseTile
from pallas_ops.mosaic import cluster, sm90, tma
from pallas_ops.mosaic.refs import Barrier, Ref


class Partials(NamedTuple):
    """Shared memory for the others' sums, and a barrier for each consumer that adds some up.

    Attributes:
      sums: `[adders, others, accumulators, STRIP, tokens]`. In a cluster, a matrix's elements are
        in the order of `cluster.send`.
    """

    sums: Ref
    have_come: Barrier

    @classmethod
    def scratch(cls, config: Config) -> Self:
        adders, others, each = config.adders, config.partials - 1, config.strips * config.matrices
        is_local = config.split_k == 1
        tokens = config.consumer_m
        tiles = tma.swizzled(math.gcd(tokens, 32), jnp.float32) if is_local else ()
        return cls(
            plgpu.SMEM((adders, others, each, STRIP, tokens), jnp.float32, transforms=tiles),
            plgpu.Barrier(num_arrivals=others if is_local else 1, num_barriers=adders),
        )

    def send(self, tile: DenseTile, consumer: Array, accumulators: Sequence[Array]) -> None:
        adder, other = self._adder(consumer), tile.rank(consumer) - 1
        for i, value in enumerate(accumulators):
            if tile.config.split_k == 1:
                self.sums[adder, other, i] = value
            else:
                place = self.sums.at[adder, other, i]
                cluster.send(value, place, self.have_come, adder, tile.adding_block(consumer))
        if tile.config.split_k == 1:
            plgpu.barrier_arrive(self.have_come.at[adder])

    def wait(self, config: Config, consumer: Array) -> None:
        adder = self._adder(consumer)
        if config.split_k > 1:
            cluster.expect(self.have_come, adder, 4 * math.prod(self.sums.shape[1:]))
        plgpu.barrier_wait(self.have_come.at[adder])

    def added_to(self, value: Array, config: Config, consumer: Array, accumulator: int) -> Array:
        for other in range(config.partials - 1):
            ref = self.sums.at[self._adder(consumer), other, accumulator]
            if config.split_k == 1:
                value += plgpu.load(ref, layout=sm90.MATRIX, optimized=False)
            else:
                value += cluster.received(ref)
        return value

    def _adder(self, consumer: Array) -> Array:
        return lax.rem(consumer, self.sums.shape[0])
