"""Packed attention in tokamax, whose public API has no mask by ranges."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tokamax._src.ops.attention import api, base

from pallas_ops.check.case import Inputs


def packed(
    inputs: Inputs, offsets: np.ndarray, sequence: np.ndarray, window: int | None, causal: bool
) -> Callable[[], Any]:
    row, reach = np.arange(offsets[-1]), offsets[-1] if window is None else window
    starts = np.maximum(offsets[sequence], row - reach)
    stops = np.minimum(offsets[sequence + 1], row + reach + 1)

    @jax.jit
    def attend(q: Any, k: Any, v: Any, starts: Any, stops: Any) -> Any:
        is_plain = len(offsets) == 2 and window is None
        mask = None if is_plain else base.Mask(k_start=starts, k_end=stops)
        return api.IMPLEMENTATIONS["mosaic_gpu"](q, k, v, mask=mask, is_causal=causal)

    ranges = (jnp.array(x[None, None], jnp.int32) for x in (starts, stops))
    return partial(attend, *(inputs[name][None] for name in "qkv"), *ranges)
