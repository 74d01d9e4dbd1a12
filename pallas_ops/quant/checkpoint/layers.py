"""Turning the tensors of one quantised layer into a weight, as each writer means them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_ops.quant.api import FP8Weight, MarlinWeight, MXFP4Array, NVFP4Array
from pallas_ops.quant.api.weight import QuantizedWeight
from pallas_ops.quant.checkpoint.settings import Scheme

_SIGNS = "qweight qzeros weight_packed weight_scale weight_scale_inv weight_scale_2".split()
_STAY_APART = "bias", "q_scale", "k_scale", "v_scale"
_OF_ACTIVATIONS = "input_scale input_global_scale input_zero_point output_scale output_zero_point"
"""Activations stay in floats, which these are for the rounding of."""


class _Parts(dict[str, Any]):
    """A layer's tensors, which a reader takes out as it applies them."""

    def take(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"it lacks the tensor {name}")
        return self.pop(name)


def quantised_layers(names: Collection[str]) -> dict[str, dict[str, str]]:
    """For each quantised layer, the full names of its tensors by the end of each."""
    split = (name.rpartition(".") for name in names)
    layers: dict[str, dict[str, str]] = {stem: {} for stem, _, end in split if end in _SIGNS}
    for name in names:
        dots = [i for i, letter in enumerate(name) if letter == "."]
        stem = next((name[:i] for i in reversed(dots) if name[:i] in layers), None)
        if stem is not None and name[len(stem) + 1 :] not in _STAY_APART:
            layers[stem][name[len(stem) + 1 :]] = name
    for stem in (name.removesuffix("_blocks") for name in names if name.endswith("_proj_blocks")):
        layers[stem] = {x: f"{stem}_{x}" for x in ("blocks", "scales") if f"{stem}_{x}" in names}
    return layers


def convert(tensors: dict[str, np.ndarray], scheme: Scheme) -> QuantizedWeight:
    """All but a `MarlinWeight` stay on the host, as they need no repacking."""
    parts = _Parts(tensors)
    weight = _reader(parts, scheme)(parts, scheme)
    if unread := sorted(parts.keys() - _OF_ACTIVATIONS.split()):
        raise ValueError(f"its tensors {unread} would change the result, and are not applied")
    return weight


def _reader(parts: _Parts, scheme: Scheme) -> Callable[[_Parts, Scheme], QuantizedWeight]:
    if "qweight" in parts or "qzeros" in parts:
        if scheme.quant_method not in ("gptq", "awq"):
            raise ValueError("no config gives its quant_method as 'gptq' or 'awq'")
        return _gptq if scheme.quant_method == "gptq" else _awq
    if "blocks" in parts:
        return _gpt_oss
    name = "weight_packed" if "weight_packed" in parts else "weight"
    parts["codes"] = parts.take(name)
    dtype = parts["codes"].dtype
    if dtype == np.uint8 and ("weight_global_scale" in parts or "weight_scale_2" in parts):
        return _nvfp4
    readers: dict[tuple[str, str], Callable[[_Parts, Scheme], QuantizedWeight]] = {
        ("weight", "float8_e4m3fn"): _fp8,
        ("weight", "int8"): _int8,
        ("weight_packed", "int32"): _packed_integers,
        ("weight_packed", "uint8"): lambda x, _: MXFP4Array(
            x.take("codes"), x.take("weight_scale")
        ),
    }
    if (name, dtype.name) not in readers:
        raise ValueError(
            f"a {name} of {dtype.name} beside {sorted(parts.keys() - {'codes'})} is unsupported"
        )
    return readers[name, dtype.name]


def _gptq(parts: _Parts, scheme: Scheme) -> MarlinWeight:
    label = scheme.format or "gptq"
    weight = MarlinWeight.from_gptq(
        parts.take("qweight"),
        parts.take("scales"),
        parts.take("qzeros") if scheme.sym is False else parts.pop("qzeros", None),
        parts.take("g_idx") if scheme.has_order else parts.pop("g_idx", None),
        bits=scheme.bits or 4,
        checkpoint_format=label,
        group_size=scheme.group_size,
    )
    if weight.zeros is not None:
        # A symmetric weight that is read as the other format has every zero point off by one.
        off_by_one = 2 ** (weight.bits - 1) + (1 if label == "gptq" else -1)
        if np.sum(weight.zeros == off_by_one) == len(weight.zeros) * weight.shape[1]:
            found = f"its qzeros all mean {off_by_one}, as those of a symmetric weight (sym) do"
            raise ValueError(f"{found} if checkpoint_format {label!r} is the wrong label")
    return _as_labelled(weight, scheme, "sym")


