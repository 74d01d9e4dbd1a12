"""Reading a Hugging Face checkpoint of any family that the decoder runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh, make_single_device_sharding
from jax.typing import DTypeLike

import pallas_ops as po
from examples import hub, parallel
from examples.chat import as_chat
from examples.decoder import Model
from examples.families import deepseek, gemma, gpt_oss, llama, qwen, qwen_next
from examples.families.reader import Reader
from examples.hub import CheckpointError

__all__ = ["FAMILIES", "CheckpointError", "as_chat", "in_w8a8", "load_model", "locate"]

FAMILIES = {
    name: family
    for module in (llama, qwen, gemma, gpt_oss, deepseek, qwen_next)
    for name, family in module.FAMILIES.items()
}

_NO_PART_IN_THE_LOGITS = (
    r"^(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.",
    r"\.rotary_emb\.inv_freq$",
    r"\.self_attn\.([qkv]_proj\.)?[qkv]_scale$",  # They are for a cache in FP8, and ours is not.
)


def locate(name: str, quantize: str | None = None) -> Path:
    """The folder of a model, which is downloaded only if its config can be run."""

    def check(folder: Path) -> None:
        if _read_config(folder).get("quantization_config") and quantize:
            raise CheckpointError(f"cannot quantise to {quantize}: {name} is quantised already")
        with hub.refusals():
            po.check_quantization(folder)

    return hub.locate(name, check)


def load_model(
    folder: Path, dtype: DTypeLike, quantize: str | None = None, mesh: Mesh | None = None
) -> Model:
    """Every tensor is read, or else refused by name.

    Args:
      quantize: One of `matrices.FORMATS`. It rounds the layers, but not the embeddings.
      mesh: The devices to split the model over. Each layer is first put together on the host.
    """
    settings = _read_config(folder)
    host = mesh and make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    tensors = hub.Tensors(folder, dtype, _as_text_model, host)
    try:
        reader = Reader(settings, tensors, dtype, quantize, mesh)
        model = FAMILIES[settings["model_type"]].read(reader)
    except KeyError as missing:
        raise CheckpointError(f"the config or the weights in {folder} lack {missing}") from None
    tensors.discard(*_NO_PART_IN_THE_LOGITS)
    tensors.refuse_unread()
    return model if mesh is None else parallel.shard(model, mesh)


def in_w8a8(model: Model) -> Model:
    """The model with its tokens rounded to FP8 for each of its layers' FP8 matrices."""
    parts = jax.tree.leaves(model.layers, is_leaf=lambda x: isinstance(x, po.FP8Weight))
    if not any(isinstance(x, po.FP8Weight) for x in parts):
        raise CheckpointError("--quantize-input needs a checkpoint in FP8, or --quantize fp8")
    return replace(model, config=replace(model.config, quantizes_input=True))


def _read_config(folder: Path) -> dict[str, Any]:
    settings = hub.read_json(folder / "config.json")
    if isinstance(text := settings.get("text_config"), dict):  # There is a vision model too.
        shared = "eos_token_id", "tie_word_embeddings", "quantization_config"
        settings = text | {key: settings[key] for key in shared if settings.get(key) is not None}
    hub.check_architecture(settings, FAMILIES)
    family = FAMILIES[settings["model_type"]]
    settings = family.defaults | settings
    if settings.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    hub.check_fixed(settings, family.fixed | {"is_causal": True})
    generation = hub.read_json(folder / "generation_config.json", optional=True)
    return settings | {"eos_token_id": (settings | generation).get("eos_token_id")}


def _as_text_model(name: str) -> str:
    """The name that a tensor would have with no vision model beside it."""
    return name.replace("language_model.", "", 1)
