"""A checkpoint's matrices: as floats, rounded while they load, or as GPTQ or AWQ left them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import pallas_ops as po
from examples.llama import Matrix

FORMATS: dict[str, Callable[[Array], Matrix]] = {
    "int4": lambda w: po.MarlinWeight.quantize(w.T, bits=4, group_size=32),
    "int8": lambda w: po.MarlinWeight.quantize(w.T, bits=8, group_size=128),
    "nvfp4": po.quantize_nvfp4,
}

Tensors = dict[str, Array]
Reader = Callable[[Tensors, Sequence[str]], list[Matrix]]
"""Takes layers that have the same input out of a checkpoint, as one matrix if they can be."""


def reader(settings: dict[str, Any], quantize: str | None) -> Reader:
    """`settings` is the checkpoint's `quantization_config`, which is empty if it has none."""
    if not settings:
        return partial(_read_floats, FORMATS[quantize] if quantize else jnp.asarray)
    if quantize:
        raise ValueError(f"cannot quantise to {quantize}: the checkpoint is quantised already")

    def setting(names: Sequence[str], default: Any, *supported: Any) -> Any:
        name = next((name for name in names if settings.get(name) is not None), names[0])
        value = default if settings.get(name) is None else settings[name]
        value = value.lower() if isinstance(value, str) else value
        if supported and value not in supported:
            raise ValueError(f"unsupported {name} {value!r}: it must be one of {supported}")
        return value

    size = setting(["group_size", "q_group_size"], None)
    if setting(["quant_method"], None, "gptq", "awq") == "awq":
        setting(["bits", "w_bit"], 4, 4)
        setting(["version", "format"], "gemm", "gemm")
        return partial(_read_quantised, partial(po.MarlinWeight.from_awq, group_size=size))
    setting(["is_marlin_format"], False, False)
    from_gptq = partial(
        po.MarlinWeight.from_gptq,
        bits=setting(["bits"], 4, 4, 8),
        checkpoint_format=setting(["checkpoint_format", "format"], "gptq", "gptq", "gptq_v2"),
        group_size=size,
    )
    return partial(_read_quantised, from_gptq)


def _read_floats(
    convert: Callable[[Array], Matrix], tensors: Tensors, names: Sequence[str]
) -> list[Matrix]:
    return [convert(jnp.concatenate([tensors.pop(f"{name}.weight") for name in names]))]


def _read_quantised(
    load: Callable[..., Matrix], tensors: Tensors, names: Sequence[str]
) -> list[Matrix]:
    """A layer that the quantiser skipped is in floats."""
    for name in names:  # AutoGPTQ writes a bias of zeros where the model has none.
        if jnp.any(tensors.pop(f"{name}.bias", 0)):
            raise ValueError(f"unsupported {name}.bias: it must be zero")
    orders: list[Any] = [tensors.get(f"{name}.g_idx") for name in names]
    are_alike = all(f"{name}.qweight" in tensors for name in names) and all(
        np.array_equal(order, orders[0]) for order in orders
    )
    if len(names) > 1 and not are_alike:
        return [matrix for name in names for matrix in _read_quantised(load, tensors, [name])]
    if not are_alike:
        return _read_floats(jnp.asarray, tensors, names)

    try:
        parts = {
            part: jnp.concatenate([tensors.pop(f"{name}.{part}") for name in names], 1)
            for part in ("qweight", "scales", "qzeros")
        }
        return [load(**parts) if orders[0] is None else load(**parts, g_idx=orders[0])]
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot read {', '.join(names)}: {error}") from error
