"""The forward kernel for packed sequences on Hopper. It is persistent and warp-specialised.

Two or three consumer warpgroups run the `wgmma` mainloop, each on 64 queries of a tile. A producer
warpgroup fills the pipelines of Q, K and V by TMA, and one more applies the loader's fix-ups.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention.config import Config
from pallas_ops.attention.epilogue import TmaEpilogue
from pallas_ops.attention.kv import fixups
from pallas_ops.attention.kv.contiguous import ContiguousLoader
from pallas_ops.attention.mainloop_sm90 import Step, mainloop
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.query_tiles import longest_first, query_tiles
from pallas_ops.attention.scheduler import TileScheduler, WorkTile
from pallas_ops.attention.softmax import WarpgroupSoftmax
from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic import sm90
from pallas_ops.mosaic.launch import ceil_div, launch, persistent_blocks, warpgroup_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import MMA_M, Accumulator
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.attention import Window


def refuses(q: Array, k: Array, v: Array, cu_seqlens: Array, table: Any, **_: Any) -> str | None:
    if any(x.shape[-1] % 8 or x.shape[-1] > 256 for x in (q, v)):
        return "the Pallas kernel takes head sizes that are multiples of 8, up to 256"
    if table is not None and table.shape[1] % fixups.ROTARY_MULTIPLE:
        return f"the Pallas kernel takes a multiple of {fixups.ROTARY_MULTIPLE} rotary channels"
    return sm90.refuses_f32(q)


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens: Array,
    rope_cache: Array | None,
    *,
    window: Window,
    out_dtype: DTypeLike,
    return_lse: bool,
    **options: Any,
) -> list[Array]:
    *batch, tokens, heads, dim = q.shape
    config, rotates = Config.for_heads(dim, v.shape[-1]), rope_cache is not None
    mask, variant = Mask(*window), Variant(**options)
    tiles = query_tiles(cu_seqlens.reshape(math.prod(batch), -1), tokens, config.tile_m)
    blocks = persistent_blocks(len(tiles) * heads)
    if mask.left is None and cu_seqlens.size > 2 and len(tiles) * heads > blocks:
        tiles = longest_first(tiles, causal=mask.right is not None)
    table = fixups.padded_table(rope_cache, tokens) if rope_cache is not None else None

    def kernel(
        block: Array, inputs: Any, results: Any, loader: ContiguousLoader, epilogue: TmaEpilogue
    ) -> None:
        (tiles, sources, table), role = inputs, warpgroup_index()
        scheduler = TileScheduler(config, mask, tiles, heads, block, blocks)
        consumer_registers, producer_registers, fixup_registers = config.registers(rotates)

        @pl.when(role < config.consumers)
        def _() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            _Consumer(role, scheduler, variant, loader, epilogue, results).run()

        @pl.when(role == config.consumers)
        def _() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            plgpu.warp_map(partial(loader.produce, scheduler, sources))

        @pl.when(role == config.consumers + 1)
        def _() -> None:
            plgpu.set_max_registers(fixup_registers, action="decrease")
            loader.fix_up(scheduler, table)

    rows = math.prod(q.shape[:-1])
    types = [jax.ShapeDtypeStruct((rows // heads, heads, v.shape[-1]), out_dtype)]
    types += [jax.ShapeDtypeStruct((rows,), jnp.float32)] * return_lse
    results = launch(
        "varlen_attention",
        kernel,
        blocks=blocks,
        inputs=(tiles, [x.reshape(-1, *x.shape[-2:]) for x in (q, k, v)], table),
        result_types=types,
        shared=[
            ContiguousLoader.scratch(config, q.dtype, rotates),
            TmaEpilogue.scratch(config.consumers, config.v_chunks, out_dtype),
        ],
        gives_layouts=True,
        warpgroups=config.consumers + 2,
    )
    return [x.reshape(*q.shape[:-1], *x.shape[2:]) for x in results]


@dataclass(frozen=True)
class _Consumer:
    """Consumer warpgroup `index`, which takes its own 64 queries of each of the block's tiles."""

    index: Array
    scheduler: TileScheduler
    variant: Variant
    loader: ContiguousLoader
    epilogue: TmaEpilogue
    results: Sequence[Ref]

    def run(self) -> None:
        self.scheduler.each_tile(self._attend, self._store_zeros)
        plgpu.wait_smem_to_gmem(0)

    @property
    def width(self) -> int:
        return self.scheduler.config.v_chunks * ATOM

    def first_row(self, work: WorkTile) -> Array:
        return work.row + self.index * MMA_M

    def _attend(self, work: WorkTile) -> None:
        """Runs the mainloop over only those of the tile's steps that its own queries see."""
        row, tile_n = self.first_row(work), self.scheduler.config.tile_n
        seen = self.scheduler.mask.key_range(work.keys, row, MMA_M)
        stop = lax.select(row < work.keys.stop, ceil_div(seen.stop - work.first_key, tile_n), 0)
        start = jnp.minimum(lax.div(seen.start - work.first_key, tile_n), stop)
        own = work._replace(first_key=work.first_key + start * tile_n, kv_step=work.kv_step + start)

        def attend() -> None:
            operands, steps = _Operands(self, own), stop - start
            results = mainloop(operands, self.variant, steps, tile_n=tile_n, width=self.width)
            self._store(own, *results)

        self._skip(work, 0, start)
        self.loader.q.wait(work.q_step)
        lax.cond(stop > 0, attend, lambda: self.loader.q.release(work.q_step))
        self._skip(work, stop, work.steps)

    def _skip(self, work: WorkTile, start: Array | int, stop: Array) -> None:
        @pl.loop(work.kv_step + start, work.kv_step + stop)
        def _(step: Array) -> None:
            for stream in self.loader.k, self.loader.v:
                stream.wait(step)
                stream.release(step)

    def _store_zeros(self, work: WorkTile) -> None:
        @pl.when(work.row < work.keys.stop)
        def _() -> None:
            self._store(work, WarpgroupSoftmax.empty(), sm90.filled((MMA_M, self.width), 0))

    def _store(self, work: WorkTile, softmax: WarpgroupSoftmax, acc: Array) -> None:
        place = self.first_row(work), work.keys.stop, work.head
        self.epilogue.store(self.results, self.index, place, softmax, acc)


