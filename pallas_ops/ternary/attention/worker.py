"""A warpgroup that attends with 64 of its team's rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper, indexed
from pallas_ops.mosaic.attending import Step, weighted_values
from pallas_ops.mosaic.hopper import MATRIX, ROWS, RUN, Sum
from pallas_ops.mosaic.softmax import Softmax, mask_before, mask_from
from pallas_ops.ternary.attention.feeding import Shared
from pallas_ops.ternary.attention.plan import TERMS, Plan, Task
from pallas_ops.ternary.attention.unpacking import KEYS, as_trits

_MOST_PENDING = 7  # That a wait can leave running.


def _rounded(x: Array) -> Array:
    return x.astype(jnp.bfloat16).astype(jnp.float32)


def as_halves(x: Array, rounded: Callable[[Array], Array] = _rounded) -> list[Array]:
    """Terms that add up to `x`, the largest first."""
    if x.dtype != jnp.float32:
        return [x]
    terms = []
    for _ in range(TERMS):
        terms.append(rounded(x))
        x -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in terms]


@dataclass(frozen=True)
class Worker:
    """It is the `Steps` of its own loop."""

    plan: Plan
    task: Task
    shared: Shared
    index: Array

    def run(self, q: Any, results: Sequence[Any], float_queries: bool) -> None:
        plan, task, (terms, chunks) = self.plan, self.task, self._values.shape[1:3]
        self._load_queries(indexed.load_rows(q, self._rows(0)), float_queries)
        softmax, values = weighted_values(
            self, task.steps, KEYS, chunks * RUN, adds_apart=terms > 1
        )
        rows = self._rows(task.part)
        indexed.store_rows(results[0], rows, softmax.normalised(values))
        if plan.parts > 1:
            indexed.store_rows(results[1], rows, softmax.log_sum_exp())

    def wait_for_keys(self, step: Step) -> None:
        self.shared.keys.wait(jnp.int32(step))

    def start_scores(self, step: Step, scores: Sum) -> None:
        ring, queries = self.shared.keys, self.shared.queries
        keys = ring.slots[0].at[ring.slot(jnp.int32(step))].transpose((1, 0))
        for term in reversed(range(queries.shape[1])):
            scores.add(queries.at[self.index, term], keys)

    def weigh(self, step: Step, softmax: Softmax, scores: Sum, pending: int) -> Any:
        ring, turn = self.shared.keys, jnp.int32(step)
        own = ring.slots[1].at[ring.slot(turn)]
        factors = plgpu.load(own, layout=MATRIX.reduce(0), optimized=False)
        factors = plgpu.layout_cast(lax.broadcast_in_dim(factors, (ROWS, KEYS), [1]), MATRIX)
        in_base_2 = scores.read(min(pending, _MOST_PENDING)) * factors
        ring.release(turn)
        return softmax.add(self._masked(step, in_base_2), math.log(2))

    def as_operand(self, weights: Array) -> list[Array]:
        is_f32 = self._values.shape[1] > 1
        return as_halves(weights if is_f32 else weights.astype(self._values.dtype))

    def start_values(self, step: Step, operand: Sequence[Array], values: Sum) -> int:
        """Products of terms that are too small for f32 are left out."""
        block = self._values.at[self.shared.values.wait(jnp.int32(step))]
        products = [p for p in np.ndindex(len(operand), *block.shape[:2]) if p[0] + p[1] < TERMS]
        for i, j, chunk in reversed(products):
            values.add(operand[i], block.at[j, chunk], slice(chunk * RUN, (chunk + 1) * RUN))
        return len(products)

    def release_values(self, step: Step) -> None:
        self.shared.values.release(jnp.int32(step))

    def release_queries(self) -> None:
        """They have their memory to themselves."""

    @property
    def _values(self) -> Any:
        return self.shared.values.slots[-1]

    @property
    def _top(self) -> Array:
        return self.task.top + self.index * ROWS

    def _rows(self, part: Array | int) -> Array:
        """Of q, or of a part's results, and -1 for none."""
        plan, row = self.plan, self._top + hopper.row_index()
        is_one = row < jnp.where(self.task.is_spare, 0, plan.rows)
        return jnp.where(is_one, plan.row_of(self.task, row, part), -1)

    def _load_queries(self, queries: Array, float_queries: bool) -> None:
        if not float_queries:
            queries = as_trits(queries.astype(jnp.float32)).astype(self.shared.queries.dtype)
        for i, term in enumerate(as_halves(queries)):
            self.shared.queries[self.index, i] = term
        plgpu.commit_smem()

    def _masked(self, step: Step, scores: Array) -> Array:
        key, offset = self.task.first + step * KEYS, self.task.offset
        if isinstance(step, int):  # The first.
            scores = mask_before(scores, hopper.row_index() * 0 - key)
        if offset is None:
            return scores

        def stops(rows: Array) -> Array:
            return lax.div(self._top + rows, self.plan.group) + offset + 1 - key

        def mask(scores: Array) -> Array:
            return mask_from(scores, stops(hopper.row_index()))

        return lax.cond(stops(jnp.int32(0)) < KEYS, mask, lambda x: x, scores)
