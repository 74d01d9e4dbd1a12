"""The delta rule token by token, in f32. It also gives padding rows their zeros.

A block keeps some columns of one head's state in its registers. Eight lanes lie across 128 bytes of
a row, and the other lanes and warps share out the rows. A token needs one sum over all of those.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.linear_attention.scheduler import Sequences
from pallas_ops.linear_attention.tokens import Tokens
from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import launch_in_place, split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, Register, thread_index
from pallas_ops.mosaic.threads import LANES, WARPS

_RUN, _ACROSS = 4, 8
_WIDTH = _RUN * _ACROSS
_SUMS = 2 * _RUN + 4  # Two for each column and three more, in whole vectors.

type _State = list[list[Register]]


def update(
    tokens: Tokens, sequences: Sequences, longest: int, results: Sequence[Array]
) -> Sequence[Array]:
    """Writes the output and the states of the runs with up to `longest` tokens, and all padding."""
    heads, parts = tokens.heads, tokens.value_dim // _WIDTH
    height = tokens.dim * _ACROSS // THREADS

    def kernel(block: Array, inputs: Any, out: Ref, pools: Ref, scratch: Ref) -> None:
        (tokens, sequences), (index, part) = inputs, split_index(block, parts)
        number, head = split_index(index, heads)
        down, across = split_index(thread_index(), _ACROSS)
        run, top, column = sequences.read(number), down * height, part * _WIDTH + across * _RUN
        run, in_token = run.only(~run.is_longer(longest)), head * tokens.value_dim + column

        def store(position: Array, values: Sequence[Register]) -> None:
            threads.write_run(out, [run.start + position, in_token], values, top == 0)

        def step(position: Array, state: _State) -> _State:
            row, first = run.start + position, tokens.key_column(head) + top
            q, k = (threads.read_run(x, [row, first], height) for x in (tokens.q, tokens.k))
            values = threads.read_run(tokens.v, [row, in_token], _RUN)
            g, beta = (threads.read(x, [row, head]) for x in (tokens.g, tokens.beta))
            pairs = [(q, q), (k, k), (q, k), *((x, own) for own in state for x in (q, k))]
            qq, kk, qk, *products = _over_all_rows(pairs, scratch.at[position & 1])
            (q_scale, k_scale), decay, updated, y = tokens.scales(qq, kk), jnp.exp(g), [], []
            for own, value, (by_q, by_k) in zip(state, values, batched(products, 2), strict=True):
                delta = beta * (value - decay * k_scale * by_k) * k_scale
                updated.append([decay * x + key * delta for x, key in zip(own, k, strict=True)])
                y.append(q_scale * (decay * by_q + qk * delta))
            store(position, y)
            return updated

        @pl.when(run.writes_state)
        def _() -> None:
            def stored() -> _State:
                rows = [threads.read_run(own, [top + i, column], _RUN) for i in range(height)]
                return list(map(list, zip(*rows, strict=True)))

            own, zeros = pools.at[run.slot, head], [[threads.each(0.0)] * height] * _RUN
            # A branch, unlike a select, lets the first token's loads start before these land.
            state = lax.cond(run.is_fresh != 0, lambda: zeros, stored)
            state = lax.fori_loop(0, run.length, step, state)
            for i, values in enumerate(zip(*state, strict=True)):
                threads.write_run(own, [top + i, column], values)

        @pl.loop(0, jnp.where(run.slot < 0, run.length, 0))
        def _(position: Array) -> None:
            store(position, [threads.each(0.0)] * _RUN)

    return launch_in_place(
        "delta_rule_recurrent",
        kernel,
        blocks=sequences.runs * heads * parts,
        inputs=(tokens, sequences),
        updated=results,
        shared=[plgpu.SMEM((2, WARPS, _ACROSS, _SUMS), jnp.float32)],
        by_thread=True,
    )


def _over_all_rows(pairs: Sequence[tuple[Any, Any]], scratch: Ref) -> list[Register]:
    """Returns each pair's dot product. Tokens take two scratches in turn, to spare a barrier."""
    own = (threads.total(map(jnp.multiply, *pair)) for pair in pairs)
    sums = [threads.across_lanes(jnp.add, x, _ACROSS, LANES) for x in own]
    lane, spare = threads.lane_index(), [threads.each(0.0)] * (_SUMS - len(sums))
    threads.write_run(scratch, [threads.warp_index(), lane, 0], sums + spare, lane < _ACROSS)
    threads.synchronize()
    parts = (threads.read_run(scratch, [i, lane & _ACROSS - 1, 0], _SUMS) for i in range(WARPS))
    return list(map(threads.total, zip(*parts, strict=True)))[: len(sums)]
