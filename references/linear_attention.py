"""The gated delta rule, and the short convolution before it, on packed sequences with states."""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .activation import ACTIVATIONS
from .attention import boundaries, sequence_of_rows
from .batching import over_leading_axes

CHUNK = 64
"""The tokens whose updates of a state are solved for together."""

NORM_EPS = 1e-6

_matmul = partial(jnp.matmul, precision="highest")


class _Sequences(NamedTuple):
    """Each one's rows and place among the states, and each row's sequence and position there.

    A sequence whose slot is out of range has no rows, and a row outside them all has sequence -1.
    """

    start: Array
    length: Array
    slot: Array
    is_fresh: Array
    of_row: Array
    position: Array

    @classmethod
    def of(cls, cu_seqlens: Array, tokens: int, state: Array, slots: Any, fresh: Any) -> Self:
        edges = boundaries(cu_seqlens, tokens)[1:-1]
        slot = jnp.arange(len(edges) - 1) if slots is None else slots
        slot = jnp.where((slot >= 0) & (slot < len(state)), slot, len(state))
        length = jnp.where(slot < len(state), jnp.diff(edges), 0)
        of_row, position = sequence_of_rows(cu_seqlens, tokens)
        fresh = jnp.zeros_like(slot, bool) if fresh is None else fresh
        return cls(
            edges[:-1], length, slot, fresh, jnp.where(length[of_row] > 0, of_row, -1), position
        )

    def read(self, state: Array) -> Array:
        own = state.at[self.slot].get(mode="fill", fill_value=0)
        return jnp.where(lax.broadcast_in_dim(self.is_fresh, own.shape, [0]), 0, own)

    def write(self, state: Array, own: Array) -> Array:
        """An empty sequence writes nothing unless it is fresh, so padding may name any slot."""
        slot = jnp.where((self.length > 0) | self.is_fresh, self.slot, len(state))
        return state.at[slot].set(own.astype(state.dtype), mode="drop")


class _Chunk(NamedTuple):
    """All of a chunk's work that does not depend on the state `S`, for each head.

    The tokens write `deltas = values - erasers @ S` along their keys.
    """

    values: Array
    erasers: Array
    scores: Array
    queries: Array
    keys: Array
    decay: Array

    @classmethod
    def of(cls, q: Array, k: Array, v: Array, g: Array, beta: Array) -> Self:
        """Each argument is `[..., tokens, width]`, with a width of 1 for `g` and `beta`."""
        shape = (*g.shape[:-1], g.shape[-2])
        i, j = (lax.broadcasted_iota(jnp.int32, shape, g.ndim - axis) for axis in (2, 1))
        # A sum of g between two tokens, and no difference of sums, which could be huge or infinite.
        between = jnp.where(i >= j, jnp.exp(jnp.where(i > j, g, 0).cumsum(-2)), 0)
        so_far = jnp.exp(g.cumsum(-2))
        solve = _inverse_of_unit_lower(beta * _matmul(k, k.mT) * between, i, j)
        return cls(
            values=_matmul(solve, beta * v),
            erasers=_matmul(solve, beta * so_far * k),
            scores=_matmul(q, k.mT) * between,
            queries=q * so_far,
            keys=k.mT * between[..., -1:, :],
            decay=so_far[..., -1:, :],
        )

    def apply(self, state: Array) -> tuple[Array, Array]:
        deltas = self.values - _matmul(self.erasers, state)
        out = _matmul(self.queries, state) + _matmul(self.scores, deltas)
        return self.decay * state + _matmul(self.keys, deltas), out


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    cu_seqlens: Array,
    state: Array,
    slots: Array | None = None,
    fresh: Array | None = None,
) -> tuple[Array, Array]:
    rule = over_leading_axes(_delta_rule, cu_seqlens.ndim - 1)
    return rule(q, k, v, g, beta, cu_seqlens, state, slots, fresh)


