"""`MarlinWeight`, the ways to get one, and its matmul."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.quant import groups
from pallas_ops.quant.api.marlin import awq_marlin_repack, gptq_marlin_repack
from pallas_ops.references import marlin as references
from pallas_ops.references.marlin import TILE_COLUMNS, TILE_ROWS
from pallas_ops.runtime import Check, Implementation, exportable

_static = partial(field, default=None, kw_only=True, metadata={"static": True})


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MarlinWeight:
    """A `[K, N]` matrix whose values are `(code - zero) * scale`, with a scale for each group.

    The arrays are padded to whole tiles and whole groups. `docs/formats.md` has their layout.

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

        rows, columns = groups.padded_shape(shape, layout.size)
        perm = layout.perm
        repacked = gptq_marlin_repack(
            _padded(qweight, rows * bits // 32, columns),
            None if perm is None else jnp.concatenate([perm, jnp.arange(shape[0], rows)]),
            bits=bits,
            implementation=implementation,
        )
        return cls._assemble(shape, repacked, layout, zeros)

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
        """The `[K, N]` matrix, computed in f32 and rounded once."""
        check = Check("MarlinWeight.dequantize")
        arrays, shape = checked_marlin(check, self)
        return _dequantize(*arrays, shape=shape, dtype=check.dtype("dtype", dtype))

    def partition_specs(self, rows: Any = None, columns: Any = None) -> Self:
        """A `PartitionSpec` for each array, to split K and N over the given mesh axes."""
        check = Check("MarlinWeight.partition_specs")
        needs = "be None for a weight that is padded or reordered along them"
        check.that(rows is None or self.rows is None, "rows", needs, repr(rows))
        check.that(columns is None or self.columns is None, "columns", needs, repr(columns))
        stack = [None] * (self.qweight.ndim - 3)
        by_group = PartitionSpec(*stack, rows if self.group_size else None, columns)
        specs: dict[str, Any] = {
            "qweight": PartitionSpec(*stack, rows, columns),
            "scales": by_group,
            "zeros": None if self.zeros is None else by_group,
            "perm": None if self.perm is None else PartitionSpec(),
        }
        return replace(self, **specs)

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


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, [(0, rows - len(matrix)), (0, columns - matrix.shape[1])])


def checked_marlin(check: Check, weight: MarlinWeight) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Returns its arrays and its shape. A shard cut through padding or a group fails here."""
    qweight = check.bits("weight.qweight", weight.qweight, jnp.int32)
    is_one = qweight.ndim == 3 and qweight.shape[-1] in (128, 256) and qweight.size > 0
    needs = "have shape [K / 16, N / 64, 128 or 256] (use vmap or scan for a stack)"
    check.that(is_one, "weight.qweight", needs, qweight.shape)
    size, shape = weight.group_size, weight.shape
    if size is not None:
        groups.supported_size(check, "weight.group_size", size)
    rows, columns = groups.padded_shape(shape, size)
    tiles = rows // TILE_ROWS, columns // TILE_COLUMNS
    needs = f"have {tiles} tiles, for shape {shape} and group_size={size}"
    check.that(qweight.shape[:2] == tiles, "weight.qweight", needs, qweight.shape[:2])

    by_group = rows // (size or rows), tiles[1], TILE_COLUMNS
    scales, zeros, perm = check.floats("weight.scales", weight.scales, shape=by_group), None, None
    if weight.zeros is not None:
        zeros = check.floats("weight.zeros", weight.zeros, shape=by_group)
    if weight.perm is not None:
        check.that(weight.rows is not None, "weight.rows", "be set along with weight.perm", None)
        perm = check.integers("weight.perm", weight.perm, shape=shape[:1])
    return (qweight, scales, zeros, perm), shape
