"""The grouped GEMM: a product for each of several groups of rows, on any architecture's mainloop.

The kernel is persistent. Its last warpgroup is the producer, which copies the weights and gathers
the tokens. The others are consumers, whose epilogue scatters the result.

A weight is the left operand of the tensor cores, so an accumulator holds the transposed product. A
tile can then have any multiple of 16 tokens, and not only of 64.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm.config import STAGED, STRIP, GroupedConfig, GroupedProblem
from pallas_ops.gemm.epilogue import Fusion, in_parts
from pallas_ops.gemm.formats.base import Strip, Window, padded
from pallas_ops.gemm.scheduler import GroupedScheduler, GroupedTile, Starts
from pallas_ops.gemm.weights import Weights, fit_one_launch, format_of, refusal
from pallas_ops.mosaic import gather, sm90, threads, tma
from pallas_ops.mosaic.launch import launch, persistent_blocks, split_index, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.quant.api.weight import QuantizedWeight, shape_of

MAX_GROUPS = 2048

type Steps = tuple[Array, Array]
"""The pipeline's first step for a tile, and the one after its last."""


def refuses_experts(x: Array, stacks: Sequence[Any], quantize_input: bool) -> str | None:
    if any(getattr(stack, "perm", None) is not None for stack in stacks):
        return "the kernel takes no experts with act-order"
    return refusal(x, stacks, quantize_input)


def refuses(x: Array, weights: Any, group_sizes: Array, *, quantize_input: bool) -> str | None:
    if x.shape[-2] >= 2**30:
        return "the kernel takes fewer than 2**30 rows"
    if weights.shape[0] > MAX_GROUPS:
        return f"the kernel takes up to {MAX_GROUPS:,} experts"
    return refuses_experts(x, [weights], quantize_input)


def is_quantized(*arrays: Any, **options: Any) -> bool:
    leaves = jax.tree.leaves(arrays, is_leaf=lambda x: isinstance(x, QuantizedWeight))
    return any(isinstance(leaf, QuantizedWeight) for leaf in leaves)


def grouped_matmul(
    block: "type[Block]", x: Array, weights: Any, group_sizes: Array, *, quantize_input: bool
) -> Array:
    tokens, sizes = x.reshape(-1, x.shape[-1]), group_sizes.reshape(-1, weights.shape[0])
    y = gemm(block, "grouped_matmul", tokens, [weights], sizes, Fusion(), fills=True)
    return y.reshape(*x.shape[:-1], -1)


