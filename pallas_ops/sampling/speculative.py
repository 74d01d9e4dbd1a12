"""The verification step of speculative decoding, for chains and trees of drafts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.references import sampling as references
from pallas_ops.references.sampling import Verified
from pallas_ops.runtime import Check, Implementation, Op, dispatch, exportable
from pallas_ops.sampling import kernels

exportable(Verified)

_VERIFY_CHAIN_GREEDY = Op(
    references.verify_chain_greedy,
    (kernels.VERIFY_CHAIN_GREEDY,),
    axes="...n, ...n, ...n -> ...n, ...n, ...",
)


def verify_chain_greedy(
    candidates: ArrayLike,
    target_tokens: ArrayLike,
    *,
    fill: int = -1,
    implementation: Implementation | None = None,
) -> Verified:
    """Accepts drafts while `candidates[i + 1] == target_tokens[i]`, then adds the target's token.

    Args:
      candidates: `[..., N]`: the last committed token, and then `N - 1` drafts.
      target_tokens: `[..., N]`: the target model's argmax after each candidate.
      fill: What the results hold after the final token.
    """
    check = Check("verify_chain_greedy")
    candidates = _candidates(check, candidates)
    results = dispatch(
        _VERIFY_CHAIN_GREEDY,
        candidates,
        _flat_index(candidates),
        check.integers("target_tokens", target_tokens, shape=candidates.shape),
        fill=check.integer("fill", fill),
        implementation=implementation,
    )
    return Verified(*results)


_VERIFY_CHAIN_SAMPLING = Op(
    references.verify_chain_sampling,
    (kernels.VERIFY_CHAIN_SAMPLING,),
    axes=lambda *arrays, **_: (
        "...n, ...n, ...nv, ...n, ..., ...nv -> ...n, ...n, ..."
        + ("" if arrays[-1] is None else ", ...nv")
    ),
)


def verify_chain_sampling(
    candidates: ArrayLike,
    target_probs: ArrayLike,
    uniform: ArrayLike,
    uniform_final: ArrayLike,
    *,
    draft_probs: ArrayLike | None = None,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    fill: int = -1,
    implementation: Implementation | None = None,
) -> Verified:
    """Accepts drafts while `p >= threshold_single or uniform <= p / threshold_acc`, then draws.

    `p` is `target_probs[i, candidates[i + 1]]`, and must be above 0 for the second test. A draft
    outside the vocabulary, such as -1, is rejected. The final token is drawn from the target's
    next row, less the rejected draft if there is one and that leaves any mass. With the defaults,
    the tokens follow the target's distribution exactly, however the drafts were chosen.

    Args:
      candidates: `[..., N]`: the last committed token, and then `N - 1` drafts.
      target_probs: f32 `[..., N, V]`, for the token after each candidate. NaN counts as 0.
      uniform: f32 `[..., N]` in `[0, 1)`. The last column is unused.
      uniform_final: f32 `[...]` in `[0, 1)`, for the final token.
      draft_probs: f32 `[..., N, V]`, subtracted from the target's row after a rejection. It has no
        say in acceptance, so anything but zeros changes the distribution. It is returned with the
        target's probability at the rejected token, in place if it is donated.
      threshold_single, threshold_acc: From 0 to 1. Lower ones give up exactness to accept more.
      fill: What the results hold after the final token.
    """
    check = Check("verify_chain_sampling")
    candidates = _candidates(check, candidates)
    probs = _target(check, target_probs, candidates)
    results = dispatch(
        _VERIFY_CHAIN_SAMPLING,
        candidates,
        _flat_index(candidates),
        probs,
        _f32(check, "uniform", uniform, candidates.shape),
        _f32(check, "uniform_final", uniform_final, candidates.shape[:-1]),
        None if draft_probs is None else _f32(check, "draft_probs", draft_probs, probs.shape),
        threshold_single=check.number("threshold_single", threshold_single, at_least=0, at_most=1),
        threshold_acc=check.number("threshold_acc", threshold_acc, at_least=0, at_most=1),
        fill=check.integer("fill", fill),
        implementation=implementation,
    )
    return Verified(*results)


_VERIFY_CHAIN_REJECTION = Op(
    references.verify_chain_rejection,
    (kernels.VERIFY_CHAIN_REJECTION,),
    axes="...n, ...n, ...nv, ...dv, ...u, ... -> ...n, ...n, ...",
)


def verify_chain_rejection(
    candidates: ArrayLike,
    target_probs: ArrayLike,
    draft_probs: ArrayLike | None,
    uniform: ArrayLike,
    uniform_final: ArrayLike,
    *,
    fill: int = -1,
    implementation: Implementation | None = None,
) -> Verified:
    """Accepts drafts while `uniform * d < p`, then draws from `max(target - draft, 0)`.

    This is standard rejection sampling. `p` and `d` are the target's and the draft model's
    probabilities of a draft. The tokens follow the target's distribution exactly. A draft outside
    the vocabulary, such as -1, ends the chain with a token from the target itself.

    Args:
      candidates: `[..., N]`: the last committed token, and then `N - 1` drafts.
      target_probs: f32 `[..., N, V]`, for the token after each candidate. Rows sum to 1.
      draft_probs: f32 `[..., N - 1, V]`, the rows that the drafts were drawn from, after the draft
        model's own temperature and filters. None is for certain drafts, such as greedy ones.
      uniform: f32 `[..., N - 1]` in `[0, 1)`. It and `draft_probs` may have an unused last row.
      uniform_final: f32 `[...]` in `[0, 1)`, for the final token.
      fill: What the results hold after the final token.
    """
    check = Check("verify_chain_rejection")
    candidates = _candidates(check, candidates)
    probs, (*rows, count) = _target(check, target_probs, candidates), candidates.shape

    def by_draft(name: str, value: ArrayLike, *last: int) -> Array:
        has_spare = check.floats(name, value).shape == (*rows, count, *last)
        return _f32(check, name, value, (*rows, count - 1 + has_spare, *last))

    results = dispatch(
        _VERIFY_CHAIN_REJECTION,
        candidates,
        _flat_index(candidates),
        probs,
        None if draft_probs is None else by_draft("draft_probs", draft_probs, probs.shape[-1]),
        by_draft("uniform", uniform),
        _f32(check, "uniform_final", uniform_final, candidates.shape[:-1]),
        fill=check.integer("fill", fill),
        implementation=implementation,
    )
    return Verified(*results)


_VERIFY_TREE_GREEDY = Op(
    references.verify_tree_greedy,
    (kernels.VERIFY_TREE_GREEDY,),
    axes="...n, ...n, ...n, ...n -> ...n, ...n, ...",
)


def verify_tree_greedy(
    candidates: ArrayLike,
    parents: ArrayLike,
    target_tokens: ArrayLike,
    *,
    fill: int = -1,
    implementation: Implementation | None = None,
) -> Verified:
    """Goes down from the root to each child that is `target_tokens[node]`, then adds that token.

    `accept_index` is the path, root first, whose cache rows the caller moves together.

    Args:
      candidates: `[..., N]`, the nodes' tokens. Node 0 is the last committed one.
      parents: Each node's, which comes before it, or -1 for the root and for padding. It broadcasts
        to `candidates`. A node with any other parent is never accepted.
      target_tokens: `[..., N]`: the target model's argmax after each node.
      fill: What the results hold after the final token.
    """
    check = Check("verify_tree_greedy")
    candidates = _candidates(check, candidates)
    results = dispatch(
        _VERIFY_TREE_GREEDY,
        candidates,
        _flat_index(candidates),
        _parents(check, parents, candidates),
        check.integers("target_tokens", target_tokens, shape=candidates.shape),
        fill=check.integer("fill", fill),
        implementation=implementation,
    )
    return Verified(*results)


_VERIFY_TREE_SAMPLING = Op(
    references.verify_tree_sampling,
    (kernels.VERIFY_TREE_SAMPLING,),
    axes="...n, ...n, ...n, ...nv, ...n, ... -> ...n, ...n, ...",
)


def verify_tree_sampling(
    candidates: ArrayLike,
    parents: ArrayLike,
    target_probs: ArrayLike,
    uniform: ArrayLike,
    uniform_final: ArrayLike,
    *,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    fill: int = -1,
    implementation: Implementation | None = None,
) -> Verified:
    """Goes to the first child with `uniform[node] < acc / threshold_acc or p >= threshold_single`.

    `p` is the target's probability of the child, and must be above 0. `acc` is the sum of `p` over
    it and the siblings before it, which hold other tokens. Where no child passes, the final token
    is drawn from the node's row without them. With the defaults, the tokens follow the target's
    distribution exactly. The arguments are as for `verify_tree_greedy` and `verify_chain_sampling`.
    """
    check = Check("verify_tree_sampling")
    candidates = _candidates(check, candidates)
    results = dispatch(
        _VERIFY_TREE_SAMPLING,
        candidates,
        _flat_index(candidates),
        _parents(check, parents, candidates),
        _target(check, target_probs, candidates),
        _f32(check, "uniform", uniform, candidates.shape),
        _f32(check, "uniform_final", uniform_final, candidates.shape[:-1]),
        threshold_single=check.number("threshold_single", threshold_single, at_least=0, at_most=1),
        threshold_acc=check.number("threshold_acc", threshold_acc, at_least=0, at_most=1),
        fill=check.integer("fill", fill),
        implementation=implementation,
    )
    return Verified(*results)


def _target(check: Check, value: ArrayLike, candidates: Array) -> Array:
    probs = check.floats("target_probs", value, dtypes=[jnp.float32])
    needs = f"have the axes of candidates, {candidates.shape}, and then at least one token"
    fits = probs.shape[:-1] == candidates.shape and probs.shape[-1] != 0
    check.that(fits, "target_probs", needs, f"shape {probs.shape}")
    return probs


def _f32(check: Check, name: str, value: ArrayLike, shape: tuple[int, ...]) -> Array:
    return check.floats(name, value, shape=shape, min_rank=0, dtypes=[jnp.float32])


def _parents(check: Check, value: ArrayLike, candidates: Array) -> Array:
    return check.broadcast("parents", check.integers("parents", value), "node", candidates.shape)


def _candidates(check: Check, value: ArrayLike) -> Array:
    candidates = check.integers("candidates", value)
    shape = f"shape {candidates.shape}"
    has_committed = candidates.ndim > 0 and candidates.shape[-1] != 0
    check.that(has_committed, "candidates", "be [..., N] with N at least 1", shape)
    fits = jax.export.is_symbolic_dim(candidates.size) or candidates.size < 2**31
    check.that(fits, "candidates", "have fewer than 2**31 elements, for accept_index", shape)
    return candidates


def _flat_index(candidates: Array) -> Array:
    """Each candidate's place when flattened. It is an operand because a shard cannot know it."""
    numpy: Any = jnp if jax.export.is_symbolic_dim(candidates.size) else np  # An iota is a launch.
    return jnp.asarray(numpy.arange(candidates.size, dtype=np.int32).reshape(candidates.shape))
