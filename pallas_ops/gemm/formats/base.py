"""What the GEMM's mainloop asks of a weight's format."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import Config
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register

Fragments = Callable[[Config, Sequence[Ref], Array, Array, Array], Iterator[Sequence[Register]]]
"""`(config, stage, start, row, strip)` dequantises `config.consumer_k` rows of a strip.

It yields them 16 at a time, as `registers.as_operand` takes them. `stage` holds the weight from
row `start` on, and `row` and `strip` count within the stage.
"""


class Weight(Protocol):
    """A `[K, N]` weight, whose `arrays` pass through shared memory a stage at a time."""

    @property
    def arrays(self) -> Sequence[Array]: ...

    @property
    def scale(self) -> float:
        """The epilogue multiplies by this, which makes up for fragments that are scaled down."""

    def windows(self, config: Config, row: Array, column: Array) -> Sequence[Sequence[pl.Slice]]:
        """Returns each array's part of the stage that starts at `row` and `column`."""

    @property
    def fragments(self) -> Fragments | None:
        """This is None for a bf16 or f16 weight, which `wgmma` reads from shared memory."""

    def column_of(self, row: Array) -> Array:
        """Returns the column of a strip that its fragments put in `row` of the operand."""
