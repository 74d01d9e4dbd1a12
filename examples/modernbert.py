"""ModernBERT on pallas-ops, over texts that are packed end to end."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

import pallas_ops as po
from examples import hub

_SUPPORTED = {
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "attention_bias": False,
    "mlp_bias": False,
    "norm_bias": False,
    "classifier_bias": False,
    "is_causal": False,
    "partial_rotary_factor": 1.0,
}


@dataclass(frozen=True)
class Config:
    """`windows` has each layer's, or None for a global one."""

    head_dim: int
    eps: float
    windows: tuple[int | None, ...]
    max_positions: int


class Layer(NamedTuple):
    """Matrices are `[out, in]`. The first layer has no norm before its attention."""

    attention_norm: Array | None
    qkv: list[Array]
    attention_out: Array
    mlp_norm: Array
    gate_up: Array
    down: Array


class Head(NamedTuple):
    dense: Array
    norm: Array
    decoder: Array
    bias: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    embedding: Array
    embedding_norm: Array
    layers: list[Layer]
    final_norm: Array
    head: Head | None
    global_rope: Array
    local_rope: Array
    config: Config = field(metadata={"static": True})


def encode(model: Model, tokens: Array, cu_seqlens: Array) -> Array:
    """The final hidden states in f32. The rows past the last sequence are zeros."""
    config, dtype, rows = model.config, model.embedding.dtype, jnp.arange(len(tokens))
    options: dict[str, Any] = {"eps": config.eps, "num_rows": cu_seqlens[-1]}
    positions = rows - jnp.where(cu_seqlens[:, None] <= rows, cu_seqlens[:, None], 0).max(0)
    # The residual has outliers in the thousands, so it stays in f32.
    embedded = po.gather_rows(model.embedding, tokens)
    residual = po.layer_norm(embedded, model.embedding_norm, out_dtype="float32", **options)
    x = residual.astype(dtype)
    for layer, window in zip(model.layers, config.windows, strict=True):
        if layer.attention_norm is not None:
            x, residual = po.add_layer_norm(x, residual, layer.attention_norm, **options)
        q, k, v = (y.reshape(len(x), -1, config.head_dim) for y in _apart(x, layer.qkv))
        rope = model.global_rope if window is None else model.local_rope
        heads = po.varlen_attention(
            *po.apply_rope(q, k, positions, rope), v, cu_seqlens, window=window
        )
        x = heads.reshape(x.shape) @ layer.attention_out.T
        x, residual = po.add_layer_norm(x, residual, layer.mlp_norm, **options)
        x = po.gelu_and_mul(x @ layer.gate_up.T) @ layer.down.T
    return po.layer_norm(residual + x, model.final_norm, **options)


def _apart(x: Array, matrices: list[Array]) -> list[Array]:
    """Each waits for the last. Otherwise XLA joins them, and then copies their results apart."""
    products: list[Array] = []
    for w in matrices:
        x, product = lax.optimization_barrier((x, x @ w.T))
        products.append(product)
    return products


def logits(model: Model, hidden: Array) -> Array:
    """For masked-language modelling."""
    if model.head is None:
        raise hub.CheckpointError("the checkpoint has no masked-language head")
    dense, norm, decoder, bias = model.head
    x = po.layer_norm(po.bias_act(hidden @ dense.T, activation="gelu"), norm, eps=model.config.eps)
    return po.bias_act(x @ decoder.T, bias)


def locate(name: str) -> Path:
    return hub.locate(name, _read_config)


def load(folder: Path, dtype: DTypeLike) -> Model:
    settings = _read_config(folder)
    weights = hub.Tensors(folder, dtype, lambda name: name.removeprefix("model."))
    try:
        model = _assemble(settings, weights)
    except KeyError as missing:
        raise hub.CheckpointError(f"the config or the weights in {folder} lack {missing}") from None
    # The first layer has no such norm, and a classifier's head has no part in the hidden states.
    weights.discard(r"^layers\.0\.attn_norm\.", r"^classifier\.", r"^head\.")
    weights.refuse_unread()
    return model


def _read_config(folder: Path) -> dict[str, Any]:
    return hub.read_config(folder, ["modernbert"], _SUPPORTED)


def _assemble(settings: dict[str, Any], weights: hub.Tensors) -> Model:
    def layer(index: int) -> Layer:
        def take(name: str) -> Array:
            return weights.take(f"layers.{index}.{name}.weight")

        return Layer(
            attention_norm=take("attn_norm") if index else None,
            qkv=jnp.split(take("attn.Wqkv"), 3),
            attention_out=take("attn.Wo"),
            mlp_norm=take("mlp_norm"),
            gate_up=take("mlp.Wi"),
            down=take("mlp.Wo"),
        )

    def rope(kind: str, older_name: str) -> Array:
        theta = settings.get(older_name) or hub.rope_settings(settings, kind)["rope_theta"]
        return hub.rope_table(settings | {"rope_theta": theta}, config.head_dim, kind)

    kinds = settings.get("layer_types") or [
        "sliding_attention" if i % settings["global_attn_every_n_layers"] else "full_attention"
        for i in range(settings["num_hidden_layers"])
    ]
    if not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise hub.CheckpointError(f"unsupported layer_types {kinds}")
    window = settings["local_attention"] // 2
    config = Config(
        head_dim=settings["hidden_size"] // settings["num_attention_heads"],
        eps=settings["norm_eps"],
        windows=tuple(None if kind == "full_attention" else window for kind in kinds),
        max_positions=settings["max_position_embeddings"],
    )
    embedding, head = weights.take("embeddings.tok_embeddings.weight"), None
    if "decoder.bias" in weights:
        matrix = weights.take("decoder.weight") if "decoder.weight" in weights else embedding
        decoder = matrix, weights.take("decoder.bias")
        head = Head(weights.take("head.dense.weight"), weights.take("head.norm.weight"), *decoder)
    return Model(
        embedding=embedding,
        embedding_norm=weights.take("embeddings.norm.weight"),
        layers=[layer(index) for index in range(len(kinds))],
        final_norm=weights.take("final_norm.weight"),
        head=head,
        global_rope=rope("full_attention", "global_rope_theta"),
        local_rope=rope("sliding_attention", "local_rope_theta"),
        config=config,
    )
