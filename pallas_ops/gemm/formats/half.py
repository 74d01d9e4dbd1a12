"""A bf16 or f16 weight, which `wgmma` reads straight from shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_ops.gemm.config import FEW_TOKENS, Config, Problem
from pallas_ops.gemm.sm90 import gemm
from pallas_ops.mosaic import tma
from pallas_ops.references.norm import rms_norm
from pallas_ops.runtime.gpu import HOPPER_ONLY

_TILE = 8, tma.ATOM  # TMA moves whole tiles of this shape.
_FEWEST_ELEMENTS, _MANY_TOKENS = 2**21, 1024


def loses(x: Array, weight: Array, residual: Any, *, gated: bool) -> str | None:
    if x.dtype == jnp.float32 or HOPPER_ONLY.refusal("it"):
        return "the kernel is for bf16 and f16 on Hopper"
    if any(_padding(weight, gated)):
        return "the kernel would copy a weight of this shape"
    if FEW_TOKENS < x.size // x.shape[-1] < _MANY_TOKENS and residual is None and not gated:
        return "XLA is faster on this many tokens"
    return "XLA is as fast on so small a weight" if weight.size < _FEWEST_ELEMENTS else None


def matmul(
    x: Array, weight: Array, norm: Array | None, residual: Array | None, *, gated: bool, eps: float
) -> Array:
    tokens, matrices = x.reshape(-1, x.shape[-1]), weight.reshape(1 + gated, -1, x.shape[-1])
    # In f16, x times the norm's weight could overflow.
    if norm is not None and (len(tokens) > FEW_TOKENS or x.dtype == jnp.float16):
        tokens, norm = rms_norm(tokens, norm, eps=eps), None
    columns, rows = _padding(weight, gated)
    padded = jnp.pad(matrices, [(0, 0), (0, columns), (0, rows)])
    arrays = [padded.reshape(-1, padded.shape[2])]
    problem = Problem(len(tokens), x.shape[-1], padded.shape[1], bits=16, matrices=len(padded))
    if norm is not None:
        arrays, problem = [*arrays, jnp.pad(norm, (0, rows))[None]], replace(problem, eps=eps)
    y = gemm("linear", tokens, _Half(arrays), problem, residual)
    return y[:, : matrices.shape[1]].reshape(*x.shape[:-1], -1)


def _padding(weight: Array, gated: bool) -> tuple[int, int]:
    return -(weight.shape[0] // (1 + gated)) % _TILE[0], -weight.shape[1] % _TILE[1]


@dataclass(frozen=True)
class _Half:
    """The first array has a row for each column. A second is a norm's weight, `[1, K]`."""

    arrays: Sequence[Array]
    scale = 1.0
    fragments = None

    def windows(self, config: Config, row: Array, column: Array) -> list[list[pl.Slice]]:
        columns, rows = pl.ds(column, config.tile_n), pl.ds(row, config.tile_k)
        return [[columns, rows], [pl.ds(0, 1), rows]][: len(self.arrays)]

    def column_of(self, row: Array) -> Array:
        return row
