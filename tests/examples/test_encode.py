"""`examples/encode.py` on a tiny checkpoint."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import encode, modernbert
from tests.support import random

WORDS = ["<unk>", "[MASK]", *"abcdef"]
CONFIG = {
    "model_type": "modernbert",
    "hidden_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 2,
    "global_attn_every_n_layers": 2,
    "local_attention": 4,
    "global_rope_theta": 1000.0,
    "local_rope_theta": 10.0,
    "max_position_embeddings": 12,
    "norm_eps": 1e-5,
}


@pytest.fixture
def folder(tmp_path):
    """Its head favours "c"."""
    layer = {"attn.Wqkv": (192, 64), "attn.Wo": (64, 64), "mlp.Wi": (64, 64), "mlp.Wo": (64, 32)}
    layer |= {"attn_norm": (64,), "mlp_norm": (64,)}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embeddings.tok_embeddings": (8, 64), "head.dense": (64, 64)}
    shapes |= dict.fromkeys(["model.embeddings.norm", "model.final_norm", "head.norm"], (64,))
    weights = {
        f"{name}.weight": random(*shape, seed=i) / (8 if len(shape) == 2 else 1)
        for i, (name, shape) in enumerate(shapes.items())
    }
    bias = np.float32(np.array(WORDS) == "c") * 30
    save_file(weights | {"decoder.bias": bias}, tmp_path / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def embeddings(folder, content, *options):
    (folder / "texts").write_bytes(content)
    encode.main(
        [str(folder / "texts"), "--out", str(folder / "out"), "--model", str(folder), *options]
    )
    return np.load(folder / "out")


def test_each_line_gets_what_it_would_alone(folder):
    got = embeddings(folder, b"\xef\xbb\xbfa b c d e f a\r\n\r\nf\r\nb a", "--bucket", "8")
    assert got.shape == (4, 64)
    model = modernbert.load(folder, jnp.float32)
    for row, tokens in (0, [2, 3, 4, 5, 6, 7, 2]), (2, [7]), (3, [3, 2]):
        alone = modernbert.encode(model, jnp.array(tokens), jnp.array([0, len(tokens)]))
        np.testing.assert_allclose(got[row], alone.mean(0), atol=1e-5)


def test_a_stray_carriage_return_stays_in_its_line(folder):
    np.testing.assert_array_equal(embeddings(folder, b"a\rb\nc\n"), embeddings(folder, b"a b\nc\n"))


def test_rope_scaling_is_applied(folder):
    plain = modernbert.load(folder, jnp.float32)
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 2}}
    (folder / "config.json").write_text(json.dumps(CONFIG | scaling))
    scaled = modernbert.load(folder, jnp.float32)
    for table in ("global_rope", "local_rope"):
        np.testing.assert_allclose(
            getattr(scaled, table)[::2], getattr(plain, table)[:6], atol=1e-6
        )


def test_a_tensor_that_nothing_reads(folder):
    save_file({"model.layers.1.attn.Wo.bias": random(64)}, folder / "model-2.safetensors")
    with pytest.raises(SystemExit, match=r"nothing reads: layers\.1\.attn\.Wo\.bias"):
        embeddings(folder, b"a")


@pytest.mark.gpu
def test_the_kernels_agree_in_f32_and_bf16(folder):
    content = b"a b c d e f a b c\nf\nb a c\n" * 100
    exact, half = (embeddings(folder, content, "--dtype", dtype) for dtype in ("f32", "bf16"))
    assert np.linalg.norm(half - exact) < 0.01 * np.linalg.norm(exact)


def test_buckets_keep_every_text_in_order():
    texts = [[1] * n for n in (3, 5, 20, 1, *[0] * 300)]
    runs = list(encode.buckets(texts, 8))
    assert list(map(len, runs)) == [2, 1, 256, 45]
    assert [text for run in runs for text in run] == texts


def test_fill(folder, capsys):
    encode.main(["--model", str(folder), "--fill", "[MASK] a [MASK]"])
    assert [line[:6] for line in capsys.readouterr().out.splitlines()[1:]] == ["c 100%"] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a\n" + b"a " * 13, "line 2 has 13 tokens, and the model takes 12"),
        (b"\xff\xfea\x00", "cannot read .*texts: 'utf-8' codec"),
    ],
)
def test_a_file_that_cannot_be_encoded(folder, content, message):
    with pytest.raises(SystemExit, match=message):
        embeddings(folder, content)
