"""The delta rule token by token, in f32. It also gives padding rows their zeros.

A warp keeps 16 columns of one head's state in its registers, so no warp waits for another. Lane
`4g + q` has the `g`th eighth of the rows, and the `q`th four of the columns.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.linear_attention.scheduler import Runs
from pallas_ops.linear_attention.tokens import Tokens
from pallas_ops.mosaic import sm80, threads
from pallas_ops.mosaic.launch import launch_in_place, split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.tma import ATOM

_RUN = 4

type _State = list[list[Register]]


def update(tokens: Tokens, runs: Runs, results: Sequence[Array]) -> Sequence[Array]:
    """Writes the runs' rows of the output, and their states."""
    heads, parts, height = tokens.heads, tokens.value_dim // ATOM, tokens.dim // 8
    blocks = len(runs.start) * heads * parts

    def kernel(block: Array, inputs: Any, out: Ref, pools: Ref) -> None:
        (tokens, runs), (index, part) = inputs, split_index(block, parts)
        (number, head), (eighth, quarter) = split_index(index, heads), sm80.lane_coordinates()
        run, top = Runs.read(runs, number), eighth * height
        column = part * ATOM + 16 * threads.warp_index() + _RUN * quarter
        in_token = head * tokens.value_dim + column

        def store(position: Array, values: Sequence[Register]) -> None:
            threads.write_run(out, [run.start + position, in_token], values, eighth == 0)

        def step(position: Array, state: _State) -> _State:
            row, first = run.start + position, tokens.key_column(head) + top
            q, k = (threads.read_run(x, [row, first], height) for x in (tokens.q, tokens.k))
            q_scale, k_scale = tokens.scales(_dot(q, q), _dot(k, k))
            g, beta = (threads.read(x, [row, head]) for x in (tokens.g, tokens.beta))
            decay, updated = jnp.exp(g), []
            for own, value in zip(
                state, threads.read_run(tokens.v, [row, in_token], _RUN), strict=True
            ):
                delta = beta * (value - decay * k_scale * _dot(k, own)) * k_scale
                updated.append([decay * x + key * delta for x, key in zip(own, k, strict=True)])
            store(position, [q_scale * _dot(q, own) for own in updated])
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
        blocks=blocks,
        inputs=(tokens, runs.as_table()),
        updated=results,
        by_thread=True,
    )


def _dot(a: Sequence[Register], b: Sequence[Register]) -> Register:
    """Sums products over all the rows of a state, which eight lanes share."""
    total = threads.total(map(jnp.multiply, a, b))
    for distance in 4, 8, 16:
        total += threads.shuffle(total, threads.lane_index() ^ distance)
    return total
