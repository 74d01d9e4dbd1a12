"""The same product in Humming."""

from collections.abc import Callable

import jax
import torch
from humming.layer import HummingLayer


def humming(x: jax.Array, w: jax.Array, group_size: int | None) -> Callable[[], torch.Tensor]:
    """It quantises `w` itself, which gives back the codes that `w` came from."""
    layer = HummingLayer(
        shape_n=w.shape[1],
        shape_k=w.shape[0],
        weight_config={"dtype": "uint4", "group_size": group_size},
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_unquantized(torch.from_dlpack(w).T.contiguous())
    layer.transform()
    tokens = torch.from_dlpack(x).clone()

    def call() -> torch.Tensor:
        y = layer(tokens)
        torch.cuda.synchronize()
        return y

    return call
