"""The sizes of a call, and where its rows and tokens lie."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.mosaic.launch import split_index


@dataclass(frozen=True)
class Problem:
    """Under `vmap`, pools of `pages` lie end to end, each for `sequences_in_pool` sequences.

    Attributes:
      group: The query heads that share a key head.
      capacity: The tokens that a row of the page table holds.
      key_bytes: Of one head's key and value.
    """

    sequences: int
    sequences_in_pool: int
    queries: int
    key_heads: int
    group: int
    pages: int
    page_size: int
    capacity: int
    key_bytes: int
    scale: float
    window: int | None

    @classmethod
    def of(cls, q: Array, k: Array, v: Array, table: Array, scale: float, window: Any) -> Self:
        pages, page_size, key_heads = k.shape[-4:-1]
        return cls(
            sequences=math.prod(table.shape[:-1]),
            sequences_in_pool=table.shape[-2],
            queries=q.shape[-3],
            key_heads=key_heads,
            group=q.shape[-2] // key_heads,
            pages=pages,
            page_size=page_size,
            capacity=table.shape[-1] * page_size,
            key_bytes=sum(x.shape[-1] * x.dtype.itemsize for x in (k, v)),
            scale=scale,
            window=window,
        )

    @property
    def rows(self) -> int:
        """Those of one key head of one sequence."""
        return self.queries * self.group

    @property
    def all_rows(self) -> int:
        return self.sequences * self.key_heads * self.rows

    @property
    def most_seen(self) -> int:
        reach = self.capacity if self.window is None else self.window + self.queries
        return min(self.capacity, reach)

    def keys_seen(self, length: Array) -> tuple[Array, Array]:
        """Where those of all a sequence's queries start and stop."""
        stop = jnp.clip(length, 0, self.capacity)
        if self.window is None:
            return jnp.int32(0), stop
        return jnp.maximum(stop - self.queries - self.window, 0), stop

    def place(self, sequence: Array, key_head: Array, row: Array) -> Array:
        """Where one of the `rows` lies among `all_rows`."""
        query, in_group = split_index(row, self.group)
        token = sequence * self.queries + query
        return (token * self.key_heads + key_head) * self.group + in_group

    def slot(self, sequence: Array, page: Array, offset: Array) -> Array:
        """The row of the caches for an entry of the page table."""
        pool = lax.div(sequence, self.sequences_in_pool) * self.pages
        return (pool + jnp.clip(page, 0, self.pages - 1)) * self.page_size + offset
