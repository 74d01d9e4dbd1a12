"""The GEMM's epilogue: the split-K sum, the scale, the bias, the activation and the residual."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.gemm.config import STRIP, Config, Problem
from pallas_ops.gemm.formats.base import STATIC, Format
from pallas_ops.gemm.operands import Place
from pallas_ops.gemm.scheduler import DenseTile
from pallas_ops.gemm.split_k import Partials
from pallas_ops.gemm.weights import Weights
from pallas_ops.mosaic import activations, indexed, registers, sm90, tma
from pallas_ops.mosaic.bounds import require_inside
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.references.activation import gated_unit
from pallas_ops.references.linear import finished
from pallas_ops.runtime import gpu

ALIGNMENT = 8
"""TMA takes rows in multiples of this many halves."""


class Terms(NamedTuple):
    """What a strip's sums are multiplied by, and what is then added. Either may go by column."""

    scale: Array | float
    bias: Array | None

    def apply(self, sums: Array) -> Array:
        def spread(term: Any) -> Any:
            return sm90.spread(term, sums) if jnp.ndim(term) == 1 else term

        scaled = sums * spread(self.scale)
        return scaled if self.bias is None else scaled + spread(self.bias)

    def times(self, factors: Array) -> Self:
        """Multiplies the scale by a value for each of the sums."""
        scale: Any = self.scale
        scale = sm90.spread(scale, factors) if jnp.ndim(scale) == 1 else scale
        return self._replace(scale=scale * factors)

    def zero_unless(self, condition: Array) -> Self:
        is_kept = lax.broadcast(condition, jnp.shape(self.scale))
        return self._replace(scale=jnp.where(is_kept, self.scale, 0.0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fusion:
    """The arithmetic of every GEMM's epilogue. It is among a kernel's inputs.

    Attributes:
      biases: One for each of the weights.
      residual: A matrix like the result.
      to_fp8: Whether a grouped GEMM's result is the `Tokens` of a product in W8A8.
      to_f32: Whether the result is not rounded. It then has no `residual`.
    """

    biases: Sequence[Array] | None = None
    residual: Array | None = None
    gated: bool = field(default=False, metadata=STATIC)
    activation: str = field(default="silu", metadata=STATIC)
    limit: float | None = field(default=None, metadata=STATIC)
    to_fp8: bool = field(default=False, metadata=STATIC)
    to_f32: bool = field(default=False, metadata=STATIC)

    def result_type(self, rows: int, columns: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        """Rows are padded to a multiple of 16 bytes, or in f32 to whole strips."""
        multiple, dtype = (STRIP, jnp.float32) if self.to_f32 else (ALIGNMENT, dtype)
        return jax.ShapeDtypeStruct((rows, columns + -columns % multiple), dtype)

    def terms(self, weights: Weights, place: Place, by_token: Array | None = None) -> Terms:
        """Reads a strip's terms, for sums with a row for each column, or like those `by_token`."""
        own, stored = weights.locate(place.matrix, place.column)

        def read(table: Ref) -> Array:
            if table.shape[0] == 1:
                return table[0].astype(jnp.float32)
            if by_token is not None:
                columns = stored + sm90.column_index(by_token)
                return indexed.load_elements(table, [columns]).astype(jnp.float32)
            columns = jnp.minimum(stored + own.column_of(sm90.row_index()), table.shape[0] - 1)
            return indexed.load_values(table, columns).astype(jnp.float32)

        scale = own.scale(read)
        if self.biases is None:
            return Terms(scale, None)
        bias = self.biases[place.matrix % len(self.biases)]
        return Terms(scale, read(bias.at[weights.group] if weights.group else bias))

    def activate(self, products: Iterator[Array]) -> Array:
        """Returns a strip of the result, from the next product or from a gate and its up."""
        if self.gated:
            gate, up = next(products), next(products)
            return gated_unit(gate, up, self.activation, self.limit, gates=activations.GATES)
        product = next(products)
        return jnp.square(jnp.maximum(product, 0)) if self.activation == "relu2" else product

    def with_residual(self, strip: Array, token: Array, column: Array) -> Array:
        """Adds the residual straight from global memory, for a kernel that does not stage it."""
        if self.residual is None:
            return strip
        places = token + sm90.column_index(strip), column + sm90.spread(sm90.row_index(), strip)
        return strip + indexed.load_elements(self.residual, places).astype(jnp.float32)


def in_parts(
    multiply: Callable[[Sequence[Any], Fusion], Array], weights: Sequence[Any], fusion: Fusion
) -> Array:
    """Gives each weight a launch of its own, and leaves the gate and the residual to XLA."""
    biases: Any = [[bias] for bias in fusion.biases or ()] or [None] * len(weights)
    fusions = [Fusion(own, to_f32=fusion.to_f32) for own in biases]
    products = [multiply([weight], own) for weight, own in zip(weights, fusions, strict=True)]
    options = products[0].dtype, fusion.activation, fusion.limit
    return finished(products, fusion.gated, fusion.residual, *options)


def store_in_f32(
    y_ref: Ref,
    token: Array,
    tokens: Array,
    column: Array,
    y: Array,
    weight: Format,
    by_token: bool = False,
) -> None:
    """Stores a strip's first `tokens` straight from the registers, from `token` and `column` on."""
    down = plgpu.broadcasted_iota(jnp.int32, y.shape, 0, layout=sm90.MATRIX)
    across = sm90.column_index(y)
    places = (down, across) if by_token else (across, weight.column_of(down))

    @pl.when(column < y_ref.shape[1])
    def _() -> None:
        indexed.store_tile(y_ref.at[:, pl.ds(column, STRIP)], token, tokens, places, y)


class Epilogue(NamedTuple):
    """The shared memory of the dense GEMM's epilogue.

    Attributes:
      y: The result leaves through this buffer, where a residual lands first. It has a
        name for TMA, and last one for tiles. A lone token has none, and goes faster without.
    """

    partials: Partials | None
    y: Any
    has_residual: Barrier | None

    @classmethod
    def scratch(cls, problem: Problem, config: Config, dtype: DTypeLike) -> Self:
        partials = Partials.scratch(config) if config.partials > 1 else None
        if problem.m == 1:
            return cls(partials, None, None)
        buffers = config.parts * (1 if config.shares_buffer else config.strips)
        y = tma.with_tma_view(tma.swizzled_smem((buffers, config.consumer_m, STRIP), dtype))
        residuals = plgpu.Barrier(num_arrivals=config.strips, num_barriers=config.parts)
        return cls(partials, y, residuals if problem.adds_residual else None)

    def load_residual(
        self, tile: DenseTile, consumer: Array, residual_ref: Ref | None, weight: Format
    ) -> list[Array]:
        """Starts loading the residual of this consumer's strips. A lone token's is returned."""
        strips = [strip for _, strip in tile.strips(consumer)[:: tile.config.matrices]]
        if residual_ref is not None and self.y is None:
            last = residual_ref.shape[1] - 1
            columns = (jnp.minimum(_columns(tile, strip, weight), last) for strip in strips)
            return [indexed.load_values(residual_ref.at[0], own) for own in columns]

        @pl.when(self.has_residual is not None and tile.rank(consumer) == 0)
        def _() -> None:
            assert self.has_residual is not None
            self.wait_for_stores()
            for i, strip in enumerate(strips):
                plgpu.copy_gmem_to_smem(
                    _window(tile, residual_ref, strip),
                    self.y[0].at[_buffer(tile, consumer, i), : tile.tokens],
                    self.has_residual.at[consumer],
                )

        return []

    def run(
        self,
        tile: DenseTile,
        consumer: Array,
        accumulators: Sequence[Array],
        terms: Iterable[Terms],
        residuals: Sequence[Array],
        fusion: Fusion,
        weight: Format,
        y_ref: Ref,
    ) -> None:
        """Finishes and stores a consumer's strips, or sends its sums to the one that does.

        The `accumulators` are `[STRIP, tokens]`, or `[tokens, STRIP]` if they go by token.
        """
        config, strips = tile.config, tile.strips(consumer)
        partials, adds = self.partials, self.has_residual is not None

        def total(i: int, value: Array, terms: Terms) -> Array:
            return terms.apply(partials.added_to(value, config, consumer, i) if partials else value)

        def results() -> Iterator[tuple[Array, Array]]:
            totals = map(total, range(len(strips)), accumulators, terms)
            return ((strip, fusion.activate(totals)) for _, strip in strips[:: config.matrices])

        def store_lone_token() -> None:
            for i, (strip, y) in enumerate(results()):
                y = jnp.where(sm90.column_index(y) == 0, y, 0).sum(1)
                y = y + residuals[i].astype(jnp.float32) if residuals else y
                columns = _columns(tile, strip, weight)
                columns = jnp.where(columns < y_ref.shape[1], columns, -1)
                indexed.store_rows(y_ref.at[tile.first_token], columns, y)

        def store_by_tma() -> None:
            if self.has_residual is None:
                self.wait_for_stores()
            else:
                plgpu.barrier_wait(self.has_residual.at[consumer])
            for i, (strip, y) in enumerate(results()):
                buffer = _buffer(tile, consumer, i)
                if config.shares_buffer and i > 0:
                    self.wait_for_stores()
                if config.by_token:
                    self._put(buffer, y)
                else:
                    registers.store_transposed(self.y[0].at[buffer], y, weight.column_of, adds)
                plgpu.commit_smem()
                self._store(tile, consumer, buffer, strip, y_ref)

        def store_unrounded() -> None:
            tokens = y_ref.shape[0] - tile.first_token
            for strip, y in results():
                column = (tile.first_strip + strip) * STRIP
                store_in_f32(y_ref, tile.first_token, tokens, column, y, weight, config.by_token)

        store_tile = store_unrounded if fusion.to_f32 else store_by_tma
        store = store_lone_token if self.y is None else store_tile
        if partials is None:
            return store()

        def add_up() -> None:
            partials.wait(config, consumer)
            store()

        send = partial(partials.send, tile, consumer, accumulators)
        lax.cond(tile.rank(consumer) == 0, add_up, send)

    def wait_for_stores(self) -> None:
        """Frees `y`. The last tile's stores run during the next one's mainloop."""
        if self.y is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=not gpu.is_simulated.value)

    def _put(self, buffer: Array, y: Array) -> None:
        tiles = self.y[-1].at[buffer]
        if self.has_residual is not None:
            y += plgpu.load(tiles, layout=sm90.MATRIX).astype(jnp.float32)
        tiles[...] = y.astype(tiles.dtype)

    def _store(
        self, tile: DenseTile, consumer: Array, buffer: Array, strip: Array, y_ref: Ref
    ) -> None:
        """A copy as wide as its target is not cut at the last column, but runs on to later rows."""
        column = (tile.first_strip + strip) * STRIP

        @pl.when(column < y_ref.shape[1])
        def _() -> None:
            if gpu.is_simulated.value:  # A later consumer's tokens may all lie past the last row.
                require_inside(y_ref, [tile.first_token - tile.token_offset(consumer), column])
            plgpu.copy_smem_to_gmem(
                self.y[0].at[buffer, : tile.tokens], _window(tile, y_ref, strip)
            )


def _buffer(tile: DenseTile, consumer: Array, strip: int) -> Array:
    """Returns the place in `Epilogue.y` of one of a consumer's own strips."""
    config = tile.config
    return consumer if config.shares_buffer else tile.part(consumer) * config.strips + strip


def _columns(tile: DenseTile, strip: Array, weight: Format) -> Array:
    """Returns the result's column for each row of a strip's sums."""
    return (tile.first_strip + strip) * STRIP + weight.column_of(sm90.row_index())


def _window(tile: DenseTile, ref: Ref, strip: Array | int) -> Ref:
    columns = pl.ds((tile.first_strip + strip) * STRIP, STRIP)
    return ref.at[pl.ds(tile.first_token, tile.tokens), columns]
