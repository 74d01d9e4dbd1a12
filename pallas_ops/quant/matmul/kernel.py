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
from pallas_ops.quant.matmul import tiling as tilings
from pallas_ops.quant.matmul.tiling import STRIP, Problem, Tiling
from pallas_ops.runtime import gpu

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
        """None if the one array holds halves, and needs no unpacking."""

    def column_of(self, row: Array) -> Array:
        """The column of a strip that its fragments put in `row` of the operand."""


def matmul(
    name: str, x: Array, weight: Weight, problem: Problem, divisor: Array | None = None
) -> Array:
    """`x @ weight / divisor`, for a matrix `x`. It counts as zero past its last column.

    With two `problem.matrices` side by side, the result is `silu_and_mul` of that.
    """
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _ALIGNMENT)])
    y = jax.ShapeDtypeStruct((len(x), problem.columns + -problem.columns % _ALIGNMENT), x.dtype)
    tiling = tilings.fit(problem)
    workers = tiling.workers

    def kernel(x_ref: Any, weight_refs: Any, divisor_ref: Any, y_ref: Any, shared: Any) -> None:
        block = _Block.here(problem, tiling, weight, shared)
        worker = lax.axis_index("worker")

        @pl.when(worker == workers)
        def _() -> None:
            block.share_registers(is_worker=False)
            fetch = partial(block.fetch, x_ref, weight_refs)
            plgpu.warp_map(lambda warp: pl.when(warp == 0)(fetch))

        @pl.when(worker < workers)
        def _() -> None:
            block.share_registers(is_worker=True)
            factor = weight.gain if divisor_ref is None else weight.gain / divisor_ref[0]
            block.finish(worker, block.multiply(worker), factor, y_ref)

    cluster: dict[str, Any] = {"cluster": (tiling.splits,), "cluster_names": ("split",)}
    return plgpu.kernel(
        kernel,
        out_type=y,
        scratch_types=[_Shared.types(tiling, weight, x.dtype)],
        grid=(math.prod(tiling.tiles(problem)),),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=WITH_GIVEN_LAYOUTS,
        **hopper.roles(workers + 1, "worker"),
        **(cluster if tiling.splits > 1 else {}),
    )(x, weight.arrays, None if divisor is None else divisor.reshape(1))[:, : problem.columns]


class _Shared(NamedTuple):
    """A block's shared memory. The ring's slots hold the stages of x and of the weight's arrays."""

    ring: Ring
    partial_sums: Any
    are_summed: Any
    y: Any
    operand: Any

    @classmethod
    def types(cls, tiling: Tiling, weight: Weight, dtype: Any) -> "_Shared":
        chunks, strips, tokens = tiling.stage_rows // STRIP, tiling.block_strips, tiling.tokens
        windows = jax.eval_shape(lambda: weight.windows(tiling, jnp.int32(0), jnp.int32(0)))
        others, matrices, x_tiles = tiling.sharers - 1, tiling.matrices, swizzled(STRIP, dtype)
        tiles = () if weight.fragments else x_tiles
        sum_tiles = swizzled(math.gcd(tokens, 32), jnp.float32)
        sums = plgpu.SMEM(
            (others, matrices, strips, STRIP, tokens), jnp.float32, transforms=sum_tiles
        )
        x = plgpu.SMEM((tiling.stages, chunks, tokens, STRIP), dtype, transforms=x_tiles)
        parts = [
            plgpu.SMEM(
                (tiling.stages, matrices, *(axis.size for axis in window)),
                array.dtype,
                transforms=tiles,
            )
            for array, window in zip(weight.arrays, windows, strict=True)
        ]
        slots, copies = (hopper.landing_for(x), parts), chunks + matrices * len(parts)
        return cls(
            ring=Ring.of(slots, tiling.stages, copies=copies, consumers=tiling.workers),
            partial_sums=sums if others else None,
            are_summed=plgpu.Barrier(num_arrivals=others * matrices * strips) if others else None,
            y=plgpu.SMEM((strips, tokens, STRIP), dtype),
            operand=plgpu.SMEM((tiling.workers, STRIP, STRIP), dtype)
            if gpu.is_simulated.value
            else None,
        )


