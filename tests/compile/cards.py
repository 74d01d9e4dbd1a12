"""Descriptions of GPUs that can be compiled for, though they are not there."""

from pathlib import Path

from jax.experimental import topologies

SMEM_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
"""The most shared memory that a block may have, by compute capability."""


def cards(major, minor, count=4):
    description = (Path(__file__).parents[1] / "h100.textproto").read_text()
    description = description.replace("major: 9", f"major: {major} minor: {minor}")
    description = description.replace("232448", str(SMEM_KIB[major, minor] * 1024))
    if major < 9:
        description = description.replace("feature_extension: ACCELERATED_FEATURES", "")
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices
