"""Sampling from filtered logits, and verifying a chain or a tree of draft tokens."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .batching import over_leading_axes

SEGMENT = 1024
"""`sample` draws a segment of this many tokens, and then a token in it. One f32 uniform has 2**23
values, too few to give each of a million tokens its due."""

Setting = Array | None
"""A scalar, one value for each row, or None for no filter."""


class Verified(NamedTuple):
    """The verdict on each chain or tree of `N` candidates, of which `n` drafts were accepted.

    Attributes:
      tokens: `[..., N]`: the accepted drafts, the target's own next token, and then `fill`.
      accept_index: `[..., N]`: where the `n + 1` candidates that those tokens follow are in
        `candidates.ravel()`, and then `fill`.
      num_accepted: `[...]`: `n`.
      draft_probs: Those that were given, with the target's probability at each rejected token.
    """

    tokens: Array
    accept_index: Array
    num_accepted: Array
    draft_probs: Array | None = None


def sampling_probs(
    logits: Array, temperature: Array, top_k: Setting, top_p: Setting, min_p: Setting
) -> Array:
    weights = _filtered_weights(logits, temperature, top_k, top_p, min_p)
    return weights / weights.sum(-1, keepdims=True)


def uniforms_of(keys: Array) -> Array:
    """Draws a row's two uniforms from each key."""
    draw = partial(jax.random.uniform, shape=(2,), dtype=jnp.float32)
    return over_leading_axes(draw, keys.ndim)(keys)


