"""What a server does to logits around sampling: penalties before, and log-probabilities after."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class LogProbs(NamedTuple):
    """A token's log-probability in each row, and the row's best.

    Attributes:
      logprob: f32 `[...]`.
      rank: `[...]`: how many tokens are at least as likely, so that 1 is the best alone.
      top_logprobs, top_tokens: `[..., top]`, best first. A tie goes to the lower id.
    """

    logprob: Array
    rank: Array
    top_logprobs: Array
    top_tokens: Array


def apply_penalties(
    logits: Array,
    prompt_tokens: Array,
    output_tokens: Array,
    repetition: Array,
    frequency: Array,
    presence: Array,
) -> Array:
    x, size = logits.astype(jnp.float32), logits.shape[-1]

    def counts(tokens: Array) -> Array:
        places = jnp.where((tokens >= 0) & (tokens < size), tokens, size)
        return jnp.zeros(size, jnp.float32).at[places].add(1, mode="drop")

    def column(setting: Array) -> Array:
        return jnp.broadcast_to(setting, x.shape[:-1])[..., None]

    in_prompt, count = map(
        jnp.vectorize(counts, signature="(n)->(v)"), (prompt_tokens, output_tokens)
    )
    factor = jnp.where((in_prompt + count > 0) & (column(repetition) > 0), column(repetition), 1)
    x = jnp.where(x > 0, x / factor, x * factor)
    return jnp.where(count > 0, x - (column(frequency) * count + column(presence)), x)


def token_logprobs(logits: Array, tokens: Array, *, top: int = 0) -> LogProbs:
    """Ranks come from the logits, some of which would tie once they are normalised."""
    x = logits.astype(jnp.float32)
    x = jnp.where(x > -jnp.inf, x.clip(max=jnp.finfo(jnp.float32).max), -jnp.inf)
    best = lax.stop_gradient(x.max(-1, keepdims=True)).clip(jnp.finfo(jnp.float32).min)
    log_total = jnp.log(jnp.maximum(jnp.exp(x - best).sum(-1, keepdims=True), 0.5))
    own = jnp.take_along_axis(x, tokens[..., None], -1, mode="clip")
    own = jnp.where(((tokens >= 0) & (tokens < x.shape[-1]))[..., None], own, -jnp.inf)
    ids = lax.top_k(jnp.where(x == 0, 0, x), top)[1]  # It would rank 0 above -0.
    return LogProbs(
        (own - best - log_total)[..., 0],
        (x >= own).sum(-1, dtype=jnp.int32),
        jnp.take_along_axis(x, ids, -1) - best - log_total,
        ids,
    )
