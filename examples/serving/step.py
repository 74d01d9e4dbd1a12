"""One step on the device: a bucket of tokens through the model, and a token for each row."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import pallas_ops as po
from examples import decoder, parallel
from examples.blocks.common import State
from examples.decoder import KVCache, Model


class Rows(NamedTuple):
    """What the device keeps for each row, which serves one request at a time.

    Sampled tokens go straight into `tokens`, so a step never waits for the host to read the last.
    The fields after `prompt_length` are those of a `Request`.
    """

    tokens: Array
    page_table: Array
    prompt_length: Array
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    seed: Array
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array


@partial(jax.jit, static_argnames=("count", "pages"))
def empty(model: Model, count: int, pages: int, row: Rows) -> tuple[Rows, list[State]]:
    """`count` copies of `row`, and the layers' states."""
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), row)
    return parallel.whole(model, rows), decoder.empty_states(model, pages, count)


@partial(jax.jit, donate_argnames="rows")
def assign(rows: Rows, index: int, row: Rows) -> Rows:
    return jax.tree.map(lambda x, own: x.at[index].set(own), rows, row)


@partial(
    jax.jit, static_argnames=("bucket", "penalises", "top"), donate_argnames=("rows", "states")
)
def advance(
    model: Model,
    rows: Rows,
    states: list[State],
    starts: Array,
    counts: Array,
    *,
    bucket: int,
    penalises: bool,
    top: int | None,
) -> tuple[Rows, list[State], Any]:
    """Reads `counts` tokens of each row from `starts` on. A row past its prompt gains a token.

    Returns:
      The rows, the states, and each row's token with its log-probabilities if `top` is not None.
    """
    cu_seqlens, ends = jnp.cumulative_sum(counts, include_initial=True), starts + counts
    cache = KVCache(states, rows.page_table)
    batch = decoder.packed(bucket, cu_seqlens, starts, cache)
    owners = jnp.searchsorted(cu_seqlens[1:], jnp.arange(bucket), "right", method="compare_all")
    hidden, cache = decoder.forward(model, rows.tokens[owners, batch.positions], batch, cache)
    raw = logits = parallel.whole(model, decoder.logits(model, hidden[cu_seqlens[1:] - 1]))

    columns = jnp.arange(rows.tokens.shape[1])
    if penalises:
        is_prompt = columns < rows.prompt_length[:, None]
        logits = po.apply_penalties(
            logits,
            jnp.where(is_prompt, rows.tokens, -1),
            jnp.where(~is_prompt & (columns < ends[:, None]), rows.tokens, -1),
            repetition=rows.repetition_penalty,
            frequency=rows.frequency_penalty,
            presence=rows.presence_penalty,
        )
    keys = jax.vmap(lambda seed, end: jax.random.fold_in(jax.random.key(seed), end))(
        rows.seed, ends
    )
    filters: dict[str, Any] = {"top_k": rows.top_k, "top_p": rows.top_p, "min_p": rows.min_p}
    tokens = po.sample(keys, logits, temperature=rows.temperature, **filters)

    places = jnp.where((counts > 0) & (ends >= rows.prompt_length), ends, len(columns))
    rows = rows._replace(
        tokens=rows.tokens.at[jnp.arange(len(ends)), places].set(tokens, mode="drop")
    )
    rows, results = parallel.whole(
        model, (rows, (tokens, None if top is None else po.token_logprobs(raw, tokens, top=top)))
    )
    return rows, cache.layers, results
