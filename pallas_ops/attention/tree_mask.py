"""The mask of a tree of drafted tokens, in which a node sees only its ancestors and older keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops.attention.mask import Mask, when
from pallas_ops.mosaic import indexed, sm90, threads
from pallas_ops.references.paged import Visible

MOST_NODES = 64
_FIELDS = 5


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TreeMask(Mask):
    """Its `left` and `right` reach as far as any node could, and a table narrows them.

    Attributes:
      table: For each token in turn the `start`, `stop` and `first_node` of its `Visible`, and then
        its nodes as two words of bits.
    """

    table: Any = None
    nodes: int = field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, visible: Visible, window: int | None) -> Self:
        assert visible.nodes is not None
        assert visible.first_node is not None
        nodes = visible.nodes.shape[1]
        bits = jnp.pad(visible.nodes, [(0, 0), (0, MOST_NODES - nodes)]).reshape(-1, 2, 32)
        words = (bits.astype(jnp.int32) << jnp.arange(32)).sum(-1)
        bounds = visible.start, visible.stop, visible.first_node
        table = jnp.concatenate([jnp.stack(bounds, 1), words], 1).ravel()
        return cls(None if window is None else window + nodes, nodes, table, nodes)

    def apply_to_key(self, score: Array, key: Array, position: Array, **place: Any) -> Array:
        fields = [threads.read(self.table, [place["token"] * _FIELDS + i]) for i in range(_FIELDS)]
        return _masked(score, key, *fields)

    def apply_to_tile(
        self, scores: Array, position: Callable[[Array], Array], **place: Any
    ) -> Array:
        def narrow(scores: Array) -> Array:
            last = self.table.shape[0] // _FIELDS - 1
            first = jnp.minimum(place["token"](sm90.row_index()), last) * _FIELDS
            fields = (indexed.load_values(self.table, first + i) for i in range(_FIELDS))
            key = place["first_key"] + sm90.column_index(scores)
            return _masked(scores, key, *(sm90.spread(x, scores) for x in fields))

        may_cut = position(jnp.int32(0)) - self.nodes < scores.shape[1]
        if self.left is not None:
            may_cut |= position(jnp.int32(len(scores) - 1)) - self.left + 2 * self.nodes > 0
        return when(may_cut, narrow, scores)


def _masked(score: Array, key: Array, *fields: Array) -> Array:
    start, stop, first_node, low, high = fields
    node = key - first_node
    bit = lax.shift_right_logical(jnp.where(node < 32, low, high), node & 31) & 1
    return jnp.where((key >= start) & (key < stop) & ((node < 0) | (bit == 1)), score, -jnp.inf)
