"""Everything that differs between the supported versions of JAX, or is private to it."""

from typing import Any

from jax import Array
from jax._src import dispatch
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive


def store(ref: Any, value: Array) -> None:
    """Writes registers straight to global memory, whether or not they fill whole sectors."""
    if hasattr(plgpu, "store"):  # From JAX 0.12, which refuses such a plain assignment.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def needs_devices_to_lower(primitive: Primitive) -> None:
    """Lets the lowering rule of `primitive` use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)
