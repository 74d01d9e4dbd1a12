"""Writes the logits of every position of a text, to check a port against transformers."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

from examples import cli, decoder, parallel
from examples.decoder import KVCache, Model


def all_logits(model: Model, tokens: Sequence[int], chunk: int | None = None) -> np.ndarray:
    """f32 `[T, V]`, from one prefill, or `chunk` tokens at a time through the cache."""
    ids, size = np.array(tokens, np.int32), chunk or len(tokens)
    cache, parts = jax.jit(decoder.empty_cache, static_argnums=(1, 2))(model, 1, len(ids)), []
    for start in range(0, len(ids), size):
        logits, cache = _next_logits(
            model, ids[start : start + size], start if chunk else None, cache
        )
        parts.append(np.asarray(logits))
    return np.concatenate(parts)


@partial(jax.jit, donate_argnames="cache")
def _next_logits(
    model: Model, tokens: Array, start: Array | None, cache: KVCache
) -> tuple[Array, KVCache]:
    if start is None:
        hidden, cache = decoder.prefill(model, tokens, jnp.array([0, len(tokens)]), cache)
    else:
        (hidden,), cache = decoder.extend(model, tokens[None], start[None], cache)
    return parallel.whole(model, decoder.logits(model, hidden)), cache


def token_list(text: str) -> list[int]:
    return [int(token) for token in text.split(",")]


def write(options: argparse.Namespace) -> None:
    _, model = cli.load(options)
    size, most = len(model.embedding), model.config.max_positions
    if outside := [token for token in options.tokens if not 0 <= token < size]:
        raise ValueError(f"--tokens must be from 0 to {size - 1}, got {outside[0]}")
    if len(options.tokens) > most:
        raise ValueError(f"{len(options.tokens)} tokens exceed the model's context of {most}")
    logits = all_logits(model, options.tokens, options.chunk)
    if jax.process_index() == 0:
        with options.out.open("wb") as file:
            np.save(file, logits)
        print(f"Wrote logits of shape {logits.shape} to {options.out}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = cli.parser_for(__doc__)
    add = parser.add_argument
    add("--tokens", type=token_list, required=True, metavar="1,2,3", help="the text's token ids")
    add("--out", type=Path, required=True, help="a .npy file, for f32 [tokens, vocabulary]")
    add("--chunk", type=int, metavar="N", help="tokens at a time (default: all, as one prefill)")
    options = parser.parse_args(arguments)
    if options.chunk is not None and options.chunk < 1:
        parser.error(f"--chunk must be at least 1, got {options.chunk}")
    cli.check_output(parser, options.out)
    cli.run(write, options)


if __name__ == "__main__":
    main()
