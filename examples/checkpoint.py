"""Reading a Hugging Face checkpoint of any family that the decoder runs."""

from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh, make_single_device_sharding
from jax.typing import DTypeLike

from examples import hub, parallel
from examples.chat import as_chat
from examples.decoder import Model
from examples.families import deepseek, gemma, gpt_oss, llama, qwen, qwen_next
from examples.families.reader import Reader
from pallas_ops.quant.checkpoint.settings import read_settings

__all__ = ["FAMILIES", "as_chat", "load_model", "locate"]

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
            raise hub.CheckpointError(f"cannot quantise to {quantize}: {name} is quantised already")
        try:
            read_settings(folder)
        except ValueError as error:
            raise hub.CheckpointError(str(error)) from error

    return hub.locate(name, check)


def load_model(
    folder: Path, dtype: DTypeLike, quantize: str | None = None, mesh: Mesh | None = None
) -> Model:
    """Every tensor is read, or else refused by name.

    Args:
      quantize: One of `matrices.FORMATS`. It rounds the layers, but not the embeddings.
      mesh: The devices to split the model over. It is then put together on the host.
    """
    settings = _read_config(folder)
    host = mesh and make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    stored = hub.read_weights(folder, dtype, host)
    tensors = {_as_text_model(name): stored.pop(name) for name in list(stored)}
    try:
        reader = Reader(settings, tensors, dtype, quantize, joins=mesh is None)
        model = FAMILIES[settings["model_type"]].read(reader)
    except KeyError as missing:
        raise hub.CheckpointError(f"the config or the weights in {folder} lack {missing}") from None
    hub.refuse_unread(tensors, *_NO_PART_IN_THE_LOGITS)
    return model if mesh is None else parallel.shard(model, mesh)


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
