"""The mainloops of one consumer warpgroup, for a tile of 64 queries.

A step takes one tile of keys. With `wgmma`, the softmax of each step overlaps the previous step's
product of probabilities and values, as in FlashAttention-3, so K runs one stage ahead of V.
The serial mainloop finishes each step first, as in FlashAttention-2, and runs on `mma.sync` too.
"""

from functools import partial
from typing import Any, Protocol

from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.attention.softmax import WarpgroupSoftmax
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic.cores import Cores
from pallas_ops.mosaic.sm90 import MMA_M, Accumulator, filled, scaled_unless_ones, with_accumulator

Step = Array | int


class Operands(Protocol):
    """The Q, K and V tiles that one consumer warpgroup reads for a tile of queries."""

    def wait_for_k(self, step: Step) -> None: ...

    def start_qk(self, step: Step, scores: Accumulator) -> None: ...

    def finish_qk(self, step: Step, scores: Accumulator, pending: int) -> Array:
        """Reads the scores, with `pending` later products still running, and releases K."""

    def mask(self, step: Step, scores: Array) -> Array: ...

    def as_operand(self, probs: Array) -> Any:
        """Rounds f32 probabilities to the left operand of `start_pv`."""

    def start_pv(self, step: Step, probs: Any, acc: Accumulator) -> int:
        """Waits for V, starts multiplying by it, and returns how many `wgmma` that took."""

    def release_v(self, step: Step) -> None: ...

    def release_q(self) -> None: ...


def mainloop(
    operands: Operands,
    variant: Variant,
    steps: Array,
    *,
    tile_n: int,
    width: int,
    promotes: bool = False,
) -> tuple[WarpgroupSoftmax, Array]:
    """Attends to `steps` tiles of `tile_n` keys, at least one, whose values are `width` wide.

    Args:
      promotes: Whether to add the steps up outside the tensor cores, which truncate as they add.

    Returns:
      The softmax's state and the accumulator, which the epilogue has yet to normalise.
    """

    def softmax_step(
        step: Step, softmax: WarpgroupSoftmax, scores: Accumulator, pending: int
    ) -> Any:
        products = operands.finish_qk(step, scores, pending)
        updated = softmax.update(products, variant, partial(operands.mask, step))
        # Without a branch after the softmax, the assembler waits for the values before it.
        updated = lax.optimization_barrier(updated)
        pl.when(step + 1 < steps)(lambda: operands.wait_for_k(step + 1))
        return updated

    def accumulate(acc: Array, body: Any) -> Any:
        *others, added = with_accumulator((MMA_M, width) if promotes else acc, body)
        return *others, added + acc if promotes else added

    def first_step(scores: Accumulator) -> Any:
        operands.start_qk(0, scores)
        softmax, probs, _ = softmax_step(0, WarpgroupSoftmax.empty(), scores, 0)
        return softmax, operands.as_operand(probs), filled((MMA_M, width), 0)

    def later_step(step: Array, carry: Any) -> Any:
        softmax, earlier_probs, acc = carry

        def with_scores(scores: Accumulator) -> Any:
            def with_values(acc: Accumulator) -> Any:
                pending = operands.start_pv(step - 1, earlier_probs, acc)
                return *softmax_step(step, softmax, scores, pending), acc.read()

            operands.start_qk(step, scores)
            return accumulate(acc, with_values)

        softmax, probs, rescale, acc = with_accumulator((MMA_M, tile_n), with_scores)
        operands.release_v(step - 1)
        return softmax, operands.as_operand(probs), scaled_unless_ones(acc, rescale)

    def last_product(probs: Any, acc: Accumulator) -> list[Array]:
        operands.start_pv(steps - 1, probs, acc)
        return [acc.read()]

    operands.wait_for_k(0)
    carry = with_accumulator((MMA_M, tile_n), first_step)
    softmax, probs, acc = lax.fori_loop(1, steps, later_step, carry)
    operands.release_q()
    [acc] = accumulate(acc, partial(last_product, probs))
    operands.release_v(steps - 1)
    return softmax.summed_over_quad(), acc


def serial_mainloop(
    operands: Operands,
    variant: Variant,
    steps: Array,
    *,
    tile_n: int,
    width: int,
    cores: Cores,
) -> tuple[WarpgroupSoftmax, Array]:
    """Like `mainloop`, but each step is done with its stage before the next begins."""

    def each_step(step: Array, carry: Any) -> tuple[WarpgroupSoftmax, Array]:
        def qk(scores: Accumulator) -> Array:
            operands.start_qk(step, scores)
            return operands.finish_qk(step, scores, 0)

        def pv(probs: Array, acc: Accumulator) -> Array:
            operands.start_pv(step, operands.as_operand(probs), acc)
            return acc.read()

        (softmax, acc), mask = carry, partial(operands.mask, step)
        operands.wait_for_k(step)
        softmax, probs, rescale = softmax.update(
            cores.with_accumulators([(MMA_M, tile_n)], qk), variant, mask
        )
        acc = cores.with_accumulators([scaled_unless_ones(acc, rescale)], partial(pv, probs))
        operands.release_v(step)
        return softmax, acc

    start = WarpgroupSoftmax.empty(), filled((MMA_M, width), 0)
    softmax, acc = lax.fori_loop(0, steps, each_step, start)
    operands.release_q()
    return softmax.summed_over_quad(), acc
