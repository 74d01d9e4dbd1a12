"""Facts about the GPU that programs are compiled for."""

from jax.extend.backend import get_default_device

AMPERE = (8, 0)
ADA = (8, 9)
HOPPER = (9, 0)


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
