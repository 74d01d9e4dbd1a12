"""The `mma.sync` kernel for ternary keys, for up to 8 packed rows, as in a decoding step.

A block is one warpgroup, which is its own producer. In the mainloop each warp takes 16 of a step's
keys, unpacks them straight into its operand, and keeps a softmax of its own. The epilogue merges
the four.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_ops.attention.epilogue import WarpEpilogue
from pallas_ops.attention.kv.ternary import TILE_N, TernaryLoader, unpack_word
from pallas_ops.attention.softmax import WarpSoftmax
from pallas_ops.attention.variant import IN_BASE_2
from pallas_ops.mosaic import registers, sm80, threads
from pallas_ops.mosaic.launch import launch
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, Register
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.ternary import BITS
from pallas_ops.ternary import attention, split_kv
from pallas_ops.ternary.attention import Problem, as_trits
from pallas_ops.ternary.scheduler import Scheduler, WorkTile

_STAGES = 2  # With more in flight, memory gets slower.

type _Acc = list[Sequence[Register]]
"""The lane's two columns of each 8 channels of its row."""


def refuses(
    q: Array, plus: Array, minus: Array, scales: Array, v: Array, *_: Any, **__: Any
) -> str | None:
    if jnp.float32 in (q.dtype, v.dtype):
        return "the decoding kernel takes bf16 or f16, not f32"
    if q.shape[-3] * q.shape[-2] // v.shape[-2] > sm80.MMA_ROWS:
        return f"the decoding kernel takes up to {sm80.MMA_ROWS} query rows for a key head"
    # Each of four lanes has a word of a key, and each thread a column of the result.
    if max(q.shape[-1], v.shape[-1]) > THREADS:
        return f"the decoding kernel takes head sizes up to {THREADS}"
    return None


def _schedule(problem: Problem) -> Scheduler:
    whole = Scheduler(problem.gqa, problem.keys, sm80.MMA_ROWS)
    return replace(whole, splits=split_kv.num_splits(whole.work_tiles, problem.keys))


def _run(problem: Problem, scheduler: Scheduler, inputs: Any, result_types: Any) -> list[Array]:
    def kernel(
        block: Array, inputs: Any, results: Any, pipeline: Pipeline, epilogue: WarpEpilogue
    ) -> None:
        q, packed, v, limits = inputs
        work = scheduler.work_tile(block, *limits)
        warp = _Warp(problem, scheduler, work, problem.loader(packed, v, work), pipeline)
        softmax, acc = warp.mainloop(q, epilogue.width)
        row, quarter = sm80.lane_coordinates()
        for eight, pair in enumerate(acc):
            for i, value in enumerate(pair):
                epilogue.put(0, row, 8 * eight + 2 * quarter + i, value)
        epilogue.put_softmax(0, softmax)
        threads.synchronize()

        @pl.loop(0, problem.gqa.rows)
        def _(row: Array) -> None:
            epilogue.store(results, scheduler.result_index(work, row), *epilogue.merged(row))

    v, chunks = inputs[2], pl.cdiv(inputs[2].shape[-1], ATOM)
    smem = TernaryLoader.k_scratch(problem.words, _STAGES), TernaryLoader.v_scratch(v, 1, _STAGES)
    return launch(
        "ternary_decoding",
        kernel,
        blocks=scheduler.work_tiles,
        inputs=inputs,
        result_types=result_types,
        shared=[
            Pipeline.scratch(smem, _STAGES, arrivals=TernaryLoader.K_COPIES + chunks),
            WarpEpilogue.scratch(1, sm80.MMA_ROWS, chunks * ATOM),
        ],
        by_thread=True,
    )


