"""The weights of one launch, and their way through shared memory to the tensor cores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops.gemm.config import STRIP, Storage
from pallas_ops.gemm.formats.base import STATIC, Format, Strip, Tiling, Window
from pallas_ops.gemm.formats.fp8 import FP8
from pallas_ops.gemm.formats.half import Half, Transposed
from pallas_ops.gemm.formats.marlin import Marlin
from pallas_ops.gemm.formats.mxfp4 import MXFP4
from pallas_ops.gemm.formats.nvfp4 import NVFP4
from pallas_ops.gemm.formats.w8a8 import W8A8
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.sm90 import refuses_f32
from pallas_ops.quant.api import FP8Weight, MarlinWeight, MXFP4Array, NVFP4Array
from pallas_ops.runtime import compat, gpu

_FORMATS: dict[type, type[Format]] = {
    MarlinWeight: Marlin,
    NVFP4Array: NVFP4,
    MXFP4Array: MXFP4,
    FP8Weight: FP8,
    Transposed: Transposed,
}


def format_of(weight: Any, quantize_input: bool, half: type[Format] = Half) -> type[Format]:
    return W8A8 if quantize_input else _FORMATS.get(type(weight), half)


def refusal(x: Array, weights: Sequence[Any], quantize_input: bool) -> str | None:
    reasons = (format_of(weight, quantize_input).refuses(weight, x.dtype) for weight in weights)
    return refuses_f32(x) or next(filter(None, reasons), None)


def needs_wgmma(*arrays: Any, quantize_input: bool = False, **options: Any) -> str | None:
    return "only Hopper's kernel quantises its input" if quantize_input else None


def fit_one_launch(weights: Sequence[Any], gated: bool, quantize_input: bool) -> bool:
    """A pair's arrays must be alike, since they take turns in the same shared memory."""
    layouts = {(jax.tree.structure(w), *map(_layout, jax.tree.leaves(w))) for w in weights}
    is_joined = gated and len(weights) == 1
    return len(layouts) == 1 and format_of(weights[0], quantize_input).can_share(weights, is_joined)


def _layout(x: Array) -> tuple[Any, ...]:
    return x.shape, x.dtype


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weights:
    """One matrix, or a gate and its up. Those are two `formats`, or lie side by side in one.

    Attributes:
      group: Inside a grouped kernel, the index of a tile's matrices in their stacks.
    """

    formats: Sequence[Format]
    matrices: int = field(metadata=STATIC)
    group: tuple[Array, ...] = ()

    @property
    def format(self) -> Format:
        return self.formats[0]

    @property
    def storage(self) -> Storage:
        return self.format.storage

    @property
    def columns(self) -> int:
        """Counts the stored columns of each matrix."""
        return self.format.columns * len(self.formats) // self.matrices

    def of_group(self, group: Array) -> Self:
        return replace(self, group=(group,))

    def locate(self, matrix: int, column: Array) -> tuple[Format, Array]:
        """Returns the format that holds a matrix, and where a column of that matrix is there."""
        part, index = divmod(matrix, self.matrices // len(self.formats))
        own = self.formats[part]
        tables = [table.at[self.group] if self.group else table for table in own.tables]
        return replace(own, tables=tables), index * self.columns + column

    def scratch(self, tiling: Tiling, stages: int, slots: int) -> list[Any]:
        """Returns the types of the shared memory for `slots` tiles in each of the `stages`."""
        windows = self.format.windows(tiling, jnp.int32(0), jnp.int32(0))
        return [
            self.format.smem(i, (stages, slots, *(axis.size for axis in window)), array.dtype)
            for i, (array, window) in enumerate(windows)
        ]

    def copies(
        self, tiling: Tiling, matrix: int, row: Array, column: Array
    ) -> list[tuple[Ref, Window]]:
        own, column = self.locate(matrix, column)
        windows = own.windows(tiling, row, column)
        return [(ref, (*self.group, *window)) for ref, window in windows]

    def advise_l2(self, tiling: Tiling, *, is_read_once: bool, is_long: bool) -> None:
        """Tells Hopper's L2 about the copy that was just started, of a stage's first window.

        What is read once can leave first, unless the next stage needs part of it. A long stream of
        such overlapping stages, or of any with just 128 bytes of a row, is fetched in wider runs,
        which memory serves faster. Other stages gain nothing by that.
        """
        if gpu.is_simulated.value:
            return
        overlap, is_narrow = self.format.windows_overlap, tiling.tile_k == STRIP
        if is_read_once and not overlap:
            compat.evict_last_copy_first()
        if is_long and ((is_read_once and overlap) or (is_narrow and self.storage.bits == 16)):
            compat.set_l2_promotion()

    def look_up(self, tiling: Tiling, matrix: int, strip: Strip) -> Any:
        own, column = self.locate(matrix, strip.first_column)
        return own.look_up(tiling, strip._replace(first_column=column))

    def operands(
        self, tiling: Tiling, matrix: int, strip: Strip, looked_up: Any
    ) -> Iterator[Array | Ref]:
        own, column = self.locate(matrix, strip.first_column)
        return own.operands(tiling, strip._replace(first_column=column, looked_up=looked_up))
