"""A weight that is not quantised. `wgmma` reads it from where it lands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.mosaic import hopper
from pallas_ops.quant.matmul.kernel import matmul
from pallas_ops.quant.matmul.tiling import FEW_TOKENS, STRIP, Problem, Tiling
from pallas_ops.references.norm import rms_norm

_TILE = 8, hopper.RUN  # The copies move whole ones.
_FEWEST_ELEMENTS, _MANY_TOKENS = 2**21, 1024


def loses(x: Array, weight: Array, _: Any, residual: Any, *, gated: bool, eps: float) -> str | None:
    if hopper.refuses(x):
        return "the kernel is for halves on Hopper"
    if any(_padding(weight, gated)):
        return "the kernel would copy a weight of this shape"
    if FEW_TOKENS < x.size // x.shape[-1] < _MANY_TOKENS and residual is None and not gated:
        return "XLA is faster on this many tokens"
    return "XLA is as fast on so small a weight" if weight.size < _FEWEST_ELEMENTS else None


def linear(
    x: Array, weight: Array, norm: Array | None, residual: Array | None, *, gated: bool, eps: float
) -> Array:
    tokens, matrices = x.reshape(-1, x.shape[-1]), weight.reshape(1 + gated, -1, x.shape[-1])
    # In f16, x times its gain could overflow.
    if norm is not None and (len(tokens) > FEW_TOKENS or x.dtype == jnp.float16):
        tokens, norm = rms_norm(tokens, norm, eps=eps), None
    columns, rows = _padding(weight, gated)
    padded = jnp.pad(matrices, [(0, 0), (0, columns), (0, rows)])
    arrays = [padded.reshape(-1, padded.shape[2])]
    problem = Problem(len(tokens), x.shape[-1], padded.shape[1], bits=16, matrices=len(padded))
    if norm is not None:
        arrays, problem = [*arrays, jnp.pad(norm, (0, rows))[None]], replace(problem, eps=eps)
    y = matmul("linear", tokens, _Floats(arrays), problem, residual)
    return y[:, : matrices.shape[1]].reshape(*x.shape[:-1], -1)


def _padding(weight: Array, gated: bool) -> tuple[int, int]:
    return -(weight.shape[0] // (1 + gated)) % _TILE[0], -weight.shape[1] % _TILE[1]


@dataclass(frozen=True)
class _Floats:
    """The first array has a row for each column. A second is the gain of a norm, `[1, rows]`."""

    arrays: Sequence[Array]
    gain = 1.0
    fragments = None

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[list[pl.Slice]]:
        columns, rows = pl.ds(column, tiling.block_strips * STRIP), pl.ds(row, tiling.stage_rows)
        return [[columns, rows], [pl.ds(0, 1), rows]][: len(self.arrays)]

    def column_of(self, row: Array) -> Array:
        return row
