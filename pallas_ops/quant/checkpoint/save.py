"""`save_weights`: arrays and quantised weights in one safetensors file, as they are in memory."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pallas_ops.quant.api.stored import taken_apart
from pallas_ops.quant.api.weight import QuantizedWeight, WeightLike, unwrapped
from pallas_ops.quant.checkpoint.files import DTYPES, list_tensors, visible
from pallas_ops.runtime import Check

VERSION = 1
METADATA_KEY = "pallas_ops"

_FILE = "model.safetensors"


def save_weights(folder: str | os.PathLike[str], weights: Mapping[str, WeightLike]) -> None:
    """Writes `model.safetensors` in `folder`, which `load_weights` reads back bit for bit.

    The file appears whole or not at all. It replaces an earlier save, but never another writer's
    checkpoint. The host holds all the weights while it is written.
    """
    from safetensors.numpy import save_file

    check, folder = Check("save_weights"), Path(folder)
    check.instance("weights", weights, Mapping)
    tensors: dict[str, np.ndarray] = {}
    quantized = {}
    for name, value in weights.items():
        is_name = isinstance(name, str) and ":" not in name and name != "__metadata__"
        check.that(is_name, "weights", "have names that are text without a colon", repr(name))
        if isinstance(weight := unwrapped(value), QuantizedWeight):
            jax.eval_shape(lambda w, name=name: w.checked(check, name), weight)
            arrays, description = taken_apart(weight)
            quantized[name] = description | {"arrays": list(arrays)}
            tensors |= {f"{name}:{field}": _on_host(check, name, x) for field, x in arrays.items()}
        else:
            tensors[name] = _on_host(check, name, weight)

    folder.mkdir(parents=True, exist_ok=True)
    present = [file.name for file in visible(folder, "*.safetensors")]
    is_free = not present or (present == [_FILE] and METADATA_KEY in list_tensors(folder)[1])
    check.that(
        is_free, "folder", "hold no checkpoint but an earlier save", f"{present} in {folder}"
    )
    manifest = json.dumps({"version": VERSION, "quantized": quantized}, default=lambda x: x.item())
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        (file := Path(scratch) / _FILE).touch()
        mode = file.stat().st_mode  # safetensors would leave it to be read by its owner alone.
        save_file(tensors, file, {METADATA_KEY: manifest})
        file.chmod(mode)
        file.replace(folder / _FILE)


def _on_host(check: Check, name: str, value: Any) -> np.ndarray:
    is_number = type(value) in (int, float)
    if not is_number and not hasattr(value, "dtype"):
        raise TypeError(
            f"{check.op}: {name} must be an array or a weight, got {type(value).__name__}"
        )
    x = np.asarray(jax.numpy.asarray(value) if is_number else value, order="C")
    is_kept = x.dtype in DTYPES.values() and x.dtype == jax.dtypes.canonicalize_dtype(x.dtype)
    check.that(is_kept, name, "have a dtype that both safetensors and JAX hold", x.dtype)
    return x
