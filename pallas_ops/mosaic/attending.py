"""A warpgroup's loop over blocks of keys, for 64 queries.

While it weighs one block of keys, the tensor cores apply the last one's weights to their values.
"""

from functools import partial
from typing import Any, Protocol

from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.mosaic.hopper import ROWS, Sum, filled, spread, with_sum
from pallas_ops.mosaic.softmax import Softmax

Step = Array | int


class Steps(Protocol):
    """Where a kernel has its keys and values, and how it multiplies them."""

    def wait_for_keys(self, step: Step) -> None: ...

    def start_scores(self, step: Step, scores: Sum) -> None: ...

    def weigh(
        self, step: Step, softmax: Softmax, scores: Sum, pending: int
    ) -> tuple[Softmax, Array, Array]:
        """`softmax.add` of `scores.read(pending)`. It releases the keys."""

    def as_operand(self, weights: Array) -> Any: ...

    def start_values(self, step: Step, operand: Any, values: Sum) -> int:
        """Waits for the values, and returns how many products it has started."""

    def release_values(self, step: Step) -> None: ...

    def release_queries(self) -> None: ...


def weighted_values(
    steps: Steps, count: Array, keys: int, width: int, *, adds_apart: bool = False
) -> tuple[Softmax, Array]:
    """Takes `count` steps of `keys` each, and at least one.

    Args:
      adds_apart: Whether to add the steps up outside the tensor cores, which truncate as they add.
    """

    def weigh(step: Step, softmax: Softmax, scores: Sum, pending: int) -> Any:
        # Without a branch after the softmax, the assembler waits for the values before it.
        weighed = lax.optimization_barrier(steps.weigh(step, softmax, scores, pending))
        pl.when(step + 1 < count)(lambda: steps.wait_for_keys(step + 1))
        return weighed

    def added_to(values: Array, body: Any) -> Any:
        *others, total = with_sum((ROWS, width) if adds_apart else values, body)
        return *others, total + values if adds_apart else total

    def first(scores: Sum) -> Any:
        steps.start_scores(0, scores)
        softmax, weights, _ = weigh(0, Softmax.empty(), scores, 0)
        return softmax, steps.as_operand(weights), filled((ROWS, width), 0)

    def later(step: Array, state: Any) -> Any:
        softmax, operand, values = state

        def with_scores(scores: Sum) -> Any:
            def with_values(values: Sum) -> Any:
                pending = steps.start_values(step - 1, operand, values)
                return *weigh(step, softmax, scores, pending), values.read()

            steps.start_scores(step, scores)
            return added_to(values, with_values)

        softmax, weights, fade, values = with_sum((ROWS, keys), with_scores)
        steps.release_values(step - 1)
        return softmax, steps.as_operand(weights), values * spread(fade, values)

    def last(operand: Any, values: Sum) -> list[Array]:
        steps.start_values(count - 1, operand, values)
        return [values.read()]

    steps.wait_for_keys(0)
    softmax, operand, values = lax.fori_loop(1, count, later, with_sum((ROWS, keys), first))
    steps.release_queries()
    [values] = added_to(values, partial(last, operand))
    steps.release_values(count - 1)
    return softmax, values
