"""Names for the things inside a kernel that JAX gives no public type."""

from typing import Any

type Ref = Any
"""A reference to global or shared memory. In a kernel's `scratch_types`, its description."""

type Barrier = Any
"""A reference to one mbarrier, or to an array of them."""

type AccumulatorRef = Any
"""The registers that `wgmma` adds to."""
