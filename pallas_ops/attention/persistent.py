"""The persistent kernel, for every way of storing keys and either kind of tensor core.

One to three consumer warpgroups run the mainloop, each on 64 queries of a tile. The loader brings
one or two more warpgroups: a producer, which fills the pipelines of Q, K and V, and one that
applies its fix-ups.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention import epilogue, packed, paged
from pallas_ops.attention.config import Config
from pallas_ops.attention.consumer import Consumer
from pallas_ops.attention.epilogue import TmaEpilogue
from pallas_ops.attention.kv import fixups
from pallas_ops.attention.kv.contiguous import ContiguousLoader
from pallas_ops.attention.kv.latent import LatentLoader
from pallas_ops.attention.kv.paged import PagedLoader
from pallas_ops.attention.kv.stream import Helper
from pallas_ops.attention.mainloop import Handover
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.scheduler import TileScheduler, WorkTile, heads_in_l2, long_enough
from pallas_ops.attention.softmax import WarpgroupSoftmax
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic import sm90
from pallas_ops.mosaic.launch import launch, persistent_blocks, warpgroup_index
from pallas_ops.runtime import gpu

_WAVES = 2  # With one, a block's second tile could double the time.
_FEWEST_PAGED_HEADS = 8  # In a section, since a cache is read fastest in whole tokens.
_MOST_LATENT, _MOST_RANK = 576, 512


def refuses_paged(q: Array, k: Array, v: Array, table: Array, *rest: Any, **_: Any) -> str | None:
    return packed.refuses_shapes(q, k, v) or paged.refuses_arrays(q, [k, v], table, rest[-1])


def refuses_latent(q: Array, cache: Array, table: Array, *_: Any, rank: int, **__: Any) -> Any:
    if q.shape[-1] > _MOST_LATENT or rank > _MOST_RANK:
        return f"the kernel takes rows of up to {_MOST_LATENT}, and a rank of up to {_MOST_RANK}"
    return paged.refuses_arrays(q, [cache], table)


def attend_contiguous(problem: packed.Problem, config: Config) -> list[Array]:
    """A work tile is one query head. TMA needs heads of whole 16 bytes, so others are padded."""
    value_dim, rotates = problem.v.shape[-1], problem.rope_cache is not None
    q, k, v = (
        jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 8)])
        for x in (problem.q, problem.k, problem.v)
    )
    tiles, heads, kv_heads = problem.balanced_tiles(config.tile_m), q.shape[1], k.shape[1]
    live_keys = (
        problem.most_keys if problem.mask.left is None else problem.mask.left + config.tile_m
    )
    section = heads_in_l2(kv_heads, live_keys * (q.shape[2] + v.shape[2]) * q.dtype.itemsize)

    def store(results: Any, through: TmaEpilogue, consumer: Array, work: WorkTile, *x: Any) -> None:
        through.store(results, consumer, (work.tile.row, work.tile.row_stop, work.head), *x)

    table, staged = problem.rope_cache, min(config.v_chunks, config.staged_chunks)
    table = None if table is None else fixups.padded_table(table, problem.most_keys)
    out, *lse = PersistentKernel(config, heads, 1, section * heads // kv_heads).launch(
        "varlen_attention",
        (tiles, problem.mask, problem.variant, [q, k, v, table]),
        replace(problem, v=v).result_types()[: 1 + problem.return_lse],
        ContiguousLoader.scratch(config, q.dtype, rotates),
        ContiguousLoader.helpers(rotates),
        forward(store),
        (TmaEpilogue.scratch(config.consumers, staged, problem.out_dtype), None),
    )
    return [out[..., :value_dim], *lse]


def attend_paged(name: str, problem: paged.Problem, config: Config) -> list[Array]:
    """A work tile is one KV head, with its query heads packed."""
    gqa, sources = problem.gqa, problem.sources
    loader = LatentLoader if problem.is_latent else PagedLoader
    split = problem.split(config.tile_m, config.tile_n, _WAVES * gpu.sm_count(), _WAVES)
    (tiles, slots), parts = problem.schedule(split), config.column_parts
    width = parts * config.width if parts > 1 else problem.value_dim + -problem.value_dim % 8
    types = problem.result_types(width), split.partial_types(slots, width)

    def store(
        results: Any, _: Any, consumer: Array, work: WorkTile, softmax: Any, acc: Array
    ) -> None:
        tile, row = work.tile, work.tile.row + sm90.row_index()

        def to(results: Any, index: Array) -> None:
            rows = jnp.where(row < tile.row_stop, index, -1)
            epilogue.store_rows(results, rows, softmax, acc, part=(consumer, parts))

        def whole() -> None:
            to(results[0], gqa.flat_index(0, work.head, row))

        def partly() -> None:
            top = 0 if config.tile_m == sm90.MMA_M else consumer * sm90.MMA_M
            to(results[1], split.partial_index(work.number, work.head, top + sm90.row_index()))

        lax.cond(tile.splits > 1, partly, whole) if slots else whole()

    def in_parts(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(shape=(len(x) * parts, width // parts)) if x.ndim == 2 else x

    bytes_each = problem.most_keys * problem.layout.token_bytes
    section = heads_in_l2(gqa.kv_heads, bytes_each, _FEWEST_PAGED_HEADS)
    written = PersistentKernel(config, gqa.kv_heads, gqa.group, section).launch(
        name,
        (tiles, problem.mask, problem.variant, sources),
        jax.tree.map(in_parts, types),
        loader.scratch(config, sources),
        loader.helpers(gqa, problem.layout, sources),
        forward(store),
        (None, Handover.scratch(config.tile_n, sources.q.dtype) if config.hands_over else None),
    )
    results, partials = jax.tree.map(lambda x, like: x.reshape(like.shape), written, types)
    return split.combine(tiles, partials, results)


type Consume = Callable[[Array, TileScheduler, Variant, Any, Any, Any, Any], None]
"""A consumer: `consume(index, scheduler, variant, loader, sources, results, scratch)`."""


def forward(store: Callable[[Any, Any, Array, WorkTile, WarpgroupSoftmax, Array], None]) -> Consume:
    """The forward pass's consumer, whose scratch is its epilogue's and that of a `Handover`.

    The epilogue, `store`, first takes the results and its scratch.
    """

    def consume(index: Array, scheduler: TileScheduler, variant: Variant, *rest: Any) -> None:
        loader, _, results, (staging, handover) = rest
        Consumer(
            index, scheduler, variant, loader, partial(store, results, staging), handover
        ).run()

    return consume


@dataclass(frozen=True)
class PersistentKernel:
    """The static half of a `TileScheduler`."""

    config: Config
    heads: int
    group: int
    section: int

    def launch(
        self,
        name: str,
        inputs: tuple[Array, Mask, Variant, Any],
        result_types: Any,
        loader: Any,
        helpers: Sequence[Helper],
        consume: Consume,
        consumer_scratch: Any = None,
    ) -> Any:
        """Runs the kernel on the tiles, the mask, the variant and the loader's sources."""
        config, blocks = self.config, persistent_blocks(len(inputs[0]) * self.heads)
        section = long_enough(self.section, self.heads, len(inputs[0]), blocks)
        registers = config.consumer_registers([helper.registers for helper in helpers])

        def kernel(block: Array, inputs: Any, results: Any, shared: Any) -> None:
            (tiles, mask, variant, sources), (loader, scratch) = inputs, shared
            role, shape = warpgroup_index(), (self.heads, self.group, section)
            scheduler = TileScheduler(config, mask, tiles, *shape, block, blocks)

            @pl.when(role < config.consumers)
            def _() -> None:
                if registers:
                    plgpu.set_max_registers(registers, action="increase")
                consume(role, scheduler, variant.loaded(), loader, sources, results, scratch)

            for index, helper in enumerate(helpers, config.consumers):

                @pl.when(role == index)
                def _(helper: Helper = helper) -> None:
                    if registers:
                        plgpu.set_max_registers(helper.registers, action="decrease")
                    helper.run(loader, scheduler, sources)

        return launch(
            name,
            kernel,
            blocks=blocks,
            inputs=inputs,
            result_types=result_types,
            shared=[(loader, consumer_scratch)],
            gives_layouts=True,
            warpgroups=config.consumers + len(helpers),
        )
