"""One decoder for every family of model, on pallas-ops, with a paged cache.

`families/` builds a `Model` from a checkpoint, out of the parts in `blocks/`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_ops as po
from examples.blocks.common import (
    PAGE_SIZE,
    Batch,
    Config,
    Matrix,
    Mixer,
    State,
    StateShape,
    pages_for,
    static,
)
from examples.blocks.mlp import Dense, Experts
from examples.blocks.record import Record


class Adapted(NamedTuple):
    """A frozen matrix plus the low-rank `up @ down`, as in LoRA."""

    frozen: Matrix
    down: Array
    up: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layer(Record):
    """A mixer and an MLP, each after a norm and added to the residual.

    Attributes:
      qkv: The projections that the mixer takes: joined into one matrix, unless they are to be
        sharded or their formats differ.
      after_attention, after_mlp: Gemma's norms of what each block adds.
      is_local: Whether the layer takes the model's second rope table.
    """

    attention_norm: Array
    qkv: list[Any]
    mixer: Mixer
    attention_out: Any
    mlp_norm: Array
    mlp: Dense | Experts
    qkv_bias: list[Array] | None = None
    attention_out_bias: Array | None = None
    after_attention: Array | None = None
    after_mlp: Array | None = None
    is_local: bool = static(default=False)

    _fields = "attention_norm", "qkv", "attention_out", "mlp_norm", "mlp", "q_norm", "k_norm"

    @property
    def q_norm(self) -> Array | None:
        return getattr(self.mixer, "q_norm", None)

    @property
    def k_norm(self) -> Array | None:
        return getattr(self.mixer, "k_norm", None)

    def _replace(self, **changes: Any) -> Self:
        norms = {name: changes.pop(name) for name in ("q_norm", "k_norm") if name in changes}
        mixer = changes.pop("mixer", self.mixer)
        return replace(self, mixer=replace(mixer, **norms), **changes)

    def __call__(
        self, config: Config, batch: Batch, rope: Array, x: Array, state: State
    ) -> tuple[Array, State]:
        def plus(block: Callable[..., Array], norm: Array | None) -> Array:
            return (
                block(residual=x) if norm is None else x + config.norm(block(residual=None), norm)
            )

        pairs = zip_longest(self.qkv, self.qkv_bias or ())
        projections = [_project(config, x, *pair, norm=self.attention_norm) for pair in pairs]
        y, state = self.mixer(config, projections, rope, batch, state)
        out = partial(_project, config, y, self.attention_out, self.attention_out_bias)
        x = plus(out, self.after_attention)
        return plus(partial(self.mlp, config, x, self.mlp_norm), self.after_mlp), state


def _project(
    config: Config, x: Array, weight: Any, bias: Any, norm: Any = None, residual: Any = None
) -> Array:
    if not isinstance(weight, Adapted):
        return config.linear(x, weight, norm, bias=bias, residual=residual)
    x = x if norm is None else config.norm(x, norm)
    change = x @ weight.down.T.astype(x.dtype) @ weight.up.T.astype(x.dtype)
    residual = change if residual is None else residual + change
    return config.linear(x, weight.frozen, bias=bias, residual=residual)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    embedding: Array
    layers: list[Layer]
    final_norm: Array
    unembedding: Matrix
    rope: Array
    config: Config = field(metadata={"static": True})
    local_rope: Any = None

    def has(self, kind: type) -> bool:
        """Whether any layer's mixer is of this kind."""
        return any(isinstance(layer.mixer, kind) for layer in self.layers)


class KVCache(NamedTuple):
    """Each layer's state, and each sequence's pages in those that are paged."""

    layers: list[State]
    page_table: Array

    def slots(self, sequences: Array, positions: Array) -> Array:
        """A sequence or a position that the table lacks has a negative slot."""
        (rows, columns), (page, offset) = self.page_table.shape, jnp.divmod(positions, PAGE_SIZE)
        slots = self.page_table[sequences, page] * PAGE_SIZE + offset
        return jnp.where((sequences < rows) & (page < columns), slots, -1)


def empty_cache(model: Model, sequences: int, positions: int) -> KVCache:
    pages = pages_for(positions)
    table = jnp.arange(sequences * pages).reshape(sequences, pages)
    return KVCache(empty_states(model, table.size, sequences), table)


