"""Reading a Hugging Face checkpoint of a Llama, a Qwen3 or a Granite mixture of experts."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax import Array
from jax.typing import DTypeLike
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

import pallas_ops as po
from examples import hub, matrices
from examples.hub import CheckpointError, read_json, read_text, read_weights
from examples.llama import Config, Dense, Experts, Layer, Matrix, Model

_DENSE, _WITH_EXPERTS = ["llama", "qwen3"], ["granitemoe", "qwen3_moe"]
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "use_sliding_window": False,
}


def locate(name: str, quantize: str | None = None) -> Path:
    return hub.locate(name, _read_config)


def load_model(folder: Path, dtype: DTypeLike, quantize: str | None = None) -> Model:
    """`quantize` is one of `matrices.FORMATS`. It rounds the layers, but not the embeddings."""
    settings = _read_config(folder)
    try:
        stop = _stop_tokens(folder, settings)
        return _assemble(settings, read_weights(folder, dtype), quantize, stop)
    except KeyError as missing:
        raise CheckpointError(f"the config or the weights in {folder} lack {missing}") from None


def as_chat(folder: Path, message: str) -> str | None:
    """`message` as the user's turn in the model's chat template, or None if it has none."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    file = folder / "chat_template.jinja"
    template = read_text(file) if file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]
    if template is None:
        return None
    tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token")
    }
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    messages = [{"role": "user", "content": message}]
    try:
        return environment.from_string(template).render(
            messages=messages, add_generation_prompt=True, strftime_now=time.strftime, **tokens
        )
    except TemplateError as error:
        raise CheckpointError(f"the chat template in {folder} failed: {error}") from error


def _read_config(folder: Path) -> dict[str, Any]:
    return hub.read_config(folder, _DENSE + _WITH_EXPERTS, _SUPPORTED)


def _stop_tokens(folder: Path, settings: dict[str, Any]) -> tuple[int, ...]:
    generation = read_json(folder / "generation_config.json", optional=True)
    stop = (settings | generation).get("eos_token_id")
    return (stop,) if isinstance(stop, int) else tuple(stop or ())


def _assemble(
    settings: dict[str, Any],
    weights: dict[str, Any],
    quantize: str | None,
    stop: tuple[int, ...],
) -> Model:
    kind = settings["model_type"]
    head_norms = ("q_norm", "k_norm") if kind.startswith("qwen3") else ()

    def layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"

        def joined(block: str, *names: str) -> list[Matrix]:
            return matrices.take(weights, [f"{prefix}.{block}.{x}_proj" for x in names], quantize)

        def stacked(count: int, *names: str) -> Any:
            return po.stack_weights(joined(f"mlp.experts.{e}", *names)[0] for e in range(count))

        def mlp() -> Dense | Experts:
            if kind == "granitemoe":
                block, names = "block_sparse_moe", ("router.layer", "input_linear", "output_linear")
                return Experts(*(weights[f"{prefix}.{block}.{name}.weight"] for name in names))
            router = weights.get(f"{prefix}.mlp.gate.weight")
            if router is None:
                return Dense(joined("mlp", "gate", "up"), joined("mlp", "down")[0])
            return Experts(router, stacked(len(router), "gate", "up"), stacked(len(router), "down"))

        return Layer(
            attention_norm=weights[f"{prefix}.input_layernorm.weight"],
            qkv=joined("self_attn", "q", "k", "v"),
            attention_out=joined("self_attn", "o")[0],
            mlp_norm=weights[f"{prefix}.post_attention_layernorm.weight"],
            mlp=mlp(),
            **{name: weights[f"{prefix}.self_attn.{name}.weight"] for name in head_norms},
        )

    if not isinstance(weights.get("lm_head.weight"), Array | None):
        raise CheckpointError("unsupported quantised lm_head: this example needs it in floats")
    heads = settings["num_attention_heads"]
    config = Config(
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        eps=settings["rms_norm_eps"],
        max_positions=settings["max_position_embeddings"],
        stop_tokens=stop,
    )
    if kind in _WITH_EXPERTS:
        config = replace(config, experts_per_token=settings["num_experts_per_tok"])
    if kind == "qwen3_moe":
        config = replace(config, renormalize=settings.get("norm_topk_prob", False))
    if kind == "granitemoe":
        config = _for_granite(config, settings)
    scaling = settings.get("rope_parameters") or settings.get("rope_scaling")
    theta = (settings | (scaling or {})).get("rope_theta", 10000.0)
    embedding = weights["model.embed_tokens.weight"]
    is_tied = settings.get("tie_word_embeddings") and "lm_head.weight" not in weights
    return Model(
        embedding=embedding,
        layers=[layer(index) for index in range(settings["num_hidden_layers"])],
        final_norm=weights["model.norm.weight"],
        unembedding=embedding if is_tied else weights["lm_head.weight"],
        rope=po.rope_cache(config.max_positions, config.head_dim, theta=theta, scaling=scaling),
        config=config,
    )


def _for_granite(config: Config, settings: dict[str, Any]) -> Config:
    """Granite scales what each block adds to the residual. Dividing the residual by as much costs
    nothing, since only norms read it, and they need only their epsilon divided to match."""
    residual = settings.get("residual_multiplier", 1.0)
    return replace(
        config,
        eps=config.eps / residual**2,
        embedding_scale=settings.get("embedding_multiplier", 1.0) / residual,
        attention_scale=settings.get("attention_multiplier", 1.0),
        logit_scale=1 / settings.get("logits_scaling", 1.0),
    )
