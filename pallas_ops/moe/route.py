"""A norm, the router's logits and the choice of experts, in one launch for a few tokens.

A cluster takes a token. Each of its blocks norms the token, and multiplies it by a share of the
experts. The first is sent every warp's sums, and chooses.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.moe import router_gemm, topk
from pallas_ops.mosaic import cluster, threads
from pallas_ops.mosaic.launch import launch
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import THREADS, Register, thread_index
from pallas_ops.mosaic.threads import LANES, WARPS
from pallas_ops.norm.kernels import fastest_rms_norm
from pallas_ops.references import moe as references
from pallas_ops.runtime import gpu

_CLUSTER = 8
_RUN = 8  # A thread loads this many columns at a time.
_EARLY = 24  # So many of its loads of the weight are under way during the norm.
_MOST_TOKENS, _WIDEST = 64, 4096
_LARGEST, _MOST_READ = 2**20, 2**24  # Bytes of the weight, which each token reads anew from L2.


def refuses(x: Array, norm: Array, weight: Array, *_: Any, **options: Any) -> str | None:
    return topk.too_many(weight.shape[0])


def norm_and_route(
    x: Array,
    norm: Array,
    weight: Array,
    bias: Array | None,
    *,
    eps: float,
    norm_offset: float,
    **choice: Any,
) -> Sequence[Array]:
    if _takes_one_launch(x, weight):
        results = _launch(x.reshape(-1, x.shape[-1]), norm, weight, bias, eps, norm_offset, choice)
        return [own.reshape(*x.shape[:-1], -1) for own in results]
    x = fastest_rms_norm(x, norm, eps=eps, weight_offset=norm_offset)
    multiplier = references if router_gemm.loses(x, weight, bias) else router_gemm
    return x, *topk.topk_softmax(multiplier.router_gemm(x, weight, bias), None, **choice)


def _takes_one_launch(x: Array, weight: Array) -> bool:
    (experts, width), size = weight.shape, weight.size * weight.dtype.itemsize
    fits = experts <= _CLUSTER * LANES and width <= _WIDEST and width % _RUN == 0
    is_small = size <= _LARGEST and x.size // width <= min(_MOST_TOKENS, _MOST_READ // size)
    return fits and is_small and gpu.compute_capability() == gpu.HOPPER


class _Shared(NamedTuple):
    """A block's shared memory. `sums` has each warp's part of each logit, once they `have_come`."""

    squares: Ref
    sums: Ref
    have_come: Barrier
    logits: Ref

    @classmethod
    def scratch(cls, experts: int, with_spares: int) -> Self:
        shapes = (WARPS,), (with_spares, WARPS), (1, experts)
        squares, sums, logits = (plgpu.SMEM(shape, jnp.float32) for shape in shapes)
        return cls(squares, sums, plgpu.Barrier(), logits)

    def send(self, sums: Sequence[Register], first: Array | int) -> None:
        """Sends a block's part of the logits from the `first` on, from each thread's `sums`."""
        value, lane, warp = threads.warp_sums(*sums), threads.lane_index(), threads.warp_index()
        expert, exists = first + lane, lane < len(sums)
        if gpu.is_simulated.value:
            threads.write(self.sums, [expert, warp], value, exists)
        else:
            cluster.send_to_first(value, self.sums, expert * WARPS + warp, self.have_come, exists)

    @property
    def own_experts(self) -> list[Register]:
        """Each thread adds up the logits of these."""
        count = self.logits.shape[1]
        return [jnp.minimum(i + thread_index(), count - 1) for i in range(0, count, THREADS)]

    def add_up(self, biases: Sequence[list[Register]]) -> None:
        if not gpu.is_simulated.value:
            cluster.expect(self.have_come, jnp.int32(0), 4 * math.prod(self.sums.shape))
            plgpu.barrier_wait(self.have_come)
        for expert, added in zip(self.own_experts, biases, strict=True):
            logit = threads.total(threads.read_run(self.sums, [expert, 0], WARPS) + added)
            threads.write(self.logits, [0, expert], logit)
        threads.synchronize()


@dataclass(frozen=True)
class _Columns:
    """A thread's runs of a row. One past the row's end repeats the last, and counts for nothing."""

    width: int

    @property
    def starts(self) -> list[Register]:
        return [i + thread_index() * _RUN for i in range(0, self.width, THREADS * _RUN)]

    def read(self, row: Ref) -> list[Register]:
        starts = (jnp.minimum(start, self.width - _RUN) for start in self.starts)
        return [x for start in starts for x in threads.read_run(row, [start], _RUN)]

    def write(self, row: Ref, values: Sequence[Register]) -> None:
        for start, run in zip(self.starts, itertools.batched(values, _RUN), strict=True):
            threads.write_run(row, [start], run, start < self.width)

    def dot(self, a: Sequence[Register], b: Sequence[Register]) -> Register:
        sums = map(threads.total, itertools.batched(map(jnp.multiply, a, b), _RUN))
        pairs = zip(self.starts, sums, strict=True)
        return threads.total(jnp.where(start < self.width, own, 0) for start, own in pairs)


def _launch(
    x: Array,
    norm: Array,
    weight: Array,
    bias: Array | None,
    eps: float,
    offset: float,
    choice: dict[str, Any],
) -> Sequence[Array]:
    (experts, width), columns = weight.shape, _Columns(weight.shape[1])
    share = pl.next_power_of_2(pl.cdiv(experts, _CLUSTER))
    # The interpreter cannot write to another block's shared memory, so one takes all the shares.
    is_alone = gpu.is_simulated.value

    def body(token: Array, inputs: Any, results: Any, shared: _Shared) -> None:
        (x, norm, weight, bias), (y, *chosen) = inputs, results
        ranks: Any = range(_CLUSTER) if is_alone else [lax.axis_index("cluster")]
        values, scales = columns.read(x.at[token]), columns.read(norm)
        own = (jnp.minimum(rank * share + i, experts - 1) for rank in ranks for i in range(share))
        rows = (columns.read(weight.at[expert]) for expert in own)
        early = list(itertools.islice(rows, _EARLY * _RUN // len(values)))
        biases = [[] if bias is None else [threads.read(bias, [i])] for i in shared.own_experts]

        squares = threads.across_warpgroup("add", columns.dot(values, values), shared.squares)
        factor = lax.rsqrt(squares * (1 / width) + eps)
        normed = (value * factor * (w + offset) for value, w in zip(values, scales, strict=True))
        values = [value.astype(x.dtype).astype(jnp.float32) for value in normed]

        sums = (columns.dot(values, row) for row in itertools.chain(early, rows))
        for rank, batch in zip(ranks, itertools.batched(sums, share), strict=True):
            shared.send(batch, rank * share)
        pl.when(ranks[-1] == _CLUSTER - 1)(lambda: columns.write(y.at[token], values))

        @pl.when(ranks[0] == 0)
        def _() -> None:
            shared.add_up(biases)
            best = topk.by_softmax(topk.Token(shared.logits, None, threads.each(0)), **choice)
            topk.store(chosen, token, best, threads.warp_index() == 0)

    types = jax.ShapeDtypeStruct(x.shape, x.dtype), *topk.result_types(len(x), choice["k"])
    return launch(
        "norm_and_route",
        body,
        blocks=len(x),
        inputs=(x, norm, weight, bias),
        result_types=types,
        shared=[_Shared.scratch(experts, _CLUSTER * share)],
        by_thread=True,
        cluster=1 if is_alone else _CLUSTER,
    )
