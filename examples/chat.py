"""A model's chat template, rendered as transformers renders it."""

import json
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from examples.hub import CheckpointError, read_json, read_text

Messages = list[dict[str, Any]]


def as_chat(folder: Path, message: str) -> str | None:
    """`message` as the user's turn in the model's chat template, or None if it has none."""
    render = load_template(folder)
    return render([{"role": "user", "content": message}]) if render else None


def load_template(folder: Path) -> Callable[[Messages], str] | None:
    """A function from a conversation to the prompt for the model's next turn."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    file = folder / "chat_template.jinja"
    source = read_text(file) if file.exists() else settings.get("chat_template")
    source = source or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(source, list):
        named = {entry["name"]: entry["template"] for entry in source}
        if (source := named.get("default")) is None:
            raise CheckpointError(f"none of the chat templates {list(named)} is named 'default'")
    if source is None:
        return None
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    given = _special_tokens(folder, settings) | {"tools": None, "documents": None}
    compiled = cache(environment.from_string)  # A broken template fails only those who use it.

    def render(messages: Messages) -> str:
        try:
            return compiled(source).render(given, messages=messages, add_generation_prompt=True)
        except (TemplateError, TypeError) as error:
            raise CheckpointError(f"the chat template in {folder} failed: {error}") from error

    return render


def _special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """A token that is null is undefined. Configs without their added tokens are the older kind."""
    older = read_json(folder / "special_tokens_map.json", optional=True)
    named = older | settings if "added_tokens_decoder" in settings else settings | older
    if isinstance(extra := named.get("extra_special_tokens"), dict):
        named |= extra
    texts = {k: x.get("content") if isinstance(x, dict) else x for k, x in named.items()}
    return {k: text for k, text in texts.items() if k.endswith("_token") and isinstance(text, str)}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
