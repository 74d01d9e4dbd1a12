"""The grouped GEMM: a product for each of several groups of rows, on either mainloop.

The kernel is persistent. Its last warpgroup is the producer, which gathers the tokens by
`cp.async`, and copies the weights by TMA, or before Hopper by `cp.async` too. The others are
consumers, whose epilogue scatters the result. A few rows are sorted by the producer, and a few
tokens are put into the format's order and type by it, which saves the launches that would.

A weight is the left operand of the tensor cores, so an accumulator holds the transposed product. A
tile can then have any multiple of 16 tokens, and not only of 64.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.gemm import dense, fp8_epilogue, sm80, sm90
from pallas_ops.gemm import grouped_config as configs
from pallas_ops.gemm.config import STRIP
from pallas_ops.gemm.epilogue import Fusion, Terms, in_parts, store_in_f32
from pallas_ops.gemm.formats.base import Format, Packed, Tokens, Window, padded
from pallas_ops.gemm.formats.half import TILE, TiledHalf, Transposed
from pallas_ops.gemm.fp8_epilogue import FP8Epilogue
from pallas_ops.gemm.grouped_config import STAGED, GroupedConfig, GroupedProblem
from pallas_ops.gemm.operands import Operands, Place, token_stages
from pallas_ops.gemm.raw_tokens import RawTokens, TokenLoader
from pallas_ops.gemm.rows import LoneRows, RowOrder, Rows, SortedRows, UnsortedRows
from pallas_ops.gemm.scheduler import GroupedScheduler, GroupedTile, Starts
from pallas_ops.gemm.weights import Weights, fit_one_launch, format_of, needs_wgmma, refusal
from pallas_ops.mosaic import copies, gather
from pallas_ops.mosaic.launch import (
    launch,
    persistent_blocks,
    share_registers,
    split_index,
    warpgroup_index,
)
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import Register, thread_index
from pallas_ops.mosaic.sm90 import operand_scratch
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.quant.api.weight import QuantizedWeight, shape_of
from pallas_ops.references.quant import FP8_BLOCK
from pallas_ops.runtime import gpu
from pallas_ops.runtime.op import Kernel, Objection, tensor_core_kernels

MAX_GROUPS = 2048
_LINE_WORDS = 32

type _Load = Callable[[Array, Array, Tokens], None]
"""This brings a tile's tokens for a step, from a column on, to the step's stage, and commits it."""


def kernels(run: Callable[..., Array], refuses: Objection) -> tuple[Kernel, ...]:
    """The kernels of an op whose `run` passes its first argument on to `gemm`."""
    on_sm90, on_sm80 = tensor_core_kernels(run, refuses)
    return on_sm90, replace(on_sm80, refuses=lambda *x, **o: needs_wgmma(**o) or refuses(*x, **o))


def refuses_experts(x: Array, stacks: Sequence[Any], quantize_input: bool) -> str | None:
    if any(getattr(stack, "perm", None) is not None for stack in stacks):
        return "the kernel takes no experts with act-order"
    if quantize_input and any(stack.input_scale is not None for stack in stacks):
        return "the kernel takes no experts with static input scales"
    return refusal(x, stacks, quantize_input)


def refuses(
    x: Array, weights: Any, sizes: Array, rows: Any = None, *, quantize_input: bool = False
) -> str | None:
    if (x.shape[-2] if rows is None else rows.shape[-1]) >= 2**30:
        return "the kernel takes fewer than 2**30 rows"
    if weights.shape[0] > MAX_GROUPS:
        return f"the kernel takes up to {MAX_GROUPS:,} experts"
    return refuses_experts(x, [weights], quantize_input)


def is_quantized(*arrays: Any, **options: Any) -> bool:
    leaves = jax.tree.leaves(arrays, is_leaf=lambda x: isinstance(x, QuantizedWeight))
    return any(isinstance(leaf, QuantizedWeight) for leaf in leaves)


def grouped_matmul(
    has_wgmma: bool,
    x: Array,
    weights: Any,
    group_sizes: Array,
    rows: Array | None = None,
    *,
    quantize_input: bool = False,
) -> Array:
    sizes, tokens = group_sizes.reshape(-1, weights.shape[0]), x.reshape(-1, x.shape[-1])
    routes = SortedRows(sizes, among_all_items(rows, x), fills=True)
    y = gemm(has_wgmma, "grouped_matmul", tokens, [weights], routes, Fusion(), quantize_input)
    return y.reshape(*x.shape[:-2], -1, y.shape[-1])


def transposed_matmul(has_wgmma: bool, dy: Array, weights: Array, *routes: Any) -> Array:
    """Multiplies by `weights[e]` as they lie. Only `wgmma` can, and otherwise they are copied."""
    stack = Transposed([weights], [], dy.dtype) if has_wgmma else weights.mT
    return grouped_matmul(has_wgmma, dy, stack, *routes)


def among_all_items(rows: Array | None, x: Array) -> Array | None:
    """Turns indices into each item's rows of `x` into one list, which must all be in range."""
    if rows is None:
        return None
    each = rows.reshape(-1, rows.shape[-1])
    return (each + np.arange(len(each), dtype=np.int32)[:, None] * x.shape[-2]).ravel()


