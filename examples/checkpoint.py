"""Reading a Hugging Face checkpoint of a Llama-architecture model."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from jax import Array
from jax.typing import DTypeLike
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors import SafetensorError
from safetensors.flax import load_file
from tokenizers import Tokenizer

import pallas_ops as po
from examples import matrices
from examples.llama import Config, Layer, Matrix, Model

# The only value of each setting that this model implements.
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
}
_WEIGHTS = "*model*.safetensors"  # AutoGPTQ writes gptq_model-4bit-128g.safetensors.


class CheckpointError(ValueError):
    """A checkpoint that cannot be found, read or run."""


def locate(name: str) -> Path:
    """The folder `name`, or a download of the model of that name if it is one that can run."""
    if Path(name).is_dir():
        return Path(name)
    try:
        configs = Path(snapshot_download(name, allow_patterns=["*config.json"]))
        _matrix_reader(configs, _read_config(configs), None)
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", _WEIGHTS]))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        raise CheckpointError(
            f"{name!r} is not a folder, and downloading it failed: {error}"
        ) from error


def load_model(folder: Path, dtype: DTypeLike, quantize: str | None = None) -> Model:
    """`quantize` is one of `matrices.FORMATS`. It rounds the layers, but not the embeddings."""
    settings = _read_config(folder)
    try:
        stop, read = _stop_tokens(folder, settings), _matrix_reader(folder, settings, quantize)
        return _assemble(settings, _read_weights(folder, dtype), read, stop)
    except KeyError as missing:
        raise CheckpointError(f"the config or the weights in {folder} lack {missing}") from None


def load_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str(json.dumps(_read_json(folder / "tokenizer.json")))
    tokenizer.no_truncation()  # Both are often left set from training.
    tokenizer.no_padding()
    return tokenizer


def as_chat(folder: Path, message: str) -> str | None:
    """`message` as the user's turn in the model's chat template, or None if it has none."""
    settings = _read_json(folder / "tokenizer_config.json", optional=True)
    file = folder / "chat_template.jinja"
    template = _read_text(file) if file.exists() else settings.get("chat_template")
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
            messages=messages, add_generation_prompt=True, **tokens
        )
    except TemplateError as error:
        raise CheckpointError(f"the chat template in {folder} failed: {error}") from error


def _read_config(folder: Path) -> dict[str, Any]:
    settings = _read_json(folder / "config.json")
    if settings.get("model_type") != "llama":
        raise CheckpointError(
            f"unsupported architecture {settings.get('model_type')!r}: "
            "this example runs models whose config.json has model_type 'llama'"
        )
    for key, supported in _SUPPORTED.items():
        if settings.get(key, supported) != supported:
            raise CheckpointError(f"unsupported {key} {settings[key]!r}: it must be {supported!r}")
    return settings


def _matrix_reader(folder: Path, settings: dict[str, Any], quantize: str | None) -> matrices.Reader:
    """Early checkpoints have their quantisation settings in a file of their own."""
    gptq, awq = (
        _read_json(folder / f"{name}_config.json", optional=True) for name in ("quantize", "quant")
    )
    in_files = {"quant_method": "gptq"} | gptq if gptq else awq and {"quant_method": "awq"} | awq
    return matrices.reader(in_files | (settings.get("quantization_config") or {}), quantize)


def _read_weights(folder: Path, dtype: DTypeLike) -> dict[str, Array]:
    files = sorted(folder.glob(_WEIGHTS))
    if not files:
        raise CheckpointError(f"{folder} has no {_WEIGHTS}")
    weights: dict[str, Array] = {}
    for file in files:
        try:
            for name, x in load_file(file).items():
                if name in weights:
                    raise CheckpointError(f"{name} is in {file} and in another file beside it")
                weights[name] = x.astype(dtype) if name.endswith(".weight") else x
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {file}: {error}") from error
    return weights


def _stop_tokens(folder: Path, settings: dict[str, Any]) -> tuple[int, ...]:
    generation = _read_json(folder / "generation_config.json", optional=True)
    stop = (settings | generation).get("eos_token_id")
    return (stop,) if isinstance(stop, int) else tuple(stop or ())


def _assemble(
    settings: dict[str, Any],
    weights: dict[str, Array],
    read: matrices.Reader,
    stop: tuple[int, ...],
) -> Model:
    def layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"

        def joined(block: str, *names: str) -> list[Matrix]:
            return read(weights, [f"{prefix}.{block}.{name}_proj" for name in names])

        return Layer(
            attention_norm=weights[f"{prefix}.input_layernorm.weight"],
            qkv=joined("self_attn", "q", "k", "v"),
            attention_out=joined("self_attn", "o")[0],
            mlp_norm=weights[f"{prefix}.post_attention_layernorm.weight"],
            gate_up=joined("mlp", "gate", "up"),
            down=joined("mlp", "down")[0],
        )

    if "lm_head.qweight" in weights:
        raise CheckpointError("unsupported quantised lm_head: this example needs it in floats")
    heads = settings["num_attention_heads"]
    config = Config(
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        eps=settings["rms_norm_eps"],
        max_positions=settings["max_position_embeddings"],
        stop_tokens=stop,
    )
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


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {file}: {error}") from error


def _read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        return {} if optional and not file.exists() else json.loads(_read_text(file))
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from error
