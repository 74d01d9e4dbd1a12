"""Reading the files of a Hugging Face checkpoint."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from jax import Array
from jax.typing import DTypeLike
from tokenizers import Tokenizer

import pallas_ops as po

DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32}
"""What the scripts offer to load weights as."""

_WEIGHTS = "*model*.safetensors"  # AutoGPTQ writes gptq_model-4bit-128g.safetensors.


class CheckpointError(ValueError):
    """A checkpoint that cannot be found, read or run."""


@contextmanager
def refusals() -> Iterator[None]:
    """Raises the library's errors about a checkpoint as `CheckpointError`."""
    try:
        yield
    except ValueError as error:
        raise CheckpointError(str(error)) from error


class Tensors:
    """A checkpoint's weights that are yet to be taken. Each is read from its file only then."""

    def __init__(
        self, folder: Path, dtype: DTypeLike, rename: Callable[[str], str], sharding: Any = None
    ) -> None:
        with refusals():
            stored = po.open_weights(folder, dtype=dtype, shardings=sharding)
        self._left = {rename(name): read for name, read in stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str) -> Any:
        with refusals():
            return self._left.pop(name)()

    def discard(self, *patterns: str) -> None:
        for name in [x for x in self._left if any(re.search(own, x) for own in patterns)]:
            del self._left[name]

    def refuse_unread(self) -> None:
        """AutoGPTQ writes a bias of zeros where the model has none, so those are let pass."""
        unread = [x for x in list(self._left) if not x.endswith(".bias") or self.take(x).any()]
        if unread:
            more = f" and {len(unread) - 4} more" * (len(unread) > 4)
            raise CheckpointError(
                f"unsupported tensors, which nothing reads: {', '.join(unread[:4])}{more}"
            )


def locate(name: str, check_config: Callable[[Path], object]) -> Path:
    """The folder `name`, or a download of the model of that name if its config passes."""
    if Path(name).is_dir():
        return Path(name)
    try:
        check_config(Path(snapshot_download(name, allow_patterns=["*config.json"])))
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", _WEIGHTS]))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        raise CheckpointError(
            f"{name!r} is not a folder, and downloading it failed: {error}"
        ) from error


def read_config(folder: Path, model_types: list[str], supported: dict[str, Any]) -> dict[str, Any]:
    """`supported` has the only value of each setting that the model implements."""
    settings = read_json(folder / "config.json")
    check_architecture(settings, model_types)
    check_fixed(settings, supported)
    return settings


def check_architecture(settings: dict[str, Any], model_types: Collection[str]) -> None:
    if str(settings.get("model_type")) not in model_types:
        raise CheckpointError(
            f"unsupported architecture {settings.get('model_type')!r}: this example runs models "
            f"whose config.json has one of these as its model_type: {', '.join(model_types)}"
        )


def check_fixed(settings: dict[str, Any], fixed: dict[str, Any]) -> None:
    """`fixed` has the only value that the model implements of each setting, or of its items."""
    for part in (settings, settings.get("rope_parameters"), settings.get("rope_scaling")):
        for key, value in fixed.items():
            given = (part or {}).get(key)
            if any(x not in (value, None) for x in (given if isinstance(given, list) else [given])):
                raise CheckpointError(f"unsupported {key} {given!r}: it must be {value!r}")


def rope_settings(settings: dict[str, Any], kind: str | None = None) -> dict[str, Any]:
    """The rope settings for a kind of layer, from a config in the newer style or the older."""

    def spelt(given: Any) -> dict[str, Any]:
        own = (given or {}).get(kind, given) or {}
        if any(isinstance(value, dict) for value in own.values()):
            raise CheckpointError(f"unsupported rope_parameters for each of {list(own)}")
        return {"rope_type" if key == "type" else key: x for key, x in own.items() if x is not None}

    newer, older = spelt(settings.get("rope_parameters")), spelt(settings.get("rope_scaling"))
    if newer and any(newer.get(key) != value for key, value in older.items()):
        raise CheckpointError(f"rope_scaling {older} contradicts rope_parameters {newer}: keep one")
    outer = ["rope_theta", "partial_rotary_factor", "original_max_position_embeddings"]
    outer.append("max_position_embeddings")
    usual = {key: settings[key] for key in outer if settings.get(key) is not None}
    return {"rope_type": "default"} | usual | older | newer


def rope_table(settings: dict[str, Any], head_dim: int, kind: str | None = None) -> Array:
    """M-RoPE's sections are left out, since a text's three positions are equal."""
    scaling = {k: x for k, x in rope_settings(settings, kind).items() if not k.startswith("mrope")}
    if scaling["rope_type"] != "proportional":
        head_dim = int(head_dim * scaling.pop("partial_rotary_factor", 1))
    return po.rope_cache(settings["max_position_embeddings"], head_dim, scaling=scaling)


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
    tokenizer.no_truncation()  # Both are often left set from training.
    tokenizer.no_padding()
    return tokenizer


def read_weights(folder: Path, dtype: DTypeLike) -> dict[str, Any]:
    with refusals():
        return po.load_weights(folder, dtype=dtype)


def read_text(file: Path) -> str:
    """Lines end in LF or CRLF. A carriage return alone is part of its line."""
    try:
        return file.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {file}: {error}") from error


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        value = {} if optional and not file.exists() else json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} must hold a JSON object, got {json.dumps(value)[:40]}")
    return value
