"""Marlin's layout of 4-bit and 8-bit weights, bit for bit as vLLM has it."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.quant import groups, repack
from pallas_ops.references import marlin as references
from pallas_ops.references.marlin import TILE_COLUMNS, TILE_ROWS
from pallas_ops.runtime import Check, Implementation, Op, dispatch

_GPTQ = Op(references.gptq_marlin_repack, (repack.GPTQ,), axes="...rn, ...k -> ...aw")


def gptq_marlin_repack(
    qweight: ArrayLike,
    perm: ArrayLike | None = None,
    *,
    bits: int,
    implementation: Implementation | None = None,
) -> Array:
    """Moves the codes `Q[perm]` of a `[K, N]` GPTQ weight into Marlin's tiles of 16 by 64.

    Args:
      qweight: int32 `[..., K * bits / 32, N]`, with K a multiple of 16 and N of 64.
      perm: `[..., K]`. For act-order it is the stable `argsort(g_idx)`. An empty one is none, and
        a row outside the weight is clamped into it.
      bits: 4 or 8.

    Returns:
      int32 `[..., K / 16, N * bits / 2]`.
    """
    check = Check("gptq_marlin_repack")
    bits, qweight = groups.checked_bits(check, bits), _words(check, qweight)
    *batch, words, columns = qweight.shape
    rows = words * (32 // bits)
    _check_tiles(check, rows, columns, qweight)
    if perm is not None:
        perm = check.integers("perm", perm)
        fits = perm.shape[-1:] in ((0,), (rows,))
        check.that(fits, "perm", f"be empty or have K = {rows} entries", f"shape {perm.shape}")
        perm = check.broadcast("perm", perm, "row", (*batch, rows)) if perm.shape[-1] else None
    return dispatch(_GPTQ, qweight, perm, bits=bits, implementation=implementation)


_AWQ = Op(references.awq_marlin_repack, (repack.AWQ,), axes="...kc -> ...aw")


def awq_marlin_repack(qweight: ArrayLike, *, implementation: Implementation | None = None) -> Array:
    """Moves the codes of a `[K, N]` 4-bit AWQ weight into Marlin's tiles of 16 by 64.

    Args:
      qweight: int32 `[..., K, N / 8]` in AWQ's GEMM packing, with K a multiple of 16 and N of 64.

    Returns:
      int32 `[..., K / 16, 2N]`.
    """
    check = Check("awq_marlin_repack")
    qweight = _words(check, qweight)
    _check_tiles(check, qweight.shape[-2], 8 * qweight.shape[-1], qweight)
    return dispatch(_AWQ, qweight, implementation=implementation)


_PERMUTE_SCALES = Op(references.marlin_permute_scales, (), axes="...gn -> ...gn")


def marlin_permute_scales(
    scales: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """Reorders the columns of `[..., G, N]` scales for Marlin. One group has an order of its own.

    N is a multiple of 64, or of 32 for one group. It is a transpose, which XLA does.
    """
    check = Check("marlin_permute_scales")
    scales = check.floats("scales", scales, min_rank=2)
    run = 32 if scales.shape[-2] == 1 else TILE_COLUMNS
    needs = f"have a multiple of {run} columns"
    check.that(scales.shape[-1] % run == 0, "scales", needs, f"shape {scales.shape}")
    return dispatch(_PERMUTE_SCALES, scales, implementation=implementation)


def _words(check: Check, qweight: ArrayLike) -> Array:
    return check.bits("qweight", qweight, jnp.int32, also=jnp.uint32, min_rank=2)


def _check_tiles(check: Check, rows: int, columns: int, qweight: Array) -> None:
    check.that(
        rows % TILE_ROWS == 0 and columns % TILE_COLUMNS == 0,
        "qweight",
        f"hold a multiple of {TILE_ROWS} rows and of {TILE_COLUMNS} columns",
        f"K = {rows} and N = {columns} from shape {qweight.shape}",
    )
