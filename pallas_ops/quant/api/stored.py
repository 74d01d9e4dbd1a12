"""A quantised weight as named arrays and a versioned description, for whatever stores it."""

import dataclasses
import importlib.util
import json
from typing import Any

import jax

from pallas_ops.quant.api.weight import QuantizedWeight
from pallas_ops.runtime import exportable

VERSION = 1

_TYPES: dict[str, type[QuantizedWeight]] = {}


def weight_type[T: QuantizedWeight](cls: type[T]) -> type[T]:
    """Makes a dataclass a pytree that `save_weights`, `jax.export` and Flax can store."""
    _TYPES[cls.__name__] = exportable(jax.tree_util.register_dataclass(cls))
    if importlib.util.find_spec("flax"):
        from flax.serialization import register_serialization_state

        register_serialization_state(cls, _to_flax, _from_flax)
    return cls


def taken_apart(weight: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that hold arrays, and a description of the rest that JSON can hold."""
    fields = dataclasses.fields(weight)
    static = {f.name: getattr(weight, f.name) for f in fields if f.metadata.get("static")}
    arrays = {name: x for name, x in vars(weight).items() if name not in static and x is not None}
    return arrays, {"version": VERSION, "type": type(weight).__name__, "static": static}


def put_together(arrays: dict[str, Any], description: dict[str, Any]) -> QuantizedWeight:
    kind, version = description["type"], description["version"]
    if version != VERSION or kind not in _TYPES:
        raise ValueError(f"a {kind} in version {version} of its format needs a later pallas-ops")
    return _TYPES[kind](**arrays, **description["static"])


def _to_flax(weight: QuantizedWeight) -> dict[str, Any]:
    arrays, description = taken_apart(weight)
    return arrays | {"format": json.dumps(description, default=lambda x: x.item())}


def _from_flax(target: QuantizedWeight, state: dict[str, Any]) -> QuantizedWeight:
    arrays = dict(state)
    return put_together(arrays, json.loads(arrays.pop("format")))
