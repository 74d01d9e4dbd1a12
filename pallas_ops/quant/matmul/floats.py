"""A weight that is not quantised. `wgmma` reads it from where it lands."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.mosaic import hopper
from pallas_ops.quant.matmul.kernel import matmul
from pallas_ops.quant.matmul.tiling import STRIP, Problem, Tiling

_TILE = 8, hopper.RUN  # The copies move whole ones.
_MOST_TOKENS, _FEWEST_ELEMENTS = 32, 2**21


def loses(x: Array, weight: Array, *, gated: bool) -> str | None:
    if hopper.refuses(x):
        return "the kernel is for halves on Hopper"
    if any(_padding(weight, gated)):
        return "the kernel would copy a weight of this shape"
    if x.size > _MOST_TOKENS * x.shape[-1]:
        return f"XLA is as fast on over {_MOST_TOKENS} tokens"
    return "XLA is as fast on so small a weight" if weight.size < _FEWEST_ELEMENTS else None


def linear(x: Array, weight: Array, *, gated: bool) -> Array:
    tokens, matrices = x.reshape(-1, x.shape[-1]), weight.reshape(1 + gated, -1, x.shape[-1])
    padded = jnp.pad(matrices, [(0, 0), *((0, more) for more in _padding(weight, gated))])
    problem = Problem(len(tokens), x.shape[-1], padded.shape[1], bits=16, matrices=len(padded))
    y = matmul("linear", tokens, _Floats([padded.reshape(-1, padded.shape[2])]), problem)
    return y[:, : matrices.shape[1]].reshape(*x.shape[:-1], -1)


def _padding(weight: Array, gated: bool) -> tuple[int, int]:
    return -(weight.shape[0] // (1 + gated)) % _TILE[0], -weight.shape[1] % _TILE[1]


@dataclass(frozen=True)
class _Floats:
    """Its one array has a row for each column."""

    arrays: Sequence[Array]
    gain = 1.0
    fragments = None

    def windows(self, tiling: Tiling, row: Array, column: Array) -> list[list[pl.Slice]]:
        return [[pl.ds(column, tiling.block_strips * STRIP), pl.ds(row, tiling.stage_rows)]]

    def column_of(self, row: Array) -> Array:
        return row