def _delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, cu_seqlens: Array, state: Array, *pool: Any
) -> tuple[Array, Array]:
    """All the sequences take their first chunks together, and a loop takes any further ones."""
    (tokens, heads, _), count = v.shape, len(cu_seqlens) - 1
    sequences = _Sequences.of(cu_seqlens, tokens, state, *pool)
    if tokens == 0:
        return v, sequences.write(state, sequences.read(state))
    size, later = min(CHUNK, tokens), (tokens - 1) // CHUNK
    further = (sequences.length - 1).clip(0) // size
    ends, number = further.cumsum(), jnp.arange(later)
    owner = jnp.searchsorted(ends[:-1], number, side="right")
    first_of = ends - further

    @jax.checkpoint
    def chunks(owner: Array, index: Array) -> _Chunk:
        """A token past the end of its sequence is all zeros, which leaves the state as it is."""
        position = index[:, None] * size + jnp.arange(size)[None]
        is_real = position < sequences.length[owner, None]
        rows = jnp.where(is_real, sequences.start[owner, None] + position, tokens)
        arrays = q, k, v, g[..., None], beta[..., None]
        taken = (x.at[rows].get(mode="fill", fill_value=0) for x in arrays)
        own_q, own_k, *rest = (x.astype(jnp.float32).swapaxes(1, 2) for x in taken)
        unit_q, unit_k = (_unit(x).repeat(heads // x.shape[1], 1) for x in (own_q, own_k))
        return _Chunk.of(unit_q * q.shape[-1] ** -0.5, unit_k, *rest)

    def step(states: Array, item: tuple[Array, _Chunk]) -> tuple[Array, Array]:
        own, out = item[1].apply(states[item[0]])
        return states.at[item[0]].set(own), out

    states, out = chunks(jnp.arange(count), jnp.zeros(count, int)).apply(sequences.read(state))
    if later:
        states, rest = lax.scan(step, states, (owner, chunks(owner, 1 + number - first_of[owner])))
        out = jnp.concatenate([out, rest])
    index, place = jnp.divmod(sequences.position, size)
    chunk = jnp.where(index == 0, sequences.of_row, count + first_of[sequences.of_row] + index - 1)
    out = jnp.where(sequences.of_row[:, None, None] >= 0, out[chunk, :, place], 0)
    return out.astype(v.dtype), sequences.write(state, states)


def causal_conv1d(
    x: Array,
    weight: Array,
    cu_seqlens: Array,
    state: Array,
    slots: Array | None = None,
    fresh: Array | None = None,
    bias: Array | None = None,
    *,
    activation: str = "silu",
) -> tuple[Array, Array]:
    def convolve(x: Array, cu_seqlens: Array, state: Array, *pool: Any) -> tuple[Array, Array]:
        tokens, kept = len(x), weight.shape[1] - 1
        sequences = _Sequences.of(cu_seqlens, tokens, state, *pool)
        if tokens == 0:
            return x, sequences.write(state, sequences.read(state))
        before = sequences.read(state).mT.astype(jnp.float32)

        def at(sequence: Array, position: Array) -> Array:
            """The input at each position, which is in the state if that is negative."""
            new = x[(sequences.start[sequence] + position).clip(0)].astype(jnp.float32)
            old = before[sequence, position.clip(max=-1)] if kept else 0
            return jnp.where(position[..., None] >= 0, new, old)

        is_real = sequences.of_row[:, None] >= 0
        y: Any = 0 if bias is None else bias.astype(jnp.float32)[None]
        for j, taps in enumerate(weight.T.astype(jnp.float32)):
            y += taps[None] * jnp.where(
                is_real, at(sequences.of_row, sequences.position + j - kept), 0
            )
        last = sequences.length[:, None] + jnp.arange(-kept, 0)[None]
        after = at(jnp.arange(len(last))[:, None], last).mT
        y = jnp.where(is_real, ACTIVATIONS[activation](y), 0)
        return y.astype(x.dtype), sequences.write(state, after)

    return over_leading_axes(convolve, cu_seqlens.ndim - 1)(x, cu_seqlens, state, slots, fresh)


def _unit(x: Array) -> Array:
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS)


def _inverse_of_unit_lower(lower: Array, i: Array, j: Array) -> Array:
    """The inverse of the identity plus what `lower` has below its diagonal.

    It is forward substitution by blocks that double, so it takes only matmuls.
    """
    inverse = (i == j).astype(jnp.float32)
    for level in range((lower.shape[-1] - 1).bit_length()):
        corners = jnp.where((i > j) & ((i ^ j) >> level == 1), lower, 0)
        inverse -= _matmul(_matmul(inverse, corners), inverse) if level else corners
    return inverse
