"""The linear attention of Qwen3-Next and Qwen3.5, which keeps a state in place of a cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

import pallas_ops as po
from examples.blocks.common import Batch, Config, State, StateShape, apart, static


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaNet:
    """The projections are `[q | k | v]`, z, b and a.

    Attributes:
      conv: `[channels, taps]`.
      is_grouped: Whether they are instead `[q | k | v | z]` and `[b | a]` for each key head.
    """

    conv: Array
    log_decay_rate: Array
    decay_bias: Array
    norm: Array
    key_heads: int = static()
    key_dim: int = static()
    is_grouped: bool = static()

    def state_shapes(self, config: Config, pages: int, sequences: int) -> Sequence[StateShape]:
        (channels, taps), heads = self.conv.shape, len(self.decay_bias)
        return [
            StateShape((sequences, channels, taps - 1), 1),
            StateShape((sequences, heads, self.key_dim, len(self.norm)), 1, jnp.float32),
        ]

    def __call__(
        self, config: Config, projections: Sequence[Array], rope: Array, batch: Batch, state: State
    ) -> tuple[Array, State]:
        tokens, heads, fresh = len(batch.slots), len(self.decay_bias), batch.starts == 0
        qkv, z, b, a = self._in_order(projections)
        qkv, recent = po.causal_conv1d(
            qkv, self.conv, batch.cu_seqlens, state=state[0], fresh=fresh
        )
        q, k, v = apart([qkv], self.key_heads * self.key_dim, z.shape[1])
        q, k = (x.reshape(tokens, self.key_heads, -1) for x in (q, k))
        v, z = (x.reshape(tokens, heads, -1) for x in (v, z))
        rate = jnp.exp(self.log_decay_rate.astype(jnp.float32))
        g = -rate * jax.nn.softplus(a.astype(jnp.float32) + self.decay_bias)
        beta = jax.nn.sigmoid(b.astype(jnp.float32))
        y, memory = po.gated_delta_rule(
            q, k, v, g, beta, batch.cu_seqlens, state=state[1], fresh=fresh
        )
        y = po.gated_rms_norm(y, z, self.norm, eps=config.eps)
        return y.reshape(tokens, -1), (recent, memory)

    def _in_order(self, projections: Sequence[Array]) -> Sequence[Array]:
        heads, width = len(self.decay_bias), len(self.decay_bias) * len(self.norm)
        if not self.is_grouped:
            return apart(projections, width, heads, heads)
        qkvz, ba = (x.reshape(len(x), self.key_heads, -1) for x in apart(projections, 2 * heads))
        parts = *apart([qkvz], self.key_dim, *[width // self.key_heads] * 2), *jnp.split(ba, 2, -1)
        q, k, v, z, b, a = (x.reshape(len(x), -1) for x in parts)
        return jnp.concatenate([q, k, v], -1), z, b, a
