"""The causal convolution. A thread slides along a chunk of tokens with a few channels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.linear_attention.scheduler import Runs, Sequences
from pallas_ops.mosaic import activations, threads
from pallas_ops.mosaic.launch import ceil_div, launch_in_place, split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, Register, thread_index

_CHUNK, _AT_ONCE, _MOST_TAPS = 64, 8, 8
_CHANNELS = 4  # Of a thread. With more, too few blocks fit an SM.

type _Token = Sequence[Register]
"""A thread's channels of one token."""


def refuses(x: Array, weight: Array, *others: Any, **options: Any) -> str | None:
    if x.shape[-2] >= 2**30:
        return "the kernel takes fewer than 2**30 tokens"
    return (
        None if 2 <= weight.shape[1] <= _MOST_TAPS else f"the kernel takes 2 to {_MOST_TAPS} taps"
    )


def causal_conv1d(
    x: Array,
    weight: Array,
    cu_seqlens: Array,
    state: Array,
    slots: Array | None,
    fresh: Array | None,
    bias: Array | None,
    *,
    activation: str,
) -> tuple[Array, Array]:
    """Only a sequence's first chunk reads its state, so that chunk also writes the new one."""
    (channels, taps), rows = weight.shape, x.reshape(-1, x.shape[-1])
    sequences = Sequences.of(cu_seqlens, x.shape[-2], state.shape[-3], slots, fresh)
    vector, kept = math.gcd(channels, _CHANNELS), taps - 1
    across = pl.cdiv(channels, THREADS * vector)

    def kernel(block: Array, inputs: Any, y: Ref, state: Ref) -> None:
        (x, weight, bias, sequences), (number, part) = inputs, split_index(block, across)
        run, first = _chunk(sequences, number)
        own = (part * THREADS + thread_index()) * vector
        exists, channel = own < channels, jnp.minimum(own, channels - vector)
        slot, count = jnp.maximum(run.slot, 0), jnp.clip(run.length - first, 0, _CHUNK)

        def token(position: Array) -> _Token:
            row = jnp.clip(run.start + position, 0, len(rows) - 1)
            return threads.read_run(x, [row, channel], vector)

        def inputs_before(position: Array, old: Sequence[_Token]) -> list[_Token]:
            """Those that come before the sequence are in the `old` state."""
            found = [token(position - kept + i) for i in range(kept)]
            for i, j in itertools.combinations_with_replacement(range(kept), 2):
                found[i] = _where(position + i == j, old[j], found[i])
            return found

        def convolve() -> None:
            weights = threads.read_run(weight, [channel * taps], vector * taps)
            start = None if bias is None else threads.read_run(bias, [channel], vector)

            def result(window: Sequence[_Token], i: int) -> Register:
                terms = [own[i] * weights[i * taps + j] for j, own in enumerate(window)]
                return activations.BY_NAME[activation](
                    threads.total([*(start or ())[i : i + 1], *terms])
                )

            def step(i: Array, before: list[_Token]) -> list[_Token]:
                window = before + [token(first + i * _AT_ONCE + j) for j in range(_AT_ONCE)]
                for j in range(_AT_ONCE):
                    values = [result(window[j : j + taps], c) for c in range(vector)]
                    store(i * _AT_ONCE + j, _where(run.slot >= 0, values, zeros))
                return window[_AT_ONCE:]

            stored = threads.read_run(state, [slot, channel * kept], vector * kept)
            old = [_where(run.is_fresh == 0, stored[j::kept], zeros) for j in range(kept)]
            lax.fori_loop(0, ceil_div(count, _AT_ONCE), step, inputs_before(first, old))

            @pl.when((first == 0) & run.writes_state)
            def _() -> None:
                by_channel = zip(*inputs_before(run.length, old), strict=True)
                threads.write_run(
                    state, [slot, channel * kept], [*itertools.chain(*by_channel)], exists
                )

        def store(index: Array, values: _Token) -> None:
            is_real = exists & threads.each(index < count)
            threads.write_run(y, [run.start + first + index, channel], values, is_real)

        zeros = [threads.each(0.0)] * vector
        pl.when((count > 0) | (first == 0))(convolve)

    y, pools = launch_in_place(
        "causal_conv1d",
        kernel,
        blocks=(sequences.runs + (len(rows) - 1) // _CHUNK) * across,
        inputs=(rows, weight.ravel(), bias, sequences),
        updated=(lax.empty(rows.shape, x.dtype), state.reshape(-1, channels * kept)),
        by_thread=True,
    )
    return y.reshape(x.shape), pools.reshape(state.shape)


def _chunk(sequences: Sequences, number: Array) -> tuple[Runs, Array]:
    """Returns a chunk's run, and its first token's position there, which may be past the end.

    Each run's first chunk comes first. Of the others, at most one starts in any `_CHUNK` rows.
    """
    row, is_first = (number - sequences.runs + 1) * _CHUNK, number < sequences.runs
    run = sequences.read(lax.cond(is_first, lambda: number, lambda: sequences.index_at(row)))
    later = jnp.where(row > run.start, ceil_div(row - run.start, _CHUNK) * _CHUNK, run.length)
    return run, jnp.where(is_first, 0, later)


def _where(condition: Array, chosen: _Token, otherwise: _Token) -> _Token:
    return [
        jnp.where(threads.each(condition), *pair) for pair in zip(chosen, otherwise, strict=True)
    ]
