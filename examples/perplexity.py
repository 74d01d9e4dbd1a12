"""Measures a model's perplexity on a text file, in floats and in each quantised format."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

import pallas_ops as po
from examples import checkpoint, decoder, hub, matrices
from examples.cli import SMALL


def hidden_states(model: decoder.Model, tokens: Array, attention: Callable[..., Array]) -> Array:
    offsets, cache = jnp.array([0, len(tokens)]), decoder.empty_cache(model, 1, len(tokens))
    return decoder.prefill(model, tokens, offsets, cache, attention)[0]


def perplexity(
    model: decoder.Model, windows: np.ndarray, attention: Callable[..., Array] = po.varlen_attention
) -> float:
    """Of each window's tokens but the first, given those before them."""

    @jax.jit
    def mean_surprise(model: decoder.Model, tokens: Array) -> Array:
        logits = decoder.logits(model, hidden_states(model, tokens[:-1], attention))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], 1).mean()

    return math.exp(np.mean([mean_surprise(model, w) for w in tqdm(windows, leave=False)]))


def compare_formats(load: Callable[..., decoder.Model], windows: np.ndarray) -> None:
    for name in (None, *matrices.FORMATS):
        try:
            model = load(name)
        except ValueError as error:
            if name is None:
                raise
            print(f"{name:10} does not fit this model: {error}")
            continue
        print(f"{name or 'as stored':10} {perplexity(model, windows):.2f}", flush=True)
        if name == "fp8":
            print(f"{'W8A8':10} {perplexity(checkpoint.in_w8a8(model), windows):.2f}", flush=True)


def measure(options: argparse.Namespace, compare: Callable[..., None]) -> None:
    text, folder = options.text.read_text(encoding="utf-8-sig"), checkpoint.locate(options.model)
    ids = hub.load_tokenizer(folder).encode(text, add_special_tokens=False).ids
    count = min(len(ids) // options.context, options.windows)
    if count < 1:
        raise ValueError(f"the text has {len(ids)} tokens, and a window needs {options.context}")
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16

    def load(quantize: str | None = None) -> decoder.Model:
        model = checkpoint.load_model(folder, dtype, quantize)
        if options.context > model.config.max_positions:
            raise ValueError(f"--context exceeds the model's, {model.config.max_positions}")
        return model

    print(f"{count} windows of {options.context} tokens, {jnp.dtype(dtype)} activations")
    compare(load, np.array(ids[: count * options.context], np.int32).reshape(count, -1))


def main(
    arguments: Sequence[str] | None = None,
    compare: Callable[..., None] = compare_formats,
    description: str | None = __doc__,
) -> None:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add("--model", default=SMALL, help=f"Hugging Face name, or folder (default: {SMALL})")
    add("--context", type=int, default=1024, help="tokens in a window (default: 1024)")
    add("--windows", type=int, default=16, help="stop after this many (default: 16)")
    options = parser.parse_args(arguments)
    if options.context < 2 or options.windows < 1:
        parser.error("--context must be at least 2, and --windows at least 1")
    try:
        measure(options, compare)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
