"""What transformers computes. Run `python -m tests.transformers_oracle` to record it again."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M"
LARGER = "HuggingFaceTB/SmolLM2-360M"
RECORDING = Path(__file__).parent / "golden" / "transformers.npz"
NEW_TOKENS = 32
PROMPTS = (
    "The history of the bicycle begins in",
    'def fibonacci(n):\n    """Return the nth Fibonacci number."""\n',
    "Il était une fois, dans un petit village au bord de la mer, une vieille femme qui",
)
VOCABULARY_STRIDE = 37  # The recording keeps every 37th logit of every position.
CHAT_MESSAGE = "Why is the sky blue?"

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MIXTURE_RECORDING = RECORDING.with_name("granite.npz")
MIXTURE_TOKENS = 16

QWEN_RECORDING = RECORDING.with_name("qwen3.npz")
QWEN_TOKENS = list(range(3, 23))
QWENS = {
    "dense": {"model_type": "qwen3"},
    "experts": {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "first_layer_dense": {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
}

LORA_MODEL, LORA_RECORDING = RECORDING.parent / "models" / "qwen2", RECORDING.with_name("lora.npz")
LORA_TEXTS = [list(range(3, 23)), [9, 8, 7, 60, 1], [40, 41] * 6]

VARIANT_RECORDING, VARIANT_TOKENS = RECORDING.with_name("variants.npz"), list(range(3, 27))
VARIANTS = {
    "qwen2 with a window": {
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
        "layer_types": None,
    },
    "gpt_oss with its usual rope and a low limit": {"rope_parameters": None, "swiglu_limit": 1.0},
    "deepseek_v3 with plain rope pairs and routing": {
        "rope_interleave": False,
        "norm_topk_prob": False,
        "n_group": 1,
        "topk_group": 1,
    },
    "gemma3_text with a cap": {"final_logit_softcapping": 1.0},
}
"""Changes to the config of a checkpoint in `golden/models`, which the first word names."""

ENCODER = "answerdotai/ModernBERT-base"
ENCODER_RECORDING = RECORDING.with_name("modernbert.npz")
ENCODER_TEXTS = (
    "",
    " ".join(PROMPTS * 4),
    PROMPTS[0],
    " ".join(PROMPTS[::-1] * 2),
    "Paris is [MASK].",
)
CHANNEL_STRIDE = 16

_ORIGINAL = {"original_max_position_embeddings": 4096}
ROPE_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }
    | _ORIGINAL,
    "yarn": {"rope_type": "yarn", "factor": 4.0} | _ORIGINAL,
    "yarn_deepseek": {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7}
    | _ORIGINAL,
    "yarn_untruncated": {"rope_type": "yarn", "factor": 32.0, "truncate": False, "beta_fast": 16.0}
    | _ORIGINAL,
}
ROPE_THETA, ROPE_DIM, ROPE_POSITIONS = 500000.0, 64, np.array([0, 1, 17, 300, 5000])

FILTERS = {
    "top_k": {"temperature": 0.7, "top_k": 20},
    "top_p": {"temperature": 1.3, "top_p": 0.8},
    "min_p": {"temperature": 2.0, "min_p": 0.1},
    "all": {"temperature": 1.5, "top_k": 200, "top_p": 0.9, "min_p": 0.02},
}


def undated(chat):
    """Granite's template gives today's date."""
    return chat.replace(time.strftime("%B %d, %Y"), "TODAY")


def load(folder):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_small_mixture(folder):
    """Granite's architecture and multipliers, with random weights."""
    import torch
    from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

    torch.manual_seed(0)
    config = GraniteMoeConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=16,
        num_experts_per_tok=8,
        initializer_range=0.1,
        attention_multiplier=1 / 64,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=6.0,
    )
    GraniteMoeForCausalLM(config).save_pretrained(folder)


