"""Every family and format of checkpoint, against the logits that transformers gives."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import load_file, save_file

from examples import checkpoint, logits, parallel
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
