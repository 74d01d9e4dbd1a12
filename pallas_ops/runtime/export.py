"""Lets the library's pytrees be arguments and results of a serialised `jax.export`."""

import dataclasses
import json
from typing import Any

import jax

_TYPES: dict[str, type] = {}


def exportable[T](cls: type[T]) -> type[T]:
    """Lets exported programs take a named tuple, or a dataclass that is a pytree already.

    Exported programs hold the name of the class and the order of its fields, so neither may change.
    """
    name = f"pallas_ops.{cls.__name__}"
    if issubclass(cls, tuple):
        return jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    _TYPES[cls.__name__] = cls
    return jax.export.register_pytree_node_serialization(
        cls, serialized_name=name, serialize_auxdata=_dump, deserialize_auxdata=_load
    )


def _dump(static: Any) -> bytes:
    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            return {"type": type(value).__name__, **vars(value)}
        return value.item()

    return json.dumps(static, default=plain).encode()


def _load(data: bytes) -> Any:
    static = json.loads(data, object_hook=lambda fields: _TYPES[fields.pop("type")](**fields))
    return _as_tuples(static)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
