"""What every block is given: the model's settings, and where a batch's tokens belong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pallas_ops as po

PAGE_SIZE = 16

Matrix = Array | po.MarlinWeight | po.NVFP4Array | po.FP8Weight | po.MXFP4Array
"""`[out, in]`, as checkpoints store them, but that a `MarlinWeight` is `[in, out]`."""

State = tuple[Array, ...]
"""What a layer keeps between steps."""

static = partial(field, metadata={"static": True})


@dataclass(frozen=True)
class Config:
    """The settings that all of a model's layers share. `mesh` is set for tensor parallelism."""

    kv_heads: int
    head_dim: int
    eps: float
    max_positions: int
    stop_tokens: tuple[int, ...]
    experts_per_token: int = 0
    renormalize: bool = True
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    logit_scale: float = 1.0
    norm_offset: float = 0.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    mesh: Mesh | None = None
    quantizes_input: bool = False

    def norm(self, x: Array, weight: Array) -> Array:
        return po.rms_norm(x, weight, eps=self.eps, weight_offset=self.norm_offset)

    def split(self, x: Array, axis: int | None) -> Array:
        """`x` with `axis` split over a mesh that divides it, or else whole on each device."""
        if self.mesh is None:
            return x
        spec = PartitionSpec()
        if axis is not None and x.shape[axis] % self.mesh.size == 0:
            spec = PartitionSpec(*[None] * axis, self.mesh.axis_names)
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def linear(self, x: Array, weight: Any, norm: Array | None = None, **options: Any) -> Array:
        """`po.linear`, after one of the model's norms if that is given."""
        if norm is not None:
            options = {"norm": norm, "eps": self.eps, "norm_offset": self.norm_offset} | options
        return po.linear(x, weight, quantize_input=self.is_w8a8(weight), **options)

    def is_w8a8(self, *weights: Any) -> bool:
        """Whether tokens are rounded to FP8 for a product with these matrices, or pairs of them."""
        parts = jax.tree.leaves(weights, is_leaf=lambda x: isinstance(x, po.FP8Weight))
        return self.quantizes_input and all(isinstance(x, po.FP8Weight) for x in parts)


class Batch(NamedTuple):
    """Packed tokens, each sequence's of which follow `starts` tokens that are in the cache.

    Attributes:
      positions, slots: Each token's position for rope, and its row in the paged cache.
      each: How many tokens every sequence has, if that is the same and known.
      attention: For whole prompts, a function like `po.varlen_attention`. They need no pages.
      tree_mask: `[sequences, each, each]`, for a tree of drafts.
    """

    cu_seqlens: Array
    starts: Array
    page_table: Array
    positions: Array
    slots: Array
    each: int | None = None
    attention: Callable[..., Array] | None = None
    tree_mask: Array | None = None

    def paged(self, op: Callable[..., Array], q: Array, *caches: Array, **options: Any) -> Array:
        """`po.paged_attention` or `po.mla_attention`, from `[T, heads, dim]` to the same form."""
        if self.each is None:
            lengths = self.starts + jnp.diff(self.cu_seqlens)
            return op(q, *caches, self.page_table, lengths, cu_seqlens=self.cu_seqlens, **options)
        by_sequence, lengths = q.reshape(-1, self.each, *q.shape[1:]), self.starts + self.each
        y = op(by_sequence, *caches, self.page_table, lengths, **options)
        return y.reshape(len(q), *y.shape[2:])


class Mixer(Protocol):
    """What carries information between tokens, from a layer's projections to its output's."""

    def state_shapes(
        self, config: Config, pages: int, sequences: int
    ) -> Sequence["StateShape"]: ...

    def __call__(
        self, config: Config, projections: Sequence[Array], rope: Array, batch: Batch, state: State
    ) -> tuple[Array, State]: ...


class StateShape(NamedTuple):
    """One array of a layer's state. By default it has the model's dtype."""

    shape: tuple[int, ...]
    head_axis: int | None = None
    dtype: Any = None


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def apart(projections: Sequence[Array], *widths: int) -> Sequence[Array]:
    """The results of several matrices, whether or not they were joined. The first has the rest."""
    if len(projections) > 1:
        return projections
    first = projections[0].shape[-1] - sum(widths)
    return jnp.split(projections[0], list(accumulate(widths[:-1], initial=first)), -1)
