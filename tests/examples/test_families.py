"""Every family and format of checkpoint, against the logits that transformers gives."""

import json
import shutil
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import load_file, save_file

import pallas_ops as po
from examples import checkpoint, decoder, hub, logits, parallel
from tests import transformers_oracle as oracle
from tests.support import GOLDEN

MODELS = GOLDEN / "models"
NAMES = sorted(folder.name for folder in MODELS.iterdir())
FAMILIES = [name for name in NAMES if not name.startswith("llama")]


def assert_its_logits(name, chunk=None, folder=None, **options):
    want = np.load(MODELS / name / "expected.npz")
    model = checkpoint.load_model(folder or MODELS / name, jnp.float32, **options)
    got = logits.all_logits(model, want["input_ids"], chunk)
    np.testing.assert_allclose(got, want["logits"], rtol=1e-4, atol=1e-4)


def ways(name):
    """In chunks and token by token, a format adds nothing to what its family shows."""
    slow = [pytest.mark.slow] * (name not in FAMILIES)
    return [pytest.param(name, None), *(pytest.param(name, n, marks=slow) for n in (1, 17))]


@pytest.mark.parametrize(("name", "chunk"), [way for name in NAMES for way in ways(name)])
def test_in_f32(name, chunk):
    assert_its_logits(name, chunk)


@pytest.mark.filterwarnings("ignore::pallas_ops.FallbackWarning")
@pytest.mark.parametrize(
    "where", [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("slow", "gpu")]
)
@pytest.mark.parametrize("chunk", [None, 17, 1])
@pytest.mark.parametrize("name", NAMES)
def test_in_bf16(name, chunk, where):
    """Rounding may change a token's experts, which moves its row far."""
    want, model = (
        np.load(MODELS / name / "expected.npz"),
        checkpoint.load_model(MODELS / name, jnp.bfloat16),
    )
    off = logits.all_logits(model, want["input_ids"], chunk) - want["logits"]
    errors = np.sort(np.linalg.norm(off, axis=1) / np.linalg.norm(want["logits"], axis=1))
    assert np.median(errors) <= 0.03
    assert errors[-1 - 4 * bool(model.config.experts_per_token)] <= 0.08


@pytest.mark.filterwarnings("ignore:.*not split in 2")
@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss_mxfp4", "qwen3_next", "llama_ct_w4_asym"])
def test_split_over_two_devices(name):
    with jax.default_device(None):
        assert_its_logits(name, 20, mesh=Mesh(np.array(jax.devices("cpu")[:2]), (parallel.AXIS,)))


@pytest.mark.parametrize(
    ("name", "format", "kind"),
    [("deepseek_v3", "fp8", po.FP8Weight), ("gpt_oss", "mxfp4", po.MXFP4Array)],
)
def test_experts_rounded_while_loading_equal_their_float_twin(name, format, kind):
    def floats(x):
        return x.dequantize(jnp.float32) if isinstance(x, kind) else x

    model = checkpoint.load_model(MODELS / name, jnp.float32, format)
    assert isinstance(model.layers[-1].mlp.down, kind)
    twin = jax.tree.map(floats, model, is_leaf=lambda x: isinstance(x, kind))
    got, want = (logits.all_logits(x, range(9)) for x in (model, twin))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*not split in 2")
def test_a_layer_is_rounded_and_sharded_before_the_next_is_read(monkeypatch):
    def take(tensors, name):
        weight = read(tensors, name)
        if name.endswith("layers.1.mlp.gate_proj.weight"):
            assert (len(floats), len(done)) == (7, 1)
            assert all(matrix() is None for matrix in floats)
        floats.extend([weakref.ref(weight)] * name.endswith("_proj.weight"))
        return weight

    read, place, floats, done = hub.Tensors.take, parallel.placed, [], []
    monkeypatch.setattr(hub.Tensors, "take", take)
    monkeypatch.setattr(parallel, "placed", lambda *given: done.append(1) or place(*given))
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), (parallel.AXIS,))
    checkpoint.load_model(MODELS / "gemma2", jnp.float32, "fp8", mesh)
    assert len(floats) == 14


