"""How a checkpoint says that it is quantised, wherever its writer put that."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pallas_ops.quant.checkpoint.files import read_json, warn

_FORMATS = {
    "gptq": ("gptq", "gptq_v2"),
    "awq": ("gemm",),
    "fp8": ("e4m3",),
    "mxfp4": (),
    "modelopt": ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4"),
    "compressed-tensors": (
        *(f"{x}-quantized" for x in ("pack", "float", "int", "naive", "nvfp4-pack", "mxfp4-pack")),
        "mixed-precision",
        "dense",
    ),
}
_SPELLINGS = {
    "quant_method": ("quant_method", "method"),
    "bits": ("bits", "w_bit", "num_bits"),
    "group_size": ("group_size", "q_group_size"),
    "sym": ("sym", "symmetric"),
    "block": ("weight_block_size", "block_structure"),
    "format": ("checkpoint_format", "format", "fmt", "quant_algo", "version"),
}
_NOT_APPLIED = (
    "rotation adapter is_marlin_format transform_config sparsity_config moe_sparsity_config "
    "pre_quant_scale"
).split()
"""These change the result unless they are empty or false."""

_READ = "dynamic config_groups desc_act static_groups zero_point backend activation_scheme".split()
_HARMLESS = """
    act_group_aware autoround_version batch_size block_name_to_quantize cache_block_outputs
    damp_auto_increment damp_percent dataset dequantize do_fuse exclude_modules exllama_config
    fuse_max_seq_len global_compression_ratio has_zero_point ignore ignored_layers
    kv_cache_quant_algo kv_cache_scheme lm_head max_input_length meta model_file_base_name
    model_name_or_path model_seqlen module_name_preceding_first_block modules_in_block_to_quantize
    modules_to_fuse modules_to_not_convert mse pack_dtype pack_impl pad_token_id producer
    quantization_status scale_fmt tokenizer true_sequential use_cuda_fp16 use_exllama
    disable_exllama
""".split()
"""These tell how the weights were found, choose a kernel, or say what the tensors show."""


@dataclass(frozen=True)
class Scheme:
    """The settings of one layer. None is whatever its tensors show."""

    quant_method: str | None = None
    format: str | None = None
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    block: Any = None
    has_order: bool = False
    has_input_scale: bool = False


@dataclass(frozen=True)
class Settings:
    """A layer has the scheme of the first pattern that matches its name, or else `default`."""

    default: Scheme
    by_pattern: tuple[tuple[re.Pattern[str], Scheme], ...] = ()

    def of_layer(self, name: str) -> Scheme:
        return next((x for pattern, x in self.by_pattern if pattern.match(name)), self.default)


def read_settings(folder: Path) -> Settings:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    stored = _merged(folder)
    if not stored:
        return Settings(Scheme())
    default = _scheme(stored)
    known = {*_SPELLINGS, *_NOT_APPLIED, *_READ, *_HARMLESS}
    if unknown := [key for key, value in stored.items() if value and key not in known]:
        message = f"load_weights does not know the quantisation settings {unknown} in {folder}"
        warn(f"{message}, and reads the weights without them")

    # GPTQModel's patterns that begin with "-:" name layers that stay in floats.
    by_pattern = [
        (_pattern(key.removeprefix("+:")), _scheme(stored | _spelt(_object(key, changes))))
        for key, changes in _object("dynamic", stored.get("dynamic")).items()
        if not key.startswith("-:")
    ]
    targets = []
    for name, group in _object("config_groups", stored.get("config_groups")).items():
        if weights := _object("weights", _object(name, group).get("weights")):
            scheme = _scheme(stored | _spelt(group) | _spelt(weights))
            scheme = replace(scheme, has_order=weights.get("actorder") in ("group", True))
            targets += [(str(target), scheme) for target in group.get("targets") or ["Linear"]]
    # A layer's own name comes before a pattern, and that before the name of a class.
    by_pattern += [(_pattern(f"{re.escape(x)}$"), s) for x, s in targets if x[:3] != "re:"]
    by_pattern += [(_pattern(x[3:]), s) for x, s in targets if x[:3] == "re:"]
    return Settings(next((s for x, s in targets if x == "Linear"), default), tuple(by_pattern))


def _merged(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    modelopt = read_json(folder / "hf_quant_config.json").get("quantization")
    sources = [
        (read_json(folder / "quantize_config.json"), "gptq"),
        (read_json(folder / "quant_config.json"), "awq"),
        (_object("quantization", modelopt), "modelopt"),
        *(
            (_object(key, part.get(key)), None)
            for part in (_object("text_config", config.get("text_config")), config)
            for key in ("compression_config", "quantization_config")
        ),
    ]
    merged: dict[str, Any] = {}
    for source, _ in sources:
        for key, value in _spelt(source).items():
            if key in _SPELLINGS and merged.get(key, value) != value:
                raise ValueError(
                    f"the files in {folder} give {key} as {merged[key]!r} and {value!r}"
                )
            merged[key] = merged.get(key) or value if key in _NOT_APPLIED else value
    method = next((method for source, method in sources if source), None)
    return merged and {"quant_method": method} | merged


def _spelt(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that are not null, each under one name and with text in lower case."""
    given = {k: v.lower() if isinstance(v, str) else v for k, v in stored.items() if v is not None}
    if re.match(
        r"\d", str(given.get("version", ""))
    ):  # A library's version, and not AWQ's packing.
        del given["version"]
    for name, spellings in _SPELLINGS.items():
        if values := [given.pop(key) for key in spellings if key in given]:
            given[name] = values[0]
    return given


def _scheme(stored: dict[str, Any]) -> Scheme:
    def one_of(name: str, *supported: Any) -> Any:
        if name in stored and stored[name] not in supported:
            label = "version" if name == "format" and method == "awq" else name
            raise ValueError(f"unsupported {label} {stored[name]!r}: it must be one of {supported}")
        return stored.get(name)

    method = one_of("quant_method", *_FORMATS)
    for key in _NOT_APPLIED:
        value = stored.get(key)
        if value and not (isinstance(value, dict) and value.get("format") == "dense"):
            raise ValueError(f"unsupported {key} {str(value)[:80]}: it would change the result")
    if method == "awq" and stored.get("backend") == "llm-awq":
        raise ValueError("unsupported backend 'llm-awq': its packing is not AutoAWQ's")
    size = stored.get("group_size")
    return Scheme(
        method,
        one_of("format", *_FORMATS[method]),
        one_of("bits", 4) if method == "awq" else one_of("bits", 4, 8),
        size,
        not stored["zero_point"] if "zero_point" in stored else one_of("sym", True, False),
        stored.get("block"),
        has_order=bool(stored.get("desc_act")) and not stored.get("static_groups") and size != -1,
        has_input_scale=one_of("activation_scheme", "dynamic", "static") == "static",
    )


def _object(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{name} in the config must be a JSON object, got {value!r}")
    return value or {}


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"the config's pattern {text!r} is not valid: {error}") from None
