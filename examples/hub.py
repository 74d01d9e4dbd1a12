"""Reading the files of a Hugging Face checkpoint."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from jax.typing import DTypeLike
from tokenizers import Tokenizer

import pallas_ops as po

DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32}
"""What the scripts offer to load weights as."""

_WEIGHTS = "*model*.safetensors"  # AutoGPTQ writes gptq_model-4bit-128g.safetensors.


class CheckpointError(ValueError):
    """A checkpoint that cannot be found, read or run."""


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
    if settings.get("model_type") not in model_types:
        known = " or ".join(map(repr, model_types))
        raise CheckpointError(
            f"unsupported architecture {settings.get('model_type')!r}: "
            f"this example runs models whose config.json has model_type {known}"
        )
    for key, value in supported.items():
        if settings.get(key, value) != value:
            raise CheckpointError(f"unsupported {key} {settings[key]!r}: it must be {value!r}")
    return settings


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str(json.dumps(read_json(folder / "tokenizer.json")))
    tokenizer.no_truncation()  # Both are often left set from training.
    tokenizer.no_padding()
    return tokenizer


def read_weights(folder: Path, dtype: DTypeLike) -> dict[str, Any]:
    try:
        return po.load_weights(folder, dtype=dtype)
    except ValueError as error:
        raise CheckpointError(str(error)) from error


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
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