def takes_lone_rows(has_wgmma: bool, stack: Any, quantize_input: bool) -> bool:
    """Whether the dense kernel can load a token for these experts, and take them as they lie."""
    kind, (*_, n, k) = format_of(stack, quantize_input), shape_of(stack)
    is_tiled = (n % (2 * TILE[0]) == 0 and k % TILE[1] == 0) or issubclass(kind, Packed)
    return has_wgmma and is_tiled and any(kind.most_raw_tokens(stack, x) for x in (False, True))


def can_round_between(x: Array, first: Sequence[Any], gated: bool, second: Any) -> bool:
    """Whether the epilogue of one product in W8A8 can round its result for the next."""
    has_whole_blocks = second.block is not None and shape_of(second)[2] % FP8_BLOCK == 0
    return x.dtype == jnp.bfloat16 and has_whole_blocks and fit_one_launch(first, gated, True)


def gemm(
    has_wgmma: bool,
    name: str,
    x: Array | Tokens,
    stacks: Sequence[Any],
    rows: Rows,
    fusion: Fusion,
    quantize_input: bool = False,
) -> Any:
    """Computes `fusion(source @ stack[group].T)` for each row. `stacks` is one, or a gated pair.

    If the `rows` keep their products, those follow the result, in a list. `Tokens` are the result
    of a product in bf16 that went `to_fp8`.
    """
    dtype = jnp.dtype(jnp.bfloat16) if isinstance(x, Tokens) else x.dtype

    def multiply(parts: Sequence[Any], fusion: Fusion) -> Any:
        width = shape_of(parts[0])[1] * len(parts) // (1 + fusion.gated)
        if isinstance(rows, LoneRows):
            kind = format_of(parts[0], quantize_input, TiledHalf)
            weights = Weights([kind.of(part, dtype) for part in parts], 1 + fusion.gated)
            return dense.gemm(RawTokens(x, None, 0, 0), weights, fusion, rows, name)[:, :width]
        kind = format_of(parts[0], quantize_input)
        weights = Weights([kind.of(part, dtype).in_order() for part in parts], 1 + fusion.gated)
        tokens = _tokens(has_wgmma, x, kind, parts[0], rows)
        results = _launch(has_wgmma, name, tokens, weights, fusion, rows)
        if fusion.to_fp8:
            return fp8_epilogue.as_tokens(*results)
        y, *kept = (own[:, :width] for own in results)
        return (y, kept) if kept else y

    run = (
        multiply
        if fit_one_launch(stacks, fusion.gated, quantize_input)
        else partial(in_parts, multiply)
    )
    return run(stacks, fusion)


