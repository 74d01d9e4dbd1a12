"""The delta rule's inputs, as its kernels read them."""

from dataclasses import dataclass, field
from typing import Self

import jax
from jax import Array, lax

from pallas_ops.mosaic.refs import Ref
from pallas_ops.references.linear_attention import NORM_EPS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tokens:
    """Each array has a row for each token of all the buckets, with its heads side by side."""

    q: Ref
    k: Ref
    v: Ref
    g: Ref
    beta: Ref
    dim: int = field(metadata={"static": True})

    @classmethod
    def of(cls, q: Array, k: Array, v: Array, g: Array, beta: Array) -> Self:
        rows = g.size // g.shape[-1]
        own_q, own_k, own_v, own_g, own_beta = (x.reshape(rows, -1) for x in (q, k, v, g, beta))
        return cls(own_q, own_k, own_v, own_g, own_beta, q.shape[-1])

    @property
    def heads(self) -> int:
        return self.g.shape[1]

    @property
    def value_dim(self) -> int:
        return self.v.shape[1] // self.heads

    def key_column(self, head: Array) -> Array:
        """Returns the first column of q and k that a value head uses."""
        return lax.div(head, self.heads * self.dim // self.k.shape[1]) * self.dim

    def scales(self, q_squares: Array, k_squares: Array) -> tuple[Array, Array]:
        """Returns what q and k are multiplied by, given the sums of their squares."""
        return lax.rsqrt(q_squares + NORM_EPS) * self.dim**-0.5, lax.rsqrt(k_squares + NORM_EPS)
