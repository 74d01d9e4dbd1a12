"""The files of a checkpoint: which they are, and their tensors one at a time."""

import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


class Tensor(NamedTuple):
    """Where a tensor lies. safetensors cannot give FP8 to NumPy, so NumPy reads the bytes."""

    file: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        values = np.fromfile(self.file, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape)


def warn(message: str) -> None:
    """Warns at the line that called the loader."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))


def read_json(file: Path) -> dict[str, Any]:
    """The object in `file`, or an empty one if there is no such file."""
    if not file.exists(follow_symlinks=False):
        return {}
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object, got {json.dumps(value)[:40]}")
    return value


def visible(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a hidden `._` file beside each one that it copies."""
    return sorted(x for x in folder.iterdir() if x.match(pattern) and not x.name.startswith("."))


def list_tensors(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Every tensor in the folder by name, and the files' metadata."""
    indexed = _indexed(folder)
    every = visible(folder, "*.safetensors")
    files = sorted(set(indexed.values())) or visible(folder, "*model*.safetensors") or every
    if not files:
        raise ValueError(f"{folder} has no .safetensors file")
    if others := [file.name for file in every if file not in files]:
        warn(f"load_weights reads the model in {folder}, and not {others}")

    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for file in files:
        for name, tensor in _tensors_in(file, metadata):
            if name in tensors:
                raise ValueError(f"{name} is in both {tensors[name].file} and {file}")
            tensors[name] = tensor
    if missing := next((name for name in indexed if name not in tensors), None):
        raise ValueError(f"{indexed[missing]} lacks {missing}, which the index says it has")
    return tensors, metadata


def _indexed(folder: Path) -> dict[str, Path]:
    index = folder / "model.safetensors.index.json"
    places = read_json(index).get("weight_map", {})
    if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
        raise ValueError(f"weight_map in {index} must give a file's name for each tensor")
    files = {name: folder / file for name, file in places.items()}
    # Quantisers copy the index of the model that they start from, whose files are then absent.
    return files if any(x.exists(follow_symlinks=False) for x in set(files.values())) else {}


def _tensors_in(file: Path, metadata: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    """Once safetensors has checked a file, its tensors are known to fill the end of it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy") as opened:
            metadata |= opened.metadata() or {}
            views = {name: opened.get_slice(name) for name in opened.offset_keys()}
            types = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in views.items()}
    except (SafetensorError, OSError) as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    end = file.stat().st_size
    for name, (dtype, shape) in reversed(types.items()):
        if dtype not in DTYPES:
            raise ValueError(f"{name} in {file} has the unsupported dtype {dtype}")
        end -= math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
        yield name, Tensor(file, end, np.dtype(DTYPES[dtype]), shape)
