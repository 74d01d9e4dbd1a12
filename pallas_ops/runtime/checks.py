"""Argument checks. Each error names the op, the argument, what it needs and what it got."""

import math
import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)

_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class Check:
    """The checks of one op. Those that return give the argument back in its canonical form."""

    op: str

    def that(self, holds: bool, name: str, needs: str, got: object) -> None:
        if not holds:
            raise ValueError(f"{self.op}: {name} must {needs}, got {got}")

    def instance(self, name: str, value: Any, kind: type) -> None:
        if not isinstance(value, kind):
            got = type(value).__name__
            raise TypeError(f"{self.op}: {name} must be of type {kind.__name__}, got {got}")

    def floats(
        self,
        name: str,
        value: Any,
        *,
        shape: Sequence[int] | None = None,
        min_rank: int = 1,
        dtypes: Sequence[DTypeLike] = FLOATS,
    ) -> Array:
        x = self._array(name, value)
        self.dtype(name, x.dtype, dtypes)
        self._shape(name, x, shape)
        self.that(x.ndim >= min_rank, name, f"have at least {min_rank} axes", f"shape {x.shape}")
        return x

    def integers(self, name: str, value: Any, *, shape: Sequence[int] | None = None) -> Array:
        """Returns int32. Wider values saturate, so that one out of range stays out of range."""
        x = self._array(name, jax.tree.map(_saturated, value))
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"{self.op}: {name} must hold integers, got {x.dtype}")
        self._shape(name, x, shape)
        return x.astype(jnp.int32)

    def scalar(self, name: str, value: Any) -> Array | None:
        """An optional run-time number, as f32. Checkpoints store some with an axis of length 1."""
        if value is None:
            return None
        x = self._array(name, value)
        if not jnp.issubdtype(x.dtype, jnp.floating) and not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"{self.op}: {name} must be a real number, got {x.dtype}")
        self.that(x.size == 1, name, "be a scalar", f"shape {x.shape}")
        return x.reshape(()).astype(jnp.float32)

    def offsets(self, name: str, value: Any, batch: tuple[int, ...]) -> Array:
        """Where each of several runs starts, and then where the last ends."""
        x = self.integers(name, value)
        fits = x.ndim == len(batch) + 1 and x.shape[:-1] == batch and x.shape[-1] > 0
        needs = f"have one axis of offsets after the leading axes {batch}"
        self.that(fits, name, needs, f"shape {x.shape}")
        return x

    def bits(
        self,
        name: str,
        value: Any,
        dtype: DTypeLike,
        *,
        also: DTypeLike | None = None,
        min_rank: int = 1,
    ) -> Array:
        """Packed data as `dtype`, from that or from the same bits typed as `also`."""
        dtypes = [dtype] if also is None else [dtype, also]
        self.dtype(name, getattr(value, "dtype", type(value)), dtypes)  # Before JAX narrows it.
        x = self.floats(name, value, min_rank=min_rank, dtypes=dtypes)
        return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)

    def per_row(
        self,
        name: str,
        value: Any,
        rows: tuple[int, ...],
        dtype: DTypeLike,
        *,
        at_least: float,
        at_most: float,
    ) -> Array:
        """Returns a scalar or an array of shape `rows`. Only values on the host can be checked."""
        if dtype == jnp.int32:
            x = self.integers(name, value)
        else:
            x = self._array(name, jax.tree.map(_as_real, value))
        if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
            raise TypeError(f"{self.op}: {name} must hold real numbers, got {x.dtype}")
        if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
            values = np.asarray(value, np.float64)
            is_in_range = bool(((values >= at_least) & (values <= at_most)).all())
            self.that(is_in_range, name, f"be from {at_least} to {at_most}", value)
        return self.broadcast(name, x.astype(dtype), "row", rows if x.ndim else ())

    def broadcast(self, name: str, x: Array, kind: str, shape: tuple[int, ...]) -> Array:
        sizes = zip(reversed(x.shape), reversed(shape), strict=False)
        fits = x.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)
        self.that(fits, name, f"broadcast to the {kind} axes {shape}", f"shape {x.shape}")
        return jnp.broadcast_to(x, shape)

    def key(self, name: str, value: Any, rows: tuple[int, ...] = ()) -> Array:
        """One typed PRNG key or one for each of `rows`, from typed keys or raw ones."""
        key = self._array(name, value)
        try:
            if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
                key = jax.random.wrap_key_data(key)
        except TypeError:
            got = jax.typeof(key).str_short()
            raise TypeError(f"{self.op}: {name} must be a PRNG key, got {got}") from None
        needs = "be a single key" + f", or one for each of the {rows} rows" * bool(rows)
        self.that(key.shape in ((), rows), name, needs, f"shape {key.shape}")
        return key

    def counts(self, name: str, counts: Array, rows: tuple[int, ...]) -> None:
        needs = f"be a scalar or have the shape of the first few row axes of {rows}"
        self.that(counts.shape == rows[: counts.ndim], name, needs, f"shape {counts.shape}")

    def dtype(self, name: str, value: Any, dtypes: Sequence[DTypeLike] = FLOATS) -> np.dtype:
        allowed = [jnp.dtype(dtype) for dtype in dtypes]
        for dtype in allowed:
            if value is not None and dtype == value:
                return dtype
        names = " or ".join(dtype.name for dtype in allowed)
        raise TypeError(
            f"{self.op}: {name} must be {names}, got {getattr(value, '__name__', value)}"
        )

    def number(
        self, name: str, value: Any, *, at_least: float = -math.inf, at_most: float = math.inf
    ) -> float:
        is_concrete = isinstance(value, np.ndarray | Array) and not isinstance(
            value, jax.core.Tracer
        )
        if not (isinstance(value, numbers.Real) or (is_concrete and value.ndim == 0)):
            raise TypeError(f"{self.op}: {name} must be a static number, got {value!r}")
        self.that(math.isfinite(value), name, "be finite", value)
        self.that(value >= at_least, name, f"be at least {at_least}", value)
        self.that(value <= at_most, name, f"be at most {at_most}", value)
        return float(value)

    def integer(self, name: str, value: Any) -> int:
        integer = self._static_integer(name, value)
        self.that(_INT32.min <= integer <= _INT32.max, name, "fit in int32", value)
        return integer

    def size(self, name: str, value: Any) -> int:
        size = self._static_integer(name, value)
        self.that(size > 0, name, "be positive", value)
        return size

    def flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{self.op}: {name} must be a static bool, got {value!r}")
        return bool(value)

    def one_of(self, name: str, value: Any, choices: Collection[str]) -> str:
        is_known = isinstance(value, str) and value in choices
        self.that(is_known, name, f"be one of {tuple(choices)}", repr(value))
        return value

    def out(self, out: Any, count: int, *, has_num_rows: bool) -> tuple[Array | None, ...]:
        """`out=` as one entry for each of the `count` results that have rows."""
        if out is None:
            return (None,) * count
        self.that(
            has_num_rows, "out", "come with num_rows, as it gives the padding rows", "it alone"
        )
        given = tuple(out) if isinstance(out, tuple | list) else (out,)
        self.that(len(given) == count, "out", f"hold {count} array(s), one a result", len(given))
        return tuple(None if x is None else self._array("out", x) for x in given)

    def out_matches(self, out: Sequence[Array | None], results: Sequence[Array]) -> None:
        for x, result in zip(out, results, strict=False):
            if x is not None:
                self.floats("out", x, shape=result.shape, dtypes=[result.dtype])

    def _static_integer(self, name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{self.op}: {name} must be a static integer, got {value!r}")
        return int(value)

    def _shape(self, name: str, x: Array, shape: Sequence[int] | None) -> None:
        if shape is not None:
            self.that(x.shape == tuple(shape), name, f"have shape {tuple(shape)}", x.shape)

    def _array(self, name: str, value: Any) -> Array:
        try:
            return jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            got = type(value).__name__
            raise TypeError(f"{self.op}: {name} must be an array, got {got}: {error}") from None


def _saturated(value: Any) -> Any:
    """Clamps integers to the range of int32, before JAX can wrap them around or refuse them."""
    if isinstance(value, int) and not isinstance(value, bool):
        return min(max(value, _INT32.min), _INT32.max)
    if not isinstance(value, np.ndarray | np.generic | Array) or not _is_wide(value.dtype):
        return value
    return value.clip(_INT32.min if value.dtype.kind == "i" else 0, _INT32.max).astype(np.int32)


def _as_real(value: Any) -> Any:
    """Turns the host's wide integers into floats, which JAX would first cut to 32 bits."""
    is_wide = isinstance(value, np.ndarray | np.generic) and _is_wide(value.dtype)
    return np.float32(value) if is_wide or type(value) is int else value


def _is_wide(dtype: Any) -> bool:
    return dtype in (np.uint32, np.int64, np.uint64)
