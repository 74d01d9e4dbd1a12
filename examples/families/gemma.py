"""Gemma 2 and 3: four norms a layer, each with an offset, and layers that slide."""

from dataclasses import replace

from examples import hub
from examples.blocks.attention import Attention
from examples.blocks.common import Config
from examples.decoder import Layer, Model
from examples.families.reader import Family, Reader


def _layer(own: Reader, attention: Attention) -> Layer:
    return own.layer(
        attention,
        own.at("mlp").dense("gelu_tanh"),
        after_attention=own.floats("post_attention_layernorm"),
        mlp_norm=own.floats("pre_feedforward_layernorm"),
        after_mlp=own.floats("post_feedforward_layernorm"),
    )


def _config(reader: Reader) -> Config:
    return reader.config(
        norm_offset=1.0,
        embedding_scale=reader.settings["hidden_size"] ** 0.5,
        attention_scale=reader.settings["query_pre_attn_scalar"] ** -0.5,
        attention_cap=reader.settings.get("attn_logit_softcapping"),
        logit_cap=reader.settings.get("final_logit_softcapping"),
    )


def _gemma2(reader: Reader) -> Model:
    windows = zip(reader.each_layer(), reader.windows(lambda i: i % 2 == 0), strict=True)
    return reader.model(_config(reader), [_layer(x, Attention(window=size)) for x, size in windows])


def _gemma3(reader: Reader) -> Model:
    settings, config = reader.settings, _config(reader)
    windows = reader.windows(lambda i: (i + 1) % settings["sliding_window_pattern"] > 0)
    layers = [
        replace(_layer(own, own.normed_attention(1, window=size)), is_local=size is not None)
        for own, size in zip(reader.each_layer(), windows, strict=True)
    ]
    local = settings | {"rope_theta": settings["rope_local_base_freq"], "rope_scaling": None}
    return reader.model(
        config,
        layers,
        rope=hub.rope_table(settings, config.head_dim, "full_attention"),
        local_rope=hub.rope_table(local, config.head_dim, "sliding_attention"),
    )


_FIXED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "partial_rotary_factor": 1.0,
    "use_bidirectional_attention": False,
}
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_OF_GEMMA2 = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_OF_GEMMA3 = {
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
FAMILIES = {
    "gemma2": Family(_gemma2, _FIXED, _DEFAULTS | _OF_GEMMA2),
    "gemma3_text": Family(
        _gemma3, _FIXED | {"attn_logit_softcapping": None}, _DEFAULTS | _OF_GEMMA3
    ),
}
