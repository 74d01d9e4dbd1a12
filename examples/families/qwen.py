"""Qwen2 and Qwen2.5, which have biases, and Qwen3, which has head norms and may have experts."""

from examples.blocks.attention import Attention
from examples.decoder import Layer, Model
from examples.families.llama import AS_LLAMA
from examples.families.reader import Family, Reader


def _qwen2(reader: Reader) -> Model:
    settings = reader.settings
    windows = reader.windows(
        lambda i: bool(settings.get("sliding_window")) and i >= settings["max_window_layers"]
    )
    layers = [
        own.with_qkv_bias(own.layer(Attention(window=size), own.at("mlp").dense()))
        for own, size in zip(reader.each_layer(), windows, strict=True)
    ]
    return reader.model(reader.config(), layers)


def _qwen3(reader: Reader) -> Model:
    def layer(own: Reader) -> Layer:
        mlp = own.at("mlp").experts() if own.has("mlp.gate.weight") else own.at("mlp").dense()
        return own.layer(own.normed_attention(), mlp)

    config = reader.config(
        experts_per_token=reader.settings["num_experts_per_tok"],
        renormalize=reader.settings["norm_topk_prob"],
    )
    return reader.model(config, list(map(layer, reader.each_layer())))


_QWEN3 = Family(_qwen3, AS_LLAMA, {"num_experts_per_tok": 8, "norm_topk_prob": False})
FAMILIES = {
    "qwen2": Family(
        _qwen2,
        {"hidden_act": "silu", "partial_rotary_factor": 1.0},
        {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3,
}
