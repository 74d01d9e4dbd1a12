"""Which token, which matrix of a stack and which row of the result each row of a GEMM has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.formats.base import STATIC
from pallas_ops.mosaic import indexed, threads
from pallas_ops.mosaic.counting_sort import CountingSort, counters_for
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, Register

MOST_UNSORTED = 512
"""With up to this many rows and groups, each block sorts faster than a launch of its own would."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SortedRows:
    """Row `i` takes `x[sources[i]]` to `y[targets[i]]`. Without a table, it is its own index.

    Attributes:
      sizes: `[items, groups]`. Each item has an equal share of the rows.
      fills: Whether the rows after an item's last group get zeros. If not, they hold anything.
      kept: With this table, the products before the activation go to those rows of more results.
    """

    sizes: Ref
    sources: Ref | None = None
    targets: Ref | None = None
    fills: bool = field(default=False, metadata=STATIC)
    kept: Ref | None = None

    def count(self, x: Ref) -> int:
        return len(x if self.sources is None else self.sources)

    def source(self, row: Register) -> Register:
        return row if self.sources is None else threads.read(self.sources, [row])

    def target(self, row: Register) -> Register:
        return row if self.targets is None else threads.read(self.targets, [row])

    def target_by_row(self, rows: Array) -> Array:
        """Does the same for an index in each row of an accumulator."""
        return rows if self.targets is None else indexed.load_values(self.targets, rows)

    def keeper(self, row: Register) -> Register:
        return threads.read(self.kept, [row])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnsortedRows:
    """Row `i` takes `x[i // repeats]` to `y[i]`, by matrix `ids[i] - first_id[0]` of a stack.

    If there is no such matrix, the row is not written.

    Attributes:
      tokens: This many chose the `ids`, so no matrix is likely to have more rows.
    """

    ids: Ref
    first_id: Ref
    repeats: int = field(metadata=STATIC)
    tokens: int = field(metadata=STATIC)

    def count(self, x: Ref) -> int:
        return len(self.ids)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoneRows(UnsortedRows):
    """Each of these is a dense product of its own, so they need no sort."""


type Rows = SortedRows | UnsortedRows


class RowOrder(NamedTuple):
    """Shared memory in which a block sorts `UnsortedRows`, into their sources and their targets."""

    counters: Ref
    tables: Ref

    @classmethod
    def scratch(cls, rows: int, groups: int) -> Self:
        return cls(counters_for(groups), plgpu.SMEM((2, rows), jnp.int32))

    @property
    def rows(self) -> SortedRows:
        return SortedRows(None, self.tables.at[0], self.tables.at[1])

    def sort(
        self,
        rows: UnsortedRows,
        groups: int,
        first_rows: Callable[[Sequence[Register]], Sequence[Register]],
    ) -> None:
        """`first_rows` turns the sizes of a thread's own groups into where they begin."""

        def list_row(index: Register, _: Register, has_group: Register, place: Register) -> None:
            for table, value in enumerate([lax.div(index, rows.repeats), index]):
                threads.write(self.tables, [table, place], value, where=has_group)

        batch = pl.cdiv(rows.ids.size, THREADS)
        sort = CountingSort(rows.ids, rows.first_id[0], groups, self.counters, batch)
        counts = sort.count()
        sort.place(counts, first_rows(list(map(threads.total, counts))), list_row)
