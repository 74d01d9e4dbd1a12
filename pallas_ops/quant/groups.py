"""Reading the groups of a GPTQ or AWQ layer from its tensors, and checking that those agree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.references.marlin import TILE_COLUMNS, TILE_ROWS, unpack
from pallas_ops.runtime import Check

_SIZES = tuple(2**i for i in range(5, 21))


class Layout(NamedTuple):
    """`size` is None for a single group, and `perm` where the groups follow one another."""

    scales: Array
    size: int | None
    perm: Array | None


def read(check: Check, shape: tuple[int, int], scales: Any, g_idx: Any, group_size: Any) -> Layout:
    rows, columns = shape
    scales = checked_matrix(check, "scales", scales)
    needs = f"have N = {columns} columns, as qweight does"
    check.that(scales.shape[1] == columns, "scales", needs, f"shape {scales.shape}")
    if g_idx is not None and np.shape(g_idx) == (0,):
        g_idx = None
    with jax.ensure_compile_time_eval():
        if g_idx is not None:
            g_idx = check.integers("g_idx", g_idx)
            needs = f"have K = {rows} entries, as qweight does at these bits"
            check.that(g_idx.shape == (rows,), "g_idx", needs, f"shape {g_idx.shape}")
        size = _size(check, rows, len(scales), group_size, has_indices=g_idx is not None)
        if g_idx is None:
            return Layout(scales, size, None)

        in_order, perm = np.arange(rows) // (size or rows), jnp.argsort(g_idx).astype(jnp.int32)
        fits = (g_idx[perm] == in_order).all()
        if isinstance(g_idx, jax.core.Tracer):
            return Layout(jnp.where(fits, scales, jnp.nan), size, perm)
        needs = f"put {size or rows} rows in each of the {len(scales)} groups that scales has"
        counts = dict(zip(*(x.tolist() for x in np.unique_counts(g_idx)), strict=True))
        check.that(bool(fits), "g_idx", needs, f"these counts: {str(counts)[:200]}")
        return Layout(scales, size, None if (g_idx == in_order).all() else perm)


def _size(check: Check, rows: int, count: int, given: Any, *, has_indices: bool) -> int | None:
    """The group size that gives `count` groups. Only the last may be short."""
    if given is not None:
        size = checked_size(check, given, rows)
        needs = f"have {pl.cdiv(rows, size or rows)} rows, for K = {rows} and group_size={given}"
        check.that(count == pl.cdiv(rows, size or rows), "scales", needs, count)
        return size
    if count == 1:
        return None
    size = next((size for size in _SIZES if pl.cdiv(rows, size) == count), None)
    needs = f"have a row for each group of 32, 64, 128 or more of the K = {rows} rows of qweight"
    check.that(size is not None, "scales", needs, f"{count} rows")
    is_certain = has_indices or rows % (count * TILE_ROWS) != 0 or rows // count == size
    needs = f"be given, as {count} rows of scales fit groups of {rows // count} and of {size}"
    check.that(is_certain, "group_size", needs, None)
    return size


def zero_fields(
    check: Check, qzeros: Any, shape: tuple[int, ...], bits: int, *, less_one: bool = False
) -> Any:
    """Returns a field of `qzeros` for each scale, on the host unless they are traced.

    Args:
      less_one: The writer took one from every field by a subtraction from the whole word, in which
        a field of 0 borrows from the next. An addition to the whole word undoes that.
    """
    with jax.ensure_compile_time_eval():
        qzeros = checked_words(check, "qzeros", qzeros)
        wanted = shape[0], pl.cdiv(shape[1] * bits, 32)
        needs = f"have shape {wanted}, for scales of shape {shape} and {bits} bits"
        check.that(qzeros.shape == wanted, "qzeros", needs, qzeros.shape)
        if less_one:
            qzeros += (2**32 - 1) // (2**bits - 1)
        fields = unpack(qzeros, bits).reshape(shape[0], -1)[:, : shape[1]].astype(jnp.int32)
    return fields if isinstance(fields, jax.core.Tracer) else np.asarray(fields)


def unless_symmetric(zeros: Any, bits: int) -> Any:
    is_known = isinstance(zeros, np.ndarray)
    return None if is_known and (zeros == 2 ** (bits - 1)).all() else zeros


def padded_shape(shape: tuple[int, ...], size: int | None) -> tuple[int, int]:
    rows, columns = shape
    return rows + -rows % (size or TILE_ROWS), columns + -columns % TILE_COLUMNS


def checked_size(check: Check, group_size: Any, rows: int) -> int | None:
    size = -1 if group_size is None else check.integer("group_size", group_size)
    if size == -1 or size >= rows:
        return None
    return supported_size(check, "group_size", size)


def supported_size(check: Check, name: str, size: int) -> int:
    check.that(size in _SIZES, name, "be a power of two from 32 up, or None for one group", size)
    return size


def checked_bits(check: Check, bits: Any) -> int:
    bits = check.integer("bits", bits)
    check.that(bits in (4, 8), "bits", "be 4 or 8", bits)
    return bits


def checked_words(check: Check, name: str, value: Any) -> Array:
    return _matrix(check, name, check.bits(name, value, jnp.int32, also=jnp.uint32))


def checked_matrix(check: Check, name: str, value: Any) -> Array:
    return _matrix(check, name, check.floats(name, value))


def _matrix(check: Check, name: str, x: Array) -> Array:
    check.that(x.ndim == 2 and x.size > 0, name, "be a matrix, and not empty", f"shape {x.shape}")
    return x
