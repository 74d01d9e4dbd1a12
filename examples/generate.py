"""Generates text with any model that the decoder runs, on pallas-ops."""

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
from examples import chat, checkpoint, cli, decoding, hub, parallel, speculation
from examples.cli import LARGER, SMALL
from examples.decoder import Model


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.parser_for(__doc__, f"{SMALL}; with --draft, {LARGER}")
    add = parser.add_argument
    add("--prompt", action="append", help="the user's message; give several for a batch")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-new-tokens", type=int, default=64, help="stop after this many (default: 64)")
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
    add(
        "--draft-branches", type=int, default=1, help="a tree, with this many choices at each depth"
    )

    options = parser.parse_args(arguments)
    if options.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, got {options.max_new_tokens}")
    if not 1 <= options.draft_tokens <= decoding.MOST_DRAFTS:
        parser.error(f"--draft-tokens must be from 1 to 64, got {options.draft_tokens}")
    branches, most = options.draft_branches, (speculation.MOST_NODES - 1) // options.draft_tokens
    if branches != 1 and not (options.draft and 1 < branches <= most):
        parser.error(
            f"--draft-branches needs --draft, and may be up to {max(most, 1)}, got {branches}"
        )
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


def load_draft(options: argparse.Namespace, tokenizer: Tokenizer) -> Model:
    folder = checkpoint.locate(name := options.draft)
    if hub.load_tokenizer(folder).get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"the draft model {name} has another vocabulary than the model")
    return checkpoint.load_model(folder, hub.DTYPES[options.dtype], mesh=options.mesh)


def timed(function: Any, *arguments: Any, **static: Any) -> tuple[Any, float, Any]:
    """The result of a jitted function, its seconds without compiling, and its ops."""
    explanation = po.explain(function, *arguments, **static)
    compiled = function.lower(*arguments, **static).compile()
    jax.block_until_ready(arguments)
    start = time.perf_counter()
    result = jax.block_until_ready(compiled(*arguments))
    return result, time.perf_counter() - start, explanation


def generate(options: argparse.Namespace) -> None:
    sampling = sampling_of(options)
    folder, model = cli.load(options)
    tokenizer = hub.load_tokenizer(folder)
    draft = None if options.draft is None else load_draft(options, tokenizer)

    chats = [None if options.raw else chat.as_chat(folder, text) for text in options.prompt]
    ids = [
        tokenizer.encode(turn or text, add_special_tokens=turn is None).ids
        for turn, text in zip(chats, options.prompt, strict=True)
    ]
    longest = max(map(len, ids))
    if not all(ids):
        raise ValueError("a prompt is empty")
    if longest + options.max_new_tokens > model.config.max_positions:
        raise ValueError(
            f"{longest} prompt tokens and {options.max_new_tokens} new ones exceed "
            f"the model's context of {model.config.max_positions}"
        )

    prompts, acceptance = decoding.Prompts.of(ids), ""
    prefill = model, prompts, longest, options.max_new_tokens, sampling, options.seed
    text = decoding.prefill(*prefill)
    if draft is None:
        text, seconds, ops = timed(decoding.decode, model, text, sampling=sampling)
    else:
        state = speculation.start(draft, prompts, text)
        shape = {"drafts": options.draft_tokens, "branches": options.draft_branches}
        state, seconds, ops = timed(
            speculation.decode, model, draft, state, **shape, sampling=sampling
        )
        text, accepted, drafted = state.text, int(state.accepted), int(state.drafted)
        share = accepted / max(drafted, 1)
        acceptance = f"Acceptance rate {share:.0%}: {accepted} of {drafted} drafts\n"

    tokens, lengths = jax.device_get(jax.jit(parallel.whole)(model, (text.tokens, text.lengths)))
    if jax.process_index() != 0:
        return
    for i, (prompt, turn) in enumerate(zip(options.prompt, chats, strict=True)):
        new_text = tokenizer.decode(tokens[i, len(ids[i]) : lengths[i]].tolist())
        print(f"{prompt}{'' if turn is None else '\n\n'}{new_text}\n")
    count = int(lengths.sum()) - len(prompts.tokens)
    rate = (count - len(ids)) / seconds  # The first of each came from the prefill.
    print(
        f"{count} new tokens, {rate:.1f} tokens/s ({options.dtype}, {jax.devices()[0].device_kind})"
    )
    print(f"{acceptance}\nPrefill:\n{po.explain(decoding.prefill, *prefill)}\n\nDecode:\n{ops}")


def main(arguments: Sequence[str] | None = None) -> None:
    cli.run(generate, parse(arguments))


if __name__ == "__main__":
    main()
