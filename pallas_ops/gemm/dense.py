"""`linear` on the dense GEMM: each weight goes to its format, and XLA does what is left over."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_ops.gemm.formats import half, marlin, nvfp4
from pallas_ops.mosaic.sm90 import refuses_f32
from pallas_ops.norm import kernels as norms
from pallas_ops.quant.api import MarlinWeight, NVFP4Array
from pallas_ops.quant.api.weight import QuantizedWeight
from pallas_ops.references.linear import biased, finished
from pallas_ops.references.norm import rms_norm
from pallas_ops.runtime import Padding

_FORMATS: dict[type, Callable[..., Array]] = {MarlinWeight: marlin.matmul, NVFP4Array: nvfp4.matmul}


def refuses(x: Array, weights: Sequence[Any], *others: Any, **options: Any) -> str | None:
    for weight in weights:
        if isinstance(weight, QuantizedWeight) and type(weight) not in _FORMATS:
            return f"the kernel does not read an {type(weight).__name__}"
    return refuses_f32(x)


def loses(
    x: Array, weights: Sequence[Any], norm: Any, residual: Any, bias: Any, **options: Any
) -> str | None:
    if any(isinstance(weight, QuantizedWeight) for weight in weights):
        return None
    if not _fits_the_epilogue(weights, bias, options["activation"], options["limit"]):
        return "the kernel would leave its epilogue to another launch"
    return half.loses(x, weights[0], residual, gated=options["gated"])


def linear(
    x: Array,
    weights: Sequence[Any],
    norm: Array | None,
    residual: Array | None,
    bias: Any,
    *,
    gated: bool,
    eps: float,
    norm_offset: float,
    activation: str,
    limit: float | None,
    quantize_input: bool,
) -> Array:
    is_half = len(weights) == 1 and not isinstance(weights[0], QuantizedWeight)
    if norm is not None and (norm_offset or not is_half):
        x, norm = _normed(x, norm, eps=eps, weight_offset=norm_offset), None

    def matmul(weight: Any, residual: Array | None, gated: bool) -> Array:
        if isinstance(weight, QuantizedWeight):
            return _FORMATS[type(weight)](x, weight, residual, gated=gated)
        return half.matmul(x, weight, norm, residual, gated=gated, eps=eps)

    if _fits_the_epilogue(weights, bias, activation, limit):
        return matmul(weights[0], residual, gated)
    products = [matmul(weight, None, False).astype(jnp.float32) for weight in weights]
    return finished(biased(products, bias), gated, residual, x.dtype, activation, limit)


def _fits_the_epilogue(weights: Sequence[Any], bias: Any, activation: str, limit: Any) -> bool:
    return len(weights) == 1 and bias is None and activation == "silu" and limit is None


def _normed(x: Array, weight: Array, **options: float) -> Array:
    if norms.unsupported(x) or norms.too_few_rows(x):
        return rms_norm(x, weight, **options)
    return norms.rms_norm(x, weight, **options, padding=Padding(None, (None,)))[0]
