"""A checkpoint's matrices: as it stores them, or rounded while they load."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

import pallas_ops as po
from examples.llama import Matrix

FORMATS: dict[str, Callable[[Array], Matrix]] = {
    "int4": lambda w: po.MarlinWeight.quantize(w.T, bits=4, group_size=32),
    "int8": lambda w: po.MarlinWeight.quantize(w.T, bits=8, group_size=128),
    "nvfp4": po.quantize_nvfp4,
}


def take(weights: dict[str, Matrix], names: Sequence[str], quantize: str | None) -> list[Matrix]:
    """Takes layers that have the same input out of `weights`, as one matrix if they can be."""
    for name in names:  # AutoGPTQ writes a bias of zeros where the model has none.
        if jnp.any(weights.pop(f"{name}.bias", 0)):  # type: ignore[arg-type]
            raise ValueError(f"unsupported {name}.bias: it must be zero")
    parts = [weights.pop(f"{name}.weight") for name in names]
    if quantize and not all(isinstance(part, Array) for part in parts):
        raise ValueError(f"cannot quantise to {quantize}: the checkpoint is quantised already")
    try:
        joined = po.concatenate_weights(parts)
    except ValueError:  # Their formats or their act-orders differ.
        return parts
    return [FORMATS[quantize](joined) if quantize else joined]  # type: ignore
