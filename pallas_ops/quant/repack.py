"""The calls to the handlers in `ffi/cuda/repack.cu`, which take a single axis of matrices."""

from typing import Any

import jax
import numpy as np
from jax import Array

from pallas_ops.ffi import SOURCES, Library
from pallas_ops.references.marlin import TILE_ROWS

_REPACK = Library(SOURCES / "repack.cu")


def _gptq(qweight: Array, perm: Array | None, *, bits: int) -> Array:
    rows = qweight.shape[-2] * (32 // bits)
    perms = [] if perm is None else [perm.reshape(-1, rows)]
    return _call("gptq_marlin_repack", rows, qweight, *perms, bits=np.int32(bits))


def _awq(qweight: Array) -> Array:
    return _call("awq_marlin_repack", qweight.shape[-2], qweight)


def _call(handler: str, rows: int, qweight: Array, *others: Array, **attributes: Any) -> Array:
    matrices = qweight.reshape(-1, *qweight.shape[-2:])
    result = jax.eval_shape(lambda: matrices.reshape(len(matrices), rows // TILE_ROWS, -1))
    [repacked] = _REPACK.call(handler, [result], matrices, *others, **attributes)
    return repacked.reshape(*qweight.shape[:-2], *result.shape[1:])


GPTQ, AWQ = _REPACK.kernel(_gptq), _REPACK.kernel(_awq)
