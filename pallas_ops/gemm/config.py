"""A dense GEMM's problem, and the tile sizes and pipeline depth of a block that works on it.

M counts tokens, N the columns of the result, and K the axis that is summed over.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_ops.mosaic.sm90 import MMA_M

STRIP = MMA_M
"""One `wgmma` takes a strip of this many columns of the weight, and as many of its rows."""

FEW_TOKENS = 32
"""Up to this many tokens, a product with a bf16 or f16 weight is bound by memory alone."""

VERY_FEW_TOKENS = 4
"""Up to this many, a producer's threads can prepare the tokens for a quantised weight.

More would take issue slots that dequantising needs.
"""

MAX_TILE_M = 144
"""With two strips any taller, too few registers are left to unpack weights."""


class Storage(NamedTuple):
    """What a weight's format means for a stage.

    Attributes:
      bits: The most shared memory that an element takes, with its share of scales and padding.
      least_k: The format dequantises a multiple of this many rows at a time.
      most_k: A copy cannot fill a stage that has more rows.
      promotes: Whether products are added up outside the tensor cores, which takes registers.
    """

    bits: float
    least_k: int = STRIP
    most_k: int = 2048
    promotes: bool = False


@dataclass(frozen=True)
class Problem:
    """The product `[m, k] @ [k, n]`, with `bits` of memory for each element of the weight.

    Attributes:
      least_k, most_k, promotes: As in `Storage`.
      matrices: This is 2 for a gate and its up, each with `n` columns.
      items: This many such products have weights of their own.
      adds_residual: Whether the epilogue does, for which a whole tile waits in shared memory.
    """

    m: int
    k: int
    n: int
    bits: float
    least_k: int = STRIP
    most_k: int = 2048
    promotes: bool = False
    matrices: int = 1
    items: int = 1
    adds_residual: bool = False

    @property
    def is_int4(self) -> bool:
        """Of the packed formats, this takes the fewest registers and instructions to unpack."""
        return self.bits < 5 and self.least_k == STRIP

    @property
    def has_large_runs(self) -> bool:
        """Whether the least that a consumer takes of a strip is 8 KiB, as in FP8 or in bf16."""
        return self.bits * self.least_k >= 16 * STRIP


@dataclass(frozen=True)
class Config:
    """A dense GEMM's block: `consumers_m * consumers_n * consumers_k` consumers and one producer.

    Attributes:
      strips: Each consumer has this many strips of each of the `matrices`.
      consumers_n: This many consumers lie side by side, and share the activations.
      consumers_k: This many take different rows of the same strips, and add up in the epilogue.
      consumer_k: Each consumer takes this many rows of the weight from one stage.
      split_k: This many blocks form a cluster, share out K, and add up in the epilogue.
      multicast: Or this many take different tokens, and each copies part of the weight for all.
      shares_buffer: A consumer's strips leave through one buffer, which makes room for a stage.
      runs_on: A packed weight's products run on into the next step. See `sm90.mainloop`.
      by_token: In W8A8, the tokens are the left operand. See `promoting.by_token`.
      consumers_m: This many consumers then take different tokens, and share the strips.
    """

    tile_m: int
    strips: int
    consumers_n: int
    consumers_k: int
    consumer_k: int
    stages: int
    split_k: int = 1
    matrices: int = 1
    multicast: int = 1
    shares_buffer: bool = False
    runs_on: bool = False
    by_token: bool = False
    consumers_m: int = 1

    @property
    def parts(self) -> int:
        """The tile's results fall into this many parts, each of which one consumer stores."""
        return self.consumers_m * self.consumers_n

    @property
    def consumers(self) -> int:
        return self.parts * self.consumers_k

    @property
    def consumer_m(self) -> int:
        return self.tile_m // self.consumers_m

    @property
    def block_strips(self) -> int:
        return self.consumers_n * self.strips

    @property
    def all_strips(self) -> int:
        return self.block_strips * self.matrices

    @property
    def tile_n(self) -> int:
        return self.block_strips * STRIP

    @property
    def tile_k(self) -> int:
        return self.consumers_k * self.consumer_k

    @property
    def cluster(self) -> int:
        return self.split_k * self.multicast

    @property
    def partials(self) -> int:
        """This many warpgroups each hold a partial sum of every result."""
        return self.consumers_k * self.split_k

    @property
    def adders(self) -> int:
        """This many of a block's consumers add up sums. Taller tiles spread that over a cluster."""
        return 1 if self.split_k > 1 and self.tile_m > FEW_TOKENS else self.parts

    def steps(self, problem: Problem) -> int:
        return pl.cdiv(problem.k, self.tile_k * self.split_k)

    def is_busy(self, problem: Problem) -> bool:
        """Whether even the last block of a cluster has some of K."""
        return (self.split_k - 1) * self.steps(problem) * self.tile_k < problem.k

    def tiles(self, problem: Problem) -> tuple[int, int]:
        """Counts the clusters' tiles along M and along N."""
        return pl.cdiv(problem.m, self.tile_m * self.multicast), pl.cdiv(problem.n, self.tile_n)
