"""A queue of work tiles, for a persistent kernel whose tiles are too uneven to deal out in turn.

A block's producer claims the next tile from a counter, and passes its index on to the consumers.
Which block computes a tile varies from run to run, but its result does not.

The counter is an input that starts at 0, and the last claim brings it back there. So XLA need not
know of the writes, which matters as it drops aliasing in a loop. No other launch may share it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.mosaic import threads
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import thread_index
from pallas_ops.runtime import gpu

STAGES = 2


def clear(counters: Sequence[Ref]) -> None:
    for counter in counters:
        counter[0] = 0


class TileQueue(NamedTuple):
    """One warpgroup's end of the queue.

    Attributes:
      pipeline: A stage is a 32-bit word of any type, which holds the index of a work tile.
      counter: The producer's end has this, and counts in it the tiles that the blocks have claimed.
    """

    pipeline: Pipeline
    counter: Ref | None = None

    def each_index[T](
        self, block: Array, blocks: int, count: int, take: Callable[[Array, T], T], start: T
    ) -> T:
        """Folds `take` over the block's share of `count` indices, of which its own is the first."""

        def step(state: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
            turn, index, value = state
            value = take(index, value)
            if self.counter is not None:
                self._claim(turn, index, blocks, count)
            return turn + 1, self._receive(turn), value

        first = jnp.int32(0), block, start
        turns, _, value = lax.while_loop(lambda state: state[1] < count, step, first)
        if self.counter is not None:
            self.pipeline.producer_tail(turns)
        return value

    def _claim(self, turn: Array, last: Array, blocks: int, count: int) -> None:
        """The interpreter has no atomic that returns a value, so there the blocks take turns."""
        (stage, _), words = self.pipeline.producer_acquire(turn), self.pipeline.smem
        assert self.counter is not None
        if gpu.is_simulated.value:
            words[stage] = lax.bitcast_convert_type(self.counter[0] + last + blocks, words.dtype)
        else:
            index = threads.atomic_increment(self.counter, count) + blocks
            word = lax.bitcast_convert_type(index, words.dtype)
            threads.write(words, [stage], word, where=thread_index() == 0)
        self.pipeline.producer_commit(turn)

    def _receive(self, turn: Array) -> Array:
        word = self.pipeline.smem[self.pipeline.consumer_wait(turn)]
        if self.counter is None:
            self.pipeline.consumer_release(turn)
        return lax.bitcast_convert_type(word, jnp.int32)
