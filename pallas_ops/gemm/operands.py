"""What a consumer warpgroup multiplies for one tile, whichever kernel and mainloop it is in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STRIP
from pallas_ops.gemm.formats.base import Strip, Tiling, Tokens
from pallas_ops.gemm.weights import Weights
from pallas_ops.mosaic import tma
from pallas_ops.mosaic.launch import ceil_div
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref

_ALIGNED_SCALES = 32  # TMA writes to multiples of 128 bytes.


def token_stages(x: Tokens, stages: int, chunks: int, height: int, *, by_tma: bool) -> Tokens:
    """The scratch types of `x`. Its values have a name to copy to, and last one to multiply."""
    values = tma.swizzled_smem((stages, chunks, height, STRIP), x.values.dtype)
    if x.scales is None:
        return Tokens(tma.with_tma_view(values) if by_tma else [values])
    scales = plgpu.SMEM((stages, chunks, height + -height % _ALIGNED_SCALES), jnp.float32)
    return Tokens(tma.with_fp8_view(values, by_rows=by_tma), scales)


class Place(NamedTuple):
    """Strip `number` of a stage's `slot`, which holds `matrix` from `first_column` on."""

    matrix: int
    slot: int
    first_column: Array
    number: Array

    @property
    def column(self) -> Array:
        return self.first_column + self.number * STRIP


class Stage(NamedTuple):
    """The operands of the pipeline's `step`, in chunks of 64 along K.

    Attributes:
      lefts: The transposed weights of each place. A packed chunk is unpacked as it is asked for.
      tokens: The same chunks of `x`, as `[height, 64]`.
      token_scales: If those are in FP8, `[chunks, tokens]`.
      looked_up: What the format read from its tables for each place.
      age: That was read for the stage this many steps before.
    """

    step: Array
    lefts: Sequence[Iterator[Array | Ref]]
    tokens: Sequence[Ref]
    token_scales: Ref | None
    looked_up: Sequence[Any]
    age: Array | int


@dataclass(frozen=True)
class Operands:
    """The pipeline's buffers are the `Tokens`, and the views of each of the weight's windows.

    Attributes:
      height: The tokens that the consumer has.
      first_step, steps: The part of the pipeline that has the tile, from `first_k` on along K.
      row, token: Where the consumer's own part of a stage begins, along K and along M.
    """

    weights: Weights
    tiling: Tiling
    pipeline: Pipeline
    places: Sequence[Place]
    height: int
    first_step: Array | int
    steps: Array | int
    first_k: Array | int = 0
    row: Array | int = 0
    token: Array | int = 0

    def each_stage[T](self, multiply: Callable[[Stage, T], T], start: T) -> T:
        """Folds `multiply` over the stages as they fill. It has to release them.

        What the format reads from global memory is read a step ahead, which hides the latency.
        """

        def step(i: Array, carry: Any) -> Any:
            (value, looked_up), later = carry, self._look_up(i + 1)
            return multiply(self._wait_for(i, looked_up, 0), value), later

        return lax.fori_loop(0, self.steps, step, (start, self._look_up(0)))[0]

    def each_stage_in_spans[T](self, span: int, multiply: Callable[[Stage, T], T], start: T) -> T:
        """Does the same for a format that reads at once what `span` steps need."""

        def run(number: Array, value: T) -> T:
            first, looked_up = number * span, self._look_up(number * span)

            def step(i: Array, value: T) -> T:
                return multiply(self._wait_for(i, looked_up, i - first), value)

            return lax.fori_loop(first, jnp.minimum(first + span, self.steps), step, value)

        return lax.fori_loop(0, ceil_div(self.steps, span), run, start)

    def _wait_for(self, i: Array, looked_up: Sequence[Any], age: Array | int) -> Stage:
        stage = self.pipeline.consumer_wait(self.first_step + i)
        (x, scales), windows = self.pipeline.smem
        lefts = [
            self.weights.operands(
                self.tiling,
                place.matrix,
                self._strip(place, i, [views[-1].at[stage, place.slot] for views in windows]),
                own,
            )
            for place, own in zip(self.places, looked_up, strict=True)
        ]
        first, chunks = lax.div(self.row, STRIP), self.tiling.consumer_k // STRIP
        own = pl.ds(self.token, self.height)
        tokens = [x[-1].at[stage, first + j, own] for j in range(chunks)]
        scales = None if scales is None else scales.at[stage, pl.ds(first, chunks), own]
        return Stage(self.first_step + i, lefts, tokens, scales, looked_up, age)

    def _look_up(self, i: Array | int) -> list[Any]:
        strips = ((place.matrix, self._strip(place, i, ())) for place in self.places)
        return [self.weights.look_up(self.tiling, *strip) for strip in strips]

    def _strip(self, place: Place, i: Array | int, stage: Sequence[Ref]) -> Strip:
        first_k = self.first_k + i * self.tiling.tile_k
        return Strip(stage, first_k, place.first_column, self.row, place.number)