def save_small_qwen(folder, name):
    """One of `QWENS`, with the same random weights wherever it is written."""
    config = {"vocab_size": 32, "hidden_size": 24, "num_hidden_layers": 2, "head_dim": 16}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32}
    config |= {"intermediate_size": 8, "moe_intermediate_size": 8, "rms_norm_eps": 1e-6}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "rope_theta": 1e6} | QWENS[name]
    shapes = {"model.embed_tokens": (32, 24), "model.norm": (24,), "lm_head": (32, 24)}
    for i in range(2):
        attention = {"q_proj": (64, 24), "k_proj": (32, 24), "v_proj": (32, 24), "o_proj": (24, 64)}
        attention |= {"q_norm": (16,), "k_norm": (16,)}
        layer = {f"self_attn.{part}": shape for part, shape in attention.items()}
        layer |= {"input_layernorm": (24,), "post_attention_layernorm": (24,)}
        blocks = ["mlp"]
        if name != "dense" and i not in config.get("mlp_only_layers", ()):
            layer["mlp.gate"], blocks = (4, 24), [f"mlp.experts.{e}" for e in range(4)]
        for block in blocks:
            layer |= {f"{block}.{part}_proj": (8, 24) for part in ("gate", "up")}
            layer[f"{block}.down_proj"] = 24, 8
        shapes |= {f"model.layers.{i}.{part}": shape for part, shape in layer.items()}
    rng = np.random.RandomState(0)  # Unlike a Generator's, its stream never changes.
    weights = {
        f"{k}.weight": np.float32(rng.normal(len(s) == 1, 0.3, s)) for k, s in shapes.items()
    }
    save_file(weights, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def save_variant(folder, name):
    shutil.copytree(RECORDING.parent / "models" / name.split()[0], folder, dirs_exist_ok=True)
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | VARIANTS[name]))
    return Path(folder)


def record_qwen3_5_moe():
    """The tiny Qwen3.5 with experts in place of its MLPs, and new random weights."""
    import torch
    from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

    dense, folder = (RECORDING.parent / "models" / name for name in ("qwen3_5", "qwen3_5_moe"))
    config = json.loads((dense / "config.json").read_text())
    for key in "architectures", "model_type", "intermediate_size":
        del config[key]
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    torch.manual_seed(0)
    model = Qwen3_5MoeForCausalLM(
        Qwen3_5MoeTextConfig(shared_expert_intermediate_size=16, **config)
    )
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.12)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    ids = np.load(dense / "expected.npz")["input_ids"]
    np.savez_compressed(
        folder / "expected.npz", input_ids=ids, logits=run(load(folder), ids.tolist())[1]
    )


def record_variants():
    with tempfile.TemporaryDirectory() as folder:
        arrays = {
            name: run(load(save_variant(folder, name)), VARIANT_TOKENS)[1] for name in VARIANTS
        }
    np.savez_compressed(VARIANT_RECORDING, **arrays)


def lora_adapter():
    rng, outputs = np.random.RandomState(0), {"qkv.0": 128, "out": 64}
    return {
        f"{i}.{name}.{part}": np.float32(rng.normal(0, 0.1, shape))
        for i in range(2)
        for name, size in outputs.items()
        for part, shape in (("down", (2, 64)), ("up", (size, 2)))
    }


def lora_gradients():
    """The loss over `LORA_TEXTS`, one text at a time, and its gradient."""
    import torch

    model = load(LORA_MODEL)
    torch.set_grad_enabled(True)
    adapter = {k: torch.tensor(x, requires_grad=True) for k, x in lora_adapter().items()}
    weights = {}
    for i, layer in enumerate(model.model.layers):
        qkv, out = (adapter[f"{i}.{x}.up"] @ adapter[f"{i}.{x}.down"] for x in ("qkv.0", "out"))
        for name, change in zip("qkvo", (*qkv.split([64, 32, 32]), out), strict=True):
            frozen = getattr(layer.self_attn, f"{name}_proj").weight
            weights[f"model.layers.{i}.self_attn.{name}_proj.weight"] = frozen + change
    texts = [torch.tensor([text]) for text in LORA_TEXTS]
    losses = [torch.func.functional_call(model, weights, x, {"labels": x}).loss for x in texts]
    counts = [len(text) - 1 for text in LORA_TEXTS]
    loss = sum(map(torch.mul, losses, counts)) / sum(counts)
    loss.backward()
    return {"loss": loss.item()} | {name: x.grad.numpy() for name, x in adapter.items()}


