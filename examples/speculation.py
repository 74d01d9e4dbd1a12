"""Speculative decoding: a small model drafts a few tokens, and one pass of the target judges them.

The text follows the target's own distribution, whatever the drafts are.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_ops as po
from examples import decoding, llama
from examples.decoding import GREEDY, Decoding, Sampling
from examples.llama import KVCache, Model


class Speculation(NamedTuple):
    """The draft model's cache may lack the last two tokens of the text."""

    text: Decoding
    draft_cache: KVCache
    drafted: Array
    accepted: Array


@partial(jax.jit, donate_argnames="text")
def start(draft: Model, prompt: Array, text: Decoding) -> Speculation:
    """Has the draft model read the prompt that `text` was prefilled from."""
    _, cache = llama.forward(draft, prompt, 0, llama.empty_cache(draft, len(text.tokens)))
    return Speculation(text, cache, jnp.int32(0), jnp.int32(0))


@partial(jax.jit, static_argnames=("drafts", "sampling"), donate_argnames="state")
def decode(
    model: Model, draft: Model, state: Speculation, drafts: int, sampling: Sampling = GREEDY
) -> Speculation:
    """Adds up to `drafts + 1` tokens a step, until a stop token or until the text is full."""

    def step(state: Speculation) -> Speculation:
        text = state.text
        draft_cache, proposed = _propose(draft, state, drafts)
        candidates = jnp.concatenate([text.last(1), proposed])
        hidden, cache = llama.forward(model, candidates, text.length - 1, text.cache)
        key = jax.random.fold_in(text.key, text.length)
        verified = _verify(key, candidates, llama.logits(model, hidden), sampling)

        # Nothing counts after a stop token, or past the end of the text.
        offsets, room = jnp.arange(len(candidates)), len(text.tokens) - text.length
        room = (
            jnp.where(decoding.is_stop(model, verified.tokens), offsets + 1, room)
            .min()
            .clip(0, room)
        )
        text = text._replace(
            tokens=text.tokens.at[text.length + offsets].set(verified.tokens, mode="drop"),
            length=text.length + jnp.minimum(verified.num_accepted + 1, room),
            cache=cache,
        )
        drafted, accepted = jnp.minimum(drafts, room), jnp.minimum(verified.num_accepted, room)
        return Speculation(text, draft_cache, state.drafted + drafted, state.accepted + accepted)

    return lax.while_loop(lambda state: decoding.goes_on(model, state.text), step, state)


def _propose(draft: Model, state: Speculation, count: int) -> tuple[KVCache, Array]:
    """Drafts greedily, since a token is accepted with the target's probability of it."""

    def one(carry: tuple[KVCache, Array], start: Array) -> tuple[tuple[KVCache, Array], Array]:
        hidden, cache = llama.forward(draft, carry[1], start, carry[0])
        token = lax.argmax(llama.logits(draft, hidden[-1]), 0, jnp.int32)
        return (cache, jnp.stack([carry[1][-1], token])), token

    starts = state.text.length - 2 + jnp.arange(count)
    (cache, _), tokens = lax.scan(one, (state.draft_cache, state.text.last(2)), starts)
    return cache, tokens


def _verify(key: Array, candidates: Array, logits: Array, sampling: Sampling) -> po.Verified:
    if sampling.temperature == 0:
        return po.verify_chain_greedy(candidates, lax.argmax(logits, 1, jnp.int32))
    uniform = jax.random.uniform(key, (len(candidates) + 1,))
    probs = po.sampling_probs(logits, **sampling._asdict())
    return po.verify_chain_sampling(candidates, probs, uniform[:-1], uniform[-1])
