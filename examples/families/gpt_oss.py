"""gpt-oss: biases throughout, attention sinks, layers that slide, and clamped experts."""

from typing import Any

import jax

from examples.blocks.attention import Attention
from examples.blocks.mlp import Experts
from examples.decoder import Layer, Model
from examples.families.reader import Family, Reader

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def _experts(own: Reader) -> Experts:
    def stack(name: str) -> Any:
        """In floats it is stored `[in, out]`, and in MXFP4 `[out, in]`."""
        return own.take(name).mT if own.has(name) else own.take(f"{name}.weight")

    def gate_and_up(both: Any) -> list[Any]:
        return [jax.tree.map(lambda x, i=i: x[:, i::2], both) for i in (0, 1)]

    gate_up = own.joined(gate_and_up(stack("experts.gate_up_proj")))
    return Experts(
        own.floats("router"),
        gate_up,
        own.joined([stack("experts.down_proj")])[0],
        gate_up_bias=own.biases(gate_up, gate_and_up(own.take("experts.gate_up_proj_bias"))),
        down_bias=own.take("experts.down_proj_bias"),
        logit_bias=own.take("router.bias"),
        activation="gpt_oss",
        limit=own.settings["swiglu_limit"],
    )


def _layer(own: Reader, window: int | None) -> Layer:
    attention = Attention(sinks=own.take("self_attn.sinks").astype("float32"), window=window)
    bias = own.take("self_attn.o_proj.bias")
    return own.with_qkv_bias(own.layer(attention, _experts(own.at("mlp")), attention_out_bias=bias))


def _gpt_oss(reader: Reader) -> Model:
    if not reader.settings.get("rope_parameters"):
        reader.settings["rope_scaling"] = reader.settings.get("rope_scaling") or _USUAL_ROPE
    layers = list(map(_layer, reader.each_layer(), reader.windows(lambda i: i % 2 == 0)))
    return reader.model(
        reader.config(experts_per_token=reader.settings["num_experts_per_tok"]), layers
    )


FAMILIES = {
    "gpt_oss": Family(
        _gpt_oss,
        {"attention_bias": True, "swiglu_alpha": 1.702, "partial_rotary_factor": 1.0},
        {"swiglu_limit": 7.0, "rope_theta": 150000.0, "head_dim": 64, "sliding_window": 128},
    )
}
