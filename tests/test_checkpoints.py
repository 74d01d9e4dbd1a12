"""`load_weights` and `save_weights`, on files as their writers leave them."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import pallas_ops as po
from tests.checkpoints import awq_tensors, gptq_tensors, random_layer
from tests.support import GOLDEN, QUANTIZERS, assert_same_bits, golden, random, values

pytestmark = pytest.mark.reference

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
W = random(64, 64)
CODES, SCALE = W.astype(jnp.float8_e4m3fn), np.float32([[2]])
LAYER = random_layer(64, 64, 4, 32)
SYMMETRIC = LAYER._replace(zeros=np.full_like(LAYER.zeros, 8))


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "version": "0.2", "config_groups": {"g": group}}


def write(folder, settings=None, **layers):
    tensors = {f"{layer}.{end}": x for layer, parts in layers.items() for end, x in parts.items()}
    save_file(
        {k: np.asarray(x, order="C") for k, x in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def loaded(folder, settings=None, **parts):
    return values(po.load_weights(write(folder, settings, a=parts))["a.weight"])


@pytest.mark.parametrize(
    ("file", "case", "settings"),
    [
        ("fp8_weights", "block_ragged", compressed(num_bits=8, block_structure=[128, 128])),
        ("fp8_weights", "channel", compressed(num_bits=8, strategy="channel")),
        ("fp8_weights", "tensor", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("fp4_weights", "mxfp4_ct", compressed(num_bits=4, group_size=32)),
        ("fp4_weights", "nvfp4_ct", compressed(num_bits=4, group_size=16)),
        ("fp4_weights", "nvfp4_modelopt", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        ("packed_int", "w4_actorder", compressed(num_bits=4, actorder="group")),
        ("packed_int", "w8_asym", compressed(num_bits=8, symmetric=False)),
    ],
)
def test_each_writer_s_tensors(tmp_path, file, case, settings):
    g = golden(file, case)
    got = loaded(tmp_path, settings, **{k: x for k, x in g.items() if k.startswith("weight")})
    np.testing.assert_allclose(got, g["dequant"], rtol=3e-7 * ("nvfp4" in case))


def test_gpt_oss_s_experts():
    weights = po.load_weights(GOLDEN / "models" / "gpt_oss_mxfp4")
    names = {name.partition("experts.")[2] for name in weights if "0.mlp.experts" in name}
    assert names == {f"{x}_proj{end}" for x in ("gate_up", "down") for end in (".weight", "_bias")}
    assert weights["model.layers.0.mlp.experts.down_proj.weight"].shape == (4, 64, 32)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (5, 1)])
def test_int8_takes_its_scale(tmp_path, shape):
    codes = np.tile(np.int8([127, -128, 0]), (5, 3))
    got = loaded(tmp_path, weight=codes, weight_scale=np.full(shape, 2.0**-10, np.float32))
    np.testing.assert_array_equal(got, codes / 1024)


def test_signed_zero_points_at_extreme_codes(tmp_path):
    codes, zeros = np.tile(np.int8([127, -128]), (3, 8)), np.int8([[-128], [127], [0]])
    got = loaded(tmp_path, weight=codes, weight_scale=W[:3, :1], weight_zero_point=zeros)
    np.testing.assert_array_equal(got, (np.float32(codes) - zeros) * W[:3, :1])


def test_settings_that_differ_by_layer(tmp_path):
    other = random_layer(64, 64, 8, 64, seed=1)
    dynamic = {"-:.*skipped": {}, r"+:b$": {"bits": 8, "group_size": 64}}
    layers = {"a": gptq_tensors(LAYER, 4, "gptq"), "b": gptq_tensors(other, 8, "gptq")}
    got = po.load_weights(write(tmp_path, GPTQ | {"dynamic": dynamic}, **layers))
    np.testing.assert_array_equal(
        [*map(values, got.values())], [LAYER.values().T, other.values().T]
    )


def test_groups_of_compressed_tensors_by_name_then_pattern_then_class(tmp_path):
    four, eight = golden("packed_int", "w4_channel"), golden("packed_int", "w8_channel")
    settings = compressed(num_bits=4)
    settings["config_groups"] |= {
        "h": {"targets": ["re:b.*"], "weights": {"num_bits": 8}},
        "i": {"targets": ["bb"], "weights": {"num_bits": 4}},
    }
    layers = {"a": four, "b": eight, "bb": four}
    parts = {n: {k: x for k, x in g.items() if k.startswith("weight")} for n, g in layers.items()}
    assert [w.bits for w in po.load_weights(write(tmp_path, settings, **parts)).values()] == [
        4,
        8,
        4,
    ]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": True},
        ),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "AWQ"}}}),
    ],
)
def test_settings_where_other_writers_put_them(tmp_path, file, content):
    write(tmp_path, a=awq_tensors(LAYER))
    (tmp_path / file).write_text(json.dumps(content), encoding="utf-8-sig")
    np.testing.assert_array_equal(values(po.load_weights(tmp_path)["a.weight"]), LAYER.values().T)


V1, V2 = (gptq_tensors(SYMMETRIC, 4, label) for label in ("gptq", "gptq_v2"))
REFUSED = {
    "unsupported rotation hadamard": (GPTQ | {"rotation": "hadamard"}, V1),
    "unsupported adapter": (GPTQ | {"dynamic": {"a": {"adapter": {"rank": 8}}}}, V1),
    "unsupported transform_config": (compressed() | {"transform_config": {"u": 1}}, V1),
    "unsupported format 'marlin-24'": (compressed() | {"format": "marlin-24"}, V1),
    "unsupported format 'w4a8_awq'": ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, V1),
    "unsupported quant_method None": ({"load_in_4bit": True}, V1),
    "unsupported backend": ({"quant_method": "awq", "backend": "llm-awq"}, V1),
    "quantization_config in the config must be a JSON object": ("gptq", V1),
    "pattern '[(]' is not valid": (GPTQ | {"dynamic": {"(": {}}}, V1),
    "a.weight: no config gives its quant_method": (None, V1),
    "zero points contradict the config, whose sym": (
        GPTQ | {"sym": True},
        gptq_tensors(LAYER, 4, "gptq"),
    ),
    "whose zero_point": ({"quant_method": "awq", "zero_point": False}, awq_tensors(LAYER)),
    "all mean 9.*checkpoint_format 'gptq' is the wrong label": (GPTQ, V2),
    "all mean 7.*'gptq_v2' is the wrong label": (GPTQ | {"format": "gptq_v2"}, V1),
    "lacks the tensor g_idx": (GPTQ | {"desc_act": True}, awq_tensors(LAYER)),
    "lacks the tensor weight$": (FP8, {"weight_scale_inv": SCALE}),
    "lacks the tensor input_scale": (
        FP8 | {"activation_scheme": "static"},
        {"weight": CODES, "weight_scale_inv": SCALE},
    ),
    "a.weight holds float8_e4m3fn codes, and no scale": (FP8, {"weight": CODES}),
    "a.weight holds int8 codes": (None, {"weight": np.int8(W), "SCB": W[0]}),
    "a weight of float32 beside .'weight_scale'.": (None, {"weight": W, "weight_scale": SCALE}),
    "pre_quant_scale.* would change": (GPTQ, V1 | {"pre_quant_scale": W[0]}),
    "lora_A.weight.* would change": (GPTQ, V1 | {"lora_A.weight": W}),
    r"scales must have shape \(1, 1\)": (FP8, {"weight": CODES, "weight_scale_inv": W[:2, :2]}),
    "weight_scale_2 must be positive": (
        None,
        {
            "weight": np.zeros((1, 8), np.uint8),
            "weight_scale": CODES[:1, :1],
            "weight_scale_2": SCALE * 0,
        },
    ),
    "a.ids: it has values that do not fit int32": (None, {"ids": np.int64([2**40])}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_change_the_result_is_refused_by_name(tmp_path, message):
    settings, parts = REFUSED[message]
    with pytest.raises(ValueError, match=f"^load_weights: .*{message}"):
        po.load_weights(write(tmp_path, settings, a=parts))


def test_settings_are_checked_with_no_weights_beside_them(tmp_path):
    assert po.check_quantization(tmp_path) is None
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "rotation": "hadamard"}')
    with pytest.raises(ValueError, match=r"^check_quantization: unsupported rotation"):
        po.check_quantization(str(tmp_path))
    with pytest.raises(ValueError, match="absent is not a folder"):
        po.check_quantization(tmp_path / "absent")


def test_an_unknown_setting_warns_and_files_that_disagree_are_refused(tmp_path):
    with pytest.warns(UserWarning, match="does not know .*'twist'"):
        loaded(tmp_path, GPTQ | {"twist": 1}, **V1)
    (tmp_path / "quantize_config.json").write_text('{"bits": 8}')
    with pytest.raises(ValueError, match="give bits as 8 and 4"):
        po.load_weights(tmp_path)


def test_dtype_spares_codes_and_what_needs_f32(tmp_path):
    parts = {"weight": CODES, "weight_scale_inv": SCALE, "bias": W[0], "k_scale": SCALE}
    write(tmp_path, FP8, a=parts, b={"weight": W * 1e5, "e_score_correction_bias": W[0]})
    got = jax.tree.leaves(po.load_weights(tmp_path, dtype=jnp.bfloat16))
    assert [x.dtype.itemsize for x in got] == [2, 4, 1, 4, 4, 2]
    with pytest.raises(ValueError, match=r"b\.weight: it has values that do not fit float16"):
        po.load_weights(tmp_path, dtype=jnp.float16)


@pytest.fixture
def shards(tmp_path):
    """One layer's tensors lie in both files."""
    places = {"a.weight": "model-1.safetensors", "a.weight_scale": "model-2.safetensors"}
    for (name, file), x in zip(places.items(), (CODES, SCALE), strict=True):
        save_file({name: x}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tmp_path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_index", [True, False])
def test_shards_beside_the_files_of_macos(shards, has_index):
    (shards / "._model-1.safetensors").write_bytes(b"\0\5\26\7")
    if not has_index:
        (shards / "model.safetensors.index.json").unlink()
    np.testing.assert_array_equal(
        values(po.load_weights(shards)["a.weight"]), 2 * np.float32(CODES)
    )


def test_a_file_that_is_not_read_is_named(shards):
    save_file({"a.weight": W}, shards / "consolidated.safetensors")
    with pytest.warns(UserWarning, match="and not .'consolidated"):
        assert list(po.load_weights(shards)) == ["a.weight"]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", b"[]"),
        ("config.json", b"{"),
        ("config.json", "a dangling link"),
        ("model-2.safetensors", "a dangling link"),
        ("model-2.safetensors", None),
        ("model-2.safetensors", b"version https://git-lfs.github.com/spec/v1"),
        ("model.safetensors.index.json", b'{"weight_map": []}'),
    ],
)
def test_a_broken_file_is_named(shards, file, content):
    (shards / file).unlink(missing_ok=True)
    if isinstance(content, bytes):
        (shards / file).write_bytes(content)
    elif content:
        (shards / file).symlink_to(shards / "gone")
    with pytest.raises(ValueError, match=f"^load_weights: .*{file}"):
        po.load_weights(shards)


