"""LoRA: a low-rank change to each layer's projections before and after its attention."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_ops as po
from examples.decoder import Adapted, Model

VERSION = 1

Adapter = dict[str, Array]
"""f32 `<matrix>.down` of `[rank, in]` and `<matrix>.up` of `[out, rank]`, for each matrix."""


def initial(key: Array, model: Model, rank: int) -> Adapter:
    """An adapter that changes nothing yet."""
    adapter: Adapter = {}
    for i, (name, (outputs, inputs)) in enumerate(_shapes(model).items()):
        down = jax.random.normal(jax.random.fold_in(key, i), (rank, inputs)) * inputs**-0.5
        adapter |= {f"{name}.down": down, f"{name}.up": jnp.zeros((outputs, rank))}
    return adapter


def apply(model: Model, adapter: Adapter) -> Model:
    rank = next(x.shape[0] for name, x in adapter.items() if name.endswith(".down"))
    wanted = jax.eval_shape(lambda: initial(jax.random.key(0), model, rank))
    for name in sorted(wanted.keys() | adapter.keys()):
        own, needed = (x[name].shape if name in x else None for x in (adapter, wanted))
        if own != needed:
            raise ValueError(f"the adapter is for another model: its {name} is {own}, not {needed}")

    def adapted(name: str, frozen: Any) -> Adapted:
        return Adapted(frozen, adapter[f"{name}.down"], adapter[f"{name}.up"])

    layers = [
        replace(
            layer,
            qkv=[adapted(f"{i}.qkv.{j}", w) for j, w in enumerate(layer.qkv)],
            attention_out=adapted(f"{i}.out", layer.attention_out),
        )
        for i, layer in enumerate(model.layers)
    ]
    return replace(model, layers=layers)


def save(folder: Path, adapter: Adapter) -> None:
    po.save_weights(folder, {"lora_version": np.int32(VERSION), **adapter})


def load(folder: Path) -> Adapter:
    adapter: Any = po.load_weights(folder)
    if adapter.pop("lora_version", None) != VERSION or not adapter:
        raise ValueError(
            f"{folder} is no adapter from finetune.py, in version {VERSION} of its format"
        )
    return adapter


def _shapes(model: Model) -> dict[str, tuple[int, ...]]:
    named: dict[str, Any] = {}
    for i, layer in enumerate(model.layers):
        named |= {f"{i}.qkv.{j}": w for j, w in enumerate(layer.qkv)} | {
            f"{i}.out": layer.attention_out
        }
    return {
        name: w.shape[:: -1 if isinstance(w, po.MarlinWeight) else 1] for name, w in named.items()
    }
