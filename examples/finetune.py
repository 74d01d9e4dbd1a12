"""Trains a LoRA adapter over a frozen 4-bit model, on a text file whose documents are packed."""

import argparse
import itertools
import math
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

import pallas_ops as po
from examples import cli, decoder, hub, lora
from examples.decoder import Model

_MOST_TEXTS, _LOGIT_ROWS = 64, 512


def batches(
    texts: Sequence[Sequence[int]], size: int, seed: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Endless buckets of inputs, the tokens that follow them, and offsets. -1 pads both."""
    rng = np.random.default_rng(seed)
    shuffled = (texts[i] for _ in itertools.count() for i in rng.permutation(len(texts)).tolist())
    text = next(shuffled)
    while True:
        (inputs, targets), offsets = np.full((2, size), -1, np.int32), [0]
        while len(offsets) <= _MOST_TEXTS and (end := offsets[-1] + len(text) - 1) <= size:
            inputs[offsets[-1] : end], targets[offsets[-1] : end] = text[:-1], text[1:]
            offsets.append(end)
            text = next(shuffled)
        yield inputs, targets, np.pad(offsets, (0, _MOST_TEXTS + 1 - len(offsets)), "edge")


def loss(
    adapter: lora.Adapter, model: Model, inputs: Array, targets: Array, offsets: Array
) -> Array:
    """The mean cross-entropy. Only a few rows of logits exist at a time."""
    cache = decoder.empty_cache(model, len(offsets) - 1, 1)  # Nothing reads it.
    batch = decoder.packed(len(inputs), offsets, jnp.zeros_like(offsets[1:]), cache)
    batch, adapted = batch._replace(attention=po.varlen_attention), lora.apply(model, adapter)
    hidden, _ = decoder.forward(adapted, inputs, batch, cache, recomputes=True)

    @jax.checkpoint
    def surprise(row: tuple[Array, Array]) -> Array:
        return -jax.nn.log_softmax(decoder.logits(model, row[0]))[row[1]]

    return lax.map(surprise, (hidden, targets), batch_size=_LOGIT_ROWS).mean(where=targets >= 0)


@partial(jax.jit, static_argnames="optimizer", donate_argnames=("adapter", "state"))
def step(optimizer: Any, adapter: Any, state: Any, model: Model, *batch: Array) -> Any:
    value, gradient = jax.value_and_grad(loss)(adapter, model, *batch)
    updates, state = optimizer.update(gradient, state, adapter)
    return optax.apply_updates(adapter, updates), state, value


def read_texts(
    options: argparse.Namespace, text: str, folder: Path, model: Model
) -> list[list[int]]:
    """Blank lines part the documents. One that is too long is cut, and loses no token."""
    documents = [x for x in re.split(r"\n\s*\n", text.strip()) if x]
    end, most = model.config.stop_tokens[:1], min(options.tokens, model.config.max_positions)
    ids = [[*x.ids, *end] for x in hub.load_tokenizer(folder).encode_batch(documents)]
    return [x[i : i + most + 1] for x in ids for i in range(0, len(x) - 1, most)]


def train(options: argparse.Namespace) -> None:
    text, resumed = hub.read_text(options.text), options.adapter and lora.load(options.adapter)
    if options.out.exists() and any(options.out.iterdir()):
        lora.load(options.out)  # Only an earlier adapter may be replaced.
    options.adapter = None
    folder, model = cli.load(options)
    if not (texts := read_texts(options, text, folder, model)):
        raise ValueError(f"{options.text} has no document of two tokens or more")
    adapter = resumed or lora.initial(jax.random.key(options.seed), model, options.rank)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(options.learning_rate))
    state, losses = optimizer.init(adapter), []
    with tqdm(
        itertools.islice(batches(texts, options.tokens, options.seed), options.steps),
        total=options.steps,
        unit="step",
    ) as progress:
        for batch in progress:
            adapter, state, value = step(optimizer, adapter, state, model, *batch)
            losses.append(float(value))
            if not math.isfinite(losses[-1]):
                raise ValueError(
                    f"the loss is {value} at step {len(losses)}: lower --learning-rate"
                )
            progress.set_postfix(loss=f"{value:.3f}")
    lora.save(options.out, adapter)
    flags = f" --quantize {options.quantize}" * bool(options.quantize)
    flags += " --quantize-input" * options.quantize_input
    print(f"Loss {losses[0]:.3f} at the first step, and {losses[-1]:.3f} at the last.")
    print(f"Give generate.py the same --model, and --adapter {options.out}{flags}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = cli.parser_for(__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file, with a blank line between documents")
    add("--out", type=Path, required=True, metavar="FOLDER", help="for the adapter")
    add("--as-stored", action="store_true", help="keep the checkpoint's weights, and not int4")
    add("--steps", type=int, default=100, help="default: 100")
    add("--tokens", type=int, default=1024, help="in a step (default: 1024)")
    add("--rank", type=int, default=8, help="unless --adapter is trained further (default: 8)")
    add("--learning-rate", type=float, default=1e-3, help="Adam's (default: 0.001)")
    add("--seed", type=int, default=0, help="for the adapter and the order (default: 0)")
    options = parser.parse_args(arguments)
    if min(options.steps, options.tokens, options.rank) < 1 or not options.learning_rate > 0:
        parser.error("--steps, --tokens, --rank and --learning-rate must be positive")
    if options.tensor_parallel != 1 or (options.as_stored and options.quantize):
        parser.error("it trains on one device, and takes only one of --as-stored and --quantize")
    options.quantize = None if options.as_stored else options.quantize or "int4"
    cli.run(train, options)


if __name__ == "__main__":
    main()
