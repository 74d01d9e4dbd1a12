"""DeepSeek-V3: latent attention, and after a few dense layers, experts with a shared one."""

import math

import jax.numpy as jnp

from examples import hub
from examples.blocks.latent import LatentAttention
from examples.blocks.mlp import Dense, Experts
from examples.decoder import Layer, Model
from examples.families.reader import Family, Reader


def _mlp(own: Reader, index: int) -> Dense | Experts:
    settings = own.settings
    if index < settings["first_k_dense_replace"]:
        return own.dense()
    return own.experts(
        rank_bias=own.take("gate.e_score_correction_bias"),
        shared=own.at("shared_experts").dense() if settings["n_shared_experts"] else None,
        groups=(settings["n_group"], settings["topk_group"]),
        scale=settings["routed_scaling_factor"],
    )


def _layer(index: int, layer: Reader) -> Layer:
    settings, own = layer.settings, layer.at("self_attn")
    has_latent = settings["q_lora_rank"] is not None
    up = own.floats("kv_b_proj").reshape(
        settings["num_attention_heads"], -1, settings["kv_lora_rank"]
    )
    k_up, v_up = jnp.split(up, [settings["qk_nope_head_dim"]], 1)
    attention = LatentAttention(
        q_norm=own.floats("q_a_layernorm") if has_latent else None,
        q_up=own.matrices("q_b_proj")[0] if has_latent else None,
        kv_norm=own.floats("kv_a_layernorm"),
        k_up=k_up,
        v_up=v_up,
        is_interleaved=settings["rope_interleave"],
    )
    qkv = own.matrices("q_a_proj" if has_latent else "q_proj", "kv_a_proj_with_mqa")
    return layer.layer(attention, _mlp(layer.at("mlp"), index), qkv=qkv)


def _deepseek(reader: Reader) -> Model:
    settings, rope = reader.settings, hub.rope_settings(reader.settings)
    magnitude = 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        magnitude += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    width = settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]
    config = reader.config(
        head_dim=settings["qk_rope_head_dim"],
        attention_scale=width**-0.5 * magnitude**2,
        experts_per_token=settings["num_experts_per_tok"],
        renormalize=settings["norm_topk_prob"],
    )
    # The layers after the last draft tokens, and have no part in the logits.
    count = settings["num_hidden_layers"]
    for index in range(count, count + settings["num_nextn_predict_layers"]):
        reader.tensors.discard(rf"^model\.layers\.{index}\.")
    return reader.model(config, [_layer(*layer) for layer in enumerate(reader.each_layer())])


FAMILIES = {
    "deepseek_v3": Family(
        _deepseek,
        {
            "hidden_act": "silu",
            "attention_bias": False,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
            "partial_rotary_factor": 1.0,
        },
        {"rope_interleave": True, "norm_topk_prob": True, "num_nextn_predict_layers": 1},
    )
}
