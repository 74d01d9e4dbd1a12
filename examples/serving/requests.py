"""A request, and reading one from a line of JSON."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from examples.chat import Messages
from examples.decoder import Model
from examples.serving.pages import prefix_keys

MOST_LOGPROBS = 20

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 1, 2**31 - 1),
    "temperature": (float, 0, 1e30),
    "top_k": (int, -1, 2**31 - 1),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, 0, 2**32 - 1),
    "repetition_penalty": (float, 1e-30, 1e30),
    "frequency_penalty": (float, -1e30, 1e30),
    "presence_penalty": (float, -1e30, 1e30),
    "logprobs": (int, 0, MOST_LOGPROBS),
}
_PROMPTS = "prompt", "messages", "tokens"


@dataclass(frozen=True, eq=False)
class Request:
    """The prompt's `tokens`, and how to go on from them.

    Attributes:
      stop_tokens: Any of these is the last token.
      logprobs: How many alternatives to report beside each token's log-probability, if any.
    """

    tokens: tuple[int, ...]
    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop_tokens: tuple[int, ...] = ()
    logprobs: int | None = None

    @property
    def positions(self) -> int:
        return len(self.tokens) + self.max_new_tokens

    @cached_property
    def page_keys(self) -> list[bytes]:
        """The prompt is hashed once, though a request that waits looks for pages at every step."""
        return prefix_keys(self.tokens)

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


def fields_of(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the line is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"the line must be a JSON object, got {json.dumps(fields)[:40]}")
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Parser:
    """Turns a line's fields into a request to one model, or says what is wrong with them."""

    model: Model
    tokenizer: Tokenizer | None
    template: Callable[[Messages], str] | None

    def __call__(self, fields: dict[str, Any], default_seed: int) -> Request:
        known = "id", *_PROMPTS, "stop_tokens", *_RANGES
        if unknown := [name for name in fields if name not in known]:
            raise ValueError(f"unknown field {unknown[0]!r}: the fields are {', '.join(known)}")
        settings: dict[str, Any] = {
            name: _number(name, fields[name]) for name in _RANGES if name in fields
        }
        if settings.get("logprobs", 0) > len(self.model.embedding):
            raise ValueError(
                f"logprobs exceeds the {len(self.model.embedding)} tokens of the model"
            )
        if settings.keys() & {"top_k", "top_p", "min_p"}:
            settings.setdefault("temperature", 1.0)
        stop = self._ids("stop_tokens", fields.get("stop_tokens", []))
        settings |= {"stop_tokens": stop + self.model.config.stop_tokens}
        if not (tokens := self._prompt(fields)):
            raise ValueError("the prompt is empty")
        settings.setdefault("seed", default_seed)
        return Request(tokens, **settings)

    def _prompt(self, fields: dict[str, Any]) -> tuple[int, ...]:
        if sum(name in fields for name in _PROMPTS) != 1:
            raise ValueError(f"a request must have exactly one of {', '.join(_PROMPTS)}")
        if "tokens" in fields:
            return self._ids("tokens", fields["tokens"])
        if self.tokenizer is None:
            raise ValueError("the model has no tokenizer.json, so a request must give tokens")
        text = fields.get("prompt")
        if (messages := fields.get("messages")) is not None:
            turns = messages if isinstance(messages, list) and messages else [None]
            if not all(isinstance(x, dict) and {"role", "content"} <= x.keys() for x in turns):
                raise ValueError("messages must be a list of objects with a role and a content")
            if self.template is None:
                raise ValueError(
                    "the model has no chat template, so give a prompt and not messages"
                )
            text = self.template(messages)
        if not isinstance(text, str):
            raise ValueError(f"prompt must be a string, got {json.dumps(text)[:40]}")
        text.encode()  # JSON can hold half of a surrogate pair, which is no character.
        return self._ids("prompt", self.tokenizer.encode(text, add_special_tokens=not messages).ids)

    def _ids(self, name: str, value: Any) -> tuple[int, ...]:
        size = len(self.model.embedding)
        if not isinstance(value, list) or not all(type(x) is int and 0 <= x < size for x in value):
            raise ValueError(f"{name} must be a list of token ids from 0 to {size - 1}")
        return tuple(value)


def _number(name: str, value: Any) -> Any:
    kind, low, high = _RANGES[name]
    if type(value) not in (kind, int) or not low <= value <= high:
        what = "an integer" if kind is int else "a number"
        raise ValueError(
            f"{name} must be {what} from {low} to {high}, got {json.dumps(value)[:40]}"
        )
    return value
