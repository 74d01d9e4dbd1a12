"""A layer in plain JAX that the serving loop can run. Each row has a cache of its own, unpaged.

That spares it every gather, and gives up only sharing, which random prompts have no use for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.models import plain
from benchmarks.models.plain import Form
from benchmarks.models.plain_mixers import rotate, split_heads
from examples.blocks.common import Batch, Config, State, StateShape
from examples.decoder import Layer, Model


def on_plain_jax(model: Model, form: Form, positions: int) -> Model:
    layers: Any = [_Layer(layer, form, positions) for layer in model.layers]
    return replace(model, layers=layers)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Layer:
    weights: Layer
    form: Form = field(metadata={"static": True})
    positions: int = field(metadata={"static": True})
    is_local = False

    @property
    def mixer(self) -> Self:
        return self

    def state_shapes(self, config: Config, pages: int, sequences: int) -> Sequence[StateShape]:
        return [StateShape((sequences, self.positions, config.kv_heads, config.head_dim))] * 2

    def __call__(
        self, config: Config, batch: Batch, rope: Array, x: Array, state: State
    ) -> tuple[Array, State]:
        def mix(joined: Array) -> tuple[Array, State]:
            (q, k, v), angles = split_heads(config, joined), rope[batch.positions]
            q, k = rotate(q, angles), rotate(k, angles)
            place = (jnp.arange(len(x))[:, None] >= batch.cu_seqlens[1:]).sum(1), batch.positions
            new = tuple(c.at[place].set(y, mode="drop") for c, y in zip(state, (k, v), strict=True))
            return _attend(self.form, batch, (q, k, v), new, place[0]), new

        return plain.layer(self.form, config, self.weights, x, mix)


def _attend(form: Form, batch: Batch, qkv: Sequence[Array], caches: State, owners: Array) -> Array:
    """One call takes all the rows that decode, and a loop takes the chunks of prompts."""
    counts, q = jnp.diff(batch.cu_seqlens), qkv[0]
    lengths = jnp.where(counts == 1, batch.starts + 1, 1)
    y = form.attend(q[batch.cu_seqlens[:-1], None], *caches, key_value_seq_lengths=lengths)
    chunks = jnp.argsort(counts <= 1)

    def add_chunk(i: Array, y: Array) -> Array:
        """`jax.nn` has no offset for its causal mask, so the chunk and its prefix are merged."""
        row = chunks[i]
        first, count, start = batch.cu_seqlens[row], counts[row, None], batch.starts[row, None]
        own = [jnp.roll(x, -first, 0)[None] for x in qkv]
        attend: Any = partial(form.attend, query_seq_lengths=count, return_residual=True)
        near, near_lse = attend(*own, key_value_seq_lengths=count, is_causal=True)
        earlier = (x[row][None] for x in caches)
        far, far_lse = attend(own[0], *earlier, key_value_seq_lengths=start.clip(1))
        share = jax.nn.sigmoid(far_lse.astype(jnp.float32) - near_lse)[..., None] * (start > 0)
        merged = (near * (1 - share) + far * share).astype(y.dtype)
        return jnp.where((owners == row)[:, None, None], jnp.roll(merged[0], first, 0), y)

    return lax.fori_loop(0, (counts > 1).sum(), add_chunk, y[owners, 0])
