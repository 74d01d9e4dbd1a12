"""The interpreter's check of accesses by pointer, which a GPU makes wherever they point."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.mosaic.refs import Ref


def require_inside(ref: Ref, index: Sequence[Any], where: Array | bool = True) -> None:
    """Fails the interpreted kernel if an index on a leading axis of `ref` is out of range."""
    outside = ((i < 0) | (i >= size) for i, size in zip(index, ref.shape, strict=False))
    is_bad = (reduce(jnp.logical_or, outside) & where).any()
    lax.cond(is_bad, partial(jax.debug.callback, partial(_fail, ref.shape)), lambda: None)


def _fail(shape: tuple[int, ...]) -> None:
    raise IndexError(f"a kernel reached outside an array of shape {shape}")
