"""`linear` on a GEMM kernel. A norm that its producer cannot apply is a launch of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops.gemm import dense, grouped, slabs
from pallas_ops.gemm.config import FEW_TOKENS
from pallas_ops.gemm.epilogue import Fusion, in_parts
from pallas_ops.gemm.formats.half import TILE, TiledHalf
from pallas_ops.gemm.formats.w8a8 import W8A8
from pallas_ops.gemm.grouped import is_quantized
from pallas_ops.gemm.raw_tokens import RawTokens
from pallas_ops.gemm.rows import SortedRows
from pallas_ops.gemm.weights import Weights, fit_one_launch, format_of, needs_wgmma, refusal
from pallas_ops.norm import kernels as norms
from pallas_ops.quant.api.weight import shape_of
from pallas_ops.references.norm import rms_norm
from pallas_ops.runtime.gpu import HOPPER_ONLY

_FEWEST_ELEMENTS, _MANY_TOKENS = 2**21, 1024
_HUGE = 10**8  # Elements of a weight, such as the one that gives logits.
_TOKENS_FOR_SLABS = 512


def refuses(x: Array, weights: Sequence[Any], *_: Any, quantize_input: bool, **__: Any) -> Any:
    return refusal(x, weights, quantize_input)


def refuses_on_sm80(*arrays: Any, **options: Any) -> str | None:
    return needs_wgmma(**options) or refuses(*arrays, **options)


def loses_on_sm80(x: Array, weights: Sequence[Any], *others: Any, **options: Any) -> str | None:
    return None if is_quantized(weights) else "the mma.sync kernel is for quantised weights"


def loses_on_sm90(
    x: Array,
    weights: Sequence[Any],
    norm: Any,
    residual: Any,
    *_: Any,
    gated: bool,
    out_dtype: Any,
    **__: Any,
) -> str | None:
    if is_quantized(weights):
        return None
    if x.dtype == jnp.float32 or HOPPER_ONLY.refusal("it"):
        return "the kernel is for bf16 and f16 on Hopper"
    columns, rows = weights[0].shape
    if columns * len(weights) // (1 + gated) % TILE[0] or rows % TILE[1]:
        return "the kernel would copy a weight of this shape"
    tokens, is_plain = x.size // rows, residual is None and not gated
    if tokens > FEW_TOKENS and (out_dtype != x.dtype or (is_plain and tokens < _MANY_TOKENS)):
        return "XLA is faster on this many tokens"
    if tokens == 1 and is_plain and norm is None and columns * rows >= _HUGE:
        return "XLA's reduction is faster on one token and so large a weight"
    is_small = len(weights) * columns * rows < _FEWEST_ELEMENTS
    return "XLA is as fast on so small a weight" if is_small else None


def linear_sm90(
    x: Array,
    weights: Sequence[Any],
    norm: Array | None,
    residual: Array | None,
    bias: Any,
    *,
    eps: float,
    norm_offset: float,
    quantize_input: bool,
    **epilogue: Any,
) -> Array:
    tokens, gated = x.reshape(-1, x.shape[-1]), epilogue["gated"]

    def are_raw(has_norm: bool) -> bool:
        most = (format_of(w, quantize_input).most_raw_tokens(w, has_norm) for w in weights)
        return len(tokens) <= min(most)

    options, quantized = {"eps": eps, "weight_offset": norm_offset}, None
    if norm is not None and quantize_input and fit_one_launch(weights, gated, quantize_input):
        quantized = W8A8.normed_tokens(tokens, weights[0], norm, **options)
    # In f16, x times the norm's weight could overflow.
    if norm is not None and not quantized and (x.dtype == jnp.float16 or not are_raw(True)):
        is_fusible = not (norm_offset or is_quantized(weights))  # With XLA's neighbouring ops.
        normed: Any = rms_norm if is_fusible else norms.fastest_rms_norm
        tokens, norm = normed(tokens, norm, **options), None

    if (
        gated
        and len(weights) == 1
        and not is_quantized(weights)
        and len(weights[0]) % (2 * TILE[0])
    ):
        # The up must begin on a tile, so each matrix is padded by itself.
        weights, bias = jnp.split(weights[0], 2), bias and jnp.split(bias[0], 2)

    def multiply(parts: Sequence[Any], fusion: Fusion) -> Array:
        kind = format_of(parts[0], quantize_input, TiledHalf)
        own = Weights([kind.of(part, x.dtype) for part in parts], 1 + fusion.gated)
        if are_raw(norm is not None):
            y = dense.gemm(RawTokens(tokens, norm, eps, norm_offset), own, fusion)
        else:
            y = dense.gemm(quantized or kind.tokens(tokens, parts[0]), own, fusion)
        return y[:, : shape_of(parts[0])[0] * len(parts) // own.matrices]

    run = (
        multiply if fit_one_launch(weights, gated, quantize_input) else partial(in_parts, multiply)
    )
    return _fused(partial(run, weights), x, bias, residual, **epilogue)


def linear_sm80(
    x: Array,
    weights: Sequence[Any],
    norm: Array | None,
    residual: Array | None,
    bias: Any,
    *,
    eps: float,
    norm_offset: float,
    quantize_input: bool,
    **epilogue: Any,
) -> Array:
    """The product is a grouped one, with one group, unless it has tokens enough for slabs."""
    tokens = x.reshape(-1, x.shape[-1])
    if norm is not None:
        tokens = norms.fastest_rms_norm(tokens, norm, eps=eps, weight_offset=norm_offset)
    if len(tokens) >= _TOKENS_FOR_SLABS and all(map(is_quantized, weights)):
        y = slabs.linear(tokens, weights, _as_matrix(residual), bias, **epilogue)
        return y.reshape(*x.shape[:-1], -1)
    stacks, bias = jax.tree.map(lambda x: x[None], (weights, bias))
    name, sizes = format_of(weights[0], quantize_input).kernel_name, jnp.full((1, 1), len(tokens))
    multiply = partial(grouped.gemm, False, name, tokens, stacks, SortedRows(sizes))
    return _fused(multiply, x, bias, residual, **epilogue)


def _fused(
    multiply: Callable[[Fusion], Array],
    x: Array,
    bias: Any,
    residual: Array | None,
    *,
    out_dtype: Any,
    **activation: Any,
) -> Array:
    """XLA adds a residual in f32, which rounds nothing more."""
    to_f32 = out_dtype != x.dtype
    fusion = Fusion(bias, None if to_f32 else _as_matrix(residual), to_f32=to_f32, **activation)
    y = multiply(fusion).reshape(*x.shape[:-1], -1)
    return y + residual if to_f32 and residual is not None else y


def _as_matrix(x: Array | None) -> Array | None:
    return None if x is None else x.reshape(-1, x.shape[-1])
