"""Speculative decoding: a small model drafts a few tokens, and one pass of the target judges them.

The text follows the target's own distribution, whatever the drafts are.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_ops as po
from examples import decoder, decoding
from examples.blocks.delta_net import DeltaNet
from examples.blocks.latent import LatentAttention
from examples.decoder import KVCache, Model
from examples.decoding import GREEDY, Decoding, Prompts, Sampling

MOST_NODES = 64
"""The largest tree that the attention kernels take."""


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
    cache = decoder.empty_cache(draft, sequences, columns + decoding.MOST_DRAFTS)
    return Speculation(text, decoder.prefill(draft, *prompts, cache)[1], jnp.int32(0), jnp.int32(0))


@partial(jax.jit, static_argnames=("drafts", "sampling", "branches"), donate_argnames="state")
def decode(
    model: Model,
    draft: Model,
    state: Speculation,
    drafts: int,
    sampling: Sampling = GREEDY,
    branches: int = 1,
) -> Speculation:
    """Adds up to `drafts + 1` tokens a step to each text, until a stop token or its limit.

    Args:
      branches: Above 1 the drafts are a tree. Each depth has this many of the draft model's
        likeliest tokens, and the likeliest is the parent of the next depth's.
    """
    if model.has(DeltaNet) or draft.has(DeltaNet):
        raise ValueError("a model with linear attention cannot take back a draft that it has read")
    if branches > 1 and model.has(LatentAttention):
        raise ValueError("a model with latent attention takes a chain of drafts, and not a tree")
    depths = np.arange(drafts).repeat(branches)
    parents = np.array([-1, *np.where(depths, 1 + (depths - 1) * branches, 0)])

    def step(state: Speculation) -> Speculation:
        text, (own_key, key) = state.text, jax.random.split(state.text.step_key())
        proposal = _propose(model, draft, state, drafts, branches, sampling, own_key)
        draft_cache, proposed, draft_probs = proposal
        candidates, starts = jnp.concatenate([text.last(1), proposed], 1), text.lengths - 1
        tree = parents if branches > 1 else None
        hidden, cache = decoder.extend(model, candidates, starts, text.cache, tree)
        verified = _verify(
            key, candidates, tree, decoder.logits(model, hidden), draft_probs, sampling
        )
        tokens, path = verified.tokens[:, : drafts + 1], verified.accept_index[:, : drafts + 1]
        if tree is not None:
            cache = decoder.keep_paths(cache, starts, jnp.where(path < 0, -1, path % len(tree)))

        # Nothing counts after a stop token, or past the limit.
        ends = jnp.where(decoding.is_stop(model, tokens), jnp.arange(drafts + 1), drafts)
        room = jnp.minimum(decoding.room(model, text), ends.min(1) + 1)
        text = text.appended(tokens, jnp.minimum(verified.num_accepted + 1, room))
        return Speculation(
            text._replace(cache=cache),
            draft_cache,
            state.drafted + jnp.minimum(drafts, room).sum(),
            state.accepted + jnp.minimum(verified.num_accepted, room).sum(),
        )

    return lax.while_loop(lambda state: decoding.room(model, state.text).any(), step, state)


def _propose(
    model: Model,
    draft: Model,
    state: Speculation,
    count: int,
    branches: int,
    sampling: Sampling,
    key: Array,
) -> tuple[KVCache, Array, Array | None]:
    """The drafts, and for a sampled chain the probabilities that they were drawn from."""
    size, settings = len(model.embedding), sampling._asdict()

    def one(carry: tuple[KVCache, Array], offset: Array) -> tuple[tuple[KVCache, Array], Any]:
        hidden, cache = decoder.extend(draft, carry[1], state.text.lengths - 2 + offset, carry[0])
        logits, probs = decoder.logits(draft, hidden[:, -1])[:, :size], None
        # Models with one tokenizer may pad their vocabularies differently.
        logits = jnp.pad(logits, [(0, 0), (0, size - logits.shape[1])], constant_values=-jnp.inf)
        if branches > 1:
            tokens = lax.top_k(logits, branches)[1]
        elif sampling.temperature == 0:
            tokens = lax.argmax(logits, 1, jnp.int32)[:, None]
        else:
            tokens = po.sample(jax.random.fold_in(key, offset), logits, **settings)[:, None]
            probs = po.sampling_probs(logits, **settings)
        return (cache, jnp.stack([carry[1][:, -1], tokens[:, 0]], 1)), (tokens, probs)

    (cache, _), by_depth = lax.scan(one, (state.draft_cache, state.text.last(2)), jnp.arange(count))
    tokens, probs = jax.tree.map(lambda x: x.swapaxes(0, 1), by_depth)
    return cache, tokens.reshape(len(tokens), -1), probs


def _verify(
    key: Array, candidates: Array, tree: Any, logits: Array, draft_probs: Any, sampling: Sampling
) -> po.Verified:
    if sampling.temperature == 0:
        best = lax.argmax(logits, 2, jnp.int32)
        if tree is None:
            return po.verify_chain_greedy(candidates, best)
        return po.verify_tree_greedy(candidates, tree, best)
    uniform = jax.random.uniform(key, (len(candidates), candidates.shape[1] + 1))
    probs, uniforms = (
        po.sampling_probs(logits, **sampling._asdict()),
        (uniform[:, 1:], uniform[:, 0]),
    )
    if tree is None:
        return po.verify_chain_rejection(candidates, probs, draft_probs, *uniforms)
    return po.verify_tree_sampling(candidates, tree, probs, *uniforms)
