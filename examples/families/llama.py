"""Llama, and Granite's mixtures of experts. A new family can start from a copy of this file."""

import jax.numpy as jnp

from examples.blocks.attention import Attention
from examples.blocks.mlp import Experts
from examples.decoder import Model
from examples.families.reader import Family, Reader

AS_LLAMA = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "use_sliding_window": False,
    "layer_types": "full_attention",
}


def _llama(reader: Reader) -> Model:
    layers = [own.layer(Attention(), own.at("mlp").dense()) for own in reader.each_layer()]
    return reader.model(reader.config(), layers)


def _granite(reader: Reader) -> Model:
    """Granite scales what each block adds to the residual. Dividing the residual by as much costs
    nothing, since only norms read it, and they need only their epsilon divided to match."""

    def experts(own: Reader) -> Experts:
        pair = jnp.split(own.floats("input_linear"), 2, 1)
        return Experts(
            own.floats("router.layer"), own.joined(pair), own.matrices("output_linear")[0]
        )

    settings, residual = reader.settings, reader.settings["residual_multiplier"]
    config = reader.config(
        eps=settings["rms_norm_eps"] / residual**2,
        experts_per_token=settings["num_experts_per_tok"],
        embedding_scale=settings["embedding_multiplier"] / residual,
        attention_scale=settings["attention_multiplier"],
        logit_scale=1 / settings["logits_scaling"],
    )
    layers = [x.layer(Attention(), experts(x.at("block_sparse_moe"))) for x in reader.each_layer()]
    return reader.model(config, layers)


_MULTIPLIERS = [f"{x}_multiplier" for x in ("residual", "embedding", "attention")]
FAMILIES = {
    "llama": Family(_llama, AS_LLAMA, {}),
    "granitemoe": Family(_granite, AS_LLAMA, dict.fromkeys([*_MULTIPLIERS, "logits_scaling"], 1.0)),
}
