"""`FP8Weight`: E4M3 codes with block, channel or tensor scales."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.quant.api.stored import weight_type
from pallas_ops.quant.api.weight import (
    QuantizedWeight,
    Shape,
    check_shared,
    spec_beside,
    stack_spec,
)
from pallas_ops.references import fp8 as references
from pallas_ops.references.fp8 import Block
from pallas_ops.references.mxfp4 import times_e8m0
from pallas_ops.runtime import Check
from pallas_ops.runtime.checks import FLOATS

_EXPONENTS = jnp.uint8, jnp.float8_e8m0fnu

_quantize = jax.jit(references.quantize, static_argnames="block")
_dequantize = jax.jit(references.dequantize, static_argnames=("block", "dtype"))


@weight_type
@dataclass(frozen=True)
class FP8Weight(QuantizedWeight):
    """A matrix `[..., N, K]` whose values are `code * scale`.

    Attributes:
      codes: `float8_e4m3fn`, or its bits as uint8, `[..., N, K]`.
      scales: Floats, or bytes `e` that mean `2 ** (e - 127)`. With `block` there is one for each
        block. Without, `[..., N, 1]` for each channel, or `[...]` or `[..., 1]` for each matrix.
      input_scale: For each matrix, the scale that `quantize_input` divides the activations by.
        With None it finds one for each token, and for each of a block's runs of columns.
      block: The rows and columns of a block, such as `(128, 128)`. The last ones may be short.
    """

    codes: Array
    scales: Array
    input_scale: Array | None = None
    block: Block = field(default=None, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", _checked_block(Check("FP8Weight"), self.block))

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @classmethod
    def quantize(cls, w: ArrayLike, *, block: Block = (128, 128)) -> Self:
        """Rounds `[..., N, K]` floats, with an f32 scale of `max|block| / 448` for each block.

        Args:
          block: None for a scale for each row, which is an output channel.
        """
        check = Check("FP8Weight.quantize")
        w, block = check.floats("w", w, min_rank=2), _checked_block(check, block)
        check.that(w.size > 0, "w", "not be empty", f"shape {w.shape}")
        return cls(*_quantize(w, block=block), block=block)

    def dequantize(self, dtype: DTypeLike) -> Array:
        check = Check("FP8Weight.dequantize")
        own, dtype = self.checked(check, "weight"), check.dtype("dtype", dtype)
        return _dequantize(own.codes, own.scales, block=own.block, dtype=dtype)

    def partition_specs(self, rows: Any = None, columns: Any = None, *, stack: Any = None) -> Self:
        check = Check("FP8Weight.partition_specs")
        needs = "be None for a weight whose last block along them is short"
        check.that(rows is None or self.splits[0], "rows", needs, repr(rows))
        check.that(columns is None or self.splits[1], "columns", needs, repr(columns))
        spec = (*stack_spec(check, self.shape, stack), rows, columns)
        specs: Any = jax.tree.map(lambda x: spec_beside(x, spec), self)
        return replace(specs, codes=PartitionSpec(*spec))

    def checked(self, check: Check, name: str) -> Self:
        codes = check.bits(
            f"{name}.codes", self.codes, jnp.float8_e4m3fn, also=jnp.uint8, min_rank=2
        )
        *stack, rows, columns = codes.shape
        scales = check.floats(f"{name}.scales", self.scales, min_rank=0, dtypes=FLOATS + _EXPONENTS)
        if scales.dtype in _EXPONENTS:
            scales = times_e8m0(jnp.float32(1), lax.bitcast_convert_type(scales, jnp.uint8))
        if self.block is not None:
            shape = (*stack, pl.cdiv(rows, self.block[0]), pl.cdiv(columns, self.block[1]))
            needs = f"have shape {shape}, for codes {codes.shape} in blocks of {self.block}"
            check.that(scales.shape == shape, f"{name}.scales", needs, scales.shape)
        elif scales.shape in ((*stack, rows, 1), (*stack, rows)):
            scales = scales.reshape(*stack, rows, 1)
        else:
            others = f", or {(*stack, rows, 1)} for each channel, or come with block="
            scales = _for_each_matrix(check, f"{name}.scales", scales, stack, others)
            scales = scales[..., None, None]
        input_scale = self.input_scale
        if input_scale is not None:
            input_scale = check.floats(f"{name}.input_scale", input_scale, min_rank=0)
            input_scale = _for_each_matrix(check, f"{name}.input_scale", input_scale, stack, "")
        return type(self)(codes, scales.astype(jnp.float32), input_scale, block=self.block)

    def product(self, x: Array, *, quantize_input: bool) -> Array:
        if quantize_input:
            x = references.rounded_input(x, self.input_scale, block=self.block)
        return references.product(x, self.codes, self.scales, block=self.block)

    def axes(self, n: str, k: str) -> Sequence[str]:
        by_row = "_" if self.scales.shape[-2] == 1 else n
        return n + k, n + k if self.block else by_row + "_", ""

    @property
    def splits(self) -> tuple[bool, bool]:
        rows, columns = self.block or (1, 1)
        return self.shape[-2] % rows == 0, self.shape[-1] % columns == 0

    @classmethod
    def alike(cls, check: Check, weights: Sequence[Self]) -> Sequence[Self]:
        check_shared(check, "width of block", [w.block and w.block[1] for w in weights])
        kinds = ["dynamic" if w.input_scale is None else "static" for w in weights]
        check_shared(check, "kind of input scale", kinds)
        forms = {w.block or w.scales.shape[-2] == 1 for w in weights}
        return weights if len(forms) == 1 else [w._by_row() for w in weights]

    @classmethod
    def concatenated(cls, check: Check, weights: Sequence[Self]) -> Self:
        """Each part keeps its own scales, row by row if its blocks would straddle the next part."""
        if not all(w.block and w.splits[0] for w in weights[:-1]):
            weights = [w._by_row() for w in weights]
        inputs = [w.input_scale for w in weights if w.input_scale is not None]
        return cls(
            jnp.concatenate([w.codes for w in weights], -2),
            jnp.concatenate([w.scales for w in weights], -2),
            jnp.stack(inputs).max(0) if inputs else None,
            block=weights[0].block,
        )

    def _by_row(self) -> Self:
        rows = self.shape[-2]
        tall = self.block[0] if self.block else rows // self.scales.shape[-2]
        scales = jnp.repeat(self.scales, tall, -2)[..., :rows, :]
        return replace(self, scales=scales, block=self.block and (1, self.block[1]))


def _checked_block(check: Check, block: Any) -> Block:
    if block is None:
        return None
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    check.that(is_pair, "block", "be None or (rows, columns)", repr(block))
    return check.size("block", block[0]), check.size("block", block[1])


def _for_each_matrix(check: Check, name: str, x: Array, stack: Sequence[int], others: str) -> Array:
    """One value for the whole stack or for each of its matrices, as f32 of the shape `stack`."""
    is_each = x.shape in ((*stack,), (*stack, 1), (*stack, 1, 1))
    needs = f"have shape {(*stack,)} or {(*stack, 1)} for each matrix{others}"
    check.that(is_each or x.shape in ((), (1,)), name, needs, x.shape)
    return jnp.broadcast_to(x.reshape(stack if is_each else ()), stack).astype(jnp.float32)
