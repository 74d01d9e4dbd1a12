"""GQA packing: all the query heads that share a KV head become rows of one tile.

A tile of keys is then loaded once for the whole group.
"""

import math
from dataclasses import dataclass
from typing import Self

from jax import Array, lax

from pallas_ops.mosaic.launch import split_index


@dataclass(frozen=True)
class PackGQA:
    """The shape of q, `[sequences, queries, kv_heads * group, D]`.

    Packed row `r` of a sequence and a KV head is head `r % group` of query `r // group`.
    """

    sequences: int
    queries: int
    kv_heads: int
    group: int

    @classmethod
    def of(cls, q: Array, kv_heads: int) -> Self:
        *batch, queries, heads, _ = q.shape
        return cls(math.prod(batch), queries, kv_heads, heads // kv_heads)

    @property
    def rows(self) -> int:
        """The packed rows of one KV head of one sequence."""
        return self.queries * self.group

    @property
    def total_rows(self) -> int:
        return self.sequences * self.kv_heads * self.rows

    def query(self, row: Array) -> Array:
        return lax.div(row, self.group)

    def flat_index(self, sequence: Array | int, kv_head: Array, row: Array) -> Array:
        """Where a packed row lies in q, or in the output, flattened to `[total_rows, D]`.

        A row past its sequence's last goes on into the next sequences.
        """
        query, in_group = split_index(row, self.group)
        token = sequence * self.queries + query
        return (token * self.kv_heads + kv_head) * self.group + in_group
