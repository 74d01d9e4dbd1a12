"""Generating a token at a time, in a loop that stays on the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_ops as po
from examples import llama
from examples.llama import KVCache, Model


class Sampling(NamedTuple):
    """The settings of `po.sample`. The default is greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


GREEDY = Sampling()


class Decoding(NamedTuple):
    """`tokens[:length]` is the text so far. Its last token is not yet in the cache."""

    tokens: Array
    length: Array
    cache: KVCache
    key: Array

    def last(self, count: int) -> Array:
        return lax.dynamic_slice_in_dim(self.tokens, self.length - count, count)


@partial(jax.jit, static_argnames=("max_new_tokens", "sampling"))
def prefill(
    model: Model, prompt: Array, max_new_tokens: int, sampling: Sampling = GREEDY, seed: int = 0
) -> Decoding:
    """Reads the prompt and picks the first new token."""
    tokens = jnp.pad(prompt, (0, max_new_tokens))
    cache = llama.empty_cache(model, len(tokens))
    state = Decoding(tokens, jnp.int32(len(prompt)), cache, jax.random.key(seed))
    return _extend(model, state, prompt, sampling)


@partial(jax.jit, static_argnames="sampling", donate_argnames="state")
def decode(model: Model, state: Decoding, sampling: Sampling = GREEDY) -> Decoding:
    """Adds tokens until a stop token, or until `state.tokens` is full."""
    return lax.while_loop(
        partial(goes_on, model), lambda state: _extend(model, state, state.last(1), sampling), state
    )


def goes_on(model: Model, state: Decoding) -> Array:
    return (state.length < len(state.tokens)) & ~is_stop(model, state.last(1)[0])


def is_stop(model: Model, tokens: Array) -> Array:
    return (tokens[..., None] == jnp.array(model.config.stop_tokens, jnp.int32)).any(-1)


def _extend(model: Model, state: Decoding, uncached: Array, sampling: Sampling) -> Decoding:
    hidden, cache = llama.forward(model, uncached, state.length - len(uncached), state.cache)
    key = jax.random.fold_in(state.key, state.length)
    token = po.sample(key, llama.logits(model, hidden[-1]), **sampling._asdict())
    tokens = state.tokens.at[state.length].set(token)
    return state._replace(tokens=tokens, length=state.length + 1, cache=cache)