def test_no_folder_and_no_weights(tmp_path):
    with pytest.raises(ValueError, match="absent is not a folder"):
        po.load_weights(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"has no \.safetensors file"):
        po.load_weights(tmp_path)


@pytest.fixture
def mesh():
    return Mesh(np.array(jax.devices("cpu")), ("model",))


def test_the_host_holds_one_tensor_at_a_time(tmp_path, mesh):
    one = np.ones((512, 512), np.float32)
    write(tmp_path, **{f"a{i}": {"weight": one} for i in range(24)})
    tracemalloc.start()
    # A CPU device would keep the host's own buffer, unless its shard has to be copied out of it.
    po.load_weights(tmp_path, shardings=NamedSharding(mesh, P(None, "model")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * one.nbytes


def test_an_opened_weight_is_read_only_when_it_is_asked_for(tmp_path):
    write(tmp_path, good={"weight": np.float32([1, 2])}, huge={"weight": np.float32([1e9])})
    readers = po.open_weights(tmp_path, dtype=jnp.float16)
    assert_same_bits(readers["good.weight"](), np.float16([1, 2]))
    with pytest.raises(ValueError, match=r"^open_weights: cannot read huge\.weight: .* not fit"):
        readers["huge.weight"]()


def every_type():
    weights = {name: quantize(random(256, 256)) for name, quantize in QUANTIZERS.items()}
    return weights | {"floats": jnp.asarray(random(256, 256, dtype=jnp.bfloat16))}


@pytest.mark.parametrize("spec", [P("model"), P(None, "model")], ids=str)
def test_a_sharding_is_that_of_the_stored_matrix(tmp_path, mesh, spec):
    po.save_weights(tmp_path, weights := every_type())
    got = po.load_weights(tmp_path, shardings=dict.fromkeys(weights, NamedSharding(mesh, spec)))
    for name, weight in got.items():
        first = jax.tree.map(lambda x: np.asarray(x.addressable_shards[0].data), weight)
        want = values(weights[name])
        np.testing.assert_array_equal(values(first), want[:64] if spec[0] else want[:, :64])
    with pytest.raises(ValueError, match=r"shardings must name only .*'flaots'"):
        po.load_weights(tmp_path, shardings={"flaots": None})


def test_what_is_saved_comes_back_bit_for_bit(tmp_path):
    shuffled = gptq_tensors(random_layer(96, 40, 4, 32, shuffles=True), 4, "gptq")
    weights = every_type() | {
        "act-order": po.MarlinWeight.from_gptq(**shuffled, bits=4),
        "swizzled": po.quantize_nvfp4(W, swizzle=True),
        "static": po.FP8Weight(CODES, SCALE, np.float32(3)),
        "stack": po.stack_weights([po.quantize_nvfp4(W), po.quantize_nvfp4(2 * W)]),
        "transposed": W.T,
        "a.weight": CODES,
        "scalar": np.int32(7),
        "empty": W[:0],
    }
    po.save_weights(tmp_path / "new", {"earlier": W})
    po.save_weights(tmp_path / "new", weights)
    got = po.load_weights(tmp_path / "new")
    assert jax.tree.structure(got) == jax.tree.structure(weights)
    assert_same_bits(got, weights)


def test_a_file_of_version_1_still_opens():
    """`save_weights` wrote it, from the first 8 rows of `W` in each of the types."""
    got = po.load_weights(GOLDEN / "saved_v1")
    assert got.keys() == QUANTIZERS.keys()
    for weight in got.values():
        assert np.abs(values(weight) - W[:8]).mean() < 0.11


def test_saving_loses_nothing(tmp_path):
    with pytest.raises(ValueError, match="folder must hold no checkpoint but an earlier save"):
        po.save_weights(write(tmp_path, a={"weight": W}), {"b": W})
    with pytest.raises(ValueError, match="b must have a dtype that both"):
        po.save_weights(tmp_path / "new", {"b": np.float64(W)})
    save_file({}, tmp_path / "model.safetensors", {"pallas_ops": '{"version": 2}'})
    with pytest.raises(ValueError, match="version 2, which needs a later pallas-ops"):
        po.load_weights(tmp_path)
