"""The matmul itself, whatever the format of the weight.

The weight is the left operand of `wgmma`, which may be in registers, so it computes the transposed
product. The tokens are then the short side of the instruction, and 8 of them fill it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper, registers
from pallas_ops.mosaic.activations import silu
from pallas_ops.mosaic.hopper import Ring, swizzled
from pallas_ops.mosaic.launch import WITH_GIVEN_LAYOUTS, split_index
from pallas_ops.mosaic.registers import Register
from pallas_ops.quant.matmul import norm
from pallas_ops.quant.matmul import tiling as tilings
from pallas_ops.quant.matmul.tiling import FEW_TOKENS, STRIP, Problem, Tiling
from pallas_ops.runtime import compat, gpu

_BAND = 8  # Tiles of tokens that go through the columns together, so that they stay in L2.
_ALIGNMENT = 8  # Of a row of halves that the copy engine reads or writes.


Fragments = Callable[[Tiling, Sequence[Any], Array, Array, Array], Iterator[Sequence[Register]]]
"""`(tiling, stage, start, row, strip)` gives `tiling.rows` rows of a strip, 16 at a time, as
`registers.as_operand` takes them.

`stage` starts at row `start` of the weight, and `row` and `strip` count within it.
"""


class Weight(Protocol):
    """A format. Its `arrays` pass through shared memory a stage at a time."""

    @property
    def arrays(self) -> Sequence[Array]: ...

    @property
    def gain(self) -> float:
        """What the sums must be multiplied by, since the fragments are scaled down."""

    def windows(self, tiling: Tiling, row: Array, column: Array) -> Sequence[Sequence[pl.Slice]]:
        """The part of each array in the stage that starts at `row` and `column`."""

    @property
    def fragments(self) -> Fragments | None:
        """None if the first array holds halves. A second is then the gain of a norm."""

    def column_of(self, row: Array) -> Array:
        """The column of a strip that its fragments put in `row` of the operand."""


def matmul(
    name: str,
    x: Array,
    weight: Weight,
    problem: Problem,
    residual: Array | None,
    divisor: Array | None = None,
) -> Array:
    """`x @ weight / divisor + residual`, for a matrix `x`. It counts as zero past its last column.

    With two `problem.matrices` side by side, `silu_and_mul` comes before the sum.
    """
    x, residual = jax.tree.map(partial(_aligned, len(x)), (x, residual))
    divisor = None if divisor is None else divisor.reshape(1)
    y = jax.ShapeDtypeStruct((len(x), problem.columns + -problem.columns % _ALIGNMENT), x.dtype)
    tiling = tilings.fit(problem)
    workers = tiling.workers

    def kernel(fetched_refs: Any, divisor_ref: Any, y_ref: Any, shared: Any) -> None:
        block = _Block.here(problem, tiling, weight, shared)
        worker = lax.axis_index("worker")

        @pl.when(worker == workers)
        def _() -> None:
            block.share_registers(is_worker=False)
            fetch = partial(block.fetch, *fetched_refs)
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(fetch))

        @pl.when(worker < workers)
        def _() -> None:
            block.share_registers(is_worker=True)
            factor = weight.gain if divisor_ref is None else weight.gain / divisor_ref[0]
            sums, squares = block.multiply(worker)
            if problem.eps is not None:
                factor *= norm.factors(squares, problem.rows, problem.eps, shared.factors)
            block.finish(worker, sums, factor, y_ref)

    cluster: dict[str, Any] = {"cluster": (tiling.splits,), "cluster_names": ("split",)}
    return plgpu.kernel(
        kernel,
        out_type=y,
        scratch_types=[_Shared.types(tiling, weight, x.dtype, residual is not None)],
        grid=(math.prod(tiling.tiles(problem)),),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=WITH_GIVEN_LAYOUTS,
        **hopper.roles(workers + 1, "worker"),
        **(cluster if tiling.splits > 1 else {}),
    )((x, weight.arrays, residual), divisor)[:, : problem.columns]


def _aligned(tokens: int, x: Array) -> Array:
    return jnp.pad(x.reshape(tokens, -1), [(0, 0), (0, -x.shape[-1] % _ALIGNMENT)])


class _Shared(NamedTuple):
    """A block's shared memory. The ring's slots hold the stages of x and of the weight's arrays.

    A residual lands in `y`.
    """

    ring: Ring
    partial_sums: Any
    are_summed: Any
    y: Any
    has_residual: Any
    factors: Any
    operand: Any

    @classmethod
    def types(cls, tiling: Tiling, weight: Weight, dtype: Any, adds: bool) -> "_Shared":
        chunks, strips, tokens = tiling.stage_rows // STRIP, tiling.block_strips, tiling.tokens
        windows = jax.eval_shape(lambda: weight.windows(tiling, jnp.int32(0), jnp.int32(0)))
        others, matrices, x_tiles = tiling.sharers - 1, tiling.matrices, swizzled(STRIP, dtype)
        sum_tiles = swizzled(math.gcd(tokens, 32), jnp.float32)
        sums = plgpu.SMEM(
            (others, matrices, strips, STRIP, tokens), jnp.float32, transforms=sum_tiles
        )
        x = plgpu.SMEM((tiling.stages, chunks, tokens, STRIP), dtype, transforms=x_tiles)
        parts = [
            plgpu.SMEM(
                (tiling.stages, matrices, *(axis.size for axis in window)),
                array.dtype,
                transforms=() if i or weight.fragments else x_tiles,
            )
            for i, (array, window) in enumerate(zip(weight.arrays, windows, strict=True))
        ]
        slots, copies = (hopper.landing_for(x), parts), chunks + matrices * len(parts)
        return cls(
            ring=Ring.of(slots, tiling.stages, copies=copies, consumers=tiling.workers),
            partial_sums=sums if others else None,
            are_summed=plgpu.Barrier(num_arrivals=others * matrices * strips) if others else None,
            y=plgpu.SMEM((strips, tokens, STRIP), dtype),
            has_residual=plgpu.Barrier(num_arrivals=strips) if adds else None,
            factors=plgpu.SMEM((tokens,), jnp.float32),
            operand=plgpu.SMEM((tiling.workers, STRIP, STRIP), dtype)
            if gpu.is_simulated.value
            else None,
        )


@dataclass(frozen=True)
class _Block:
    """What one block does: `steps` stages of the tile that starts at `token` and `strip`."""

    problem: Problem
    tiling: Tiling
    weight: Weight
    shared: _Shared
    steps: int
    token: Array
    strip: Array
    split: Array

    @classmethod
    def here(cls, problem: Problem, tiling: Tiling, weight: Weight, shared: _Shared) -> "_Block":
        token_tiles, column_tiles = tiling.tiles(problem)
        band, index = split_index(lax.axis_index("block"), _BAND * column_tiles)
        height = jnp.minimum(_BAND, token_tiles - band * _BAND)
        column_tile, in_band = split_index(index, height if token_tiles > _BAND else token_tiles)
        return cls(
            problem,
            tiling,
            weight,
            shared,
            tiling.steps(problem),
            token=(band * _BAND + in_band) * tiling.tokens,
            strip=column_tile * tiling.block_strips,
            split=lax.axis_index("split") if tiling.splits > 1 else jnp.int32(0),
        )

    def share_registers(self, *, is_worker: bool) -> None:
        if self.tiling.tokens * self.tiling.strips * self.tiling.matrices > 128:
            plgpu.set_max_registers(
                232 if is_worker else 40, action="increase" if is_worker else "decrease"
            )

    def fetch(self, x_ref: Any, weight_refs: Sequence[Any], residual_ref: Any) -> None:
        """The copies fill what lies outside an array with zeros, which is all the padding.

        Filling is slow, so a lone tile's spare tokens keep what was there. No result has them.
        A weight that is read once would push everything else out of L2, so it goes first.
        """
        tiling, ring = self.tiling, self.shared.ring
        x_stages, weight_stages = ring.slots[0][0], ring.slots[1]
        tokens = min(tiling.tokens, self.problem.tokens)
        is_read_once = self.problem.tokens <= min(tiling.tokens, FEW_TOKENS)

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            (slot, barrier), start = ring.claim(step), self._first_row(step)
            for matrix in range(tiling.matrices):
                column = matrix * self.problem.columns + self.strip * STRIP
                windows = self.weight.windows(tiling, start, column)
                for ref, window, stages in zip(weight_refs, windows, weight_stages, strict=True):
                    plgpu.copy_gmem_to_smem(ref.at[*window], stages.at[slot, matrix], barrier)
                    if is_read_once and ref is weight_refs[0] and not gpu.is_simulated.value:
                        compat.evict_last_copy_first()
            for i in range(tiling.stage_rows // STRIP):
                chunk = x_ref.at[pl.ds(self.token, tokens), pl.ds(start + i * STRIP, STRIP)]
                plgpu.copy_gmem_to_smem(chunk, x_stages.at[slot, i, :tokens], barrier)

        for strip in range(0 if residual_ref is None else tiling.block_strips):
            window, barrier = self._window(residual_ref, strip), self.shared.has_residual
            plgpu.copy_gmem_to_smem(window, self.shared.y.at[strip], barrier)
        ring.close(self.steps)

    def multiply(self, worker: Array) -> tuple[list[Array], Any]:
        """The worker's sums for each of its `_strips`, `[STRIP, tokens]`, and a norm's squares."""
        tiling, ring = self.tiling, self.shared.ring
        x_stages, weight_stages = ring.slots[0][-1], ring.slots[1]
        depth, strips = lax.div(worker, tiling.across), self._strips(worker)

        def run_stage(sums: Sequence[Any], step: Array, squares: Any) -> Any:
            slot, start = ring.wait(step), self._first_row(step)
            if squares is not None:
                squares = norm.apply_gain(
                    x_stages.at[slot], weight_stages[1].at[slot, 0, 0], squares
                )
            for (matrix, strip), strip_sums in zip(strips, sums, strict=True):
                stage = [stages.at[slot, matrix] for stages in weight_stages]
                operands = self._operands(worker, stage, start, depth * tiling.rows, strip)
                for chunk, operand in enumerate(operands):
                    x = x_stages.at[slot, depth * (tiling.rows // STRIP) + chunk]
                    plgpu.wgmma(strip_sums, operand, x.transpose((1, 0)))
                    plgpu.wgmma_wait(1)  # The next chunk is unpacked while this one is multiplied.
            plgpu.wgmma_wait(0)
            ring.release(step)
            return squares

        def run(*sums: Any) -> tuple[list[Array], Any]:
            squares = None if self.problem.eps is None else norm.no_squares(tiling.tokens)
            squares = lax.fori_loop(0, self.steps, partial(run_stage, sums), squares)
            return [strip_sums[...] for strip_sums in sums], squares

        return pl.run_scoped(run, *[plgpu.ACC((STRIP, tiling.tokens))] * len(strips))

    def finish(self, worker: Array, sums: Sequence[Array], factor: Any, y_ref: Any) -> None:
        """The first of the workers that share a strip adds the others' sums, in a fixed order."""
        tiling, shared, strips = self.tiling, self.shared, self._strips(worker)
        sharer = self.split * tiling.deep + lax.div(worker, tiling.across)
        if adds := shared.has_residual is not None:
            plgpu.barrier_wait(shared.has_residual)

        def hand_over() -> None:
            for place, value in zip(strips, sums, strict=True):
                self._send(value, shared.partial_sums.at[sharer - 1, *place])

        def total(place: tuple[int, Array], value: Array) -> Array:
            for other in range(tiling.sharers - 1):
                ref = shared.partial_sums.at[other, *place]
                value += plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)
            return value * factor

        def write() -> None:
            totals = map(total, strips, sums)
            for _, strip in strips[:: tiling.matrices]:
                y = next(totals) if tiling.matrices == 1 else silu(next(totals)) * next(totals)
                registers.store_transposed(shared.y.at[strip], y, self.weight.column_of, adds)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(shared.y.at[strip], self._window(y_ref, strip))
            plgpu.wait_smem_to_gmem(0, wait_read_only=not gpu.is_simulated.value)

        def add_up() -> None:
            plgpu.barrier_wait(shared.are_summed)
            write()

        write() if tiling.sharers == 1 else lax.cond(sharer == 0, add_up, hand_over)

    def _window(self, ref: Any, strip: Array | int) -> Any:
        columns = pl.ds((self.strip + strip) * STRIP, STRIP)
        return ref.at[pl.ds(self.token, self.tiling.tokens), columns]

    def _first_row(self, step: Array) -> Array:
        return (self.split * self.steps + step) * self.tiling.stage_rows

    def _strips(self, worker: Array) -> list[tuple[int, Array]]:
        """The matrix and the strip of each of a worker's sums."""
        tiling = self.tiling
        own = [lax.rem(worker, tiling.across) * tiling.strips + i for i in range(tiling.strips)]
        return [(matrix, strip) for strip in own for matrix in range(tiling.matrices)]

    def _operands(
        self, worker: Array, stage: Sequence[Any], start: Array, row: Array, strip: Array
    ) -> Iterator[Any]:
        if self.weight.fragments is None:
            for first in range(0, self.tiling.rows, STRIP):
                yield stage[0].at[pl.ds(strip * STRIP, STRIP), pl.ds(row + first, STRIP)]
            return
        fragments = self.weight.fragments(self.tiling, stage, start, row, strip)
        for chunk in itertools.batched(fragments, STRIP // 16):
            operand = registers.as_operand(chunk, self.shared.y.dtype)
            if gpu.is_simulated.value:  # The interpreter of JAX 0.11 needs it in memory.
                self.shared.operand[worker] = operand
                operand = self.shared.operand.at[worker]
            yield operand

    def _send(self, value: Array, ref: Any) -> None:
        """Stores `value` in the first block of the cluster, and says so there."""
        barrier = self.shared.are_summed
        if self.tiling.splits == 1:
            ref[...] = value
            plgpu.barrier_arrive(barrier)
        else:
            plgpu.async_store_smem(
                value, ref, barrier, cluster_idx=jnp.int32(0), cluster_dim="split", optimized=False
            )