@dataclass(frozen=True)
class _Warp:
    """Lane `4g + w` holds word `w` of packed row `g`, and that word of key `g` in every 8."""

    problem: Problem
    scheduler: Scheduler
    work: WorkTile
    loader: TernaryLoader
    pipeline: Pipeline

    def mainloop(self, q: Ref, width: int) -> tuple[WarpSoftmax, _Acc]:
        steps = self.work.steps
        pl.loop(0, jnp.minimum(steps, _STAGES))(self._load)
        attend = partial(self._attend, self._queries(q), q.dtype)
        acc = [[threads.each(0.0)] * 2] * (width // 8)
        return lax.fori_loop(0, steps, attend, (WarpSoftmax.empty(), acc))

    def _load(self, step: Array) -> None:
        (k_smem, v_smem), (stage, full) = self.pipeline.smem, self.pipeline.producer_acquire(step)
        self.loader.load_k(step, k_smem, stage, full)
        self.loader.load_v(step, v_smem, stage, full)

    def _queries(self, q: Ref) -> list[Register]:
        """The channels of the lane's word, in pairs. Any order will do if the keys' is the same."""
        (row, word), problem = sm80.lane_coordinates(), self.problem
        index = self.scheduler.q_index(self.work, jnp.minimum(row, problem.gqa.rows - 1))
        values = threads.read_run(q, [index, jnp.minimum(word * BITS, q.shape[1] - BITS)], BITS)
        values = values if problem.float_queries else list(map(as_trits, values))
        pairs = (registers.pair_of(*pair, dtype=q.dtype) for pair in itertools.batched(values, 2))
        return [jnp.where(word < problem.words, pair, 0) for pair in pairs]

    def _attend(
        self, queries: Sequence[Register], dtype: DTypeLike, step: Array, carry: Any
    ) -> tuple[WarpSoftmax, _Acc]:
        (softmax, acc), stage = carry, self.pipeline.consumer_wait(step)
        tops = [16 * threads.warp_index() + eight for eight in (0, 8)]
        logits = [x for top in tops for x in self._qk(queries, dtype, stage, top)]
        mask = partial(self._mask, step, [key for top in tops for key in _own_keys(top)])
        softmax, probs, rescale = softmax.update(logits, IN_BASE_2, mask)

        v = self.pipeline.smem[1][-1].at[stage, 0]
        left = [registers.pair_of(*pair, dtype=v.dtype) for pair in itertools.batched(probs, 2)]
        rights = [x for chunk in range(v.shape[0]) for x in sm80.right_operands(v.at[chunk])]
        acc = [
            sm80.mma(left, right, [x * rescale for x in old], v.dtype)
            for right, old in zip(rights, acc, strict=True)
        ]
        plgpu.commit_smem()  # Every warp is done with the stage.
        pl.when(step + _STAGES < self.work.steps)(lambda: self._load(step + _STAGES))
        return softmax, acc

    def _qk(
        self, queries: Sequence[Register], dtype: DTypeLike, stage: Array, top: Register
    ) -> list[Register]:
        """The lane's two base-2 logits among the 8 keys of the tile from `top` on."""
        (row, word), (*planes, scales) = sm80.lane_coordinates(), self.pipeline.smem[0]
        [plus], [minus] = (
            self.loader.read_words(plane.at[stage], top + row, word, 4, 1) for plane in planes
        )
        pairs, products = unpack_word(plus, minus), [threads.each(0.0)] * 2
        for i in range(0, len(pairs), 2):
            products = sm80.mma(queries[i : i + 2], pairs[i : i + 2], products, dtype)
        scale = partial(self.loader.logit_scale, scales.at[stage], variant=self.problem.variant)
        return [x * scale(key) for x, key in zip(products, _own_keys(top), strict=True)]

    def _mask(
        self, step: Array, keys: Sequence[Register], logits: Sequence[Register]
    ) -> list[Register]:
        work, query = self.work, self.problem.gqa.query(sm80.lane_coordinates()[0])
        mask = partial(work.mask.apply_to_key, position=work.position(query), start=0)
        return list(map(mask, logits, [work.first + step * TILE_N + key for key in keys]))


def _own_keys(top: Register) -> list[Register]:
    return [top + 2 * sm80.lane_coordinates()[1] + i for i in (0, 1)]


ternary_attention = partial(attention.ternary_attention, _schedule, _run)