def _awq(parts: _Parts, scheme: Scheme) -> MarlinWeight:
    qweight, scales = parts.take("qweight"), parts.take("scales")
    if scheme.sym:
        parts.setdefault("qzeros", np.full((len(scales), qweight.shape[-1]), 0x88888888, np.uint32))
    weight = MarlinWeight.from_awq(
        qweight, scales, parts.take("qzeros"), group_size=scheme.group_size
    )
    return _as_labelled(weight, scheme, "zero_point")


def _packed_integers(parts: _Parts, scheme: Scheme) -> MarlinWeight:
    if scheme.bits is None:
        raise ValueError("no entry of config_groups gives its num_bits")
    shape, scales = parts.take("weight_shape"), parts.take("weight_scale")
    zeros = parts.take("weight_zero_point") if scheme.sym is False else None
    zeros = parts.pop("weight_zero_point", zeros)
    if scales.size == 1:
        scales = np.broadcast_to(scales.reshape(1, 1), (len(parts["codes"]), 1))
    if zeros is not None and zeros.dtype == np.int8:  # Early writers did not pack them.
        zeros = _packed(np.broadcast_to(zeros, scales.shape).T, scheme.bits).T
    weight = MarlinWeight.from_compressed_tensors(
        parts.take("codes"),
        scales,
        shape,
        zeros,
        parts.take("weight_g_idx") if scheme.has_order else parts.pop("weight_g_idx", None),
        bits=scheme.bits,
        group_size=scheme.group_size,
    )
    return _as_labelled(weight, scheme, "symmetric")


def _int8(parts: _Parts, scheme: Scheme) -> MarlinWeight:
    codes, scales = parts["codes"], parts.take("weight_scale")
    if codes.ndim != 2 or scheme.block:
        raise ValueError("an int8 weight must be one matrix, with scales by channel or by group")
    scales = scales[:, None] if scales.ndim == 1 else scales
    parts.update(codes=_packed(codes, 8), weight_shape=codes.shape, weight_scale=scales)
    return _packed_integers(parts, replace(scheme, bits=8))


def _fp8(parts: _Parts, scheme: Scheme) -> FP8Weight:
    """Scales multiply, whichever their name."""
    scales = parts.take("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale")
    if not np.any(parts.get("weight_zero_point", 1)):
        del parts["weight_zero_point"]
    name = "activation_scale" if "activation_scale" in parts else "input_scale"
    input_scale = parts.take(name) if scheme.has_input_scale else parts.pop(name, None)
    by_group = (1, scheme.group_size) if scheme.group_size not in (None, -1) else None
    return FP8Weight(parts.take("codes"), scales, input_scale, block=scheme.block or by_group)


def _nvfp4(parts: _Parts, scheme: Scheme) -> NVFP4Array:
    """ModelOpt stores the reciprocal of the global scale that compressed-tensors stores."""
    name = "weight_scale_2" if "weight_scale_2" in parts else "weight_global_scale"
    stored, codes = parts.take(name).astype(np.float32), parts.take("codes")
    if not np.all((stored >= jnp.finfo(np.float32).tiny) & (stored < 2.0**126)):
        raise ValueError(f"its {name} must be positive and finite, got {stored}")
    scale = 1 / stored if name == "weight_scale_2" else stored
    return NVFP4Array(
        codes, parts.take("weight_scale"), scale.reshape(()) if scale.size == 1 else scale
    )


def _gpt_oss(parts: _Parts, scheme: Scheme) -> MXFP4Array:
    blocks = parts.take("blocks")
    return MXFP4Array(blocks.reshape(*blocks.shape[:-2], -1), parts.take("scales"))


def _as_labelled(weight: MarlinWeight, scheme: Scheme, setting: str) -> MarlinWeight:
    if scheme.sym and weight.zeros is not None:
        needs = f"{setting} says that they are all {2 ** (weight.bits - 1)}"
        raise ValueError(f"its zero points contradict the config, whose {needs}")
    return weight


def _packed(signed: np.ndarray, bits: int) -> np.ndarray:
    """The rows of int8 values as compressed-tensors packs them into words."""
    fields = signed.view(np.uint8) + np.uint8(2 ** (bits - 1))
    fields = np.ascontiguousarray(np.pad(fields, [(0, 0), (0, -fields.shape[1] % (32 // bits))]))
    return (fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4).view(np.int32)
