"""The `wgmma` kernel for ternary keys, for any number of packed rows.

A block has one or two teams, each with a work tile of its own. A team's producer warpgroup loads
bit planes and values by TMA, and unpacks the keys into a pipeline. Its consumers each run the
shared `wgmma` mainloop on 64 rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention import epilogue
from pallas_ops.attention.kv.ternary import (
    TILE_N,
    TernaryLoader,
    unpack_tile,
    unpacking_coordinates,
)
from pallas_ops.attention.mainloop import Step, mainloop
from pallas_ops.attention.variant import IN_BASE_2, Variant
from pallas_ops.mosaic import indexed, sm90, threads, tma
from pallas_ops.mosaic.launch import (
    MOST_REGISTERS,
    launch,
    share_registers,
    split_index,
    warpgroup_index,
)
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import MMA_M, Accumulator
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.ternary import attention, split_kv
from pallas_ops.ternary.attention import TERMS, Problem, as_terms, as_trits
from pallas_ops.ternary.scheduler import Scheduler, WorkTile

_PLANE_STAGES = 2  # With more in flight, memory gets slower.
_MOST_PENDING = 7  # The `wgmma` that a wait can leave running.
_MOST_ROWS_TO_SPLIT = 512  # With more, the results of several KV splits would take much memory.


def refuses(
    q: Array, plus: Array, minus: Array, scales: Array, v: Array, *_: Any, **__: Any
) -> str | None:
    widest = 128 if jnp.float32 in (q.dtype, v.dtype) else 256
    if max(q.shape[-1], v.shape[-1]) > widest:
        return "the sm90 kernel takes head sizes up to 256, or 128 in f32"
    return None


class Config(NamedTuple):
    teams: int
    consumers: int
    k_stages: int
    v_stages: int

    @classmethod
    def fit(cls, problem: Problem) -> Self:
        """Takes as many consumers as registers and shared memory allow. One alone leaves gaps."""
        consumers = pl.cdiv(problem.gqa.rows, MMA_M)
        if problem.has_f32 or problem.head_size > 128:
            return cls(1, 1 if problem.has_f32 else min(consumers, 2), k_stages=2, v_stages=2)
        if consumers == 1:
            return cls(2, 1, k_stages=2, v_stages=3)
        return cls(1, min(consumers, 3), k_stages=3, v_stages=4)

    def share_registers(self, *, is_consumer: bool) -> None:
        counts = MOST_REGISTERS.get(self.consumers) if self.teams == 1 else (192, 64)
        if counts:
            share_registers(*counts, is_consumer=is_consumer)


class _Shared(NamedTuple):
    """A team's shared memory.

    Attributes:
      q: `[consumers, terms, MMA_M, D]`.
      planes: The packed keys, which the producer alone uses.
      k: The unpacked keys, and the factor from each one's product to its base-2 logit.
    """

    q: Ref
    planes: Pipeline
    k: Pipeline
    v: Pipeline

    @classmethod
    def scratch(cls, problem: Problem, config: Config, q: Array, v: Array) -> Self:
        (_, consumers, k_stages, v_stages), dim = config, q.shape[1]
        dtype, q_terms = (jnp.bfloat16, TERMS) if q.dtype == jnp.float32 else (q.dtype, 1)
        q_shape = consumers, q_terms if problem.float_queries else 1, MMA_M, dim
        planes = TernaryLoader.k_scratch(problem.words, _PLANE_STAGES)
        k = tma.swizzled_smem((k_stages, TILE_N, dim), dtype)
        factors = plgpu.SMEM((k_stages, TILE_N), jnp.float32)
        v_terms = len(v) // problem.gqa.sequences
        v_smem = TernaryLoader.v_scratch(v, v_terms, v_stages)
        v_copies = v_terms * pl.cdiv(v.shape[-1], ATOM)
        return cls(
            tma.swizzled_smem(q_shape, dtype),
            Pipeline.scratch(planes, _PLANE_STAGES, arrivals=TernaryLoader.K_COPIES),
            Pipeline.scratch((k, factors), k_stages, arrivals=1, consumers=consumers),
            Pipeline.scratch(v_smem, v_stages, arrivals=v_copies, consumers=consumers),
        )


def _schedule(problem: Problem) -> Scheduler:
    config = Config.fit(problem)
    whole = Scheduler(problem.gqa, problem.keys, config.consumers * MMA_M)
    if problem.gqa.rows > _MOST_ROWS_TO_SPLIT:
        return whole
    splits = split_kv.num_splits(whole.work_tiles * 2 // config.teams, problem.keys)
    return replace(whole, splits=splits)


def _run(problem: Problem, scheduler: Scheduler, inputs: Any, result_types: Any) -> list[Array]:
    config = Config.fit(problem)

    def kernel(block: Array, inputs: Any, results: Any, *shared: _Shared) -> None:
        q, packed, v, limits = inputs
        own_team, role = split_index(warpgroup_index(), config.consumers + 1)

        def run(team: int) -> None:
            work = scheduler.work_tile(block * config.teams + team, *limits)

            @pl.when(role < config.consumers)
            def _() -> None:
                config.share_registers(is_consumer=True)
                consumer = _Consumer(scheduler, work, shared[team], role)
                consumer.run(q, results, problem.float_queries)

            @pl.when(role == config.consumers)
            def _() -> None:
                config.share_registers(is_consumer=False)
                _produce(problem.loader(packed, v, work), shared[team], problem.variant, work.steps)

        for team in range(config.teams):
            pl.when(own_team == team)(partial(run, team))

    return launch(
        "ternary_attention",
        kernel,
        blocks=pl.cdiv(scheduler.work_tiles, config.teams),
        inputs=inputs,
        result_types=result_types,
        shared=[_Shared.scratch(problem, config, inputs[0], inputs[2])] * config.teams,
        gives_layouts=True,
        warpgroups=config.teams * (config.consumers + 1),
    )


def _produce(loader: TernaryLoader, shared: _Shared, variant: Variant, steps: Array) -> None:
    def load_planes(step: Array) -> None:
        loader.load_k(step, shared.planes.smem, *shared.planes.producer_acquire(step))

    def load_v(step: Array) -> None:
        loader.load_v(step, shared.v.smem, *shared.v.producer_acquire(step))

    def unpack_k(step: Array) -> None:
        (k, factors), (*planes, scales) = shared.k.smem, shared.planes.smem
        (key, half), loaded = unpacking_coordinates(), shared.planes.consumer_wait(step)
        count = k.shape[-1] // ATOM
        plus, minus = (loader.read_words(x.at[loaded], key, half, 2, count) for x in planes)
        factor = loader.logit_scale(scales.at[loaded], key, variant)
        stage, _ = shared.k.producer_acquire(step)
        unpack_tile(plus, minus, k.at[stage])
        threads.write(factors.at[stage], [key], factor, where=half == 0)
        plgpu.commit_smem()
        shared.k.producer_commit(step)

    pl.loop(0, jnp.minimum(steps, _PLANE_STAGES))(load_planes)

    @pl.loop(0, steps)
    def _(step: Array) -> None:
        pl.when(step < shared.v.stages)(lambda: load_v(step))
        unpack_k(step)
        pl.when(step + _PLANE_STAGES < steps)(lambda: load_planes(step + _PLANE_STAGES))
        # Waiting for a free stage of V must not hold up the keys.
        pl.when(step >= shared.v.stages)(lambda: load_v(step))

    shared.k.producer_tail(steps)
    shared.v.producer_tail(steps)


@dataclass(frozen=True)
class _Consumer:
    """One consumer warpgroup, and the `Operands` of its mainloop."""

    scheduler: Scheduler
    work: WorkTile
    shared: _Shared
    index: Array

    def run(self, q: Ref, results: Sequence[Ref], float_queries: bool) -> None:
        terms, chunks = self._v.shape[1:3]
        self._load_q(indexed.load_rows(q, self._rows(self.scheduler.q_index)), float_queries)
        softmax, acc = mainloop(
            self, IN_BASE_2, self.work.steps, tile_n=TILE_N, width=chunks * ATOM, promotes=terms > 1
        )
        epilogue.store_rows(results, self._rows(self.scheduler.result_index), softmax, acc)

    def wait_for_k(self, step: Step) -> None:
        self.shared.k.consumer_wait(jnp.int32(step))

    def start_qk(self, step: Step, scores: Accumulator) -> None:
        k = self.shared.k.smem[0].at[self.shared.k.stage(jnp.int32(step))].transpose((1, 0))
        for term in reversed(range(self.shared.q.shape[1])):
            scores.mma(self.shared.q.at[self.index, term], k)

    def finish_qk(self, step: Step, scores: Accumulator, pending: int) -> Array:
        pipeline, step = self.shared.k, jnp.int32(step)
        factors = sm90.load_per_column(pipeline.smem[1].at[pipeline.stage(step)])
        logits = scores.read(min(pending, _MOST_PENDING)) * factors
        pipeline.consumer_release(step)
        return logits

    def mask(self, step: Step, scores: Array) -> Array:
        work, key = self.work, self.work.first + step * TILE_N

        def position(row: Array) -> Array:
            return work.position(self.scheduler.gqa.query(self._top + row)) - key

        is_first = isinstance(step, int)  # No later step starts before key 0.
        return work.mask.apply_to_tile(scores, position, start=-key if is_first else None)

    def as_operand(self, probs: Array) -> list[Array]:
        is_f32 = self._v.shape[1] > 1
        return as_terms(probs if is_f32 else probs.astype(self._v.dtype))

    def start_pv(self, step: Step, probs: Sequence[Array], acc: Accumulator) -> int:
        """Leaves out the products of terms that are too small for f32."""
        v = self._v.at[self.shared.v.consumer_wait(jnp.int32(step))]
        products = [p for p in np.ndindex(len(probs), *v.shape[:2]) if p[0] + p[1] < TERMS]
        for i, j, chunk in reversed(products):
            acc.mma(probs[i], v.at[j, chunk], slice(chunk * ATOM, (chunk + 1) * ATOM))
        return len(products)

    def release_v(self, step: Step) -> None:
        self.shared.v.consumer_release(jnp.int32(step))

    def release_q(self) -> None:
        """Does nothing, since no other tile of queries follows."""

    @property
    def _v(self) -> Ref:
        return self.shared.v.smem[-1]

    @property
    def _top(self) -> Array:
        return self.work.top + self.index * MMA_M

    def _rows(self, index_of: Any) -> Array:
        """Each row's index in q or in the results, or -1 for a row that does not exist."""
        row = self._top + sm90.row_index()
        exists = row < jnp.where(self.work.is_spare, 0, self.scheduler.gqa.rows)
        return jnp.where(exists, index_of(self.work, row), -1)

    def _load_q(self, q: Array, float_queries: bool) -> None:
        if not float_queries:
            q = as_trits(q.astype(jnp.float32)).astype(self.shared.q.dtype)
        for i, term in enumerate(as_terms(q)):
            self.shared.q[self.index, i] = term
        plgpu.commit_smem()


ternary_attention = partial(attention.ternary_attention, _schedule, _run)