def run(model, ids):
    """The final hidden states and the logits, on the CPU in f32."""
    import torch

    result = model(torch.tensor([ids]), output_hidden_states=True)
    return result.hidden_states[-1][0].numpy(), result.logits[0].numpy()


def _rope_table(scaling):
    import torch
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    config = LlamaConfig(
        head_dim=ROPE_DIM,
        max_position_embeddings=int(4096 * scaling["factor"]),
        rope_parameters=scaling | {"rope_theta": ROPE_THETA},
    )
    halves = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.tensor(ROPE_POSITIONS)[None])
    return np.concatenate([half[0, :, : ROPE_DIM // 2] for half in halves], axis=-1)


def _filtered(model, logits, settings):
    """The probabilities after the processors that `generate` builds, in its own order."""
    import torch
    from transformers import GenerationConfig

    config = GenerationConfig(do_sample=True, num_beams=1, **{"top_k": 0} | settings)
    processors = model._get_logits_processor(config, input_ids_seq_length=1, device="cpu")
    return processors(None, torch.tensor(logits)).softmax(-1).numpy()


def record():
    from transformers import AutoTokenizer

    model, tokenizer = load(MODEL), AutoTokenizer.from_pretrained(MODEL)
    arrays = {f"rope.{name}": _rope_table(scaling) for name, scaling in ROPE_SCALINGS.items()}
    chat = AutoTokenizer.from_pretrained(MIXTURE).apply_chat_template(
        [{"role": "user", "content": CHAT_MESSAGE}], add_generation_prompt=True, tokenize=False
    )
    arrays["chat"] = undated(chat)
    for i, prompt in enumerate(PROMPTS):
        inputs = tokenizer(prompt, return_tensors="pt")
        arrays[f"{i}.tokens"] = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=False
        )[0]
        arrays[f"{i}.logits"] = run(model, inputs.input_ids[0].tolist())[1][:, ::VOCABULARY_STRIDE]
    for name, settings in FILTERS.items():
        arrays[f"filters.{name}"] = _filtered(model, arrays["0.logits"], settings)
    arrays["larger.tokens"] = load(LARGER).generate(
        **tokenizer(PROMPTS[0], return_tensors="pt"), max_new_tokens=NEW_TOKENS, do_sample=False
    )[0]
    np.savez_compressed(RECORDING, **arrays)


def record_mixture():
    from transformers import AutoTokenizer

    model, tokenizer, arrays = load(MIXTURE), AutoTokenizer.from_pretrained(MIXTURE), {}
    for i, prompt in enumerate(PROMPTS):
        inputs = tokenizer(prompt, return_tensors="pt")
        arrays[f"{i}.tokens"] = model.generate(
            **inputs, max_new_tokens=MIXTURE_TOKENS, do_sample=False
        )[0]
        arrays[f"{i}.logits"] = run(model, inputs.input_ids[0].tolist())[1][:, ::VOCABULARY_STRIDE]
    np.savez_compressed(MIXTURE_RECORDING, **arrays)


def record_qwens():
    arrays = {}
    for name in QWENS:
        with tempfile.TemporaryDirectory() as folder:
            arrays[name] = run(load(save_small_qwen(folder, name)), QWEN_TOKENS)[1]
    np.savez_compressed(QWEN_RECORDING, **arrays)


def record_encoder():
    """Each text alone, so with no padding or packing."""
    import torch
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    model = AutoModelForMaskedLM.from_pretrained(ENCODER, dtype=torch.float32)
    texts = [AutoTokenizer.from_pretrained(ENCODER)(t, return_tensors="pt") for t in ENCODER_TEXTS]
    with torch.no_grad():
        hidden = torch.cat([model.model(**text).last_hidden_state[0] for text in texts])
        logits = model(**texts[-1]).logits[0, :, ::VOCABULARY_STRIDE]
    np.savez_compressed(ENCODER_RECORDING, hidden=hidden[:, ::CHANNEL_STRIDE], logits=logits)


if __name__ == "__main__":
    record()
    record_mixture()
    record_qwens()
    record_encoder()
    record_qwen3_5_moe()
    record_variants()
    np.savez(LORA_RECORDING, **lora_gradients())
