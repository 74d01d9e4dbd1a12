"""Generates text with a Llama, a Qwen3 or a Granite mixture of experts, on pallas-ops."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

import pallas_ops as po
from examples import checkpoint, decoding, hub, llama, matrices, speculation

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help=f"Hugging Face name, or folder (default: {SMALL}; with --draft, {LARGER})")
    add("--prompt", action="append", help="the user's message; give several for a batch")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-new-tokens", type=int, default=64, help="stop after this many (default: 64)")
    add("--dtype", choices=hub.DTYPES, help="default: bf16 for kernels, else f32")
    add("--quantize", choices=matrices.FORMATS, help="round the layers' weights while loading")
    add(
        "--implementation",
        choices=["pallas", "cuda", "xla", "interpret"],
        help="default: the fastest",
    )
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, help="0 is greedy (default: 0, or 1 with a filter)")
    add("--top-k", type=int, help="keep this many tokens")
    add("--top-p", type=float, help="keep the fewest tokens that hold this share of the mass")
    add("--min-p", type=float, help="keep tokens at least this fraction as likely as the best")
    add("--seed", type=int, default=0, help="from 0 to 2**31 - 1 (default: 0)")
    add = parser.add_argument_group("speculative decoding").add_argument
    add(
        "--draft",
        nargs="?",
        const=SMALL,
        metavar="MODEL",
        help=f"a smaller model with the same tokenizer (alone: {SMALL})",
    )
    add("--draft-tokens", type=int, default=4, help="drafts a step, 1 to 64 (default: 4)")

    options = parser.parse_args(arguments)
    if options.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, got {options.max_new_tokens}")
    if not 1 <= options.draft_tokens <= decoding.MOST_DRAFTS:
        parser.error(f"--draft-tokens must be from 1 to 64, got {options.draft_tokens}")
    if not 0 <= options.seed < 2**31:
        parser.error(f"--seed must be from 0 to 2**31 - 1, got {options.seed}")
    options.prompt = options.prompt or ["Why is the sky blue?"]
    if options.model is None:
        options.model = SMALL if options.draft is None else LARGER
    return options


def sampling_of(options: argparse.Namespace) -> decoding.Sampling:
    filters = options.top_k, options.top_p, options.min_p
    default = 0.0 if filters == (None, None, None) else 1.0
    temperature = default if options.temperature is None else options.temperature
    sampling = decoding.Sampling(temperature, *filters)
    # A bad value is refused here, and not after the download.
    jax.eval_shape(lambda: po.sample(jax.random.key(0), jnp.zeros(1), **sampling._asdict()))
    return sampling


def load_draft(name: str, dtype: str, tokenizer: Tokenizer) -> llama.Model:
    folder = checkpoint.locate(name)
    if hub.load_tokenizer(folder).get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"the draft model {name} has another vocabulary than the model")
    return checkpoint.load_model(folder, hub.DTYPES[dtype])


def timed(function: Any, *arguments: Any, **static: Any) -> tuple[Any, float, Any]:
    """The result of a jitted function, its seconds without compiling, and its ops."""
    explanation = po.explain(function, *arguments, **static)
    compiled = function.lower(*arguments, **static).compile()
    jax.block_until_ready(arguments)
    start = time.perf_counter()
    result = jax.block_until_ready(compiled(*arguments))
    return result, time.perf_counter() - start, explanation


def generate(options: argparse.Namespace) -> None:
    device, sampling = jax.devices()[0], sampling_of(options)
    has_kernels = device.platform != "cpu" or options.implementation == "interpret"
    dtype = options.dtype or ("bf16" if has_kernels else "f32")
    folder = checkpoint.locate(options.model, options.quantize)
    model, tokenizer = (
        checkpoint.load_model(folder, hub.DTYPES[dtype], options.quantize),
        hub.load_tokenizer(folder),
    )
    draft = None if options.draft is None else load_draft(options.draft, dtype, tokenizer)

    chats = [None if options.raw else checkpoint.as_chat(folder, text) for text in options.prompt]
    ids = [
        tokenizer.encode(chat or text, add_special_tokens=chat is None).ids
        for chat, text in zip(chats, options.prompt, strict=True)
    ]
    longest = max(map(len, ids))
    if not all(ids):
        raise ValueError("a prompt is empty")
    if longest + options.max_new_tokens > model.config.max_positions:
        raise ValueError(
            f"{longest} prompt tokens and {options.max_new_tokens} new ones exceed "
            f"the model's context of {model.config.max_positions}"
        )

    # By default a GPU multiplies f32 matrices in TF32.
    with jax.default_matmul_precision("highest" if dtype == "f32" else "default"):
        prompts, acceptance = decoding.Prompts.of(ids), ""
        prefill = model, prompts, longest, options.max_new_tokens, sampling, options.seed
        text = decoding.prefill(*prefill)
        if draft is None:
            text, seconds, ops = timed(decoding.decode, model, text, sampling=sampling)
        else:
            state = speculation.start(draft, prompts, text)
            settings = {"drafts": options.draft_tokens, "sampling": sampling}
            state, seconds, ops = timed(speculation.decode, model, draft, state, **settings)
            text, accepted, drafted = state.text, int(state.accepted), int(state.drafted)
            share = accepted / max(drafted, 1)
            acceptance = f"Acceptance rate {share:.0%}: {accepted} of {drafted} drafts\n"

    for i, (prompt, chat) in enumerate(zip(options.prompt, chats, strict=True)):
        new_tokens = text.tokens[i, len(ids[i]) : int(text.lengths[i])].tolist()
        print(f"{prompt}{'' if chat is None else '\n\n'}{tokenizer.decode(new_tokens)}\n")
    count = int(text.lengths.sum()) - len(prompts.tokens)
    rate = (count - len(ids)) / seconds  # The first of each came from the prefill.
    print(f"{count} new tokens, {rate:.1f} tokens/s ({dtype}, {device.device_kind})")
    print(f"{acceptance}\nPrefill:\n{po.explain(decoding.prefill, *prefill)}\n\nDecode:\n{ops}")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    try:
        with po.implementation(options.implementation):
            generate(options)
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
