"""What every op shares: the choice of implementation, and JAX's transformations.

A family declares an `Op`, checks arguments with `Check`, and calls `dispatch`.
"""

from pallas_ops.runtime.checks import Check
from pallas_ops.runtime.choice import Implementation
from pallas_ops.runtime.export import exportable
from pallas_ops.runtime.op import Kernel, Op
from pallas_ops.runtime.padding import Padding
from pallas_ops.runtime.primitive import dispatch

__all__ = ["Check", "Implementation", "Kernel", "Op", "Padding", "dispatch", "exportable"]