def _tokens(
    has_wgmma: bool, x: Array | Tokens, kind: type[Format], stack: Any, routes: Rows
) -> Tokens | RawTokens:
    """With few rows to a group, the producer prepares them as it gathers them."""
    if isinstance(x, Tokens):
        return x
    most = kind.most_raw_tokens(stack, has_norm=False) * shape_of(stack)[0]
    if has_wgmma and routes.count(x) <= most:
        return RawTokens(padded(x, gather.PIECE), None, 0, 0)
    values, scales = kind.tokens(x, stack)
    return Tokens(padded(values, gather.PIECE), scales)


def _launch(
    has_wgmma: bool,
    name: str,
    x: Tokens | RawTokens,
    weights: Weights,
    fusion: Fusion,
    routes: Rows,
) -> list[Array]:
    staged = x.staged(weights.format) if isinstance(x, RawTokens) else x
    groups, width, depth = len(weights.format.arrays[0]), weights.columns, staged.values.shape[1]
    items, listed, keeps = 1, groups, False
    if isinstance(routes, SortedRows):
        items, listed, keeps = len(routes.sizes), groups + routes.fills, routes.kept is not None
    rows = routes.count(x.values) // items
    shape = rows, groups, depth, width, weights.matrices
    problem = GroupedProblem(*shape, weights.storage, fusion.to_fp8)
    if isinstance(routes, UnsortedRows):
        problem = problem._replace(sorts=True, tokens=routes.tokens)
    config = (configs.choose_sm90 if has_wgmma else configs.choose_sm80)(problem)
    columns = pl.cdiv(width, config.tile_n * config.slots // weights.matrices)
    most_tiles = columns * (min(listed, rows) + rows // config.tile_m)
    blocks = persistent_blocks(most_tiles, config.blocks_per_sm)
    scheduler = GroupedScheduler(rows, config.tile_m, columns, blocks)

    def kernel(index: Array, inputs: Any, results: Sequence[Ref], shared: _Shared) -> None:
        (x, weights, fusion, routes), warpgroup = inputs, warpgroup_index()
        item, number = split_index(index, blocks)
        in_order = routes if shared.order is None else shared.order.rows
        block = _Block(has_wgmma, config, shared, weights, in_order, item * rows, groups, depth)
        list_groups = partial(scheduler.list_groups, shared.starts)
        each_tile = partial(scheduler.each_tile, number, shared.starts)

        @pl.when(warpgroup == config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=False)
            if shared.order is None:
                list_groups(scheduler.read_sizes(routes.sizes.at[item], shared.starts))
            else:
                shared.order.sort(routes, groups, list_groups)
            plgpu.barrier_arrive(shared.starts.are_known)
            block.finish_producing(each_tile(partial(block.produce, x)))

        @pl.when(warpgroup < config.consumers)
        def _() -> None:
            block.share_registers(is_consumer=True)
            with nullcontext() if shared.to_fp8 is None else shared.to_fp8.in_use():
                each_tile(partial(block.consume, warpgroup, fusion, results))

    y = fusion.result_type(items * rows, width, weights.format.dtype)
    types = [y] * (1 + keeps * weights.matrices)
    return launch(
        name,
        kernel,
        blocks=items * blocks,
        inputs=(x, weights, fusion, routes),
        result_types=fp8_epilogue.result_types(*y.shape) if fusion.to_fp8 else types,
        shared=[_Shared.scratch(problem, config, staged, weights, Starts.scratch(listed))],
        gives_layouts=True,
        warpgroups=config.consumers + 1,
    )


class _Shared(NamedTuple):
    """A block's shared memory. The pipeline holds the stages of `x` and of the weights."""

    pipeline: Pipeline
    staged: Ref
    to_fp8: FP8Epilogue | None
    starts: Starts
    order: RowOrder | None
    operands: Ref | None

    @classmethod
    def scratch(
        cls,
        problem: GroupedProblem,
        config: GroupedConfig,
        x: Tokens,
        weights: Weights,
        starts: Starts,
    ) -> Self:
        dtype, stages, to_fp8 = weights.format.dtype, config.stages, problem.to_fp8
        tokens = token_stages(x, stages, config.chunks, config.tile_m, by_tma=False)
        parts = weights.scratch(config, stages, config.slots)
        arrivals = 1 + gpu.has_tma() * config.slots * len(parts)
        return cls(
            Pipeline.scratch(
                (tokens, parts), stages, arrivals=arrivals, consumers=config.consumers
            ),
            None if to_fp8 else plgpu.SMEM((config.consumers, STAGED, STRIP), dtype),
            FP8Epilogue.scratch(config.tile_m) if to_fp8 else None,
            starts,
            RowOrder.scratch(problem.rows, problem.groups) if problem.sorts else None,
            operand_scratch(config.consumers, dtype),
        )


@dataclass(frozen=True)
class _Block:
    """The producer and the consumers of a block, whose item's rows begin at `first_row`."""

    has_wgmma: bool
    config: GroupedConfig
    shared: _Shared
    weights: Weights
    routes: SortedRows
    first_row: Array
    groups: int
    k: int

    def share_registers(self, *, is_consumer: bool) -> None:
        if self.has_wgmma and self.config.tile_m > 64:
            share_registers(216, 72, is_consumer=is_consumer)

    def produce(self, x: Tokens | RawTokens, tile: GroupedTile, first_step: Array) -> Array:
        config, pipeline, end = self.config, self.shared.pipeline, first_step + self._steps(tile)
        weights, ((x_views, x_scales), weight_stages) = (
            self.weights.of_group(tile.group),
            pipeline.smem,
        )
        load = self._loader(x, tile) if isinstance(x, RawTokens) else self._gatherer(x, tile)

        @pl.loop(first_step, end)
        def _(step: Array) -> None:
            stage, full = pipeline.producer_acquire(step)
            first = (step - first_step) * config.tile_k
            for slot, (matrix, column) in enumerate(self._slots(tile)):
                windows = weights.copies(config, matrix, first, column)
                for i, (window, views) in enumerate(zip(windows, weight_stages, strict=True)):
                    self._start_copy(*window, [view.at[stage, slot] for view in views], full)
                    if self.has_wgmma and i == 0:
                        weights.advise_l2(config, is_read_once=self._reads_once, is_long=True)
            scales = None if x_scales is None else x_scales.at[stage]
            load(step, first, Tokens(x_views[0].at[stage], scales))

        return end

    def finish_producing(self, steps: Array) -> None:
        gather.finish_gathers(pending=0)  # A thread must outlive its copies.
        self.shared.pipeline.producer_tail(steps)

    def consume(
        self, consumer: Array, fusion: Fusion, results: Any, tile: GroupedTile, first_step: Array
    ) -> Array:
        weights = self.weights.of_group(jnp.minimum(tile.group, self.groups - 1))
        steps, shared, slots = self._steps(tile), self.shared, enumerate(self._slots(tile))
        places = [Place(matrix, slot, column, consumer) for slot, (matrix, column) in slots]

        def finished(height: int, place: Place, terms: Terms, sums: Array) -> Array:
            product = terms.apply(sums)
            if self.routes.kept is not None:
                rows, kept = self._rows(self.routes.keeper, tile, height), results[1 + place.matrix]
                gather.scatter(kept, rows, place.column, product, shared.staged.at[consumer])
            return product

        def at_height(height: int) -> None:
            rows, extent = self._rows(self.routes.target, tile, height), (height, first_step, steps)
            terms = [fusion.terms(weights, place) for place in places]
            if weights.format.tables:  # A scale may be NaN, and rows that no group has are zeros.
                terms = [own.zero_unless(tile.group < self.groups) for own in terms]
            operands = Operands(weights, self.config, shared.pipeline, places, *extent)
            if self.has_wgmma:
                sums = sm90.mainloop(operands, shared.operands, consumer)
            else:
                sums = sm80.mainloop(operands)
            products = map(partial(finished, height), places, terms, sums)
            for column in (place.column for place in places[:: weights.matrices]):
                result = fusion.with_residual(fusion.activate(products), tile.row, column)
                if shared.to_fp8 is not None:
                    row_of = partial(self._row, self.routes.target_by_row, tile)
                    shared.to_fp8.store(results, row_of, column, result, consumer)
                elif fusion.to_f32:  # Only `linear` asks for it, whose rows are in order.
                    store_in_f32(results[0], tile.row, tile.size, column, result, weights.format)
                else:
                    gather.scatter(results[0], rows, column, result, shared.staged.at[consumer])

        heights = self.config.heights
        too_low = sum((tile.size > height).astype(jnp.int32) for height in heights[:-1])
        lax.switch(too_low, [partial(at_height, height) for height in heights])
        return first_step + steps

    @property
    def _reads_once(self) -> bool:
        """Whether groups are likely to have one tile, and no two stages share a line of L2."""
        form = self.weights.format
        has_whole_lines = isinstance(form, Packed) and form.arrays[0].shape[-1] % _LINE_WORDS == 0
        return (has_whole_lines or form.storage.promotes) and self.config.tile_m == gather.PASS

    def _gatherer(self, x: Tokens, tile: GroupedTile) -> _Load:
        rows = self._rows(self.routes.source, tile, self.config.tile_m)
        own = self._clamped(self.routes.source, tile, thread_index())

        def load(step: Array, first_k: Array, stage: Tokens) -> None:
            for chunk in range(self.config.chunks):
                gather.start_gather(x.values, rows, first_k + chunk * ATOM, stage.values.at[chunk])
                if x.scales is not None and stage.scales is not None:
                    block = jnp.minimum(lax.div(first_k, ATOM) + chunk, x.scales.shape[0] - 1)
                    gather.start_word_gather(x.scales, (block, own), stage.scales.at[chunk])
            self.shared.pipeline.producer_commit_gathers(step)

        return load

    def _loader(self, x: RawTokens, tile: GroupedTile) -> _Load:
        loader = TokenLoader(x, self.weights.format, self.config)
        row_of = partial(self._clamped, self.routes.source, tile)

        def load(step: Array, first_k: Array, stage: Tokens) -> None:
            loader.gather(first_k, stage, tile.size, row_of)
            plgpu.commit_smem()
            self.shared.pipeline.producer_commit(step)

        return load

    def _start_copy(self, ref: Ref, window: Window, views: Sequence[Ref], full: Barrier) -> None:
        """Starts copying a window of a weight, with zeros for what lies outside it."""
        if gpu.has_tma():
            plgpu.copy_gmem_to_smem(ref.at[*window], views[0], full)
        else:
            is_swizzled = not isinstance(self.weights.format, Packed)
            copies.start_copy(ref, window, views[-1], is_swizzled=is_swizzled)

    def _steps(self, tile: GroupedTile) -> Array:
        """Counts the steps of a tile, of which the rows that no group has take none."""
        return jnp.where(tile.group < self.groups, pl.cdiv(self.k, self.config.tile_k), 0)

    def _slots(self, tile: GroupedTile) -> list[tuple[int, Array]]:
        """Returns the matrix and the first column of what each slot of a stage holds."""
        matrices = self.weights.matrices
        across = self.config.slots // matrices
        firsts = [(tile.column * across + i) * self.config.tile_n for i in range(across)]
        return [(matrix, first) for first in firsts for matrix in range(matrices)]

    def _rows(
        self, route: Callable[[Register], Register], tile: GroupedTile, count: int
    ) -> list[Register]:
        return [self._row(route, tile, token) for token in gather.token_index(count)]

    def _row(self, route: Callable[[Array], Array], tile: GroupedTile, token: Array) -> Array:
        return jnp.where(token < tile.size, self._clamped(route, tile, token), -1)

    def _clamped(self, route: Callable[[Array], Array], tile: GroupedTile, token: Array) -> Array:
        """A token past the tile's end gets the row of the last."""
        return route(self.first_row + tile.row + jnp.minimum(token, tile.size - 1))
