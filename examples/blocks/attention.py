"""Grouped-query attention over a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

import pallas_ops as po
from examples.blocks.common import PAGE_SIZE, Batch, Config, State, StateShape, apart, static


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Attention:
    """The projections are q, k and v.

    Attributes:
      q_norm, k_norm: The weights of a norm of each head, with any offset added.
      window: How many keys a query sees before its own.
      is_gated: Whether each query head is followed by a gate for its result.
    """

    q_norm: Array | None = None
    k_norm: Array | None = None
    sinks: Array | None = None
    window: int | None = static(default=None)
    is_gated: bool = static(default=False)

    def state_shapes(self, config: Config, pages: int, sequences: int) -> Sequence[StateShape]:
        return [StateShape((pages, PAGE_SIZE, config.kv_heads, config.head_dim), head_axis=2)] * 2

    def __call__(
        self, config: Config, projections: Sequence[Array], rope: Array, batch: Batch, state: State
    ) -> tuple[Array, State]:
        tokens, dim = len(batch.slots), config.head_dim
        if self.is_gated:
            both, *others = apart(projections, *[config.kv_heads * dim] * 2)
            q, gate = both.reshape(tokens, -1, 2, dim).transpose(2, 0, 1, 3)
            projections = q, *others
        heads: Any = tuple(config.split(x.reshape(tokens, -1, dim), 1) for x in projections)
        q, k, v, *caches = po.split_rope_and_cache(
            heads[0] if len(heads) == 1 else heads,
            batch.positions,
            rope,
            state[0],
            state[1],
            batch.slots,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=config.eps,
        )
        options = {"window": self.window, "sinks": self.sinks, "softcap": config.attention_cap}
        given: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
        given["scale"] = config.attention_scale
        if batch.attention is None:
            y = batch.paged(po.paged_attention, q, *caches, tree_mask=batch.tree_mask, **given)
        else:
            y = batch.attention(q, k, v, batch.cu_seqlens, causal=True, **given)
        y = y * jax.nn.sigmoid(gate) if self.is_gated else y
        return y.reshape(tokens, -1), tuple(caches)
