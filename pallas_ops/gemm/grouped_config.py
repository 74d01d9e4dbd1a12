"""The tile sizes and pipeline depths of the grouped GEMM, and the rules that pick them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_ops.gemm.config import MAX_TILE_M, STRIP, Storage
from pallas_ops.mosaic.gather import PASS
from pallas_ops.mosaic.registers import THREADS
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import gpu

STAGED = 48
"""This many tokens of a strip leave through shared memory at once."""

_PROMOTING_TILE_M = 96  # Gathering takes some of the registers that a dense GEMM's consumers have.
_OVERHEAD = 625  # Starting and storing a tile takes as long as unpacking so many rows of a strip.
_WITH_TWO = 1.07  # Two consumers take this much longer over the same weights than three or four.
_SMALL_BUFFERS = 7168  # Bytes, since each takes a whole KiB, and FP8 tokens have scales.


class GroupedProblem(NamedTuple):
    """The `groups` have `rows` between them, and each has `matrices` of `[k, n]`.

    Attributes:
      to_fp8: Whether the epilogue rounds the result to FP8, which takes two consumers.
      sorts: Whether each block sorts the rows, in its shared memory.
      tokens: The rows belong to this many, and a token seldom has two in one group.
    """

    rows: int
    groups: int
    k: int
    n: int
    matrices: int
    storage: Storage
    to_fp8: bool = False
    sorts: bool = False
    tokens: int | None = None

    @property
    def likely_rows(self) -> int:
        """Most groups have no more rows than this."""
        return min(self.tokens or self.rows, pl.cdiv(3 * self.rows, 2 * self.groups) + 8)


@dataclass(frozen=True)
class GroupedConfig:
    """A grouped GEMM's block: `consumers` warpgroups side by side, and one producer.

    Attributes:
      heights: The kernel has code for these numbers of tokens. A tile takes the least that fits.
      chunks: A stage is this many swizzle atoms deep.
      slots: A consumer has this many strips: all of the result, or a gate and its up.
    """

    heights: tuple[int, ...]
    consumers: int
    chunks: int
    stages: int = 8
    slots: int = 2
    blocks_per_sm: int = 1

    @property
    def tile_m(self) -> int:
        return self.heights[-1]

    @property
    def tile_k(self) -> int:
        return self.chunks * ATOM

    @property
    def consumer_k(self) -> int:
        return self.tile_k

    @property
    def block_strips(self) -> int:
        return self.consumers

    @property
    def tile_n(self) -> int:
        """A slot has this many columns."""
        return self.consumers * STRIP

    def within_smem(self, problem: GroupedProblem, smem: int) -> "GroupedConfig":
        bits = problem.storage.bits + (problem.storage.bits % 4 > 0)  # Scales come in whole copies.
        stage = self.tile_k * (2 * self.tile_m + self.slots * self.tile_n * bits / 8)
        staged = self.tile_m + -self.tile_m % STRIP if problem.to_fp8 else STAGED
        others = _SMALL_BUFFERS + 8 * problem.groups + 2 * self.consumers * staged * STRIP
        if problem.sorts:
            others += 2048 * pl.cdiv(problem.groups, THREADS) + 1024 * pl.cdiv(problem.rows, 128)
        free = smem // self.blocks_per_sm - others
        return replace(self, stages=min(self.stages, int(free // stage)))


def choose_sm90(problem: GroupedProblem) -> GroupedConfig:
    """Small groups wait for their weights, so a tile should hold a whole one, and waste is free.

    Large groups wait for the tensor cores, and are cut into even tiles with little to spare.
    """
    is_small, is_half = problem.likely_rows <= 64, problem.storage.bits == 16
    smem = gpu.smem_bytes(gpu.HOPPER)
    if is_small and not is_half:
        return _for_many_tiles(problem, smem) or _for_few_rows(problem, smem)
    if is_small:
        config = GroupedConfig(_one_height(problem), consumers=1 + problem.to_fp8, chunks=2)
        is_lone_matrix = problem.matrices == 1 and not problem.to_fp8
        if problem.storage.promotes and is_lone_matrix and config.tile_m == PASS:
            config = replace(config, slots=1, blocks_per_sm=2)  # One adds up as the other waits.
        return config.within_smem(problem, smem)
    tallest = _PROMOTING_TILE_M if problem.storage.promotes else MAX_TILE_M
    heights = tuple(sorted({min(height, tallest) for height in (64, 96, 128, 144)}))
    config = GroupedConfig(heights, consumers=2, chunks=1 if is_half else 2)
    return config.within_smem(problem, smem)


def choose_sm80(problem: GroupedProblem) -> GroupedConfig:
    """Each warp loads all of a tile's tokens, so more than 64 would not fit its registers."""
    smem, chunks = gpu.smem_bytes(), problem.storage.least_k // ATOM
    if problem.likely_rows <= 64:
        return _for_few_rows(problem, smem)
    wide, narrow = (GroupedConfig((64,), n, chunks).within_smem(problem, smem) for n in (2, 1))
    return wide if wide.stages >= 2 else narrow


def _for_few_rows(problem: GroupedProblem, smem: int) -> GroupedConfig:
    """Two blocks on an SM hide each other's unpacking. Few tiles are made narrow, to fill all.

    A deep stage reads longer runs of each quantised column, which memory serves faster.
    """
    wide_tiles = min(problem.groups, problem.rows) * pl.cdiv(problem.n, 2 * STRIP)
    slots = problem.matrices if wide_tiles < 2 * gpu.sm_count() else 2
    config = GroupedConfig(
        _one_height(problem), 1, 1 if problem.storage.bits == 16 else 2, slots=slots
    )
    deeper = (
        [] if problem.storage.bits == 16 else [replace(config, chunks=4, slots=problem.matrices)]
    )
    twos = (replace(x, blocks_per_sm=2).within_smem(problem, smem) for x in (*deeper, config))
    fitting = (x for x in twos if x.stages >= (2 if x.chunks == 4 else 3))
    return next(fitting, config.within_smem(problem, smem))


def _for_many_tiles(problem: GroupedProblem, smem: int) -> GroupedConfig | None:
    """On four bits, an SM is hardly faster while others idle, so the last wave should be full."""
    if problem.storage.bits > 5 or problem.likely_rows > 32:
        return None
    in_use = problem.groups * (1 - (1 - 1 / problem.groups) ** problem.rows)
    is_fp4 = problem.storage.least_k > STRIP

    def waves(strips: int) -> int:
        columns = pl.cdiv(problem.n * problem.matrices, strips * STRIP)
        return math.ceil(in_use * columns / gpu.sm_count())

    def cost(config: GroupedConfig) -> float:
        strips = config.consumers * config.slots
        slowdown = _WITH_TWO if config.consumers == 2 else 1
        return waves(strips) * (strips * problem.k * slowdown + _OVERHEAD)

    def shaped(consumers: int, slots: int) -> GroupedConfig:
        chunks = 4 if is_fp4 or consumers * slots == 4 else 2  # Four fill a line of L2 in FP4.
        config = GroupedConfig(_one_height(problem), consumers, chunks, slots=slots)
        return config.within_smem(problem, smem)

    if waves(3 * problem.matrices) == 1:
        return None
    shapes = [(4, 2), (3, 2), (2, 2), (4, problem.matrices)]
    spills = (4, 2) if is_fp4 and problem.likely_rows > PASS else None
    configs = (shaped(*shape) for shape in shapes if shape != spills)
    return min((config for config in configs if config.stages >= 2), key=cost)


def _one_height(problem: GroupedProblem) -> tuple[int]:
    return (PASS * pl.cdiv(problem.likely_rows, PASS),)
