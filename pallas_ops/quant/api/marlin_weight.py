"""`MarlinWeight`, and the ways to get one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.quant import groups
from pallas_ops.quant.api.marlin import awq_marlin_repack, gptq_marlin_repack
from pallas_ops.quant.api.stored import weight_type
from pallas_ops.quant.api.weight import QuantizedWeight, are_equal, check_shared, stack_spec
from pallas_ops.references import marlin as references
from pallas_ops.references.batching import over_leading_axes
from pallas_ops.references.marlin import TILE_COLUMNS, TILE_ROWS
from pallas_ops.runtime import Check, Implementation

_static = partial(field, default=None, kw_only=True, metadata={"static": True})


@weight_type
@dataclass(frozen=True)
class MarlinWeight(QuantizedWeight):
    """A `[K, N]` matrix whose values are `(code - zero) * scale`, with a scale for each group.

    The arrays are padded to whole tiles and whole groups. `docs/formats.md` has their layout. In a
    stack of matrices, each array has the stack's axes first.

    Attributes:
      qweight: int32 `[K / 16, N / 64, 32 * bits]`: what `gptq_marlin_repack` gives, by tile.
      scales: `[groups, N / 64, 64]`.
      zeros: Like `scales`, or None where they are all `2 ** (bits - 1)`.
      perm: For act-order, the row of the matrix that each stored row is.
      group_size: The rows in a group, or None for one group.
      rows: K, if the stored rows are padded or reordered and so cannot be split. Else None.
      columns: N, if the stored columns are padded. Else None.
    """

    qweight: Array
    scales: Array
    zeros: Array | None = None
    perm: Array | None = None
    group_size: int | None = _static()
    rows: int | None = _static()
    columns: int | None = _static()

    @property
    def bits(self) -> int:
        return references.bits_of(self.qweight)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, down, across, _ = self.qweight.shape
        return (*stack, self.rows or down * TILE_ROWS, self.columns or across * TILE_COLUMNS)

    @classmethod
    def from_gptq(
        cls,
        qweight: ArrayLike,
        scales: ArrayLike,
        qzeros: ArrayLike | None = None,
        g_idx: ArrayLike | None = None,
        *,
        bits: int,
        checkpoint_format: str = "gptq",
        group_size: int | None = None,
        implementation: Implementation | None = None,
    ) -> Self:
        """Converts the tensors of one layer of a GPTQ checkpoint.

        Call it outside `jit`: it reads `qzeros` and `g_idx` to leave out what a symmetric weight
        or one without act-order does not need. Traced, it keeps both, and a `g_idx` that
        contradicts the scales makes them NaN.

        Args:
          qweight: int32 `[K * bits / 32, N]`.
          scales: `[groups, N]`.
          qzeros: int32 `[groups, N * bits / 32]`. Without it the weight is symmetric.
          g_idx: `[K]`, the group of each row. Without it they follow one another.
          bits: 4 or 8.
          checkpoint_format: "gptq" stores each zero point less one, and "gptq_v2" as it is.
          group_size: Needed only where a short last group leaves it in doubt.
          implementation: That of the repack.
        """
        check = Check("MarlinWeight.from_gptq")
        bits = groups.checked_bits(check, bits)
        check.one_of("checkpoint_format", checkpoint_format, ("gptq", "gptq_v2"))
        qweight = groups.checked_words(check, "qweight", qweight)
        shape = len(qweight) * 32 // bits, qweight.shape[1]
        layout = groups.read(check, shape, scales, g_idx, group_size)
        zeros = None
        if qzeros is not None:
            is_v1 = checkpoint_format == "gptq"
            fields = groups.zero_fields(check, qzeros, layout.scales.shape, bits, less_one=is_v1)
            zeros = groups.unless_symmetric(fields, bits)
        repacked = _repacked(qweight, shape, layout, bits, implementation)
        return cls._assemble(shape, repacked, layout, zeros)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: ArrayLike,
        weight_scale: ArrayLike,
        weight_shape: Any,
        weight_zero_point: ArrayLike | None = None,
        weight_g_idx: ArrayLike | None = None,
        *,
        bits: int,
        group_size: int | None = None,
        implementation: Implementation | None = None,
    ) -> Self:
        """Converts the tensors of one layer in the "pack-quantized" format of compressed-tensors.

        Args:
          weight_packed: int32 `[N, K * bits / 32]`, rounded up.
          weight_scale: `[N, groups]`.
          weight_shape: N and K, which are not traced.
          weight_zero_point: int32 `[N * bits / 32, groups]`. Without it the weight is symmetric.
          weight_g_idx: As `g_idx` for `from_gptq`, whose options these are too.
        """
        check = Check("MarlinWeight.from_compressed_tensors")
        bits, sizes = groups.checked_bits(check, bits), np.asarray(weight_shape).tolist()
        check.that(np.shape(sizes) == (2,), "weight_shape", "be N and K", sizes)
        columns, rows = (check.size("weight_shape", size) for size in sizes)
        words = groups.checked_words(check, "weight_packed", weight_packed)
        wanted = columns, -(-rows * bits // 32)
        needs = f"have shape {wanted}, for weight_shape {sizes} and {bits} bits"
        check.that(words.shape == wanted, "weight_packed", needs, words.shape)
        scales = groups.checked_matrix(check, "weight_scale", weight_scale).T
        layout, zeros = groups.read(check, (rows, columns), scales, weight_g_idx, group_size), None
        if weight_zero_point is not None:
            qzeros = groups.checked_words(check, "weight_zero_point", weight_zero_point).T
            fields = groups.zero_fields(check, qzeros, scales.shape, bits)
            zeros = groups.unless_symmetric(fields, bits)
        repacked = _repacked(words.T, (rows, columns), layout, bits, implementation)
        return cls._assemble((rows, columns), repacked, layout, zeros)

    @classmethod
    def from_awq(
        cls,
        qweight: ArrayLike,
        scales: ArrayLike,
        qzeros: ArrayLike,
        *,
        group_size: int | None = None,
        implementation: Implementation | None = None,
    ) -> Self:
        """Converts the tensors of one layer of a 4-bit AWQ checkpoint, in its GEMM packing.

        Args:
          qweight: int32 `[K, N / 8]`.
          scales: `[groups, N]`.
          qzeros: int32 `[groups, N / 8]`.
          group_size: Needed only where a short last group leaves it in doubt.
          implementation: That of the repack.
        """
        check = Check("MarlinWeight.from_awq")
        qweight = groups.checked_words(check, "qweight", qweight)
        shape = len(qweight), 8 * qweight.shape[1]
        layout = groups.read(check, shape, scales, None, group_size)
        fields = groups.zero_fields(check, qzeros, layout.scales.shape, 4)
        zeros = groups.unless_symmetric(references.from_awq_order(fields), 4)

        rows, columns = groups.padded_shape(shape, layout.size)
        padded = _padded(qweight, rows, columns // 8)
        return cls._assemble(
            shape, awq_marlin_repack(padded, implementation=implementation), layout, zeros
        )

    @classmethod
    def quantize(cls, w: ArrayLike, *, bits: int = 4, group_size: int | None = 128) -> Self:
        """Rounds a `[K, N]` matrix to the nearest multiples of symmetric bf16 scales.

        Args:
          bits: 4 or 8.
          group_size: A power of two from 32 up, or None or -1 for a scale for each column.
        """
        check = Check("MarlinWeight.quantize")
        bits, w = groups.checked_bits(check, bits), groups.checked_matrix(check, "w", w)
        size = groups.checked_size(check, group_size, len(w))
        padded = _padded(w, *groups.padded_shape(w.shape, size))
        repacked, scales = _quantize(padded, bits=bits, group_size=size)
        return cls._assemble(w.shape, repacked, groups.Layout(scales, size, None), None)

    def dequantize(self, dtype: DTypeLike) -> Array:
        check = Check("MarlinWeight.dequantize")
        own, dtype = self.checked(check, "weight"), check.dtype("dtype", dtype)
        one = partial(_dequantize, shape=own.shape[-2:], dtype=dtype)
        return own._for_each_matrix(one)(own.qweight, own.scales, own.zeros, own.perm)

    def partition_specs(self, rows: Any = None, columns: Any = None, *, stack: Any = None) -> Self:
        check = Check("MarlinWeight.partition_specs")
        needs = "be None for a weight that is padded or reordered along them"
        check.that(rows is None or self.rows is None, "rows", needs, repr(rows))
        check.that(columns is None or self.columns is None, "columns", needs, repr(columns))
        leading = stack_spec(check, self.shape, stack)
        by_group = PartitionSpec(*leading, rows if self.group_size else None, columns)
        specs: dict[str, Any] = {
            "qweight": PartitionSpec(*leading, rows, columns),
            "scales": by_group,
            "zeros": None if self.zeros is None else by_group,
            "perm": None if self.perm is None else PartitionSpec(*leading),
        }
        return replace(self, **specs)

    def checked(self, check: Check, name: str) -> Self:
        """A shard that is cut through padding or through a group fails here."""
        qweight = check.bits(f"{name}.qweight", self.qweight, jnp.int32)
        fits = qweight.ndim >= 3 and qweight.shape[-1] in (128, 256) and qweight.size > 0
        needs = "have shape [..., K / 16, N / 64, 128 or 256]"
        check.that(fits, f"{name}.qweight", needs, qweight.shape)
        size, stack, shape = self.group_size, self.shape[:-2], self.shape[-2:]
        if size is not None:
            groups.supported_size(check, f"{name}.group_size", size)
        rows, columns = groups.padded_shape(shape, size)
        tiles = rows // TILE_ROWS, columns // TILE_COLUMNS
        needs = f"have {tiles} tiles, for shape {shape} and group_size={size}"
        check.that(qweight.shape[-3:-1] == tiles, f"{name}.qweight", needs, qweight.shape[-3:-1])

        by_group = *stack, rows // (size or rows), tiles[1], TILE_COLUMNS
        scales, zeros, perm = (
            check.floats(f"{name}.scales", self.scales, shape=by_group),
            None,
            None,
        )
        if self.zeros is not None:
            zeros = check.floats(f"{name}.zeros", self.zeros, shape=by_group)
        if self.perm is not None:
            check.that(
                self.rows is not None, f"{name}.rows", f"be set along with {name}.perm", None
            )
            perm = check.integers(f"{name}.perm", self.perm, shape=(*stack, shape[0]))
        return replace(self, qweight=qweight, scales=scales, zeros=zeros, perm=perm)

    def product(self, x: Array, *, quantize_input: bool) -> Array:
        arrays = self.qweight, self.scales, self.zeros, self.perm
        return references.product(x, *arrays, rows=self.rows, columns=self.columns)

    def axes(self, n: str, k: str) -> Sequence[str]:
        by_group = f"{k if self.group_size else '_'}{n}_"
        return f"{k}{n}_", by_group, by_group, "_"

    @property
    def is_transposed(self) -> bool:
        return True

    @property
    def splits(self) -> tuple[bool, bool]:
        return self.columns is None, self.rows is None

    @classmethod
    def alike(cls, check: Check, weights: Sequence[Self]) -> Sequence[Self]:
        """If any has zero points or an order, the others get ones that change nothing."""
        check_shared(check, "number of bits", [w.bits for w in weights])
        check_shared(check, "group_size", [w.group_size for w in weights])
        check_shared(check, "dtype of scales", [w.scales.dtype for w in weights])

        def filled(w: Any) -> Any:
            *stack, rows, _ = w.shape
            if w.zeros is None and any(other.zeros is not None for other in weights):
                w = replace(w, zeros=jnp.full_like(w.scales, 2 ** (w.bits - 1)))
            if w.perm is None and any(other.perm is not None for other in weights):
                in_order = jnp.broadcast_to(jnp.arange(rows, dtype=jnp.int32), (*stack, rows))
                w = replace(w, perm=in_order, rows=rows)
            return w

        return [filled(w) for w in weights]

    @classmethod
    def concatenated(cls, check: Check, weights: Sequence[Self]) -> Self:
        is_shared = are_equal([w.perm for w in weights])
        check.that(is_shared, "weights", "have one act-order", "orders that differ, or are traced")
        first, widths = weights[0], tuple(w.shape[-1] for w in weights)

        def joined(name: str, repack: Any) -> Any:
            parts = [getattr(w, name) for w in weights]
            if parts[0] is None or all(w.columns is None for w in weights[:-1]):
                return None if parts[0] is None else jnp.concatenate(parts, -2)
            return first._for_each_matrix(jax.jit(partial(repack, widths=widths)))(parts)

        return replace(
            first,
            qweight=joined("qweight", references.concatenate_codes),
            scales=joined("scales", references.concatenate_scales),
            zeros=joined("zeros", references.concatenate_scales),
            columns=sum(widths) if sum(widths) % TILE_COLUMNS else None,
        )

    def _for_each_matrix(self, function: Any) -> Any:
        return over_leading_axes(function, len(self.shape) - 2)

    @classmethod
    def _assemble(
        cls, shape: tuple[int, ...], repacked: Array, layout: groups.Layout, zeros: Any
    ) -> Self:
        rows, columns = groups.padded_shape(shape, layout.size)

        def by_tile(values: Array) -> Array:
            padded = _padded(values.astype(layout.scales.dtype), len(values), columns)
            return references.scales_by_tile(padded)

        return cls(
            repacked.reshape(len(repacked), columns // TILE_COLUMNS, -1),
            by_tile(layout.scales),
            None if zeros is None else by_tile(zeros),
            layout.perm,
            group_size=layout.size,
            rows=None if rows == shape[0] and layout.perm is None else shape[0],
            columns=None if columns == shape[1] else shape[1],
        )


_quantize = jax.jit(references.quantize, static_argnames=("bits", "group_size"))
_dequantize = jax.jit(references.dequantize, static_argnames=("shape", "dtype"))


def _repacked(
    qweight: Array, shape: tuple[int, int], layout: groups.Layout, bits: int, implementation: Any
) -> Array:
    (rows, columns), perm = groups.padded_shape(shape, layout.size), layout.perm
    return gptq_marlin_repack(
        _padded(qweight, rows * bits // 32, columns),
        None if perm is None else jnp.concatenate([perm, jnp.arange(shape[0], rows)]),
        bits=bits,
        implementation=implementation,
    )


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, [(0, rows - len(matrix)), (0, columns - matrix.shape[1])])
