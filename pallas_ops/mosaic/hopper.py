"""What the kernels that use Hopper's copy engine and `wgmma` share."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

_Tiling: Any = plgpu.TilingTransform
_Swizzle: Any = plgpu.SwizzleTransform


def swizzled(width: int, dtype: DTypeLike) -> tuple[Any, Any]:
    """The transforms of shared memory that `wgmma` reads: tiles of 8 rows of `width`."""
    return _Tiling((8, width)), _Swizzle(width * jnp.dtype(dtype).itemsize)
