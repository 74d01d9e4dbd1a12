"""How attention to ternary keys is divided."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic.hopper import ROWS
from pallas_ops.mosaic.launch import ceil_div, split_index
from pallas_ops.ternary.attention.unpacking import KEYS

TERMS = 3
"""The bf16 numbers that add up to any f32."""


class Shape(NamedTuple):
    """A block has `teams`, each of `workers` warpgroups that attend and one that feeds them."""

    teams: int
    workers: int
    key_slots: int
    value_slots: int

    @classmethod
    def fit(cls, rows: int, head_size: int, has_f32: bool) -> Self:
        """As many workers as registers and shared memory allow. One alone leaves gaps."""
        workers = pl.cdiv(rows, ROWS)
        if has_f32 or head_size > 128:
            return cls(1, 1 if has_f32 else min(workers, 2), key_slots=2, value_slots=2)
        if workers == 1:
            return cls(2, 1, key_slots=2, value_slots=3)
        return cls(1, min(workers, 3), key_slots=3, value_slots=4)

    def share_registers(self, *, is_worker: bool) -> None:
        counts = {(1, 2): (232, 40), (1, 3): (160, 32), (2, 1): (192, 64)}.get(self[:2])
        if counts:
            plgpu.set_max_registers(
                counts[not is_worker], action="increase" if is_worker else "decrease"
            )


class Task(NamedTuple):
    """A team's rows from `top` on, and `steps` blocks of keys from `first` on.

    A row is a query and one of the heads that share key head `head`. Under a causal mask, query
    `i` sees the keys up to `i + offset`.
    """

    item: Array
    head: Array
    part: Array
    top: Array
    offset: Array | None
    first: Array
    steps: Array
    is_spare: Array


@dataclass(frozen=True)
class Plan:
    """`items` sequences, whose keys are cut into `parts`. A key has `words` in each plane."""

    shape: Shape
    items: int
    queries: int
    keys: int
    key_heads: int
    group: int
    words: int
    parts: int = 1

    @property
    def rows(self) -> int:
        return self.queries * self.group

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.rows, self.shape.workers * ROWS)

    @property
    def tasks(self) -> int:
        return self.items * self.parts * self.tiles * self.key_heads

    def task(self, number: Array, offsets: Any, lengths: Any) -> Task:
        """The steps are laid out back from the last key that it sees. The first may then start
        before key 0, where the copy engine gives zeros, and none reads past a sequence's length."""
        index, head = split_index(jnp.minimum(number, self.tasks - 1), self.key_heads)
        index, from_last = split_index(index, self.tiles)  # Those that see most keys go first.
        (item, part), rows = split_index(index, self.parts), self.shape.workers * ROWS
        top = (self.tiles - 1 - from_last) * rows

        def own(limits: Any, least: int) -> Array:
            return jnp.clip(limits[lax.rem(item, limits.size)], least, self.keys)

        stop = jnp.int32(self.keys) if lengths is None else own(lengths, 0)
        offset = None if offsets is None else own(offsets, -self.queries)
        if offset is not None:
            last_query = jnp.minimum(lax.div(top + rows - 1, self.group), self.queries - 1)
            stop = jnp.clip(last_query + offset + 1, 0, stop)
        most = ceil_div(ceil_div(stop, KEYS), self.parts)
        left = ceil_div(stop, KEYS) - part * most
        first = jnp.where(left > 0, stop - left * KEYS, -KEYS)  # With no keys, one step of none.
        steps = jnp.maximum(jnp.minimum(left, most), 1)
        return Task(item, head, part, top, offset, first, steps, is_spare=number >= self.tasks)

    def row_of(self, task: Task, row: Array, part: Array | int = 0) -> Array:
        """Where a row of the task's item is in q, or in a part's results."""
        query, in_group = split_index(row, self.group)
        token = (part * self.items + task.item) * self.queries + query
        return (token * self.key_heads + task.head) * self.group + in_group