@dataclass(frozen=True)
class _Block:
    """What one block does: `steps` stages of the tile that starts at `token` and `strip`."""

    tiling: Tiling
    weight: Weight
    shared: _Shared
    steps: int
    columns: int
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
            tiling,
            weight,
            shared,
            tiling.steps(problem),
            problem.columns,
            token=(band * _BAND + in_band) * tiling.tokens,
            strip=column_tile * tiling.block_strips,
            split=lax.axis_index("split") if tiling.splits > 1 else jnp.int32(0),
        )

    def share_registers(self, *, is_worker: bool) -> None:
        if self.tiling.tokens * self.tiling.strips * self.tiling.matrices > 128:
            plgpu.set_max_registers(
                232 if is_worker else 40, action="increase" if is_worker else "decrease"
            )

    def fetch(self, x_ref: Any, weight_refs: Sequence[Any]) -> None:
        """The copies fill what lies outside an array with zeros, which is all the padding."""
        tiling, ring = self.tiling, self.shared.ring
        x_stages, weight_stages = ring.slots[0][0], ring.slots[1]

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            (slot, barrier), start = ring.claim(step), self._first_row(step)
            for matrix in range(tiling.matrices):
                column = matrix * self.columns + self.strip * STRIP
                windows = self.weight.windows(tiling, start, column)
                for ref, window, stages in zip(weight_refs, windows, weight_stages, strict=True):
                    plgpu.copy_gmem_to_smem(ref.at[*window], stages.at[slot, matrix], barrier)
            for i in range(tiling.stage_rows // STRIP):
                chunk = x_ref.at[pl.ds(self.token, tiling.tokens), pl.ds(start + i * STRIP, STRIP)]
                plgpu.copy_gmem_to_smem(chunk, x_stages.at[slot, i], barrier)

        ring.close(self.steps)

    def multiply(self, worker: Array) -> list[Array]:
        """The worker's sums for each of its `_strips`, `[STRIP, tokens]`."""
        tiling, ring = self.tiling, self.shared.ring
        x_stages, weight_stages = ring.slots[0][-1], ring.slots[1]
        depth, strips = lax.div(worker, tiling.across), self._strips(worker)

        def run_stage(step: Array, sums: Sequence[Any]) -> None:
            slot, start = ring.wait(step), self._first_row(step)
            for (matrix, strip), strip_sums in zip(strips, sums, strict=True):
                stage = [stages.at[slot, matrix] for stages in weight_stages]
                operands = self._operands(worker, stage, start, depth * tiling.rows, strip)
                for chunk, operand in enumerate(operands):
                    x = x_stages.at[slot, depth * (tiling.rows // STRIP) + chunk]
                    plgpu.wgmma(strip_sums, operand, x.transpose((1, 0)))
                    plgpu.wgmma_wait(1)  # The next chunk is unpacked while this one is multiplied.
            plgpu.wgmma_wait(0)
            ring.release(step)

        def run(*sums: Any) -> list[Array]:
            pl.loop(0, self.steps)(lambda step: run_stage(step, sums))
            return [strip_sums[...] for strip_sums in sums]

        return pl.run_scoped(run, *[plgpu.ACC((STRIP, tiling.tokens))] * len(strips))

    def finish(self, worker: Array, sums: Sequence[Array], factor: Any, y_ref: Any) -> None:
        """The first of the workers that share a strip adds the others' sums, in a fixed order."""
        tiling, shared, strips = self.tiling, self.shared, self._strips(worker)
        sharer = self.split * tiling.deep + lax.div(worker, tiling.across)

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
                y = y.astype(y_ref.dtype)
                registers.store_transposed(shared.y.at[strip], y, self.weight.column_of)
                plgpu.commit_smem()
                columns = pl.ds((self.strip + strip) * STRIP, STRIP)
                window = y_ref.at[pl.ds(self.token, tiling.tokens), columns]
                plgpu.copy_smem_to_gmem(shared.y.at[strip], window)
            plgpu.wait_smem_to_gmem(0, wait_read_only=not gpu.is_simulated.value)

        def add_up() -> None:
            plgpu.barrier_wait(shared.are_summed)
            write()

        write() if tiling.sharers == 1 else lax.cond(sharer == 0, add_up, hand_over)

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
