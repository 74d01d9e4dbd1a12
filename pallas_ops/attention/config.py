"""The tile sizes, pipeline depths and register budgets of the Hopper forward kernel."""

from dataclasses import dataclass
from typing import Self

from jax.experimental import pallas as pl

from pallas_ops.mosaic.sm90 import MMA_M
from pallas_ops.mosaic.tma import ATOM

_REGISTERS = 512  # For one thread of each of a block's warpgroups together.


@dataclass(frozen=True)
class Config:
    """The shape of a block.

    Attributes:
      qk_chunks, v_chunks: The chunks, each `ATOM` wide, in a head of q or k and in one of v.
      consumers: The warpgroups that attend, each with 64 queries of a tile.
      tile_n: The keys in one step of the mainloop.
      q_stages, kv_stages: The stages of Q's pipeline, and of K's and V's.
    """

    qk_chunks: int
    v_chunks: int
    consumers: int
    tile_n: int
    q_stages: int
    kv_stages: int

    @classmethod
    def for_heads(cls, dim: int, value_dim: int) -> Self:
        """Gives narrow heads more warps, since the tensor cores then hide little latency."""
        chunks = pl.cdiv(dim, ATOM), pl.cdiv(value_dim, ATOM)
        if max(chunks) == 1:
            return cls(*chunks, consumers=3, tile_n=64, q_stages=2, kv_stages=8)
        if max(chunks) == 2:
            return cls(*chunks, consumers=2, tile_n=128, q_stages=2, kv_stages=2)
        return cls(*chunks, consumers=2, tile_n=64, q_stages=1, kv_stages=2)

    @property
    def tile_m(self) -> int:
        return self.consumers * MMA_M

    def registers(self, rotates: bool) -> tuple[int, int, int]:
        """The registers of a consumer's thread, a producer's and a fix-up's, in multiples of 8."""
        warpgroups, producer, fixup = self.consumers + 2, 32, 64 if rotates else 32
        at_launch = _REGISTERS // warpgroups // 8 * 8
        spare = at_launch * warpgroups - producer - fixup
        return spare // self.consumers // 8 * 8, producer, fixup
