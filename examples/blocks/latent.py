"""DeepSeek's multi-head latent attention, which caches one row for all the heads of a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

import pallas_ops as po
from examples.blocks.common import (
    PAGE_SIZE,
    Batch,
    Config,
    Matrix,
    State,
    StateShape,
    apart,
    static,
)

_EPS = 1e-6


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LatentAttention:
    """The projections are the query, or its latent, and `[latent | rotated key]`.

    `config.head_dim` is the rotated width.

    Attributes:
      q_norm, q_up: What takes the query's latent to its heads, if it has one.
      k_up, v_up: `[heads, width, rank]`, which take the cached latent to keys and to values.
    """

    q_norm: Array | None
    q_up: Matrix | None
    kv_norm: Array
    k_up: Array
    v_up: Array
    is_interleaved: bool = static()

    def state_shapes(self, config: Config, pages: int, sequences: int) -> Sequence[StateShape]:
        return [StateShape((pages, PAGE_SIZE, len(self.kv_norm) + config.head_dim))]

    def __call__(
        self, config: Config, projections: Sequence[Array], rope: Array, batch: Batch, state: State
    ) -> tuple[Array, State]:
        assert config.attention_scale is not None
        (heads, width, rank), scale = self.k_up.shape, config.attention_scale
        q, row = apart(projections, rank + config.head_dim)
        if self.q_up is not None:
            q = config.linear(q, self.q_up, self.q_norm, eps=_EPS)
        q, q_rope = jnp.split(q.reshape(len(q), heads, -1), [width], -1)
        latent = po.rms_norm(row[:, :rank], self.kv_norm, eps=_EPS)
        # XLA fuses it with the slices before it and the joins after it. A kernel would need copies.
        rotate = partial(po.apply_rope, interleaved=self.is_interleaved, implementation="xla")
        q_rope, k_rope = rotate(q_rope, row[:, None, rank:], batch.positions, rope)
        cache = po.write_cache(state[0], jnp.concatenate([latent, k_rope[:, 0]], -1), batch.slots)

        if batch.attention is not None:  # Whole prompts take fewer FLOPs with their heads expanded.
            k = jnp.einsum("tr,hdr->thd", latent, self.k_up)
            # XLA would otherwise make one product of the two, and then copy v out of it.
            v = jnp.einsum("tr,hdr->thd", lax.optimization_barrier(latent), self.v_up)
            q, k = (
                jnp.concatenate([q, q_rope], -1),
                jnp.concatenate([k, k_rope.repeat(heads, 1)], -1),
            )
            y = batch.attention(q, k, v, batch.cu_seqlens, causal=True, scale=scale)
        else:
            absorbed = jnp.concatenate([jnp.einsum("thd,hdr->thr", q, self.k_up), q_rope], -1)
            mixed = batch.paged(po.mla_attention, absorbed, cache, scale=scale, rank=rank)
            y = jnp.einsum("thr,hdr->thd", mixed, self.v_up)
        return y.reshape(len(y), -1), (cache,)
