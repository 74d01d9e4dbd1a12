"""Embeds a file of texts with ModernBERT on pallas-ops, or fills in the masks of one text."""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tokenizers import Tokenizer
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

import pallas_ops as po
from examples import hub, modernbert
from examples.modernbert import Model

MODEL, MASK = "answerdotai/ModernBERT-base", "[MASK]"
DEMO = f"The capital of France is {MASK}."

_MOST_TEXTS, _SMALLEST_BUCKET = 256, 256

Texts = Sequence[Sequence[int]]


def buckets(texts: Texts, size: int) -> Iterator[Texts]:
    """Runs of texts with at most `size` tokens. A longer text is a run of its own."""
    start, tokens = 0, 0
    for i, text in enumerate(texts):
        if i > start and (tokens + len(text) > size or i - start == _MOST_TEXTS):
            yield texts[start:i]
            start, tokens = i, 0
        tokens += len(text)
    yield texts[start:]


def pack(texts: Texts) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and the offsets, padded so that few shapes are ever compiled."""
    tokens = np.fromiter(itertools.chain.from_iterable(texts), np.int32)
    rows = max(1 << (len(tokens) - 1).bit_length(), _SMALLEST_BUCKET)
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    return (
        np.pad(tokens, (0, rows - len(tokens)), constant_values=-1),
        np.pad(offsets, (0, _MOST_TEXTS - len(texts)), "edge"),
    )


@jax.jit
def mean_states(model: Model, tokens: Array, cu_seqlens: Array) -> Array:
    row, starts, stops = jnp.arange(len(tokens)), cu_seqlens[:-1, None], cu_seqlens[1:, None]
    shares = ((row >= starts) & (row < stops)) / jnp.maximum(stops - starts, 1)
    return jnp.matmul(shares, modernbert.encode(model, tokens, cu_seqlens), precision="highest")


@jax.jit
def best_fillers(model: Model, tokens: Array, cu_seqlens: Array, masks: Array) -> Sequence[Array]:
    hidden = po.gather_rows(modernbert.encode(model, tokens, cu_seqlens), masks)
    return jax.lax.top_k(jax.nn.softmax(modernbert.logits(model, hidden)), 5)


def tokenize(model: Model, tokenizer: Tokenizer, texts: list[str]) -> Texts:
    ids, most = [text.ids for text in tokenizer.encode_batch(texts)], model.config.max_positions
    for line, tokens in enumerate(ids, 1):
        if len(tokens) > most:
            raise ValueError(f"line {line} has {len(tokens)} tokens, and the model takes {most}")
    return ids


def embed(model: Model, texts: Texts, bucket: int) -> np.ndarray:
    parts = []
    with tqdm(total=sum(map(len, texts)), unit="token", unit_scale=True) as progress:
        for run in buckets(texts, bucket):
            parts.append(np.asarray(mean_states(model, *pack(run)))[: len(run)])
            progress.update(sum(map(len, run)))
    return np.concatenate(parts)


def fill(model: Model, tokenizer: Tokenizer, text: str) -> None:
    [ids] = tokenize(model, tokenizer, [text])
    masks = np.flatnonzero(np.array(ids) == tokenizer.token_to_id(MASK))
    print(text)
    for probs, tokens in zip(*best_fillers(model, *pack([ids]), masks), strict=True):
        words = (tokenizer.decode([token]).strip() for token in tokens.tolist())
        print(", ".join(f"{word} {p:.0%}" for word, p in zip(words, probs.tolist(), strict=True)))


def read_lines(file: Path) -> list[str]:
    text = hub.read_text(file)
    if not text:
        raise ValueError(f"{file} is empty")
    return text.removesuffix("\n").split("\n")


def run(options: argparse.Namespace) -> None:
    lines = options.texts and read_lines(options.texts)
    dtype = options.dtype or ("f32" if jax.default_backend() == "cpu" else "bf16")
    folder = modernbert.locate(options.model)
    model, tokenizer = modernbert.load(folder, hub.DTYPES[dtype]), hub.load_tokenizer(folder)
    # By default a GPU multiplies f32 matrices in TF32.
    with jax.default_matmul_precision("highest" if dtype == "f32" else "default"):
        if not lines:
            return fill(model, tokenizer, options.fill)
        embeddings = embed(model, tokenize(model, tokenizer, lines), options.bucket)
    with options.out.open("wb") as file:
        np.save(file, embeddings)
    print(f"Wrote {len(embeddings)} embeddings of width {embeddings.shape[1]} to {options.out}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    task = parser.add_mutually_exclusive_group().add_argument
    task("texts", nargs="?", type=Path, help="a UTF-8 file with a text on each line")
    task("--fill", default=DEMO, metavar="TEXT", help=f"a text with {MASK} (default: {DEMO})")
    add = parser.add_argument
    add("--out", type=Path, help="a .npy file for the mean hidden state of each line")
    add("--model", default=MODEL, help=f"Hugging Face name, or folder (default: {MODEL})")
    add("--bucket", type=int, default=8192, help="tokens in a batch (default: 8192)")
    add("--dtype", choices=hub.DTYPES, help="default: bf16 on a GPU, else f32")
    options = parser.parse_args(arguments)
    if (options.texts is None) != (options.out is None):
        parser.error("a file of texts and --out go together")
    if options.out and not options.out.parent.is_dir():
        parser.error(f"--out must be in a folder that exists, got {options.out}")
    if options.out and options.out.resolve() == options.texts.resolve():
        parser.error("--out must not be the file of texts")
    if MASK not in options.fill:
        parser.error(f"--fill must have a {MASK}")
    if options.bucket < 1:
        parser.error(f"--bucket must be at least 1, got {options.bucket}")
    try:
        run(options)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
