"""A range of keys, as every scheduler and mainloop counts it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_ops.mosaic.launch import ceil_div


class KeyRange(NamedTuple):
    """The keys from `start` up to `stop`. It is empty if `stop` is no greater."""

    start: Array
    stop: Array

    def tiles(self, tile_n: int) -> Array:
        """How many tiles of `tile_n` keys it takes to cover the range."""
        return ceil_div(jnp.maximum(self.stop - self.start, 0), tile_n)