@dataclass(frozen=True)
class _Operands:
    """The Q, K and V tiles that one consumer warpgroup reads for a work tile."""

    consumer: _Consumer
    work: WorkTile

    @property
    def loader(self) -> ContiguousLoader:
        return self.consumer.loader

    def wait_for_k(self, step: Step) -> None:
        self.loader.k.wait(self.work.kv_step + step)

    def start_qk(self, step: Step, scores: Accumulator) -> None:
        q, k = self.loader.q.tile(self.work.q_step), self.loader.k.tile(self.work.kv_step + step)
        for i in range(k.shape[0]):
            scores.mma(
                q.at[i, pl.ds(self.consumer.index * MMA_M, MMA_M)], k.at[i].transpose((1, 0))
            )

    def finish_qk(self, step: Step, scores: Accumulator, pending: int) -> Array:
        products = scores.read(pending)
        self.loader.k.release(self.work.kv_step + step)
        return products

    def mask(self, step: Step, scores: Array) -> Array:
        scheduler, work = self.consumer.scheduler, self.work
        key = work.first_key + step * scheduler.config.tile_n
        first = self.consumer.first_row(work) - key
        return scheduler.mask.apply_to_tile(
            scores, lambda row: first + row, stop=work.keys.stop - key
        )

    def as_operand(self, probs: Array) -> Array:
        return probs.astype(self.loader.v.pipeline.smem[0].dtype)

    def start_pv(self, step: Step, probs: Array, acc: Accumulator) -> int:
        # One instruction may name no more registers than a thread starts with.
        step, width = self.work.kv_step + step, self.consumer.width
        parts = [slice(i, min(i + 128, width)) for i in range(0, width, 128)]
        self.loader.v.wait(step)
        for columns in parts:
            acc.mma(probs, self.loader.v.tile(step).at[:, columns], columns)
        return len(parts)

    def release_v(self, step: Step) -> None:
        self.loader.v.release(self.work.kv_step + step)

    def release_q(self) -> None:
        self.loader.q.release(self.work.q_step)
