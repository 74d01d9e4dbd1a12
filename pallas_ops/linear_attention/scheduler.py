"""The schedules of the linear attention kernels, which XLA lists from the run-time lengths."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from pallas_ops.mosaic import offsets
from pallas_ops.mosaic.refs import Ref


class Runs(NamedTuple):
    """The sequences of all the buckets, and the padding around them. Together they have every row.

    Attributes:
      slot: The place of a run's state among all the pools, or -1 if it has none and gives zeros.
      is_fresh: 1 for a run that starts from zeros.
    """

    start: Any
    length: Any
    slot: Any
    is_fresh: Any

    @classmethod
    def of(
        cls, cu_seqlens: Array, tokens: int, pool: int, slots: Array | None, fresh: Array | None
    ) -> Self:
        batch, count = math.prod(cu_seqlens.shape[:-1]), cu_seqlens.shape[-1] - 1
        start, stop, number = offsets.runs(cu_seqlens.reshape(batch, -1), tokens)
        own = number % count if slots is None else slots.ravel()[number]
        has_state = (number >= 0) & (own >= 0) & (own < pool)
        slot = jnp.where(has_state, own + jnp.arange(batch)[:, None] * pool, -1)
        is_fresh = jnp.zeros_like(slot) if fresh is None else fresh.ravel()[number]
        return cls(*(x.ravel().astype(jnp.int32) for x in (start, stop - start, slot, is_fresh)))

    def as_table(self) -> Array:
        """One array takes one launch to compute."""
        return jnp.stack(self)

    @classmethod
    def read(cls, table: Ref, index: Array) -> Self:
        return cls(*(table[i, index] for i in range(len(cls._fields))))

    def at(self, index: Array) -> Self:
        return type(self)(*(field[index] for field in self))

    def only(self, is_kept: Array) -> Self:
        """The other runs become empty padding, for which a kernel does nothing."""
        return self._replace(length=self.length * is_kept, slot=jnp.where(is_kept, self.slot, -1))

    @property
    def writes_state(self) -> Array:
        """An empty run writes nothing unless it is fresh, so padding may name any slot."""
        return (self.slot >= 0) & ((self.length > 0) | (self.is_fresh != 0))


class Chunks(NamedTuple):
    """Each chunk's run, and its first token's position there. A spare one is past its run's end."""

    run: Any
    position: Any

    @classmethod
    def of(cls, counts: Array, size: int, most: int) -> Self:
        """Lists `counts` chunks of `size` tokens for each run, in `most` places."""
        firsts, number = offsets.running_sums(counts), jnp.arange(most)
        method = "compare_all" if most * len(counts) <= offsets.FEW_PAIRS else "scan_unrolled"
        run = jnp.searchsorted(firsts[1:-1], number, side="right", method=method)
        return cls(run, jnp.where(number < firsts[-1], (number - firsts[run]) * size, 2**30))
