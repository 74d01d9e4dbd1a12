"""`examples/generate.py` on a tiny checkpoint, whole and broken."""

import json

import numpy as np
import pytest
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
    "num_hidden_layers": 1,
    "max_position_embeddings": 16,
    "rms_norm_eps": 1e-5,
}


@pytest.fixture
def folder(tmp_path):
    """A model in two shards whose layer adds little, and whose head names the next letter."""
    layer = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 24)}
    layer |= {f"mlp.{name}_proj": (24, 16) for name in ("gate", "up")}
    layer |= {f"self_attn.{name}_proj": (8 if name in "kv" else 16, 16) for name in "qkvo"}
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


def test_prints_the_text_the_rate_and_the_implementations(folder, implementation, capsys):
    run(folder, "--implementation", implementation)
    output = capsys.readouterr().out
    assert output.startswith("a b c d e f\n")
    assert "4 new tokens" in output
    assert "tokens/s" in output
    [*_, rope_line] = (line for line in output.splitlines() if "apply_rope_and_cache" in line)
    assert implementation in rope_line.split()


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_stops_at_the_end_token(folder, dtype, capsys):
    configure(folder, encoding="utf-8-sig", eos_token_id=[0, WORDS.index("d")])
    run(folder, "--dtype", dtype)
    assert capsys.readouterr().out.startswith("a b c d\n")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'"),
        ({"attention_bias": True}, "unsupported attention_bias"),
        ({"quantization_config": {"bits": 4}}, "unsupported quantization_config"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"num_hidden_layers": 2}, "lack 'model.layers.1"),
        ({"max_position_embeddings": 5}, "exceed the model's context of 5"),
    ],
)
def test_a_model_that_cannot_run(folder, changes, message):
    configure(folder, **changes)
    with pytest.raises(SystemExit, match=message):
        run(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model-0.safetensors"])
def test_a_truncated_file(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:50])
    with pytest.raises(SystemExit, match=file):
        run(folder)


def test_an_empty_prompt(folder):
    with pytest.raises(SystemExit, match="prompt is empty"):
        run(folder, "--prompt", "")


def test_a_missing_folder(tmp_path):
    with pytest.raises(SystemExit, match="is not a folder"):
        run(tmp_path / "absent")
