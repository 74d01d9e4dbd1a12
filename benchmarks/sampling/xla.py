"""The ops as a JAX user would write them for one setting, with no care for hard inputs.

Each takes the public op's arguments. The references serve any setting, so they have to sort.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_ops as po

TWO_LEVEL = "two-level"
"""The forms that borrow the kernels' idea: reduce groups of tokens first, then look into a few."""

_GROUP = 128


def _entry(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index[..., None], -1, mode="promise_in_bounds")[..., 0]


def _inverse_cdf(weights: Array, uniform: Array) -> Array:
    running = weights.cumsum(-1)
    return (running <= uniform[:, None] * running[:, -1:]).sum(-1)


def _gumbel(weights: Array, uniform: Array) -> Array:
    key = jax.random.key(lax.bitcast_convert_type(uniform[0], jnp.uint32))
    return jax.random.categorical(key, jnp.log(weights))


def _two_level_inverse_cdf(weights: Array, uniform: Array) -> Array:
    rows, groups = jnp.arange(len(weights)), weights.reshape(len(weights), -1, _GROUP)
    sums = groups.sum(-1)
    running = sums.cumsum(-1)
    target = uniform[:, None] * running[:, -1:]
    group = (running <= target).sum(-1)
    before = _entry(running - sums, group)[:, None]
    return group * _GROUP + (before + groups[rows, group].cumsum(-1) <= target).sum(-1)


def _verify_chain(
    draw: Callable[[Array, Array], Array],
    candidates: Array,
    target_probs: Array,
    uniform: Array,
    uniform_final: Array,
    draft_probs: Array | None,
) -> po.Verified:
    batch, length, size = target_probs.shape
    rows, position, drafts = jnp.arange(batch), jnp.arange(length), jnp.roll(candidates, -1, 1)
    p = _entry(target_probs, drafts)
    accepted = jnp.argmax((uniform > p) | (position == length - 1), -1)
    rejected = jnp.where(accepted < length - 1, _entry(drafts, accepted), size)
    residual = target_probs[rows, accepted]
    if draft_probs is not None:
        residual = jnp.maximum(
            residual - draft_probs[rows, accepted] * (rejected < size)[:, None], 0
        )
        draft_probs = draft_probs.at[rows, accepted, rejected].set(_entry(p, accepted), mode="drop")
    final = draw(jnp.where(jnp.arange(size) == rejected[:, None], 0, residual), uniform_final)
    n = accepted[:, None]
    return po.Verified(
        jnp.where(position < n, drafts, jnp.where(position == n, final[:, None], -1)),
        jnp.where(position <= n, rows[:, None] * length + position, -1),
        accepted,
        draft_probs,
    )


def _verify_by_rejection(
    draw: Callable[[Array, Array], Array],
    candidates: Array,
    target_probs: Array,
    draft_probs: Array,
    uniform: Array,
    uniform_final: Array,
) -> tuple[Array, Array]:
    rows, count, drafts = jnp.arange(len(candidates)), draft_probs.shape[1], candidates[:, 1:]
    passes = uniform[:, :count] * _entry(draft_probs, drafts) < _entry(
        target_probs[:, :count], drafts
    )
    n = jnp.argmin(jnp.pad(passes, [(0, 0), (0, 1)]), -1)
    residual = target_probs[rows, n] - draft_probs[rows, n] * (n < count)[:, None]
    final, position = draw(jnp.maximum(residual, 0), uniform_final), jnp.arange(count + 1)
    last = jnp.where(position == n[:, None], final[:, None], -1)
    return jnp.where(position < n[:, None], jnp.roll(candidates, -1, 1), last), n


def _verify_tree(
    draw: Callable[[Array, Array], Array],
    candidates: Array,
    parents: Array,
    target_probs: Array,
    uniform: Array,
    uniform_final: Array,
    threshold_acc: float,
) -> tuple[Array, Array]:
    """Parents come first and siblings in order, so one unrolled sweep walks the tree."""
    rows, nodes = jnp.arange(len(parents))[:, None], jnp.arange(parents.shape[1])
    is_draft = (parents >= 0) & (candidates >= 0)
    own = target_probs[rows, parents, candidates] * is_draft
    is_tried_first = (parents[..., None] == parents[:, None]) & (nodes <= nodes[:, None])
    so_far = (own[:, None] * is_tried_first).sum(-1)
    passes = (own > 0) & (uniform[rows, parents] < so_far / threshold_acc)
    last, n, tokens = 0 * rows, 0 * rows, jnp.full_like(candidates, -1)
    for node in range(1, len(nodes)):
        is_taken = (parents[:, node, None] == last) & passes[:, node, None]
        tokens = jnp.where(is_taken & (nodes == n), candidates[:, node, None], tokens)
        last, n = jnp.where(is_taken, node, last), n + is_taken
    rejected = jnp.where(is_draft & (parents == last), candidates, target_probs.shape[2])
    residual = target_probs[rows[:, 0], last[:, 0]].at[rows, rejected].set(0, mode="drop")
    return jnp.where(nodes == n, draw(residual, uniform_final)[:, None], tokens), n[:, 0]


