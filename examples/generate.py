"""Generates text greedily with a Llama-architecture model that runs on pallas-ops."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

import pallas_ops as po
from examples import checkpoint, llama

DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="Hugging Face name, or folder",
    )
    add("--prompt", default="Why is the sky blue?", help="the user's message")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-new-tokens", type=int, default=64, help="stop after this many")
    add(
        "--dtype",
        choices=DTYPES,
        help="of weights and activations; None is bf16 on a GPU, else f32",
    )
    add("--implementation", choices=["pallas", "xla", "interpret"], help="None is the fastest")
    options = parser.parse_args(arguments)
    if options.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, got {options.max_new_tokens}")
    return options


def generate(options: argparse.Namespace) -> None:
    device = jax.devices()[0]
    dtype = options.dtype or ("f32" if device.platform == "cpu" else "bf16")
    folder = checkpoint.locate(options.model)
    model, tokenizer = (
        checkpoint.load_model(folder, DTYPES[dtype]),
        checkpoint.load_tokenizer(folder),
    )

    chat = None if options.raw else checkpoint.as_chat(folder, options.prompt)
    ids = tokenizer.encode(chat or options.prompt, add_special_tokens=chat is None).ids
    if not ids:
        raise ValueError("the prompt is empty")
    if len(ids) + options.max_new_tokens > model.config.max_positions:
        raise ValueError(
            f"{len(ids)} prompt tokens and {options.max_new_tokens} new ones exceed "
            f"the model's context of {model.config.max_positions}"
        )

    # By default a GPU multiplies f32 matrices in TF32.
    with jax.default_matmul_precision("highest" if dtype == "f32" else "default"):
        prompt = jnp.array(ids, jnp.int32)
        state = llama.prefill(model, prompt, options.max_new_tokens)
        decode = llama.decode.lower(model, state).compile()
        jax.block_until_ready(state)
        start = time.perf_counter()
        state = jax.block_until_ready(decode(model, state))
        seconds = time.perf_counter() - start

    new_tokens = state.tokens[len(ids) : int(state.length)].tolist()
    print(f"{options.prompt}{'' if chat is None else '\n\n'}{tokenizer.decode(new_tokens)}\n")
    rate = (len(new_tokens) - 1) / seconds  # The first one came from the prefill.
    print(f"{len(new_tokens)} new tokens, {rate:.1f} tokens/s ({dtype}, {device.device_kind})\n")
    print(f"Prefill:\n{po.explain(llama.prefill, model, prompt, options.max_new_tokens)}\n")
    print(f"Decode:\n{po.explain(llama.decode, model, state)}")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    try:
        with po.implementation(options.implementation):
            generate(options)
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
