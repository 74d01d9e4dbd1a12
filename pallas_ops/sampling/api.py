"""Sampling, with the penalties before it and the log-probabilities after."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.references import logits as logit_references
from pallas_ops.references import sampling as references
from pallas_ops.references.logits import LogProbs
from pallas_ops.runtime import Check, Implementation, Op, dispatch, exportable
from pallas_ops.sampling import kernels

exportable(LogProbs)

_SETTINGS = "...?, ...?, ...?, ...?"

_SAMPLING_PROBS = Op(
    references.sampling_probs, (kernels.SAMPLING_PROBS,), axes=f"...v, {_SETTINGS} -> ...v"
)


def sampling_probs(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`softmax(logits / temperature)` over the tokens that pass top-k, then top-p, then min-p.

    It is the distribution that `sample` draws from. A filter always keeps the most likely token,
    and those that tie with the last one that it keeps. NaN counts as `-inf`, and a row with nothing
    above that gives token 0. Each setting is a number, or an array that broadcasts to the rows.

    Args:
      logits: `[..., V]`.
      temperature: 0 puts all the mass on the first of the largest logits.
      top_k: Keep this many tokens. 0 or -1 keeps all.
      top_p: Keep the fewest tokens that hold this share of what top-k left. 1 keeps all.
      min_p: Keep the tokens at least this fraction as likely as the best. 0 keeps all.

    Returns:
      f32 probabilities, `[..., V]`.
    """
    check = Check("sampling_probs")
    logits = _logits(check, logits)
    settings = _settings(check, logits, temperature, top_k, top_p, min_p)
    return dispatch(_SAMPLING_PROBS, logits, *settings, implementation=implementation)


_SAMPLE = Op(references.sample, (kernels.SAMPLE,), axes=f"...v, ...u, {_SETTINGS} -> ...")


def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """One token for each row, drawn from `sampling_probs(logits, ...)`. Temperature 0 is argmax.

    Args:
      key: One PRNG key, or `[...]`, one for each row. A row's token then depends on nothing else in
        the batch. For a seeded request, use `fold_in(key(seed), position)`.
      logits: `[..., V]`.

    Returns:
      int32 token ids, `[...]`.
    """
    check = Check("sample")
    logits = _logits(check, logits)
    settings = _settings(check, logits, temperature, top_k, top_p, min_p)
    uniforms = _uniforms(check, key, logits.shape[:-1])
    return dispatch(_SAMPLE, logits, uniforms, *settings, implementation=implementation)


_APPLY_PENALTIES = Op(
    logit_references.apply_penalties,
    (kernels.APPLY_PENALTIES,),
    axes="...v, ...p, ...o, ...?, ...?, ...? -> ...v",
)


def apply_penalties(
    logits: ArrayLike,
    prompt_tokens: ArrayLike,
    output_tokens: ArrayLike,
    *,
    repetition: ArrayLike = 1.0,
    frequency: ArrayLike = 0.0,
    presence: ArrayLike = 0.0,
    implementation: Implementation | None = None,
) -> Array:
    """`l / repetition if l > 0 else l * repetition`, less `frequency * count + presence`, in f32.

    As in vLLM, the first is for a token that is in the prompt or the output, and the second for one
    that is in the output `count` times. Each setting is a number, or broadcasts to the rows.

    Args:
      logits: `[..., V]`.
      prompt_tokens: `[..., P]`, whose leading axes broadcast to the rows. An id outside the
        vocabulary, such as -1, is padding.
      output_tokens: `[..., O]`, likewise. To verify drafts, give each position those before it too.
      repetition: Above 0. In a JAX array, any other value turns it off.
    """
    check = Check("apply_penalties")
    logits, limits = _logits(check, logits), jnp.finfo(jnp.float32)
    rows, tiny, most = logits.shape[:-1], float(limits.tiny), float(limits.max)

    def history(name: str, value: ArrayLike) -> Array:
        is_empty_list = isinstance(value, list) and not value
        tokens = check.integers(name, np.zeros(0, np.int32) if is_empty_list else value)
        check.that(tokens.ndim > 0, name, "have an axis of tokens", "a scalar")
        return check.broadcast(name, tokens, "row", (*rows, tokens.shape[-1]))

    return dispatch(
        _APPLY_PENALTIES,
        logits,
        history("prompt_tokens", prompt_tokens),
        history("output_tokens", output_tokens),
        check.per_row("repetition", repetition, rows, jnp.float32, at_least=tiny, at_most=most),
        check.per_row("frequency", frequency, rows, jnp.float32, at_least=-most, at_most=most),
        check.per_row("presence", presence, rows, jnp.float32, at_least=-most, at_most=most),
        implementation=implementation,
    )


_TOKEN_LOGPROBS = Op(
    logit_references.token_logprobs,
    (kernels.TOKEN_LOGPROBS,),
    axes="...v, ... -> ..., ..., ...k, ...k",
)


def token_logprobs(
    logits: ArrayLike,
    tokens: ArrayLike,
    *,
    top: int = 0,
    implementation: Implementation | None = None,
) -> LogProbs:
    """`log_softmax(logits)` in f32 at `tokens`, their ranks, and each row's `top` likeliest.

    They are of the logits as given. vLLM reports the model's own, before penalties, temperature and
    filters. NaN counts as `-inf`, as does the logit of a token outside the vocabulary.

    Args:
      logits: `[..., V]`.
      tokens: `[...]`. For a prompt, row `t` scores token `t + 1`.
      top: From 0 to V.
    """
    check = Check("token_logprobs")
    logits, top = _logits(check, logits), check.integer("top", top)
    check.that(0 <= top <= logits.shape[-1], "top", f"be from 0 to {logits.shape[-1]}", top)
    tokens = check.integers("tokens", tokens, shape=logits.shape[:-1])
    results = dispatch(_TOKEN_LOGPROBS, logits, tokens, top=top, implementation=implementation)
    return LogProbs(*results)


def _uniforms(check: Check, value: ArrayLike, rows: tuple[int, ...]) -> Array:
    """Two for each row. With a key of its own, a row's are those that it would get alone.

    JAX's default kind of key stands in for them, since the kernel can draw from it by itself.
    """
    key = check.key("key", value, rows)
    kind = str(jax.random.key_impl(key))  # Under vmap, RBG draws every row from the first key.
    is_default = kind == "threefry2x32" and jax.threefry_partitionable.value
    if is_default and (key.ndim or all(size == 1 for size in rows)):
        return jax.random.key_data(key).reshape(*rows, 2)
    if key.ndim == 0:
        return jax.random.uniform(key, (*rows, 2), jnp.float32)
    check.that("rbg" not in kind, "key", "be of a kind whose rows are independent", kind)
    return references.uniforms_of(key)


def _logits(check: Check, value: ArrayLike) -> Array:
    logits = check.floats("logits", value)
    check.that(logits.shape[-1] != 0, "logits", "have at least one token", f"shape {logits.shape}")
    return logits


def _settings(
    check: Check, logits: Array, temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> tuple[Array | None, ...]:
    def per_row(name: str, value: Any, dtype: Any, low: float, high: float) -> Array:
        return check.per_row(name, value, logits.shape[:-1], dtype, at_least=low, at_most=high)

    return (
        per_row("temperature", temperature, jnp.float32, 0, math.inf),
        None if top_k is None else per_row("top_k", top_k, jnp.int32, -1, math.inf),
        None if top_p is None else per_row("top_p", top_p, jnp.float32, 0, 1),
        None if min_p is None else per_row("min_p", min_p, jnp.float32, 0, 1),
    )
