"""Whether two implementations of the same f32 arithmetic agree."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_F32_TOLERANCE = 1e-5
_FLIP_RATE = {1: 0.001, 2: 0.01}  # By item size: the share of values that may round the other way.
_FLIP_ALLOWANCE = 16  # Ties come in bursts, which a small array cannot average out.
_ROWS_PER_TIE = 128


def error(got: Any, want: Any) -> float:
    """The worst error in two pytrees of results, as a fraction of what is allowed. 1 passes.

    An f32 value may be off by 1e-5 of itself plus 1e-5 of the array's mean magnitude. A narrower
    one may also be one step away, as when it lay near a tie, but only a few in an array may be.
    Integers, NaNs and infinities must match, as must shapes and dtypes.
    """
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return max(_array_error(np.asarray(a), np.asarray(b)) for a, b in pairs)


def error_but_for_ties(got: Any, want: Any) -> float:
    """`error` row by row, without the worst row of every 128."""
    got, want = ([np.asarray(x) for x in jax.tree.leaves(tree)] for tree in (got, want))
    if [x.shape for x in got] != [x.shape for x in want]:
        return np.inf
    errors = sorted(map(error, zip(*got, strict=True), zip(*want, strict=True)))
    return errors[-1 - len(errors) // _ROWS_PER_TIE]


def error_of_averages(got: Any, want: Any) -> float:
    """`error` for weighted averages whose weights were rounded to bf16, and what comes with them.

    By relative norm, the first array may be off by 0.4%, and a row of it by 1% of the larger of its
    own norm and the typical one. A log-sum-exp may be off by 0.001, for keys that were rounded too.
    """
    (out, *lse), (want_out, *want_lse) = jax.tree.leaves(got), jax.tree.leaves(want)
    if (out.shape, out.dtype) != (want_out.shape, want_out.dtype):
        return np.inf
    for a, b in zip(lse, want_lse, strict=True):
        if a.shape != b.shape or not np.allclose(a, b, rtol=1e-5, atol=1e-3):
            return np.inf
    out, want_out = np.float32(out), np.float32(want_out)
    if (finite := _where_finite(out, want_out)) is None:
        return np.inf
    out, want_out = np.where(finite, out, 0), np.where(finite, want_out, 0)
    off, size = (np.linalg.norm(x, axis=-1) for x in (out - want_out, want_out))
    tiny = np.finfo(np.float32).tiny
    by_row = off / (0.01 * np.maximum(size, size.mean()) + tiny)
    return float(by_row.max(initial=np.linalg.norm(off) / (0.004 * np.linalg.norm(size) + tiny)))


def error_of_recurrence(got: Any, want: Any) -> float:
    """`error_of_averages` for an output and a state. The state is rounded too, which doubles it."""
    return max(map(error_of_averages, got, want)) / 2


def _where_finite(got: Any, want: Any) -> np.ndarray | None:
    """Returns where both arrays are finite, or None if their NaNs or infinities differ."""
    finite = np.isfinite(got) & np.isfinite(want)
    return finite if np.array_equal(got[~finite], want[~finite], equal_nan=True) else None


def _array_error(got: np.ndarray, want: np.ndarray) -> float:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.inf
    dtype = want.dtype
    if jnp.issubdtype(dtype, jnp.integer):
        return 0.0 if np.array_equal(got, want) else np.inf
    got, want = got.astype(np.float32), want.astype(np.float32)
    if (finite := _where_finite(got, want)) is None:
        return np.inf
    if not finite.any():
        return 0.0

    difference, magnitude = np.abs(got[finite] - want[finite]), np.abs(want[finite])
    allowed = _F32_TOLERANCE * (magnitude + magnitude.mean()) + np.finfo(np.float32).tiny
    if dtype.itemsize not in _FLIP_RATE:
        return float((difference / allowed).max())
    info = jnp.finfo(dtype)
    step = np.maximum(magnitude, float(info.tiny)) * float(info.eps)
    flips = np.count_nonzero(difference > allowed)
    flips_allowed = _FLIP_RATE[dtype.itemsize] * want.size + min(_FLIP_ALLOWANCE, want.size / 8 + 1)
    return max(float((difference / (allowed + step)).max()), flips / flips_allowed)
