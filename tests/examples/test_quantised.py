"""Quantised models: rounded while they load, and from GPTQ and AWQ checkpoints."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pallas_ops as po
from examples import checkpoint, decoder, perplexity, ternary
from tests.checkpoints import awq_tensors, gptq_tensors, random_layer
from tests.examples.tiny_model import configure, run

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": -1, "desc_act": False, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
STORED_AS = {"int4": "i32", "int8": "i32", "nvfp4": "u8", "fp8": "f8"}


def quantise(folder, to_tensors, bits=4, group_size=10**6, shuffles=False, skipped=None):
    """Rewrites the layer with a wider MLP, and returns the hidden states of its float twin."""
    file, floats, packed = folder / "model-0.safetensors", {}, {}
    for seed, (name, w) in enumerate(load_file(file).items()):
        stem = name.removesuffix(".weight")
        floats[name] = w
        if w.ndim == 2:
            shape = [72 if size == 24 else size for size in w.T.shape]
            layer = random_layer(*shape, bits, group_size, shuffles=shuffles, seed=seed)
            layer = layer._replace(zeros=np.maximum(layer.zeros, 1))
            floats[name] = layer.values().T.copy()
        if w.ndim == 2 and not stem.endswith(f".{skipped}"):
            tensors = to_tensors(layer) | {"bias": np.zeros(shape[1], np.float16)}
            packed |= {f"{stem}.{part}": x for part, x in tensors.items()}
        else:
            packed[name] = floats[name]
    save_file(floats, file)
    want = hidden_states(folder)
    save_file(packed, file)
    return want


def hidden_states(folder):
    model = checkpoint.load_model(folder, jnp.float32)
    cache = decoder.empty_cache(model, 1, 5)
    return jax.jit(decoder.prefill)(model, jnp.arange(5), jnp.array([0, 5]), cache)[0]


def gptq(bits=4, checkpoint_format="gptq"):
    return partial(gptq_tensors, bits=bits, checkpoint_format=checkpoint_format)


@pytest.mark.parametrize(
    ("settings", "how"),
    [
        (GPTQ, {"to_tensors": gptq()}),
        (
            GPTQ | {"bits": 8, "group_size": 32, "checkpoint_format": "gptq_v2", "desc_act": True},
            {"to_tensors": gptq(8, "gptq_v2"), "bits": 8, "group_size": 32, "shuffles": True},
        ),
        (AWQ, {"to_tensors": awq_tensors, "group_size": 32, "skipped": "up_proj"}),
    ],
    ids=["gptq", "gptq_v2 with act-order", "awq with a layer in floats"],
)
def test_a_checkpoint_equals_its_float_twin(folder, settings, how):
    want = quantise(folder, **how)
    configure(folder, quantization_config=settings)
    np.testing.assert_allclose(hidden_states(folder), want, atol=1e-5)


def test_as_autogptq_saves_it(folder):
    want = quantise(folder, gptq())
    (folder / "model-0.safetensors").rename(folder / "gptq_model-4bit--1g.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": -1}))
    np.testing.assert_allclose(hidden_states(folder), want, atol=1e-5)


def test_settings_that_contradict_the_tensors(folder):
    quantise(folder, gptq())
    configure(folder, quantization_config=GPTQ | {"bits": 8})
    with pytest.raises(SystemExit, match=r"cannot read model.layers.0.mlp.gate_proj.*g_idx"):
        run(folder)
    configure(folder, quantization_config=GPTQ)
    with pytest.raises(SystemExit, match="quantised already"):
        run(folder, "--quantize", "int4")


@pytest.mark.parametrize("name", STORED_AS)
@pytest.mark.parametrize("where", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_quantize(folder, name, where, capsys):
    weights = load_file(folder / "model-0.safetensors")
    # NVFP4 needs a multiple of 16.
    wider = {k: np.resize(w, [32 if n == 24 else n for n in w.shape]) for k, w in weights.items()}
    save_file(wider, folder / "model-0.safetensors")
    run(folder, "--quantize", name, "--implementation", where)
    first, *lines = capsys.readouterr().out.splitlines()
    assert first == "a b c d e f"
    matmuls = [line.split() for line in lines if line.startswith("linear")]
    floats = {line[3] for line in matmuls if not line[3].startswith(STORED_AS[name])}
    assert len(floats) == 1 < len(matmuls), "only the unembedding stays in floats"
    assert all(where in line for line in matmuls)


def test_perplexity(folder, capsys, monkeypatch):
    """The model names the next letter, with a logit of 4 where the seven others have about 0."""
    monkeypatch.setattr(perplexity.matrices, "FORMATS", {"mxfp4": po.quantize_mxfp4})
    (folder / "text").write_text("a b c d e f g g g")
    perplexity.main([str(folder / "text"), "--model", str(folder), "--context", "7"])
    *_, stored, too_narrow = capsys.readouterr().out.splitlines()
    assert float(stored.split()[-1]) == pytest.approx(1 + 7 / np.e**4, abs=0.01)
    assert too_narrow.startswith("mxfp4      does not fit this model")
    with pytest.raises(SystemExit, match="has 9 tokens, and a window needs 1024"):
        perplexity.main([str(folder / "text"), "--model", str(folder)])


def test_the_cost_of_ternary_keys(folder, capsys, monkeypatch):
    """The layer adds too little for its attention to matter to the perplexity."""
    monkeypatch.setattr(ternary, "CALIBRATIONS", {"percentile": 50})
    (folder / "text").write_text("a b c d e f g g g")
    ternary.main([str(folder / "text"), "--model", str(folder), "--context", "7"])
    rows = [line.split()[2:] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[:2] for row in rows] == [["ternary", "50%"], ["float", "50%"]]
    assert [float(row[3]) for row in rows] == pytest.approx([1 + 7 / np.e**4] * 2, abs=0.01)
