"""How a matmul is divided among the GPU's blocks, and a block's share among its warpgroups."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax.experimental import pallas as pl

from pallas_ops.runtime import gpu

STRIP = 64
"""The columns of the weight that one `wgmma` takes. It takes as many rows."""

FEW_TOKENS = 32
"""Up to this many, a weight of halves is bound by memory alone."""

_SHARED_BYTES = 224 * 1024
_MOST_TOKENS = 128  # With two strips, the sums then fill half of a thread's registers.


@dataclass(frozen=True)
class Problem:
    """`[tokens, rows] @ [rows, columns]`, with `bits` of memory for each element of the weight."""

    tokens: int
    rows: int
    columns: int
    bits: float
    least_rows: int = STRIP
    """What the rows that a warpgroup unpacks at a time must be a multiple of."""
    matrices: int = 1
    """Two for a gate and its up, each with `columns`."""
    eps: float | None = None
    """That of an RMSNorm of the tokens, if there is one."""


@dataclass(frozen=True)
class Tiling:
    """A block has `across * deep` warpgroups that multiply, and one more that fetches.

    Attributes:
      tokens: Of a block.
      strips: Of a warpgroup, in each of the `matrices`.
      across: The warpgroups side by side. They share the activations.
      deep: The warpgroups that take different rows of the same strips, and add up at the end.
      rows: Of a warpgroup in one stage.
      stages: How many fit in shared memory, in use or on their way.
      splits: The blocks, in a cluster, that take different rows and add up at the end.
    """

    tokens: int
    strips: int
    across: int
    deep: int
    rows: int
    stages: int
    splits: int = 1
    matrices: int = 1

    @property
    def workers(self) -> int:
        return self.across * self.deep

    @property
    def block_strips(self) -> int:
        return self.across * self.strips

    @property
    def all_strips(self) -> int:
        return self.block_strips * self.matrices

    @property
    def stage_rows(self) -> int:
        return self.deep * self.rows

    @property
    def sharers(self) -> int:
        """The warpgroups that add to each result."""
        return self.deep * self.splits

    def steps(self, problem: Problem) -> int:
        return pl.cdiv(problem.rows, self.stage_rows * self.splits)

    def tiles(self, problem: Problem) -> tuple[int, int]:
        """How many there are of the tokens, and of the columns."""
        columns = self.block_strips * STRIP
        return pl.cdiv(problem.tokens, self.tokens), pl.cdiv(problem.columns, columns)


def fit(problem: Problem) -> Tiling:
    if problem.bits == 16 and problem.tokens <= FEW_TOKENS:
        return _for_floats(problem)
    return min(candidates(problem), key=lambda tiling: _cycles(problem, tiling))


def _for_floats(problem: Problem) -> Tiling:
    """Memory alone bounds it, so all blocks should run at once, on most of the multiprocessors."""
    blocks, matrices = pl.cdiv(problem.columns, STRIP), problem.matrices
    tiling = Tiling(8 * pl.cdiv(problem.tokens, 8), 1, 1, 1, 256 // matrices, 3, 1, matrices)
    can_split = problem.rows > tiling.rows and problem.eps is None and not gpu.is_simulated.value
    crowding = blocks / gpu.multiprocessors()
    if can_split and crowding <= 0.5:
        tiling = replace(tiling, splits=2)
    if matrices == 2 and 1.5 < crowding <= 2:  # One wide block is quicker than two narrow ones.
        tiling = replace(tiling, strips=2, stages=2)
    return replace(tiling, stages=min(tiling.stages, tiling.steps(problem)))


def candidates(problem: Problem) -> Iterator[Tiling]:
    fewest = pl.cdiv(problem.tokens, _MOST_TOKENS)
    token_tiles = {8 * pl.cdiv(problem.tokens, 8 * fewest * parts) for parts in (1, 2, 4)}
    splits = (1,) if gpu.is_simulated.value else (1, 2, 4)  # It cannot write to another block.
    matrices = problem.matrices
    # On few tokens, a block waits with two stages, and with four its first one comes late.
    least, most = (3, 3) if problem.tokens <= FEW_TOKENS else (2, 6)
    widths = [strips for strips in (1, 2, 4) if strips >= matrices]
    for tokens, strips, split in itertools.product(sorted(token_tiles), widths, splits):
        workers = 4 if tokens <= 32 and strips > 1 else 2
        across = min(strips // matrices, 2)
        own, deep = strips // matrices // across, workers // across
        for rows in (rows for rows in (512, 256, 128, 64) if rows >= problem.least_rows):
            tiling = Tiling(tokens, own, across, deep, rows, 0, split, matrices)
            steps = tiling.steps(problem)
            stages = min(_stages_that_fit(problem, tiling), steps, most)
            is_busy = (split - 1) * steps * tiling.stage_rows < problem.rows
            if stages >= min(least, steps) and is_busy:
                yield replace(tiling, stages=stages)


def _stage_bytes(problem: Problem, tiling: Tiling) -> float:
    return tiling.stage_rows * (2 * tiling.tokens + tiling.all_strips * STRIP * problem.bits / 8)


def _stages_that_fit(problem: Problem, tiling: Tiling) -> int:
    results = tiling.tokens * tiling.block_strips * STRIP
    free = _SHARED_BYTES - results * (2 + 4 * tiling.matrices * (tiling.sharers - 1))
    return int(free / (_stage_bytes(problem, tiling) + 2048))


def _cycles(problem: Problem, tiling: Tiling) -> float:
    """Fitted to 400 timings on an H200, among which its pick averages 2% behind the best."""
    token_tiles, column_tiles = tiling.tiles(problem)
    blocks = token_tiles * column_tiles * tiling.splits
    at_once = min(blocks, gpu.multiprocessors() - 12 * (tiling.splits > 2))  # Clusters leave gaps.
    fragments = tiling.all_strips * tiling.stage_rows // 16
    arithmetic = fragments * math.hypot(22, 0.46 * tiling.tokens) + 325
    memory = fragments * 128 * problem.bits * at_once / token_tiles / 2570
    first_copy = _stage_bytes(problem, tiling) / 28
    sending = 18 * tiling.tokens * tiling.all_strips * tiling.sharers * (tiling.splits > 1)
    block = 2100 + first_copy + tiling.steps(problem) * max(arithmetic, memory) + sending
    return pl.cdiv(blocks, at_once) * block
