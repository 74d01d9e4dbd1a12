"""Another version of the library, imported beside this one so that one run can time both."""

import importlib
import inspect
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import jax.numpy as jnp

import pallas_ops as po

_NAME = "pallas_ops_baseline"


def load(checkout: Path, scratch: Path) -> ModuleType:
    """Imports the package in `checkout` under another name, from a copy in `scratch`."""
    package = shutil.copytree(checkout / "pallas_ops", scratch / _NAME)
    for file in package.rglob("*.py"):
        file.write_text(re.sub(r"\bpallas_ops\b", _NAME, file.read_text()))
    sys.path.insert(0, str(scratch))
    importlib.import_module(f"{_NAME}.check.cases")
    return sys.modules[_NAME]


def called_as_today(library: ModuleType) -> SimpleNamespace:
    """The names of another version, for a model that is written against this one.

    An argument that has its default is left out, since that version may lack it.
    """

    def call(name: str, *arrays: Any, **options: Any) -> Any:
        known = inspect.signature(getattr(po, name)).parameters
        given = {k: x for k, x in options.items() if not _is_default(x, known[k].default)}
        if (
            "out_dtype"
            in given.keys() - inspect.signature(getattr(library, name)).parameters.keys()
        ):
            return jnp.matmul(arrays[0], arrays[1].T, preferred_element_type=given["out_dtype"])
        if name == "linear" and isinstance(arrays[1], po.MarlinWeight):
            x, weight = arrays[0], library.MarlinWeight(**vars(arrays[1]))
            if "quantize_input" in inspect.signature(library.linear).parameters:
                return library.linear(x, weight, **given)
            # That version's `linear` takes floats alone.
            if "norm" in given:
                x = library.rms_norm(x, given.pop("norm"), eps=given.pop("eps", 1e-6))
            return library.marlin_matmul(x, weight, **given)
        return getattr(library, name)(*arrays, **given)

    ops = {name: partial(call, name) for name, x in vars(po).items() if inspect.isfunction(x)}
    return SimpleNamespace(**vars(po) | ops)


def _is_default(value: Any, default: Any) -> bool:
    return isinstance(value, type(default)) and value == default
