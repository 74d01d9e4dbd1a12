"""Tensor parallelism as Megatron does it, on JAX's own sharding, in one process or several."""

import argparse
import contextlib
import dataclasses
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pallas_ops as po
from examples.blocks.attention import Attention
from examples.blocks.latent import LatentAttention
from examples.blocks.mlp import Dense, Experts
from examples.decoder import Layer, Model

AXIS = "model"

_OUT, _IN, _LAST = -2, -1, -1
_SPLIT_ALONG: dict[type, dict[str, int]] = {
    Model: {"unembedding": _OUT},
    Layer: {"qkv": _OUT, "qkv_bias": _LAST, "attention_out": _IN},
    Attention: {"sinks": 0},
    LatentAttention: {"q_up": _OUT, "k_up": 0, "v_up": 0},
    Dense: {"gate_up": _OUT, "down": _IN},
    Experts: {"gate_up": _OUT, "gate_up_bias": _LAST, "down": _IN},
}
"""Every device holds a copy of any other field."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tensor parallelism").add_argument
    add("--tensor-parallel", type=int, default=1, metavar="N", help="split over N devices")
    add("--coordinator", metavar="HOST:PORT", help="of process 0, when there are several")
    add("--processes", type=int, help="how many run this command, each with its own devices")
    add("--process-id", type=int, help="from 0, which writes the results")


def mesh_of(options: argparse.Namespace) -> Mesh | None:
    """Joins any other processes, so it must come before JAX does anything else."""
    count, cluster = (
        options.tensor_parallel,
        (options.coordinator, options.processes, options.process_id),
    )
    if cluster != (None, None, None):
        if None in cluster or not 0 <= options.process_id < options.processes:
            raise ValueError("--coordinator, --processes and a --process-id below that go together")
        jax.distributed.initialize(*cluster)
        if count != jax.device_count():
            raise ValueError(
                f"--tensor-parallel must be all {jax.device_count()} devices, got {count}"
            )
    if not 1 <= count <= jax.device_count():
        raise ValueError(f"--tensor-parallel must be from 1 to {jax.device_count()}, got {count}")
    return Mesh(np.array(jax.devices()[:count]), (AXIS,)) if count > 1 else None


def shard(model: Model, mesh: Mesh) -> Model:
    """Splits a model whose matrices are not joined. Its layers may be on the mesh already."""
    if model.has(Attention) and model.config.kv_heads % mesh.size:
        message = f"{model.config.kv_heads} key heads do not split in {mesh.size}"
        warnings.warn(f"{message}, so each device keeps the whole cache", stacklevel=2)
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, mesh=mesh))
    return placed(model, mesh)


def placed[T: (Model, Layer)](part: T, mesh: Mesh) -> T:
    """Moves arrays from the host to the mesh. Each process fills its own devices."""

    def place(x: Array, sharding: NamedSharding) -> Array:
        if x.sharding == sharding:
            return x
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(place, part, shardings(part, mesh))


def shardings(part: Model | Layer, mesh: Mesh) -> Any:
    """A sharding for each array of a model or a layer."""

    def specs(node: Any, name: str, axis: int | None) -> Any:
        if isinstance(node, list):
            return [specs(x, name, axis) for x in node]
        if type(node) not in _SPLIT_ALONG:
            return _split(node, name, axis, mesh.size)
        axes = _SPLIT_ALONG[type(node)]
        if isinstance(node, Layer) and isinstance(node.mixer, LatentAttention):
            axes = {"attention_out": _IN}  # Its projections make latents, which have no heads.
        names = [f.name for f in dataclasses.fields(node) if not f.metadata.get("static")]
        return dataclasses.replace(
            node, **{x: specs(getattr(node, x), x, axes.get(x)) for x in names}
        )

    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(part, "model", None))


def _split(weight: Any, name: str, axis: int | None, count: int) -> Any:
    whole = jax.tree.map(lambda _: PartitionSpec(), weight)
    if weight is None or axis is None:
        return whole
    spec: list[str | None] = [None] * len(weight.shape)
    spec[axis] = AXIS
    with contextlib.suppress(ValueError):  # It is padded or reordered along that axis.
        specs: Any = PartitionSpec(*spec)
        if hasattr(weight, "partition_specs"):
            specs = weight.partition_specs(
                *spec[-2:][:: -1 if isinstance(weight, po.MarlinWeight) else 1]
            )
        pairs = zip(jax.tree.leaves(weight), jax.tree.leaves(specs), strict=True)
        if all(x.shape[list(own).index(AXIS)] % count == 0 for x, own in pairs if AXIS in own):
            return specs
    message = (
        f"{name} of shape {weight.shape} does not split in {count}, so each device has all of it"
    )
    warnings.warn(message, stacklevel=1)
    return whole


def whole(model: Model, arrays: Any) -> Any:
    """`arrays` with a copy on every device, so that every process can read them."""
    return jax.tree.map(lambda x: model.config.split(x, None), arrays)
