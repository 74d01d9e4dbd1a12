"""What the families share: taking a checkpoint's tensors, and the parts that Llama has too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

import pallas_ops as po
from examples import hub, parallel
from examples.blocks.attention import Attention
from examples.blocks.common import Config, Matrix, Mixer
from examples.blocks.mlp import Dense, Experts
from examples.decoder import Layer, Model
from examples.hub import CheckpointError
from examples.matrices import FORMATS


@dataclass(frozen=True)
class Reader:
    """A checkpoint's settings, and its tensors under `prefix`. Reading a tensor removes it.

    Attributes:
      quantize: One of `FORMATS`, to round the layers' matrices to.
      mesh: The devices to split the layers over. Matrices with the same input then stay apart.
    """

    settings: dict[str, Any]
    tensors: hub.Tensors
    dtype: DTypeLike
    quantize: str | None = None
    mesh: Mesh | None = None
    prefix: str = ""

    def at(self, name: object) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, name: str) -> Any:
        return self.tensors.take(self.prefix + name)

    def floats(self, name: str) -> Array:
        """The `weight` of `name`, dequantised if need be."""
        weight = self.take(f"{name}.weight")
        if isinstance(weight, Array):
            return weight
        values = weight.dequantize(self.dtype)
        return values.mT if isinstance(weight, po.MarlinWeight) else values

    def matrices(self, *names: str) -> list[Matrix]:
        return self.joined([self.take(f"{name}.weight") for name in names])

    def joined(self, parts: Sequence[Any]) -> list[Matrix]:
        """The matrices of layers that have the same input, as one if they can be."""
        if self.quantize and not all(isinstance(part, Array) for part in parts):
            why = "the checkpoint is quantised already"
            raise CheckpointError(f"cannot quantise to {self.quantize}: {why}")
        with suppress(ValueError):  # Their formats or their act-orders may differ.
            parts = parts if self.mesh else [po.concatenate_weights(parts)]
        return [_rounded(part, self.quantize) if self.quantize else part for part in parts]

    def biases(self, matrices: Sequence[Matrix], parts: Sequence[Array]) -> list[Array]:
        """The biases of `matrices`, joined if those are."""
        return [jnp.concatenate(parts, -1)] if len(matrices) == 1 else list(parts)

    def dense(self, activation: str = "silu") -> Dense:
        return Dense(
            self.matrices("gate_proj", "up_proj"), self.matrices("down_proj")[0], activation
        )

    def experts(self, **more: Any) -> Experts:
        """The router `gate`, and `experts` that are stored one by one or as stacks."""
        router, own = self.floats("gate"), self.at("experts")
        pair: Any
        if own.has("gate_up_proj"):
            pair, down = jnp.split(own.take("gate_up_proj"), 2, 1), own.take("down_proj")
        else:
            *pair, down = (
                po.stack_weights(own.take(f"{e}.{name}_proj.weight") for e in range(len(router)))
                for name in ("gate", "up", "down")
            )
        return Experts(router, self.joined(pair), self.joined([down])[0], **more)

    def layer(self, mixer: Mixer, mlp: Dense | Experts, **given: Any) -> Layer:
        """Llama's layer around these two, but for the fields that are given."""
        own = self.at("self_attn")
        usual = {
            "attention_norm": lambda: self.floats("input_layernorm"),
            "qkv": lambda: own.matrices("q_proj", "k_proj", "v_proj"),
            "attention_out": lambda: own.matrices("o_proj")[0],
            "mlp_norm": lambda: self.floats("post_attention_layernorm"),
        }
        read: dict[str, Any] = {name: take() for name, take in usual.items() if name not in given}
        layer = Layer(mixer=mixer, mlp=mlp, **read, **given)
        return parallel.placed(layer, self.mesh) if self.mesh else layer

    def with_qkv_bias(self, layer: Layer) -> Layer:
        parts = [self.take(f"self_attn.{name}_proj.bias") for name in "qkv"]
        return replace(layer, qkv_bias=self.biases(layer.qkv, parts))

    def normed_attention(self, offset: float = 0, **more: Any) -> Attention:
        """Attention with a norm of each query head and each key head."""
        q_norm, k_norm = (self.floats(f"self_attn.{name}_norm") for name in "qk")
        if offset:
            q_norm, k_norm = (w.astype(jnp.float32) + offset for w in (q_norm, k_norm))
        return Attention(q_norm, k_norm, **more)

    def layer_kinds(self, usual: Callable[[int], bool], other: str) -> list[bool]:
        """Whether each layer is of the `other` kind. Older configs leave it to the `usual` rule."""
        count = self.settings["num_hidden_layers"]
        kinds = self.settings.get("layer_types")
        if kinds is None:
            return [usual(i) for i in range(count)]
        if len(kinds) != count or not set(kinds) <= {"full_attention", other}:
            raise CheckpointError(f"unsupported layer_types {kinds} for these {count} layers")
        return [kind == other for kind in kinds]

    def windows(self, usual: Callable[[int], bool]) -> list[int | None]:
        """Each layer's window. A config's counts the query's own key, and ours does not."""
        slides = self.layer_kinds(usual, "sliding_attention")
        if any(slides) and not self.settings.get("sliding_window"):
            raise CheckpointError("layer_types has sliding layers, but there is no sliding_window")
        return [self.settings["sliding_window"] - 1 if x else None for x in slides]

    def each_layer(self) -> list[Self]:
        return [self.at(f"model.layers.{i}") for i in range(self.settings["num_hidden_layers"])]

    def config(self, **changes: Any) -> Config:
        settings, heads = self.settings, self.settings["num_attention_heads"]
        stop = settings.get("eos_token_id")
        usual = Config(
            kv_heads=settings.get("num_key_value_heads") or heads,
            head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
            eps=settings["rms_norm_eps"],
            max_positions=settings["max_position_embeddings"],
            stop_tokens=(stop,) if isinstance(stop, int) else tuple(stop or ()),
        )
        return replace(usual, **changes)

    def model(self, config: Config, layers: list[Layer], **ropes: Array) -> Model:
        if not ropes:
            ropes["rope"] = hub.rope_table(self.settings, config.head_dim)
        embedding = self.floats("model.embed_tokens")
        is_tied = self.settings.get("tie_word_embeddings") and not self.has("lm_head.weight")
        unembedding = embedding if is_tied else self.take("lm_head.weight")
        return Model(
            embedding, layers, self.floats("model.norm"), unembedding, config=config, **ropes
        )


def _rounded(w: Array, name: str) -> Any:
    return FORMATS[name](w) if w.ndim == 2 else po.stack_weights(map(FORMATS[name], w))


class Family(NamedTuple):
    """How to read one `model_type`.

    Attributes:
      fixed: The one value that is implemented, for each setting that `read` does not apply.
      defaults: What transformers takes for the settings that a config leaves out.
    """

    read: Callable[[Reader], Model]
    fixed: dict[str, Any]
    defaults: dict[str, Any]