def _penalise_in_place(
    logits: Array, prompt_tokens: Array, output_tokens: Array, **settings: Array
) -> Array:
    """Scatters into a copy of the logits, and counts nothing over the whole vocabulary."""
    repetition, frequency, presence = (
        settings[name][:, None] for name in ("repetition", "frequency", "presence")
    )
    rows, size = jnp.arange(len(logits))[:, None], logits.shape[1]
    seen = jnp.concatenate([prompt_tokens, output_tokens], 1)
    own = logits[rows, seen]
    count = (seen[:, :, None] == output_tokens[:, None]).sum(-1)
    own = jnp.where(own > 0, own / repetition, own * repetition)
    own -= frequency * count + presence * (count > 0)
    return logits.at[rows, jnp.where(seen < 0, size, seen)].set(own, mode="drop")


def _logprobs(find: Any, logits: Array, tokens: Array, top: int) -> list[Array]:
    own, total = _entry(logits, tokens), jax.nn.logsumexp(logits, -1)
    results = [own - total, (logits >= own[:, None]).sum(-1)]
    if not top:
        return results
    best, ids = find(logits, top)
    return [*results, best - total[:, None], ids]


def _two_level_top_k(logits: Array, k: int) -> tuple[Array, Array]:
    """The top k lie in the k groups with the largest maxima."""
    groups = logits.reshape(len(logits), -1, _GROUP)
    _, best = lax.top_k(groups.max(-1), k)
    shortlist = jnp.take_along_axis(groups, best[..., None], 1, mode="promise_in_bounds")
    top, where = lax.top_k(shortlist.reshape(len(logits), -1), k)
    return top, jnp.take_along_axis(best, where // _GROUP, 1) * _GROUP + where % _GROUP


def _nucleus(descending: Array, top_p: float) -> Array:
    probs = jax.nn.softmax(descending.astype(jnp.float32))
    return jnp.where(probs.cumsum(-1) - probs < top_p, descending.astype(jnp.float32), -jnp.inf)


def _sample_top_k(find: Any, key: Array, logits: Array, top_k: int, top_p: float) -> Array:
    top, tokens = find(logits, top_k)
    return _entry(tokens, jax.random.categorical(key, _nucleus(top, top_p)))


def _sample_top_p(key: Array, logits: Array, top_p: float) -> Array:
    return _sample_top_k(lax.top_k, key, logits, logits.shape[-1], top_p)


def _probs_top_k(find: Any, logits: Array, top_k: int, top_p: float) -> Array:
    top, tokens = find(logits, top_k)
    probs = jax.nn.softmax(_nucleus(top, top_p))
    return jnp.zeros(logits.shape).at[jnp.arange(len(logits))[:, None], tokens].set(probs)


_DRAWS = {"cumsum": _inverse_cdf, "Gumbel": _gumbel, TWO_LEVEL: _two_level_inverse_cdf}
CHAIN, REJECTION, TREE = (
    {name: partial(verify, draw) for name, draw in _DRAWS.items()}
    for verify in (_verify_chain, _verify_by_rejection, _verify_tree)
)
PENALTIES = {"scatter": _penalise_in_place}
LOGPROBS = {"top_k": partial(_logprobs, lax.top_k), TWO_LEVEL: partial(_logprobs, _two_level_top_k)}
SAMPLE_TOP_K = {
    "top_k": partial(_sample_top_k, lax.top_k),
    TWO_LEVEL: partial(_sample_top_k, _two_level_top_k),
}
SAMPLE_TOP_P = {"sort": _sample_top_p}
SAMPLE = {"Gumbel": lambda key, logits: jax.random.categorical(key, logits)}
PROBS_TOP_K = {
    "top_k": partial(_probs_top_k, lax.top_k),
    TWO_LEVEL: partial(_probs_top_k, _two_level_top_k),
}
