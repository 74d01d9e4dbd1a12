"""A product with a weight of any format, and its epilogue."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .activation import gated_unit
from .norm import rms_norm


@runtime_checkable
class Quantized(Protocol):
    """A pytree that stands for a matrix, and multiplies by the reference of its format."""

    def product(self, x: Array, *, quantize_input: bool) -> Array: ...


def linear(
    x: Array,
    weight: Any,
    norm: Array | None = None,
    residual: Array | None = None,
    bias: Any = None,
    *,
    gated: bool = False,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    activation: str = "silu",
    limit: float | None = None,
    quantize_input: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """`weight` may be a pair `(gate, up)`, and `bias` is then one too."""
    x = x if norm is None else rms_norm(x, norm, eps=eps, weight_offset=norm_offset)
    products = [product(x, part, quantize_input=quantize_input) for part in parts(weight)]
    dtype = x.dtype if out_dtype is None else out_dtype
    return finished(biased(products, bias), gated, residual, dtype, activation, limit)


def parts(value: Any) -> tuple[Any, ...]:
    """A pair as it is, and anything else as a tuple of one."""
    return value if isinstance(value, tuple) else (value,)


def product(x: Array, weight: Any, *, quantize_input: bool = False) -> Array:
    """`x @ weight.T` in f32. A backward pass dequantises again, and so keeps no floats."""
    if not isinstance(weight, Quantized):
        return product_in_f32(x, weight.T)
    return jax.checkpoint(lambda x, w: w.product(x, quantize_input=quantize_input))(x, weight)


def biased(products: Sequence[Array], bias: Any) -> list[Array]:
    if bias is None:
        return list(products)
    pairs = zip(products, parts(bias), strict=True)
    return [y + jnp.broadcast_to(b.astype(jnp.float32), y.shape) for y, b in pairs]


def finished(
    products: Sequence[Array],
    gated: bool,
    residual: Array | None,
    dtype: DTypeLike,
    activation: str = "silu",
    limit: float | None = None,
) -> Array:
    """The activation of one product or of a pair, plus the residual, rounded once."""
    y = products[0].astype(jnp.float32)
    if gated:
        gate, up = products if len(products) == 2 else jnp.split(y, 2, axis=-1)
        y = gated_unit(gate, up, activation, limit)
    elif activation == "relu2":
        y = jnp.square(jax.nn.relu(y))
    return (y if residual is None else y + residual.astype(jnp.float32)).astype(dtype)


def einsum_in_f32(subscripts: str, x: Array, y: Array) -> Array:
    """As for `product_in_f32`, only a CPU widens the operands."""
    einsum = partial(
        jnp.einsum, subscripts, precision="highest", preferred_element_type=jnp.float32
    )
    return lax.platform_dependent(
        x, y, cpu=lambda *both: einsum(*(a.astype(jnp.float32) for a in both)), default=einsum
    )


@jax.custom_jvp
def product_in_f32(x: Array, w: Array) -> Array:
    """A GPU is fastest given the halves as they are, which a CPU does not always accept."""
    matmul = partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    return lax.platform_dependent(
        x, w, cpu=lambda x, w: matmul(x.astype(jnp.float32), w), default=matmul
    )


def _in_the_operands_dtype(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Any]:
    """An f32 tangent would transpose to an f32 GEMM, which leaves the tensor cores idle."""
    (x, w), (dx, dw) = primals, tangents
    terms = [
        jnp.matmul(a, b, precision="highest").astype(jnp.float32)
        for a, b, tangent in ((dx, w, dx), (x, dw, dw))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return product_in_f32(x, w), sum(terms[1:], terms[0])


product_in_f32.defjvp(_in_the_operands_dtype, symbolic_zeros=True)
