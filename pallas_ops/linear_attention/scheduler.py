"""The runs of tokens and the chunks that the linear attention kernels work through."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic import offsets, threads
from pallas_ops.mosaic.launch import split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register

_AT_ONCE = 256  # The offsets that a warp reads together.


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
        return self._replace(
            length=jnp.where(is_kept, self.length, 0), slot=jnp.where(is_kept, self.slot, -1)
        )

    def is_longer(self, tokens: int) -> Array:
        """Whether it has a state and more than so many tokens."""
        return (self.slot >= 0) & (self.length > tokens)

    @property
    def writes_state(self) -> Array:
        """An empty run writes nothing unless it is fresh, so padding may name any slot."""
        return (self.slot >= 0) & ((self.length > 0) | (self.is_fresh != 0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    """The arguments that make up a call's `Runs`.

    A kernel reads them as they are, so a decoding step needs no launch before it. An offset that is
    less than an earlier one counts as that one.

    Attributes:
      offsets: `[buckets, S + 1]`, into `tokens` each. Many of them are made to ascend beforehand.
      pool: The states of a bucket.
    """

    offsets: Ref
    slots: Ref | None
    fresh: Ref | None
    tokens: int = field(metadata={"static": True})
    pool: int = field(metadata={"static": True})

    @classmethod
    def of(cls, cu_seqlens: Array, tokens: int, pool: int, slots: Any, fresh: Any) -> Self:
        edges = cu_seqlens.reshape(-1, cu_seqlens.shape[-1])
        edges = edges if edges.shape[1] <= _AT_ONCE else lax.cummax(edges, 1)
        slots, fresh = jax.tree.map(lambda x: x.ravel().astype(jnp.int32), (slots, fresh))
        return cls(edges, slots, fresh, tokens, pool)

    @property
    def runs(self) -> int:
        return self.offsets.size + self.offsets.shape[0]

    def listed(self) -> Runs:
        """Lists all the runs, outside a kernel."""
        return self._run(*(x.ravel() for x in offsets.runs(self.offsets, self.tokens)))

    def read(self, index: Array) -> Runs:
        """Finds one run, inside a kernel."""
        count = self.offsets.shape[1]
        bucket, own = split_index(index, count + 1)
        before = (jnp.maximum(own - 1 - i, 0) for i in threads.dealt(min(count, _AT_ONCE)))
        latest = reduce(jnp.maximum, (threads.read(self.offsets, [bucket, i]) for i in before))
        end = self.offsets[bucket, jnp.minimum(own, count - 1)]
        start = threads.uniform(threads.across_warp("max", latest)).clip(0, self.tokens)
        start = jnp.where(own > 0, start, 0)
        stop = jnp.where(own < count, end.clip(start, self.tokens), self.tokens)
        number = jnp.where((own > 0) & (own < count), bucket * (count - 1) + own - 1, -1)
        return self._run(bucket * self.tokens + start, bucket * self.tokens + stop, number)

    def index_at(self, row: Array) -> Array:
        """Finds the index of the run that has a row, inside a kernel."""
        count, (bucket, token) = self.offsets.shape[1], split_index(row, self.tokens)

        def search(step: Array, first: Register) -> Register:
            for i in threads.dealt(min(count, _AT_ONCE)):
                own = jnp.minimum(step * _AT_ONCE + i, count - 1)
                is_later = threads.read(self.offsets, [bucket, own]) > token
                first = jnp.where(is_later, jnp.minimum(own, first), first)
            return first

        first = lax.fori_loop(0, pl.cdiv(count, _AT_ONCE), search, threads.each(count))
        return bucket * (count + 1) + threads.uniform(threads.across_warp("min", first))

    def _run(self, start: Array, stop: Array, number: Array) -> Runs:
        index = jnp.maximum(number, 0)
        bucket, own = split_index(index, self.offsets.shape[1] - 1)
        own = own if self.slots is None else self.slots[index]
        has_state = (number >= 0) & (own >= 0) & (own < self.pool)
        is_fresh = jnp.zeros_like(index) if self.fresh is None else self.fresh[index]
        slot = jnp.where(has_state, bucket * self.pool + own, -1)
        return Runs(start, stop - start, slot, is_fresh)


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
