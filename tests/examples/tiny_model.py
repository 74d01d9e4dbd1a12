"""A tiny checkpoint for the examples to run."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import generate
from tests.support import random

WORDS = ["<unk>", *"abcdefg"]
CONFIG = {
    "model_type": "llama",
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 1,
    "max_position_embeddings": 16,
    "rms_norm_eps": 1e-5,
}


def write(tmp_path):
    """A model in two shards whose layer adds little, and whose head names the next letter."""
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 24)}
    layer |= {f"mlp.{name}_proj": (24, 16) for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": (64 if name in "kv" else 128, 16) for name in "qkv"}
    layer |= {"self_attn.o_proj": (16, 128)}
    embedding = np.eye(8, 16, dtype=np.float32)
    shards = [
        {f"model.layers.0.{name}.weight": random(*shape) / 20 for name, shape in layer.items()},
        {
            "model.embed_tokens.weight": embedding,
            "lm_head.weight": np.roll(embedding, 1, axis=0),
            "model.norm.weight": np.ones(16, np.float32),
        },
    ]
    for i, shard in enumerate(shards):
        save_file(shard, tmp_path / f"model-{i}.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(1)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path)
    return tmp_path


def configure(folder, encoding="utf-8", **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes), encoding=encoding)


def run(folder, *options):
    generate.main(["--model", str(folder), "--prompt", "a b ", "--max-new-tokens", "4", *options])
