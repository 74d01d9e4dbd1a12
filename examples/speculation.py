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
from examples.decoding import GREEDY, Decoding, Prompts, Sampling
from examples.llama import KVCache, Model


class Speculation(NamedTuple):
    """The draft model's cache may lack the last two tokens of the text."""

    text: Decoding
    draft_cache: KVCache
    drafted: Array
    accepted: Array


@partial(jax.jit, donate_argnames="text")
def start(draft: Model, prompts: Prompts, text: Decoding) -> Speculation:
    """Has the draft model read the prompts that `text` was prefilled from."""
    sequences, columns = text.tokens.shape
    cache = llama.empty_cache(draft, sequences, columns + decoding.MOST_DRAFTS)
    return Speculation(text, llama.prefill(draft, *prompts, cache)[1], jnp.int32(0), jnp.int32(0))


@partial(jax.jit, static_argnames=("drafts", "sampling"), donate_argnames="state")
def decode(
    model: Model, draft: Model, state: Speculation, drafts: int, sampling: Sampling = GREEDY
) -> Speculation:
    """Adds up to `drafts + 1` tokens a step to each text, until a stop token or its limit."""

    def step(state: Speculation) -> Speculation:
        text = state.text
        draft_cache, proposed = _propose(draft, state, drafts)
        candidates = jnp.concatenate([text.last(1), proposed], 1)
        hidden, cache = llama.extend(model, candidates, text.lengths - 1, text.cache)
        verified = _verify(text.step_key(), candidates, llama.logits(model, hidden), sampling)

        # Nothing counts after a stop token, or past the limit.
        ends = jnp.where(decoding.is_stop(model, verified.tokens), jnp.arange(drafts + 1), drafts)
        room = jnp.minimum(decoding.room(model, text), ends.min(1) + 1)
        text = text.appended(verified.tokens, jnp.minimum(verified.num_accepted + 1, room))
        return Speculation(
            text._replace(cache=cache),
            draft_cache,
            state.drafted + jnp.minimum(drafts, room).sum(),
            state.accepted + jnp.minimum(verified.num_accepted, room).sum(),
        )

    return lax.while_loop(lambda state: decoding.room(model, state.text).any(), step, state)


def _propose(draft: Model, state: Speculation, count: int) -> tuple[KVCache, Array]:
    """Drafts greedily, since a token is accepted with the target's probability of it."""

    def one(carry: tuple[KVCache, Array], offset: Array) -> tuple[tuple[KVCache, Array], Array]:
        hidden, cache = llama.extend(draft, carry[1], state.text.lengths - 2 + offset, carry[0])
        tokens = lax.argmax(llama.logits(draft, hidden[:, -1]), 1, jnp.int32)
        return (cache, jnp.stack([carry[1][:, -1], tokens], 1)), tokens

    (cache, _), tokens = lax.scan(one, (state.draft_cache, state.text.last(2)), jnp.arange(count))
    return cache, tokens.T


def _verify(key: Array, candidates: Array, logits: Array, sampling: Sampling) -> po.Verified:
    if sampling.temperature == 0:
        return po.verify_chain_greedy(candidates, lax.argmax(logits, 2, jnp.int32))
    uniform = jax.random.uniform(key, (len(candidates), candidates.shape[1] + 1))
    probs = po.sampling_probs(logits, **sampling._asdict())
    return po.verify_chain_sampling(candidates, probs, uniform[:, :-1], uniform[:, -1])
