"""Feed-forward blocks: a gated MLP, and a mixture of them."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

import pallas_ops as po
from examples.blocks.common import Config, Matrix, static
from examples.blocks.record import Record


def _one_or_pair(parts: Any) -> Any:
    if not isinstance(parts, list | tuple):
        return parts
    return parts[0] if len(parts) == 1 else tuple(parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense(Record):
    """`gate_up` is one joined matrix, or the two."""

    gate_up: list[Matrix]
    down: Matrix
    activation: str = static(default="silu")

    _fields = "gate_up", "down"

    def __call__(
        self, config: Config, x: Array, norm: Array | None, residual: Array | None
    ) -> Array:
        gate_up = _one_or_pair(self.gate_up)
        inner = config.linear(x, gate_up, norm, gated=True, activation=self.activation)
        return config.linear(inner, self.down, residual=residual)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts(Record):
    """Stacked experts, and one that every token may also go through.

    Attributes:
      gate_up: One joined stack, or a list of the two. A list of one is unwrapped.
      logit_bias: It is added to the router's logits.
      rank_bias: With this, routing is DeepSeek's sigmoid, among `groups` of (all, kept).
      shared_gate: The weight of a sigmoid that scales the shared expert's result.
    """

    router: Array
    gate_up: Matrix | list[Matrix]
    down: Matrix
    gate_up_bias: list[Array] | None = None
    down_bias: Array | None = None
    logit_bias: Array | None = None
    rank_bias: Array | None = None
    shared: Dense | None = None
    shared_gate: Array | None = None
    groups: tuple[int, int] = static(default=(1, 1))
    scale: float = static(default=1.0)
    activation: str = static(default="silu")
    limit: float | None = static(default=None)

    _fields = "router", "gate_up", "down"

    def __post_init__(self) -> None:
        if isinstance(self.gate_up, list) and len(self.gate_up) == 1:
            object.__setattr__(self, "gate_up", self.gate_up[0])

    def __call__(self, config: Config, x: Array, norm: Array, residual: Array | None) -> Array:
        x, weights, ids = self._route(config, x, norm)
        if self.shared is not None and self.shared_gate is None:
            residual = self.shared(config, x, None, residual)
        elif self.shared is not None and self.shared_gate is not None:
            y = self.shared(config, x, None, None)
            # XLA fuses the gate with the sum.
            y = po.shared_expert_gate(y, x, self.shared_gate, implementation="xla")
            residual = y if residual is None else residual + y
        return po.fused_moe(
            x,
            weights,
            ids,
            _one_or_pair(self.gate_up),
            self.down,
            gate_up_bias=_one_or_pair(self.gate_up_bias),
            down_bias=self.down_bias,
            residual=residual,
            activation=self.activation,
            limit=self.limit,
            quantize_input=config.is_w8a8(self.gate_up, self.down),
        )

    def _route(self, config: Config, x: Array, norm: Array) -> tuple[Array, Array, Array]:
        """Returns the tokens after their norm, with their experts' weights and ids."""
        k, bias = config.experts_per_token, self.logit_bias
        options: dict[str, Any] = {"renormalize": config.renormalize, "scale": self.scale}
        # A shared expert's gate takes a launch fewer if XLA sees the norm too.
        if self.rank_bias is None and self.shared_gate is None:
            options |= {"eps": config.eps, "norm_offset": config.norm_offset}
            return po.norm_and_route(x, norm, self.router, k, bias=bias, **options)
        x = config.norm(x, norm)
        logits = po.router_gemm(x, self.router, bias=bias)
        if self.rank_bias is None:
            return x, *po.topk_softmax(logits, k, **options)
        options |= {"num_groups": self.groups[0], "top_groups": self.groups[1]}
        return x, *po.grouped_topk(logits, k, bias=self.rank_bias, **options)
