"""Generating a token at a time for a batch of prompts, in a loop that stays on the device."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_ops as po
from examples import decoder
from examples.decoder import KVCache, Model


class Sampling(NamedTuple):
    """The settings of `po.sample`. The default is greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


GREEDY = Sampling()

MOST_DRAFTS = 64
"""A cache has room for this many tokens past the end of its text."""


class Prompts(NamedTuple):
    """Their tokens end to end, and where each starts."""

    tokens: Array
    cu_seqlens: Array

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]]) -> Self:
        starts = itertools.accumulate(map(len, prompts), initial=0)
        tokens = itertools.chain.from_iterable(prompts)
        return cls(jnp.array(list(tokens), jnp.int32), jnp.array(list(starts), jnp.int32))


class Decoding(NamedTuple):
    """`tokens[i, :lengths[i]]` is a text so far, whose last token is not yet in the cache."""

    tokens: Array
    lengths: Array
    limits: Array
    cache: KVCache
    key: Array

    def last(self, count: int) -> Array:
        columns = self.lengths[:, None] - count + jnp.arange(count)
        return jnp.take_along_axis(self.tokens, columns, 1)

    def step_key(self) -> Array:
        return jax.random.fold_in(self.key, self.lengths.sum())

    def appended(self, tokens: Array, counts: Array) -> Self:
        """With the first `counts` of each row of `tokens`."""
        offsets, rows = jnp.arange(tokens.shape[1]), jnp.arange(len(tokens))[:, None]
        nowhere = self.tokens.shape[1]
        columns = jnp.where(offsets < counts[:, None], self.lengths[:, None] + offsets, nowhere)
        tokens = self.tokens.at[rows, columns].set(tokens, mode="drop")
        return self._replace(tokens=tokens, lengths=self.lengths + counts)


@partial(jax.jit, static_argnames=("longest", "max_new_tokens", "sampling"))
def prefill(
    model: Model,
    prompts: Prompts,
    longest: int,
    max_new_tokens: int,
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Decoding:
    """Reads the prompts, of which none is longer than `longest`, and picks a first new token."""
    starts, stops = prompts.cu_seqlens[:-1], prompts.cu_seqlens[1:]
    columns = jnp.arange(longest + max_new_tokens)
    tokens, lengths = prompts.tokens.take(starts[:, None] + columns, mode="clip"), stops - starts
    cache = decoder.empty_cache(model, len(starts), len(columns) + MOST_DRAFTS)
    hidden, cache = decoder.prefill(model, *prompts, cache)
    state = Decoding(tokens, lengths, lengths + max_new_tokens, cache, jax.random.key(seed))
    return _sampled(model, state, hidden[stops - 1], jnp.ones_like(lengths), sampling)


@partial(jax.jit, static_argnames="sampling", donate_argnames="state")
def decode(model: Model, state: Decoding, sampling: Sampling = GREEDY) -> Decoding:
    """Adds to each text until a stop token, or its limit."""

    def step(state: Decoding) -> Decoding:
        hidden, cache = decoder.extend(model, state.last(1), state.lengths - 1, state.cache)
        counts = jnp.minimum(room(model, state), 1)
        return _sampled(model, state._replace(cache=cache), hidden[:, 0], counts, sampling)

    return lax.while_loop(lambda state: room(model, state).any(), step, state)


def room(model: Model, state: Decoding) -> Array:
    """How many more tokens each text may take."""
    return jnp.where(is_stop(model, state.last(1)[:, 0]), 0, state.limits - state.lengths)


def is_stop(model: Model, tokens: Array) -> Array:
    return (tokens[..., None] == jnp.array(model.config.stop_tokens, jnp.int32)).any(-1)


def _sampled(
    model: Model, state: Decoding, hidden: Array, counts: Array, sampling: Sampling
) -> Decoding:
    tokens = po.sample(state.step_key(), decoder.logits(model, hidden), **sampling._asdict())
    return state.appended(tokens[:, None], counts)
