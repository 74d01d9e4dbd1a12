"""The gate of a shared expert. A token's row stays in one block, as in a norm."""

from functools import partial

import jax.numpy as jnp
from jax import Array

from pallas_ops.mosaic.rowwise import Block, Columns, RowMap, Rows, map_rows
from pallas_ops.mosaic.tile import Tile, vector_length
from pallas_ops.runtime import Padding

_WIDEST = 16384


def refuses(shared: Array, x: Array, weight: Array) -> str | None:
    return None if 2 <= weight.size <= _WIDEST else f"the kernel takes widths of 2 to {_WIDEST:,}"


def shared_expert_gate(
    shared: Array, x: Array, weight: Array, *, padding: Padding
) -> tuple[Array, ...]:
    width, vector = weight.size, vector_length(x)

    def body(block: Block, shared: Rows, x: Rows, weight: Columns) -> Array:
        values = block.load(shared)  # Before the reduction, whose barrier would hold it back.
        logit = block.tile.mean(block.load(x) * block.load(weight)) * width
        return values * block.tile.spread(1 / (1 + jnp.exp(-logit)))

    tile = partial(Tile.fit, width=width, vector=vector, lanes=width // (2 * vector))
    job = RowMap(body, [Rows(shared), Rows(x), Columns(weight)], [Rows.like(shared)], tile)
    return map_rows("shared_expert_gate", padding, job)
