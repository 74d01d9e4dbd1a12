"""The GEMM's `mma.sync` mainloop, for every card from Ampere on.

In each step a consumer loads a chunk of tokens into its registers once, and multiplies each of its
strips by it.
"""

from jax import Array

from pallas_ops.gemm.config import STRIP
from pallas_ops.gemm.operands import Operands, Stage
from pallas_ops.mosaic import sm80, sm90


def mainloop(operands: Operands) -> list[Array]:
    """Returns a `[STRIP, height]` sum for each place."""

    def multiply(stage: Stage, sums: list[Array]) -> list[Array]:
        for tokens, *lefts in zip(stage.tokens, *stage.lefts, strict=True):
            x = sm80.load_right(tokens.transpose((1, 0)))
            sums = [sm80.matmul(acc, left, x) for acc, left in zip(sums, lefts, strict=True)]
        operands.pipeline.consumer_release(stage.step)
        return sums

    zeros = sm90.filled((STRIP, operands.height), 0)
    return operands.each_stage(multiply, [zeros] * len(operands.places))
