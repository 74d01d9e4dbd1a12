"""Measures a model's perplexity on a text file, in floats and in each quantised format."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

from examples import checkpoint, hub, llama, matrices
from examples.generate import SMALL


@jax.jit
def mean_surprise(model: llama.Model, tokens: Array) -> Array:
    """Of each token but the first, given those before it, in nats."""
    offsets, cache = jnp.array([0, len(tokens) - 1]), llama.empty_cache(model, 1, len(tokens))
    hidden, _ = llama.prefill(model, tokens[:-1], offsets, cache)
    log_probs = jax.nn.log_softmax(llama.logits(model, hidden))
    return -jnp.take_along_axis(log_probs, tokens[1:, None], 1).mean()


def measure(options: argparse.Namespace) -> None:
    text, folder = options.text.read_text(encoding="utf-8-sig"), checkpoint.locate(options.model)
    ids = hub.load_tokenizer(folder).encode(text, add_special_tokens=False).ids
    count = min(len(ids) // options.context, options.windows)
    if count < 1:
        raise ValueError(f"the text has {len(ids)} tokens, and a window needs {options.context}")
    windows = np.array(ids[: count * options.context], np.int32).reshape(count, -1)
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    print(f"{count} windows of {options.context} tokens, {jnp.dtype(dtype)} activations")
    for name in (None, *matrices.FORMATS):
        model = checkpoint.load_model(folder, dtype, name)
        if options.context > model.config.max_positions:
            raise ValueError(f"--context exceeds the model's, {model.config.max_positions}")
        total = sum(float(mean_surprise(model, w)) for w in tqdm(windows, leave=False))
        print(f"{name or 'as stored':10} {math.exp(total / count):.2f}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add("--model", default=SMALL, help=f"Hugging Face name, or folder (default: {SMALL})")
    add("--context", type=int, default=1024, help="tokens in a window (default: 1024)")
    add("--windows", type=int, default=16, help="stop after this many (default: 16)")
    options = parser.parse_args(arguments)
    if options.context < 2 or options.windows < 1:
        parser.error("--context must be at least 2, and --windows at least 1")
    try:
        measure(options)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
