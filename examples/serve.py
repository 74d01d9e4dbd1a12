"""Serves a JSONL file of requests with continuous batching, and writes results as they finish."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from tokenizers import Tokenizer
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

from examples import chat, cli, hub
from examples.blocks.common import PAGE_SIZE, pages_for
from examples.serving import requests
from examples.serving.engine import Engine, Job, Limits

_MOST_TOKENS = 65536


def result_of(job: Job, tokenizer: Tokenizer | None) -> dict[str, Any]:
    result: dict[str, Any] = {"tokens": job.tokens}
    if tokenizer is not None:
        result["text"] = tokenizer.decode(job.tokens[: -1 if job.finish_reason == "stop" else None])
    result |= {"finish_reason": job.finish_reason, "prompt_tokens": len(job.request.tokens)}
    result["cached_tokens"] = job.cached
    return result if job.request.logprobs is None else result | {"logprobs": job.logprobs}


def serve(options: argparse.Namespace) -> None:
    lines = options.requests.read_bytes().split(b"\n")
    folder, model = cli.load(options)
    tokenizer = hub.load_tokenizer(folder) if (folder / "tokenizer.json").exists() else None
    parse = requests.Parser(model, tokenizer, chat.load_template(folder))
    limits = Limits(
        options.batch, options.step_tokens, options.pages or 2**31, options.prefix_cache
    )

    labels, failures = {}, []
    for number, line in enumerate(lines, 1):
        label: dict[str, Any] = {"line": number}
        try:
            if line.decode("utf-8-sig").strip():
                fields = requests.fields_of(line)
                label |= {"id": fields["id"]} if "id" in fields else {}
                limits.check(model, request := parse(fields, default_seed=number))
                labels[request] = label
        except ValueError as error:
            failures.append(label | {"error": str(error)})

    is_first, new_tokens, seconds = jax.process_index() == 0, 0, 0.0
    with open(options.out if is_first else os.devnull, "w", buffering=1) as out:
        out.writelines(f"{json.dumps(failure)}\n" for failure in failures)
        if labels:
            pages = options.pages or default_pages(list(labels), limits.rows)
            engine = Engine(model, replace(limits, pages=pages), list(labels))
            engine.warm_up()
            start = time.perf_counter()
            for job in tqdm(
                engine.run(list(labels)), total=len(labels), unit="request", disable=not is_first
            ):
                out.write(f"{json.dumps(labels[job.request] | result_of(job, tokenizer))}\n")
                new_tokens, seconds = new_tokens + len(job.tokens), time.perf_counter() - start
    if is_first:
        rate = f", {new_tokens / seconds:.1f} new tokens/s" if labels else ""
        print(f"{len(labels)} served and {len(failures)} refused{rate}. Wrote {options.out}")


def default_pages(given: Sequence[requests.Request], rows: int) -> int:
    """Enough for the longest requests to run together, within a limit that one alone may pass."""
    needs = sorted(pages_for(request.positions) for request in given)
    return max(needs[-1], min(sum(needs[-rows:]), _MOST_TOKENS // PAGE_SIZE))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = cli.parser_for(__doc__)
    add = parser.add_argument
    add("requests", type=Path, help="a JSON object on each line: docs/serving.md has the fields")
    add("--out", type=Path, required=True, help="a JSONL file for the results")
    add("--batch", type=int, default=16, help="requests that run at once (default: 16)")
    add("--step-tokens", type=int, default=512, help="tokens in a step, at most (default: 512)")
    add("--pages", type=int, help=f"of {PAGE_SIZE} tokens (default: as needed, up to 4,096)")
    add("--no-prefix-cache", dest="prefix_cache", action="store_false", help="share no pages")
    options = parser.parse_args(arguments)
    if min(options.batch, options.step_tokens, 1 if options.pages is None else options.pages) < 1:
        parser.error("--batch, --step-tokens and --pages must be at least 1")
    cli.check_output(parser, options.out, options.requests)
    cli.run(serve, options)


if __name__ == "__main__":
    main()
