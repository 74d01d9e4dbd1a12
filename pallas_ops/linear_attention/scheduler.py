"""The schedules of the linear attention kernels, which XLA lists from the run-time lengths."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from pallas_ops.references.attention import boundaries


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
        edges, bucket = (
            boundaries(cu_seqlens.reshape(batch, -1), tokens),
            jnp.arange(batch)[:, None],
        )
        own = jnp.arange(count)[None] if slots is None else slots.reshape(batch, count)
        slot = jnp.where((own >= 0) & (own < pool), own + bucket * pool, -1)
        is_fresh = jnp.zeros_like(slot) if fresh is None else fresh.reshape(batch, count)
        around = [(0, 0), (1, 1)]
        fields = (
            edges[:, :-1] + bucket * tokens,
            jnp.diff(edges),
            jnp.pad(slot, around, constant_values=-1),
            jnp.pad(is_fresh, around),
        )
        return cls(*(x.ravel().astype(jnp.int32) for x in fields))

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
        ends, number = counts.cumsum(), jnp.arange(most)
        run = jnp.searchsorted(ends[:-1], number, side="right", method="scan_unrolled")
        position = (number - (ends - counts)[run]) * size
        return cls(run, jnp.where(number < ends[-1], position, 2**30))
