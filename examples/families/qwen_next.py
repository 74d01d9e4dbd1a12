"""Qwen3-Next and Qwen3.5: linear attention in three layers of four, and gated attention."""

from examples.blocks.delta_net import DeltaNet
from examples.blocks.mlp import Dense, Experts
from examples.decoder import Layer, Model
from examples.families.reader import Family, Reader


def _mlp(own: Reader) -> Dense | Experts:
    if not own.has("gate.weight"):
        return own.dense()
    shared, gate = own.at("shared_expert").dense(), own.floats("shared_expert_gate")[0]
    return own.experts(shared=shared, shared_gate=gate)


def _layer(layer: Reader, is_linear: bool) -> Layer:
    mlp, own = _mlp(layer.at("mlp")), layer.at("linear_attn")
    if not is_linear:
        return layer.layer(layer.normed_attention(1, is_gated=True), mlp)
    is_grouped = layer.settings["model_type"] == "qwen3_next"
    mixer = DeltaNet(
        conv=own.floats("conv1d")[:, 0],
        log_decay_rate=own.take("A_log"),
        decay_bias=own.take("dt_bias"),
        norm=own.floats("norm"),
        key_heads=layer.settings["linear_num_key_heads"],
        key_dim=layer.settings["linear_key_head_dim"],
        is_grouped=is_grouped,
    )
    names = ("qkvz", "ba") if is_grouped else ("qkv", "z", "b", "a")
    qkv = own.matrices(*(f"in_proj_{name}" for name in names))
    return layer.layer(mixer, mlp, qkv=qkv, attention_out=own.matrices("out_proj")[0])


def _hybrid(reader: Reader) -> Model:
    settings, every = reader.settings, reader.settings["full_attention_interval"]
    are_linear = reader.layer_kinds(lambda i: (i + 1) % every > 0, "linear_attention")
    config = reader.config(
        norm_offset=1.0,
        experts_per_token=settings.get("num_experts_per_tok", 0),
        renormalize=settings["norm_topk_prob"] or settings["model_type"] != "qwen3_next",
    )
    return reader.model(config, list(map(_layer, reader.each_layer(), are_linear)))


_FAMILY = Family(
    _hybrid,
    {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True},
    {"full_attention_interval": 4, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
)
FAMILIES = dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _FAMILY)
