"""`load_weights`: from a folder of safetensors files to arrays and weights on their devices."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding
from jax.typing import DTypeLike

from pallas_ops.quant.api.stored import put_together
from pallas_ops.quant.api.weight import QuantizedWeight, Weight
from pallas_ops.quant.checkpoint import layers
from pallas_ops.quant.checkpoint.files import Tensor, list_tensors
from pallas_ops.quant.checkpoint.save import METADATA_KEY, VERSION
from pallas_ops.quant.checkpoint.settings import Settings, read_settings
from pallas_ops.runtime import Check

_NEVER_NARROWED = "_scale", "e_score_correction_bias", "A_log", "dt_bias"

_Readers = dict[str, Callable[[], Any]]
_Shardings = Sharding | Mapping[str, Any] | Callable[[str], Any] | None


def load_weights(
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    shardings: _Shardings = None,
) -> dict[str, Weight]:
    """The tensors of a Hugging Face checkpoint or of `save_weights`, by name.

    The tensors of a quantised layer become one weight, "<layer>.weight". They are read a layer at
    a time, so the host never holds the whole model. A setting or a tensor that would change a
    weight and is not applied raises `ValueError`, as does a file that cannot be read.

    Args:
      dtype: Of the plain float tensors. By default each keeps its own. Cache scales, routing biases
        and the decays of linear attention are never narrowed.
      shardings: One for all, or a mapping or a function from a name to one or to None. For a
        quantised weight it is that of the `[..., N, K]` matrix, or a pytree like the weight.
    """
    return {name: load() for name, load in _open("load_weights", folder, dtype, shardings).items()}


def open_weights(
    folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None, shardings: _Shardings = None
) -> dict[str, Callable[[], Weight]]:
    """What `load_weights` gives, with a function that reads each weight in place of the weight.

    So a model can be converted as it is read, and the weights that it does not need are never read.
    """
    return _open("open_weights", folder, dtype, shardings)


def check_quantization(folder: str | os.PathLike[str]) -> None:
    """Raises `ValueError` if `load_weights` would refuse the folder's quantisation settings.

    It reads the JSON files alone, so it can come before the weights are downloaded.
    """
    try:
        read_settings(Path(folder))
    except ValueError as error:
        raise ValueError(f"check_quantization: {error}") from None


def _open(caller: str, folder: Any, dtype: DTypeLike | None, shardings: _Shardings) -> _Readers:
    check = Check(caller)
    dtype = None if dtype is None else check.dtype("dtype", dtype)
    try:
        readers = _readers(Path(folder))
    except ValueError as error:
        raise ValueError(f"{caller}: {error}") from None
    if isinstance(shardings, Mapping):
        unknown = sorted(shardings.keys() - readers.keys())
        check.that(not unknown, "shardings", "name only weights that the checkpoint has", unknown)
        shardings = shardings.get

    def load(name: str) -> Weight:
        sharding = shardings(name) if callable(shardings) else shardings
        try:
            weight = readers[name]()
            if isinstance(weight, QuantizedWeight):
                jax.eval_shape(lambda w: w.checked(Check(type(w).__name__), "weight"), weight)
                sharding = _of_each_array(weight, sharding)
            else:
                weight = _cast(name, weight, dtype)
            return jax.block_until_ready(jax.device_put(weight, sharding))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{caller}: cannot read {name}: {error}") from None

    return {name: partial(load, name) for name in sorted(readers)}


def _readers(folder: Path) -> _Readers:
    settings = read_settings(folder)
    tensors, metadata = list_tensors(folder)
    if METADATA_KEY in metadata:
        return _saved(tensors, json.loads(metadata[METADATA_KEY]))
    return _published(tensors, settings)


def _saved(tensors: dict[str, Tensor], manifest: dict[str, Any]) -> _Readers:
    if manifest.get("version") != VERSION:
        version = manifest.get("version")
        raise ValueError(f"the weights are in version {version}, which needs a later pallas-ops")

    def read(parts: dict[str, Tensor], description: dict[str, Any]) -> QuantizedWeight:
        return put_together({field: x.read() for field, x in parts.items()}, description)

    readers: _Readers = {}
    for name, entry in manifest["quantized"].items():
        parts = {field: tensors.pop(f"{name}:{field}") for field in entry["arrays"]}
        readers[name] = partial(read, parts, entry)
    return readers | {name: tensor.read for name, tensor in tensors.items()}


def _published(tensors: dict[str, Tensor], settings: Settings) -> _Readers:
    def read(layer: str, parts: dict[str, Tensor]) -> QuantizedWeight:
        return layers.convert({end: x.read() for end, x in parts.items()}, settings.of_layer(layer))

    readers: _Readers = {}
    for layer, names in layers.quantised_layers(tensors).items():
        parts = {end: tensors.pop(name) for end, name in names.items()}
        readers[f"{layer}.weight"] = partial(read, layer, parts)
    for name, tensor in tensors.items():
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
        if tensor.dtype.itemsize == 1 if is_float else name.endswith(".weight"):
            raise ValueError(f"{name} holds {tensor.dtype.name} codes, and no scale is beside it")
    return readers | {name: tensor.read for name, tensor in tensors.items()}


def _cast(name: str, x: np.ndarray, dtype: Any) -> np.ndarray:
    """`x` as it is asked for, or as JAX holds it. A value that does not fit is an error."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if dtype is None or not is_float or x.dtype.itemsize == 1:
        dtype = x.dtype
    elif name.endswith(_NEVER_NARROWED) and x.dtype != dtype:
        dtype = np.float32
    with np.errstate(over="ignore"):
        y = x.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
    kept = np.isfinite if is_float else np.asarray
    if y is not x and not np.array_equal(kept(x), kept(y)):
        raise ValueError(f"it has values that do not fit {y.dtype.name}")
    return y


def _of_each_array(weight: QuantizedWeight, sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return sharding
    rank, given = len(weight.shape), tuple(sharding.spec)
    *stack, n, k = given + (None,) * (rank - len(given))
    if len(given) > rank or any(stack[1:]):
        raise ValueError(f"{sharding.spec} must split only N, K and the first of its {rank} axes")
    rows, columns = (k, n) if weight.is_transposed else (n, k)
    specs = weight.partition_specs(rows, columns, stack=stack[0] if stack else None)
    return jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
