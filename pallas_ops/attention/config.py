"""The tile sizes, pipeline depths and register budgets of the persistent kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.attention.mask import Mask
from pallas_ops.mosaic.pipeline import Turns
from pallas_ops.mosaic.sm90 import MMA_M
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import gpu

_REGISTERS = 512  # For one thread of each of a block's warpgroups together.
_MOST_REGISTERS = 240
_SMALL_BUFFERS = 3072  # Bytes of shared memory.
_NARROW = 512  # Keys in a window.
_MOST_CHUNKS = 4  # Of the output, in one consumer's registers.


@dataclass(frozen=True)
class Config:
    """The shape of a block.

    Attributes:
      qk_chunks, v_chunks: The chunks, each `ATOM` wide, in a head of q or k and in one of v.
      consumers: The warpgroups that attend, each with 64 queries of a tile.
      tile_n: The keys in one step of the mainloop.
      q_stages, kv_stages: The stages of Q's pipeline, and of K's and V's.
      splits_columns: Whether the consumers have the same queries, and share out the columns of v.
      overlaps: Whether a consumer's softmax overlaps its previous step's product with V.
      has_wgmma: Whether the block multiplies by `wgmma`, and can move registers between its
        warpgroups. If not, it multiplies by `mma.sync`.
      takes_turns: Whether the consumers start their products in turn. See `Turns`.
      staged_chunks: The most chunks of a consumer's output that shared memory holds for TMA.
      frees_v_early: Whether a step's exponentials wait until it has given back a stage of V.
        That is faster, except beside a warpgroup that fixes up the stages.
      holds_q: Whether a consumer keeps its left operands in registers for a whole tile.
    """

    qk_chunks: int
    v_chunks: int
    consumers: int
    tile_n: int
    q_stages: int
    kv_stages: int
    splits_columns: bool = False
    overlaps: bool = True
    has_wgmma: bool = True
    takes_turns: bool = False
    staged_chunks: int = 2
    frees_v_early: bool = True
    holds_q: bool = False

    @classmethod
    def for_heads(cls, dim: int, value_dim: int) -> Self:
        """Gives narrow heads more warps, since the tensor cores then hide little latency."""
        chunks = pl.cdiv(dim, ATOM), pl.cdiv(value_dim, ATOM)
        if max(chunks) == 1:
            return cls(*chunks, consumers=3, tile_n=64, q_stages=2, kv_stages=8)
        if max(chunks) == 2:
            return cls(*chunks, consumers=2, tile_n=128, q_stages=2, kv_stages=2)
        return cls(*chunks, consumers=2, tile_n=64, q_stages=1, kv_stages=2)

    @classmethod
    def for_contiguous(cls, dim: int, value_dim: int, mask: Mask, rotates: bool) -> Self:
        """Longer steps would mostly be masked in a narrow window, and need rope's registers."""
        config = replace(cls.for_heads(dim, value_dim), frees_v_early=not rotates)
        if mask.left is not None and mask.right is not None and mask.left + mask.right < _NARROW:
            return config
        if config.consumers == 3 and not rotates:
            config = replace(config, tile_n=128, kv_stages=4)
        if config.qk_chunks == 3 and config.v_chunks <= 2 and not rotates:
            config = replace(config, tile_n=128, staged_chunks=1)
        if config.qk_chunks == config.v_chunks == 2 and not rotates:  # Others lack the registers.
            config = replace(config, holds_q=True)
        return replace(config, takes_turns=config.v_chunks <= 2)

    @classmethod
    def for_pages(cls, dim: int, value_dim: int, rows: int, *, is_fp8: bool) -> Self:
        """When a sequence has few `rows`, one consumer takes them, with some 96 KiB in flight."""
        config = replace(cls.for_heads(dim, value_dim), frees_v_early=not is_fp8)
        if rows > MMA_M:
            return replace(config, takes_turns=config.consumers == 3)
        chunks = config.qk_chunks + config.v_chunks
        config = replace(config, consumers=1, tile_n=128 if chunks == 2 else 64)
        return config._deepened(chunks, most=6 if is_fp8 else 3)

    @classmethod
    def for_latents(cls, dim: int, rank: int) -> Self:
        """A stage serves as K and then as V. Overlapping would hold three, and only two fit."""
        consumers = pl.cdiv(rank, _MOST_CHUNKS * ATOM)
        v_chunks = consumers * pl.cdiv(rank, consumers * ATOM)
        qk_chunks = max(pl.cdiv(dim, ATOM), v_chunks)
        config = cls(qk_chunks, v_chunks, consumers, 64, 1, 2, splits_columns=True, overlaps=False)
        return config._deepened(qk_chunks)

    @classmethod
    def for_sm80(cls, dim: int, value_dim: int, rows: int, *, is_latent: bool) -> Self:
        """Takes the most keys at a time of which the card's shared memory holds two stages."""
        if is_latent:
            config = cls.for_latents(dim, value_dim)
            chunks = config.qk_chunks
        else:
            qk_chunks, v_chunks = pl.cdiv(dim, ATOM), pl.cdiv(value_dim, ATOM)
            # A third warpgroup would leave too few registers for a wide accumulator.
            consumers = 2 if rows > MMA_M and max(qk_chunks, v_chunks) <= 2 else 1
            config, chunks = cls(qk_chunks, v_chunks, consumers, 64, 1, 2), qk_chunks + v_chunks
        config = replace(
            config, overlaps=False, has_wgmma=False, takes_turns=False, staged_chunks=0
        )
        sizes = (64, 32, 16) if config.width <= 2 * ATOM else (32, 16)
        return config._with_two_stages(sizes, chunks)

    @classmethod
    def for_gradients(cls, chunks: Sequence[int], summed: int, has_wgmma: bool) -> Self:
        """Both sides have two arrays of `chunks`, and a consumer adds up `summed` chunks."""
        consumers = 2 if has_wgmma and sum(chunks) <= 6 else 1
        config = cls(sum(chunks), 0, consumers, 64, 1, 2, overlaps=False, has_wgmma=has_wgmma)
        sizes = (64,) if has_wgmma else (64, 32, 16) if summed <= 2 else (32, 16)
        roomy = replace(config, q_stages=2)._deepened(sum(chunks))
        # Wider heads lack the registers. On narrower ones, CUDA 13.0's assembler overwrites them.
        holds_q = has_wgmma and [*chunks, summed] == [2, 2, 2]
        is_roomy = has_wgmma and roomy.kv_stages > 2 and not holds_q
        config = roomy if is_roomy else config._with_two_stages(sizes, sum(chunks))
        return replace(config, kv_stages=min(config.kv_stages, 4), holds_q=holds_q)

    @property
    def tile_m(self) -> int:
        return MMA_M if self.splits_columns else self.consumers * MMA_M

    @property
    def column_parts(self) -> int:
        return self.consumers if self.splits_columns else 1

    @property
    def hands_over(self) -> bool:
        """Whether one of two consumers with the same queries does the softmax for both."""
        return self.column_parts == 2 and self.has_wgmma

    @property
    def width(self) -> int:
        """The columns of one consumer's accumulator."""
        return self.v_chunks * ATOM // self.column_parts

    def turns(self, consumer: Array) -> Turns:
        return Turns(consumer, self.consumers if self.takes_turns else 1)

    def consumer_registers(self, helpers: list[int]) -> int | None:
        """What the `helpers`' registers leave for a consumer's thread, or None to move none."""
        warpgroups = self.consumers + len(helpers)
        at_launch = _REGISTERS // warpgroups // 8 * 8
        spare = (at_launch * warpgroups - sum(helpers)) // self.consumers // 8 * 8
        can_gain = self.has_wgmma and at_launch < _MOST_REGISTERS
        return min(spare, _MOST_REGISTERS) if can_gain else None

    def _with_two_stages(self, sizes: Sequence[int], kv_chunks: int) -> Self:
        fitted = [replace(self, tile_n=tile_n)._deepened(kv_chunks) for tile_n in sizes]
        return next((config for config in fitted if config.kv_stages > 1), fitted[-1])

    def _deepened(self, kv_chunks: int, most: int = 6) -> Self:
        """With as many stages of `kv_chunks` as shared memory holds beside Q, up to `most`."""
        smem = gpu.smem_bytes(gpu.HOPPER if self.has_wgmma else None)
        rows = (smem - _SMALL_BUFFERS) // (2 * ATOM)
        free = rows - self.q_stages * self.qk_chunks * self.tile_m - self.hands_over * MMA_M
        return replace(self, kv_stages=min(free // (kv_chunks * self.tile_n), most))