def gemm(
    block: "type[Block]",
    name: str,
    x: Array,
    stacks: Sequence[Any],
    sizes: Array,
    fusion: Fusion,
    *,
    sources: Array | None = None,
    targets: Array | None = None,
    fills: bool = False,
) -> Array:
    """Computes `y[targets[i]] = fusion(x[sources[i]] @ stack[group of i].T)`.

    Args:
      block: The architecture's producer and mainloop.
      stacks: One stack of weights, or a gate and its up.
      sizes: `[items, groups]`. Each item has an equal share of the rows.
      fills: Whether the rows after an item's last group get zeros. If not, they hold anything.
    """

    def multiply(parts: Sequence[Any], fusion: Fusion) -> Array:
        kind = format_of(parts[0])
        weights = Weights([kind.of(part, x.dtype).in_order() for part in parts], 1 + fusion.gated)
        tokens = padded(kind.reordered(x, parts[0]), gather.PIECE)
        y = _launch(block, name, (tokens, weights, fusion, sizes, sources, targets), fills)
        return y[:, : shape_of(parts[0])[1] * len(parts) // weights.matrices]

    run = multiply if fit_one_launch(stacks, fusion.gated) else partial(in_parts, multiply)
    return run(stacks, fusion)


def _launch(kind: "type[Block]", name: str, inputs: Any, fills: bool) -> Array:
    x, weights, _, sizes, sources, _ = inputs
    (items, groups), width = sizes.shape, weights.columns
    rows = len(x if sources is None else sources) // items
    config = kind.choose(GroupedProblem(rows, groups, width, weights.matrices, weights.storage))
    columns = pl.cdiv(width, config.tile_n * config.slots // weights.matrices)
    most_tiles = columns * (min(groups + fills, rows) + rows // config.tile_m)
    blocks = persistent_blocks(most_tiles, config.blocks_per_sm)
    scheduler = GroupedScheduler(rows, config.tile_m, columns, blocks)

    def kernel(index: Array, inputs: Any, y: Ref, shared: Shared) -> None:
        tokens, weights, fusion, sizes, sources, targets = inputs
        (item, number), warpgroup = split_index(index, blocks), warpgroup_index()
        block = kind(config, shared, weights, item * rows, groups, x.shape[1])
        each_tile = partial(scheduler.each_tile, number, shared.starts)

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=False)
            scheduler.list_groups(sizes.at[item], shared.starts)
            steps = each_tile(partial(block.produce, tokens, sources))
            block.finish_producing(steps)
            shared.pipeline.producer_tail(steps)

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=True)
            each_tile(partial(block.consume, warpgroup, fusion, y, targets))

    return launch(
        name,
        kernel,
        blocks=items * blocks,
        inputs=inputs,
        result_types=jax.ShapeDtypeStruct((items * rows, width + -width % gather.PIECE), x.dtype),
        shared=[Shared.scratch(config, weights, groups + fills, kind.has_tma)],
        gives_layouts=True,
        warpgroups=config.consumers + 1,
    )


class Shared(NamedTuple):
    """A block's shared memory. The pipeline holds the stages of `x` and of the weights."""

    pipeline: Pipeline
    staged: Ref
    starts: Starts
    operands: Ref | None

    @classmethod
    def scratch(cls, config: GroupedConfig, weights: Weights, groups: int, has_tma: bool) -> Self:
        dtype, stages = weights.format.dtype, config.stages
        x = tma.swizzled_smem((stages, config.chunks, config.tile_m, ATOM), dtype)
        parts = weights.scratch(config, stages, config.slots)
        arrivals = 1 + has_tma * config.slots * len(parts)
        return cls(
            Pipeline.scratch((x, parts), stages, arrivals=arrivals, consumers=config.consumers),
            plgpu.SMEM((config.consumers, STAGED, STRIP), dtype),
            Starts.scratch(groups),
            sm90.operand_scratch(config.consumers, dtype),
        )


@dataclass(frozen=True)
class Block(ABC):
    """The producer and the consumers of a block, whose item's rows begin at `first_row`."""

    config: GroupedConfig
    shared: Shared
    weights: Weights
    first_row: Array
    groups: int
    k: int

    has_tma: ClassVar[bool]
    """Whether the block may use TMA and `stmatrix`, which came with Hopper."""

    @staticmethod
    @abstractmethod
    def choose(problem: GroupedProblem) -> GroupedConfig: ...

    def share_registers(self, *, is_consumer: bool) -> None:  # noqa: B027
        """Moves registers from the producer to the consumers, where a card can."""

    @abstractmethod
    def start_copy(self, ref: Ref, window: Window, views: Sequence[Ref], full: Barrier) -> None:
        """Starts copying a window of a weight, with zeros for what lies outside it."""

    @abstractmethod
    def commit(self, step: Array) -> None:
        """Follows the copies of a step, so that its stage becomes full once they land."""

    @abstractmethod
    def finish_producing(self, steps: Array) -> None: ...

    @abstractmethod
    def mainloop(
        self, consumer: Array, tile: GroupedTile, steps: Steps, height: int
    ) -> list[Array]:
        """Returns a `[STRIP, height]` sum for each slot."""

    def produce(self, x: Ref, sources: Ref, tile: GroupedTile, first_step: Array) -> Array:
        config, pipeline, end = self.config, self.shared.pipeline, first_step + self._steps(tile)
        rows, weights = self._rows(sources, tile, config.tile_m), self.weights.of_group(tile.group)
        x_stages, weight_stages = pipeline.smem

        @pl.loop(first_step, end)
        def _(step: Array) -> None:
            stage, full = pipeline.producer_acquire(step)
            first = (step - first_step) * config.tile_k
            for slot, (matrix, column) in enumerate(self._slots(tile)):
                copies = weights.copies(config, matrix, first, column)
                for (ref, window), views in zip(copies, weight_stages, strict=True):
                    self.start_copy(ref, window, [view.at[stage, slot] for view in views], full)
            for chunk in range(config.chunks):
                gather.start_gather(x, rows, first + chunk * ATOM, x_stages.at[stage, chunk])
            self.commit(step)

        return end

    def consume(
        self,
        consumer: Array,
        fusion: Fusion,
        y: Ref,
        targets: Ref,
        tile: GroupedTile,
        first_step: Array,
    ) -> Array:
        end = first_step + self._steps(tile)

        def at_height(height: int) -> None:
            rows = self._rows(targets, tile, height)
            accumulators = self.mainloop(consumer, tile, (first_step, end), height)
            for column, result in self._epilogue(consumer, tile, fusion, accumulators):
                staged = self.shared.staged.at[consumer]
                gather.scatter(y, rows, column, result, staged, has_stmatrix=self.has_tma)

        heights = self.config.heights
        too_low = sum((tile.size > height).astype(jnp.int32) for height in heights[:-1])
        lax.switch(too_low, [partial(at_height, height) for height in heights])
        return end

    def operands(
        self, consumer: Array, tile: GroupedTile, stage: Array, step: Array
    ) -> list[Iterator[Array | Ref]]:
        """Returns the chunks of each slot, for the `step`th stage of a tile."""
        weights, stages = self.weights.of_group(tile.group), self.shared.pipeline.smem[1]

        def of_slot(slot: int, matrix: int, column: Array) -> Iterator[Array | Ref]:
            windows = [views[-1].at[stage, slot] for views in stages]
            strip = Strip(windows, step * self.config.tile_k, column, 0, consumer)
            return weights.operands(self.config, matrix, strip)

        return [of_slot(slot, *place) for slot, place in enumerate(self._slots(tile))]

    def _epilogue(
        self, consumer: Array, tile: GroupedTile, fusion: Fusion, accumulators: list[Array]
    ) -> Iterator[tuple[Array, Array]]:
        """Yields each of a consumer's strips of the result, after its first column."""
        weights = self.weights.of_group(jnp.minimum(tile.group, self.groups - 1))
        places = [(matrix, column + consumer * STRIP) for matrix, column in self._slots(tile)]
        terms = [fusion.terms(weights, *place) for place in places]
        if weights.format.tables:  # A scale may be NaN, and rows that no group has are zeros.
            terms = [own.zero_unless(tile.group < self.groups) for own in terms]
        sums = (own.apply(x) for own, x in zip(terms, accumulators, strict=True))
        for _, column in places[:: weights.matrices]:
            yield column, fusion.with_residual(fusion.activate(sums), tile.row, column)

    def _steps(self, tile: GroupedTile) -> Array:
        """Counts the steps of a tile, of which the rows that no group has take none."""
        return jnp.where(tile.group < self.groups, pl.cdiv(self.k, self.config.tile_k), 0)

    def _slots(self, tile: GroupedTile) -> list[tuple[int, Array]]:
        """Returns the matrix and the first column of what each slot of a stage holds."""
        matrices = self.weights.matrices
        across = self.config.slots // matrices
        firsts = [(tile.column * across + i) * self.config.tile_n for i in range(across)]
        return [(matrix, first) for first in firsts for matrix in range(matrices)]

    def _rows(self, table: Ref, tile: GroupedTile, count: int) -> list[Register]:
        def row(token: Register) -> Register:
            row = self.first_row + tile.row + jnp.minimum(token, tile.size - 1)
            row = row if table is None else threads.read(table, [row])
            return jnp.where(token < tile.size, row, -1)

        return list(map(row, gather.token_index(count)))
