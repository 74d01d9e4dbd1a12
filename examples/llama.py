"""The decoder in Llama's terms, for programs that import it from here."""

from abc import ABC
from typing import Any

from jax import Array

import pallas_ops as po
from examples import decoder
from examples.blocks.attention import Attention
from examples.blocks.common import PAGE_SIZE, Config, Matrix
from examples.blocks.mlp import Dense, Experts
from examples.decoder import KVCache, Model, empty_cache, extend, logits, prefill

__all__ = [
    "PAGE_SIZE",
    "Config",
    "Dense",
    "Experts",
    "KVCache",
    "Layer",
    "Matrix",
    "Model",
    "empty_cache",
    "extend",
    "linear",
    "logits",
    "prefill",
]


class Layer(ABC):  # noqa: B024
    """Makes a `decoder.Layer` whose mixer is grouped-query attention, and matches any layer."""

    def __new__(
        cls,
        attention_norm: Array,
        qkv: list[Matrix],
        attention_out: Matrix,
        mlp_norm: Array,
        mlp: Dense | Experts,
        q_norm: Array | None = None,
        k_norm: Array | None = None,
    ) -> Any:
        mixer = Attention(q_norm, k_norm)
        return decoder.Layer(attention_norm, qkv, mixer, attention_out, mlp_norm, mlp)


Layer.register(decoder.Layer)


def linear(x: Array, w: Matrix, norm: Array | None = None, eps: float = 0, **ending: Any) -> Array:
    return po.linear(x, w, norm=norm, eps=eps, **ending)
