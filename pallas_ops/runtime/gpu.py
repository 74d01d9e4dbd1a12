"""The GPU that programs are compiled for, real or simulated."""

import contextlib
from collections.abc import Iterator

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.backend import get_default_device

AMPERE = (8, 0)
ADA = (8, 9)
HOPPER = (9, 0)

is_simulated = jax.make_user_context(False)
"""Its `value` is true while a kernel is traced for the interpreter."""


@contextlib.contextmanager
def simulated(*, detect_races: bool = True) -> Iterator[None]:
    """Pallas kernels traced inside run on the interpreter, which reports races."""
    interpreter = plgpu.InterpretGPUParams(detect_races=detect_races, uninitialized_memory="nan")
    with is_simulated(True), plgpu.force_gpu_interpret_mode(interpreter):
        yield


def compute_capability() -> tuple[int, int]:
    """That of the default device. Without a GPU it is Hopper's, which Mosaic GPU assumes too."""
    device = get_default_device()
    if device.platform != "gpu":
        return HOPPER
    major, minor = device.compute_capability.split(".")
    return int(major), int(minor)


def needs(capability: tuple[int, int], what: str) -> str | None:
    """The reason to give when the GPU is older than `capability`."""
    found = compute_capability()
    if found >= capability:
        return None
    return "{} needs compute capability {}.{}, and this GPU has {}.{}".format(
        what, *capability, *found
    )


def needs_hopper(what: str) -> str | None:
    """For an instruction that later GPUs lack too."""
    found = compute_capability()
    if found == HOPPER:
        return None
    return "{} needs compute capability 9.0 (Hopper), and this GPU has {}.{}".format(what, *found)


def multiprocessors() -> int:
    """Those of the default device, or of an H100 where there is none."""
    return getattr(get_default_device(), "core_count", None) or 132