def sample(
    logits: Array,
    uniforms: Array,
    temperature: Array,
    top_k: Setting,
    top_p: Setting,
    min_p: Setting,
) -> Array:
    """`uniforms` is `[..., 2]`: one for the segment, and one for the token.

    In uint32, it is the data of each row's Threefry key instead.
    """
    if uniforms.dtype == jnp.uint32:
        with jax.threefry_partitionable(True):
            uniforms = uniforms_of(jax.random.wrap_key_data(uniforms, impl="threefry2x32"))
    weights = _filtered_weights(logits, temperature, top_k, top_p, min_p)
    *rows, size = weights.shape
    weights = jnp.pad(weights, [(0, 0)] * len(rows) + [(0, -size % SEGMENT)])
    segments = weights.reshape(*rows, weights.shape[-1] // SEGMENT, SEGMENT)
    segment = _draw(segments.sum(-1), uniforms[..., 0])
    return segment * SEGMENT + _draw(_row(segments, segment), uniforms[..., 1])


def verify_chain_greedy(
    candidates: Array, flat_index: Array, target_tokens: Array, *, fill: int = -1
) -> Verified:
    """`flat_index` numbers the candidates, for `accept_index`."""
    accepted = _count_leading(candidates[..., 1:] == target_tokens[..., :-1])
    return _verdict(candidates, flat_index, accepted, _entry(target_tokens, accepted), fill)


def verify_chain_sampling(
    candidates: Array,
    flat_index: Array,
    target_probs: Array,
    uniform: Array,
    uniform_final: Array,
    draft_probs: Array | None = None,
    *,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    fill: int = -1,
) -> Verified:
    """`flat_index` numbers the candidates, for `accept_index`."""
    length, size = target_probs.shape[-2:]
    drafts = jnp.concatenate([candidates[..., 1:], jnp.full_like(candidates[..., :1], -1)], -1)
    p = _mass(_entry(target_probs, drafts))
    is_lucky = (p > 0) & (uniform <= p / max(threshold_acc, 1e-9))
    accepted = _count_leading(
        (drafts >= 0) & (drafts < size) & ((p >= threshold_single) | is_lucky)
    )

    target, rejected = _row(target_probs, accepted), _entry(drafts, accepted)
    residual = target
    if draft_probs is not None:
        residual -= jnp.where((accepted < length - 1)[..., None], _row(draft_probs, accepted), 0)
        draft_probs = _write_back(draft_probs, accepted, rejected, _entry(target, rejected))
    final = _draw_final(_without(residual, rejected), target, uniform_final)
    verdict = _verdict(candidates, flat_index, accepted, final, fill)
    return verdict._replace(draft_probs=draft_probs)


def verify_chain_rejection(
    candidates: Array,
    flat_index: Array,
    target_probs: Array,
    draft_probs: Array | None,
    uniform: Array,
    uniform_final: Array,
    *,
    fill: int = -1,
) -> Verified:
    """`draft_probs` and `uniform` have a row for each draft, and may have a last one to spare."""
    count, size = candidates.shape[-1] - 1, target_probs.shape[-1]
    drafts = jnp.concatenate([candidates[..., 1:], jnp.full_like(candidates[..., :1], -1)], -1)
    is_draft, p = (drafts >= 0) & (drafts < size), _mass(_entry(target_probs, drafts))
    draft_probs = draft_probs if count else None
    d = (
        1
        if draft_probs is None
        else _mass(_entry(draft_probs[..., :count, :], drafts[..., :count]))
    )
    accepted = _count_leading(is_draft[..., :count] & (uniform[..., :count] * d < p[..., :count]))

    target = _row(target_probs, accepted)
    residual = _without(target, _entry(drafts, accepted))
    if draft_probs is not None:
        was_drawn = _entry(is_draft, accepted)[..., None]
        residual -= jnp.where(was_drawn, _mass(_row(draft_probs, accepted)), 0)
    final = _draw_final(residual, target, uniform_final)
    return _verdict(candidates, flat_index, accepted, final, fill)


def verify_tree_greedy(
    candidates: Array, flat_index: Array, parents: Array, target_tokens: Array, *, fill: int = -1
) -> Verified:
    parents = _well_formed(parents)
    path, accepted = _path(parents, candidates == _of_nodes(target_tokens, parents))
    final = _entry(target_tokens, _entry(path, accepted))
    return _verdict(_of_nodes(candidates, path), _of_nodes(flat_index, path), accepted, final, fill)


def verify_tree_sampling(
    candidates: Array,
    flat_index: Array,
    parents: Array,
    target_probs: Array,
    uniform: Array,
    uniform_final: Array,
    *,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    fill: int = -1,
) -> Verified:
    size, parents = target_probs.shape[-1], _well_formed(parents)
    p = jnp.vectorize(lambda probs, i, j: probs[i, j], signature="(n,v),(n),(n)->(n)")
    is_draft = (candidates >= 0) & (candidates < size) & (parents >= 0)
    own = jnp.where(is_draft, _mass(p(target_probs, parents, candidates.clip(0, size - 1))), 0)
    so_far = own + jnp.where(_are_elder_siblings(parents), own[..., None, :], 0).sum(-1)
    is_lucky = _of_nodes(uniform, parents) < so_far / max(threshold_acc, 1e-9)
    path, accepted = _path(parents, (own > 0) & (is_lucky | (own >= threshold_single)))

    last = _entry(path, accepted)
    target = _row(target_probs, last)
    rejected = jnp.where(is_draft & (parents == last[..., None]), candidates, size)
    residual = jnp.put_along_axis(target, rejected, 0, -1, inplace=False, mode="drop")
    final = _draw_final(residual, target, uniform_final)
    return _verdict(_of_nodes(candidates, path), _of_nodes(flat_index, path), accepted, final, fill)


def _well_formed(parents: Array) -> Array:
    """A node whose parent does not come before it has none, so no path reaches it."""
    return jnp.where((parents >= 0) & (parents < _indices(parents)), parents, -1)


def _are_elder_siblings(parents: Array) -> Array:
    """`[..., i, j]` says whether node `j` is a sibling that is tried before node `i`."""
    nodes = _indices(parents)
    are_siblings = parents[..., None] == parents[..., None, :]
    return are_siblings & (nodes[..., None, :] < nodes[..., None])


def _path(parents: Array, passes: Array) -> tuple[Array, Array]:
    """The nodes from the root down through each first child that passes, and how many steps."""
    is_outdone = (_are_elder_siblings(parents) & passes[..., None, :]).any(-1)
    nodes, count = _indices(parents), parents.shape[-1]
    is_reached, ancestor = (nodes == 0) | (passes & ~is_outdone & (parents >= 0)), parents.clip(0)
    for _ in range(count.bit_length()):
        is_reached &= _of_nodes(is_reached, ancestor)
        ancestor = _of_nodes(ancestor, ancestor)
    return jnp.sort(jnp.where(is_reached, nodes, count)), is_reached.sum(-1, dtype=jnp.int32) - 1


def _of_nodes(x: Array, nodes: Array) -> Array:
    return jnp.take_along_axis(x, nodes, -1, mode="clip")


def _draw_final(residual: Array, target: Array, uniform: Array) -> Array:
    """A token from what is left of the target, or from the target if nothing is."""
    has_mass = (residual > 0).any(-1, keepdims=True)
    return _draw(_mass(jnp.where(has_mass, residual, target)), uniform)


def _filtered_weights(
    logits: Array, temperature: Array, top_k: Setting, top_p: Setting, min_p: Setting
) -> Array:
    """Probabilities as fractions of the largest, and 0 for what the filters drop."""

    def column(setting: Setting, default: float) -> Array:
        return jnp.broadcast_to(default if setting is None else setting, logits.shape[:-1])[
            ..., None
        ]

    temperature = column(temperature, 1.0)
    x = jnp.where(jnp.isnan(logits), -jnp.inf, logits).astype(jnp.float32)
    best = lax.stop_gradient(x.max(-1, keepdims=True))
    is_greedy = ~(temperature >= jnp.finfo(jnp.float32).tiny) | (best == -jnp.inf)

    # Infinities stay out of the arithmetic, where they would make the gradient NaN.
    gap = x - best
    scaled = jnp.where(jnp.isfinite(gap), gap, 0) / jnp.where(is_greedy, 1, temperature)
    weights = jnp.where(jnp.isfinite(gap) | (x == best), jnp.exp(scaled), 0)

    is_kept = ~(weights < jnp.minimum(column(min_p, 0.0), 1))
    if top_k is not None or top_p is not None:
        arguments = x, weights, column(top_k, 0), column(top_p, 1.0)
        is_kept &= _passes_top_k_and_top_p(*lax.stop_gradient(arguments))
    is_first_best = _indices(x) == lax.argmax(x, x.ndim - 1, jnp.int32)[..., None]
    return jnp.where(is_greedy, is_first_best.astype(x.dtype), jnp.where(is_kept, weights, 0))


def _passes_top_k_and_top_p(x: Array, weights: Array, top_k: Array, top_p: Array) -> Array:
    """Each filter is a threshold, so tokens that tie with the last one kept are kept too."""
    negated, ranked = lax.sort((-x, weights), num_keys=1, is_stable=False)
    k = jnp.where(top_k > 0, top_k, x.shape[-1])[..., 0]
    min_logit = -_entry(negated, k - 1)[..., None]
    running = jnp.where(-negated >= min_logit, ranked, 0).cumsum(-1)
    last = (running < top_p * running[..., -1:]).sum(-1, dtype=jnp.int32)
    min_weight = jnp.where(top_p < 1, _entry(ranked, last)[..., None], 0)
    return (x >= min_logit) & (weights >= min_weight)


def _draw(weights: Array, uniform: Array) -> Array:
    """The first index with mass whose running sum passes `uniform` times the total.

    If rounding leaves none it is the last with mass, and with no mass at all it is 0.
    """
    running, indices = weights.cumsum(-1), _indices(weights)
    passes = (weights > 0) & (running > uniform[..., None] * running[..., -1:])
    first = jnp.where(passes, indices, weights.shape[-1]).min(-1)
    return jnp.minimum(first, jnp.where(weights > 0, indices, 0).max(-1))


def _verdict(
    candidates: Array, flat_index: Array, accepted: Array, final: Array, fill: int
) -> Verified:
    position, n = _indices(candidates), accepted[..., None]
    tokens = jnp.where(position < n, jnp.roll(candidates, -1, -1), final[..., None])
    return Verified(
        jnp.where(position <= n, tokens, fill),
        jnp.where(position <= n, flat_index, fill),
        accepted,
    )


def _write_back(probs: Array, position: Array, token: Array, value: Array) -> Array:
    """`probs` with `value` at `[position, token]` in each chain, unless `token` is out of range."""
    rows = tuple(range(position.ndim))
    axes = (position.ndim, position.ndim + 1)
    numbers = lax.ScatterDimensionNumbers((), axes, axes, rows, rows)
    return lax.scatter(probs, jnp.stack([position, token], -1), value, numbers, mode="drop")


def _without(weights: Array, token: Array) -> Array:
    return jnp.where(_indices(weights) == token[..., None], 0, weights)


def _mass(probs: Array) -> Array:
    return jnp.where(probs > 0, probs, 0)


def _count_leading(mask: Array) -> Array:
    return jnp.where(mask, mask.shape[-1], _indices(mask)).min(-1, initial=mask.shape[-1])


def _indices(x: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)


def _entry(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index[..., None], -1, mode="clip")[..., 0]


def _row(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index[..., None, None], -2, mode="clip")[..., 0, :]