def empty_states(model: Model, pages: int, sequences: int) -> list[State]:
    config = model.config

    def zeros(own: StateShape) -> Array:
        return config.split(jnp.zeros(own.shape, own.dtype or model.embedding.dtype), own.head_axis)

    return [tuple(map(zeros, x.mixer.state_shapes(config, pages, sequences))) for x in model.layers]


def prefill(
    model: Model,
    tokens: Array,
    cu_seqlens: Array,
    cache: KVCache,
    attention: Callable[..., Array] = po.varlen_attention,
) -> tuple[Array, KVCache]:
    """The final hidden states of whole packed prompts."""
    batch = packed(len(tokens), cu_seqlens, jnp.zeros_like(cu_seqlens[1:]), cache)
    return forward(model, tokens, batch._replace(attention=attention), cache)


def extend(
    model: Model, tokens: Array, starts: Array, cache: KVCache, parents: np.ndarray | None = None
) -> tuple[Array, KVCache]:
    """Those of `[sequences, N]` tokens, each row of which follows `starts` tokens in the cache.

    Args:
      parents: `[N]`, if each row is a tree of drafts and not a chain.
    """
    count = tokens.shape[1]
    sequences, offsets = jnp.divmod(jnp.arange(tokens.size), count)
    positions = starts[sequences] + offsets
    slots, cu_seqlens = cache.slots(sequences, positions), jnp.arange(len(tokens) + 1) * count
    batch = Batch(cu_seqlens, starts, cache.page_table, positions, slots, count)
    if parents is not None:
        sees = np.eye(count, dtype=bool)
        for node in range(1, count):
            sees[node] |= sees[parents[node]]
        positions = (starts[:, None] + sees.sum(1) - 1).ravel()
        batch = batch._replace(positions=positions, tree_mask=jnp.tile(sees, (len(tokens), 1, 1)))
    hidden, cache = forward(model, tokens.ravel(), batch, cache)
    return hidden.reshape(*tokens.shape, -1), cache


def keep_paths(cache: KVCache, starts: Array, paths: Array) -> KVCache:
    """Moves the rows of each tree's accepted nodes together. -1 pads `[sequences, N]` paths."""
    sequences, first = jnp.arange(len(paths))[:, None], starts[:, None]
    old = cache.slots(sequences, first + paths.clip(0))
    new = jnp.where(paths >= 0, cache.slots(sequences, first + jnp.arange(paths.shape[1])), -1)
    layers = jax.tree.map(
        lambda x: po.write_cache(x, lax.collapse(x, 0, 2)[old], new), cache.layers
    )
    return cache._replace(layers=layers)


def packed(tokens: int, cu_seqlens: Array, starts: Array, cache: KVCache) -> Batch:
    """A bucket of `tokens` rows, in which prompts, chunks of them and decoding steps may mix."""
    rows = jnp.arange(tokens)
    sequences = jnp.searchsorted(cu_seqlens[1:], rows, side="right", method="compare_all")
    positions = rows + (starts - cu_seqlens[:-1])[sequences]
    return Batch(cu_seqlens, starts, cache.page_table, positions, cache.slots(sequences, positions))


def forward(
    model: Model, tokens: Array, batch: Batch, cache: KVCache, *, recomputes: bool = False
) -> tuple[Array, KVCache]:
    """The final hidden states. With `recomputes`, a gradient keeps only each layer's input."""
    config, states = model.config, []
    x = po.gather_rows(model.embedding, tokens) * config.embedding_scale
    for layer, state in zip(model.layers, cache.layers, strict=True):
        run = partial(layer, config, batch, model.local_rope if layer.is_local else model.rope)
        x, state = (jax.checkpoint(run) if recomputes else run)(x, state)
        states.append(state)
    return config.norm(x, model.final_norm), cache._replace(layers=states)


def logits(model: Model, hidden: Array) -> Array:
    """They are in f32. The last matrix may have another dtype than the rest of the model."""
    weight, cap = model.unembedding, model.config.logit_cap
    if isinstance(weight, Array) and weight.dtype != hidden.dtype:
        products = jnp.matmul(hidden, weight.T, preferred_element_type=jnp.float32)
    else:
        products = po.linear(hidden, weight, out_dtype=jnp.float32)
    # Otherwise XLA would gather the matrix, and not its results.
    products = model.config.split(products, products.ndim - 1) * model.config.logit_scale
    return cap * jnp.tanh(products / cap) if cap else products
