"""Packed attention in tokamax, whose public API has no mask by ranges."""

import dataclasses
import itertools
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from tokamax._src.ops.attention import api, base
from tokamax._src.ops.attention.pallas_mosaic_gpu_kernel_sm90 import Config

from benchmarks.ops import Form
from pallas_ops.check.case import Inputs


def forms(offsets: np.ndarray, dim: int, window: int | None, causal: bool) -> dict[str, Form]:
    """Returns a form for each configuration that is tried. Every row gets its range of keys."""
    row, reach = np.arange(offsets[-1]), offsets[-1] if window is None else window
    sequence = np.searchsorted(offsets, row, side="right") - 1
    starts = np.maximum(offsets[sequence], row - reach)
    stops = np.minimum(offsets[sequence + 1], row + reach + 1)

    def prepare(inputs: Inputs) -> Any:
        ranges = [jnp.array(x[None, None], jnp.int32) for x in (starts, stops)]
        return [inputs[name][None] for name in "qkv"], ranges

    def attend(config: Config | None, arguments: Any) -> Any:
        qkv, (starts, stops) = arguments
        is_plain = len(offsets) == 2 and window is None
        mask = None if is_plain else base.Mask(k_start=starts, k_end=stops)
        op = dataclasses.replace(api.IMPLEMENTATIONS["mosaic_gpu"], config=config)
        return op(*qkv, mask=mask, is_causal=causal)

    tiles = [(64, 64), (64, 128), (128, 64)] if dim <= 64 else [(64, 64), (64, 128)]
    configs: dict[str, Config | None] = {"default": None}
    for (m, n), stages, persistent in itertools.product(tiles, (2, 3), (False, True)):
        if stages == 2 or (m, n) == (64, 64):
            config = Config(block_q=m, block_kv=n, num_stages=stages, persistent=persistent)
            configs[f"{m} x {n} x {stages}{' persistent' * persistent}"] = config
    return {f"tokamax, {name}": Form(partial(attend, c), prepare) for name, c in configs.items()}
