"""The formats that a model's matrices can be rounded to while they load."""

from collections.abc import Callable

from jax import Array

import pallas_ops as po
from examples.blocks.common import Matrix

FORMATS: dict[str, Callable[[Array], Matrix]] = {
    "int4": lambda w: po.MarlinWeight.quantize(w.T, bits=4, group_size=32),
    "int8": lambda w: po.MarlinWeight.quantize(w.T, bits=8, group_size=128),
    "nvfp4": po.quantize_nvfp4,
    "mxfp4": po.quantize_mxfp4,
    "fp8": po.FP8Weight.quantize,
}