def test_the_script_quantises_inputs_only_for_fp8(tmp_path):
    def run(name):
        model = "--model", str(MODELS / name), "--quantize-input"
        logits.main([*model, "--tokens", ",".join(map(str, want["input_ids"])), "--out", str(out)])

    want, out = np.load(MODELS / "llama_fp8_block" / "expected.npz"), tmp_path / "logits.npy"
    run("llama_fp8_block")
    distance = np.linalg.norm(np.load(out) - want["logits"]) / np.linalg.norm(want["logits"])
    assert 0.03 < distance < 0.08
    with pytest.raises(SystemExit, match="--quantize-input needs a checkpoint in FP8"):
        run("qwen2")


def test_w8a8_reaches_every_fp8_matrix(monkeypatch):
    def noted(op, *arrays, quantize_input=False, **options):
        seen.add((op.__name__, quantize_input))
        return op(*arrays, quantize_input=quantize_input, **options)

    seen = set()
    for op in po.linear, po.fused_moe:
        monkeypatch.setattr(po, op.__name__, partial(noted, op))
    model = checkpoint.in_w8a8(checkpoint.load_model(MODELS / "deepseek_v3", jnp.float32, "fp8"))
    cache = decoder.empty_cache(model, 1, 4)
    jax.eval_shape(decoder.prefill, model, jnp.arange(4), jnp.array([0, 4]), cache)
    assert seen == {("linear", True), ("fused_moe", True)}


def rewritten(name, folder, change, tensors=lambda x: x):
    config = json.loads((MODELS / name / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(change(config)))
    save_file(tensors(load_file(MODELS / name / "model.safetensors")), folder / "model.safetensors")
    return folder


def older(config):
    """A config as transformers 4 wrote it, with the layers' kinds left to a rule."""
    rope, _ = config.pop("rope_parameters"), config.pop("layer_types", None)
    if local := rope.get("sliding_attention"):
        rope = rope["full_attention"]
        config |= {"rope_local_base_freq": local["rope_theta"], "sliding_window_pattern": 2}
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind, config["full_attention_interval"] = rope.pop("rope_type"), 2
    return config | {"rope_scaling": None if kind == "default" else rope | {"type": kind}}


@pytest.mark.parametrize("name", ["gemma2", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_an_older_config(name, tmp_path):
    assert_its_logits(name, folder=rewritten(name, tmp_path, older))


@pytest.mark.parametrize(
    ("name", "prefix", "vision"),
    [
        ("gemma3_text", "language_model.model.", "vision_tower.x"),
        ("qwen3_5", "model.language_model.", "model.visual.x"),
    ],
)
def test_beside_a_vision_model(name, prefix, vision, tmp_path):
    def renamed(tensors):
        return {k.replace("model.", prefix, 1): x for k, x in tensors.items()} | {
            vision: np.ones(2)
        }

    folder = rewritten(name, tmp_path, lambda x: {"model_type": "both", "text_config": x}, renamed)
    assert_its_logits(name, folder=folder)


@pytest.mark.parametrize("name", oracle.VARIANTS)
def test_settings_that_the_checkpoints_leave_at_their_defaults(name, tmp_path):
    model = checkpoint.load_model(oracle.save_variant(tmp_path, name), jnp.float32)
    want = np.load(oracle.VARIANT_RECORDING)[name]
    np.testing.assert_allclose(
        logits.all_logits(model, oracle.VARIANT_TOKENS), want, rtol=1e-4, atol=1e-4
    )


def test_the_script(tmp_path):
    want, out = np.load(MODELS / "qwen2" / "expected.npz"), tmp_path / "out"
    arguments = [
        "--model",
        str(shutil.copytree(MODELS / "qwen2", tmp_path / "copy")),
        "--out",
        str(out),
    ]
    logits.main([*arguments, "--tokens", ",".join(map(str, want["input_ids"][:3]))])
    np.testing.assert_allclose(np.load(out), want["logits"][:3], rtol=1e-4, atol=1e-4)
    with pytest.raises(SystemExit, match="--tokens must be from 0 to 63, got 64"):
        logits.main([*arguments, "--tokens", "1,64"])
    with pytest.raises(SystemExit, match="--tensor-parallel must be from 1 to"):
        logits.main([*arguments, "--tokens", "1", "--tensor-parallel", "99"])
