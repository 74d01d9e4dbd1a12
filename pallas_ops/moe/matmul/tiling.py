"""The shape of a grouped matmul's blocks."""

from dataclasses import dataclass, replace

from jax.experimental import pallas as pl

from pallas_ops.mosaic.hopper import ROWS, RUN

STRIPS = 2
"""Of `ROWS` rows of a matrix, for each warpgroup: two of the result, or a gate and its up."""

PASS = 16
"""The tokens that a warpgroup moves at once, with 16 bytes in each thread."""

STAGED = 48
"""The tokens of a strip that leave through shared memory at once."""

_SHARED_BYTES = 223 * 1024  # Of 227, as each of the small buffers takes a whole KiB.


@dataclass(frozen=True)
class Tiling:
    """A block has `workers` warpgroups that multiply, and one more that fetches.

    Attributes:
      heights: The numbers of tokens that there is code for. A tile takes the least that holds it.
      chunks: Of a stage, each `RUN` deep.
      stages: How many are in shared memory, in use or on their way.
    """

    heights: tuple[int, ...]
    workers: int
    chunks: int
    stages: int = 8

    @property
    def tokens(self) -> int:
        return self.heights[-1]

    def within_memory(self, groups: int) -> "Tiling":
        stage = 2 * self.chunks * RUN * (self.tokens + self.workers * STRIPS * ROWS)
        free = _SHARED_BYTES - 8 * groups - 2 * self.workers * STAGED * ROWS
        return replace(self, stages=min(self.stages, free // stage))


def fit(rows: int, groups: int) -> Tiling:
    """Small groups wait for their matrices, so a tile should hold a whole one, and waste is free.

    Large ones wait for the tensor cores, and are cut into even tiles with little to spare.
    """
    likely = min(rows, pl.cdiv(3 * rows, 2 * groups) + 8)
    if likely <= 64:
        return Tiling((PASS * pl.cdiv(likely, PASS),), workers=1, chunks=2)
    return Tiling((64, 96, 128, 144), workers=2, chunks=1)
