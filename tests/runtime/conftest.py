"""A mesh of four CPU devices, and a stand-in for the kernels on it.

The runtime splits a call only to run a kernel, and kernels do not run here. So `as_if_kernel` has
the reference play one, which puts the partitioning rules under a numerical test.
"""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from pallas_ops.runtime import Kernel, choice, padding, primitive

_STANDS_IN = jax.make_user_context(None)  # Keeps these programs apart in the caches of `jit`.


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request):
    devices = np.array(jax.devices("cpu")).reshape(2, 2)
    return Mesh(devices, ("data", "model"), axis_types=(request.param,) * 2)


@pytest.fixture(params=[False, True], ids=["reference", "as_if_kernel"])
def shard_shapes(request, monkeypatch):
    """The shapes that the stand-in kernel was given, or None when the reference runs as itself."""
    if not request.param:
        yield None
        return
    shapes, choose = [], choice.choose

    def run(kernel, call, *flat):
        shapes.append(flat[0].shape)
        return padding.padded_reference(call, *flat)

    monkeypatch.setattr(
        choice, "choose", lambda call, types, *_: choose(_named(call), types, "cuda", "explain")
    )
    monkeypatch.setattr(primitive, "_run_kernel", run)
    monkeypatch.setattr(Kernel, "unavailable", lambda self: None)
    with _STANDS_IN(request.node.nodeid):
        yield shapes


def _named(call):
    kind = next((kernel.kind for kernel in call.op.kernels), None)
    return dataclasses.replace(call, implementation=call.implementation or kind)
