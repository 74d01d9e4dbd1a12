"""`examples/generate.py` on a tiny checkpoint, whole and broken."""

import shutil
from functools import partial

import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models

from tests.examples.tiny_model import WORDS, configure, run
from tests.support import random

IS_SLOW_TO_INTERPRET = True


@pytest.mark.promotes
def test_prints_the_text_the_rate_and_the_implementations(folder, implementation, capsys):
    run(folder, "--implementation", implementation)
    output = capsys.readouterr().out
    assert output.startswith("a b c d e f\n")
    assert "4 new tokens" in output
    assert "tokens/s" in output
    [*_, rope_line] = (line for line in output.splitlines() if "split_rope_and_cache" in line)
    assert implementation in rope_line.split()


@pytest.mark.parametrize("speculates", [False, True])
def test_a_batch_of_prompts_that_stop_at_different_times(folder, draft, speculates, capsys):
    configure(folder, eos_token_id=WORDS.index("g"))
    run(folder, "--prompt", "e ", "--prompt", "g g g c ", *["--draft", draft] * speculates)
    lines = capsys.readouterr().out.split("\n\n")
    assert lines[:3] == ["a b c d e f", "e f g", "g g g c d e f g"]
    assert lines[3].startswith("10 new tokens")


@pytest.fixture
def draft(folder, tmp_path_factory):
    """The same model, but that it follows "d" with "a"."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("draft"), dirs_exist_ok=True)
    weights = load_file(copy / "model-1.safetensors")
    weights["lm_head.weight"][WORDS.index("a"), WORDS.index("d")] = 2
    save_file(weights, copy / "model-1.safetensors")
    return str(copy)


def text(folder, capsys, *options):
    run(folder, "--max-new-tokens", "12", *options)
    return capsys.readouterr().out.partition("\n")[0]


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.slow
def test_sampling_follows_the_seed_and_the_filters(folder, draft, speculates, capsys):
    sampled = partial(text, folder, capsys, *["--draft", draft] * speculates, "--temperature", "5")
    greedy, first = text(folder, capsys), sampled()
    assert sampled() == first
    assert len({greedy, first, sampled("--seed", "1")}) == 3
    assert (
        sampled("--top-k", "1") == sampled("--top-p", "0.1") == sampled("--min-p", "0.9") == greedy
    )


@pytest.mark.parametrize(
    ("drafts", "new", "stop", "continuation", "acceptance"),
    [
        (1, 4, None, "c d e f", "100%: 2 of 2"),
        (3, 5, None, "c d e f g", "60%: 3 of 5"),
        (20, 2, None, "c d", "100%: 1 of 1"),
        (4, 1, None, "c", "0%: 0 of 0"),
        (4, 9, "f", "c d e f", "40%: 2 of 5"),
    ],
)
def test_a_draft_model(folder, draft, drafts, new, stop, continuation, acceptance, capsys):
    configure(folder, eos_token_id=stop and WORDS.index(stop))
    run(folder, "--draft", draft, "--draft-tokens", str(drafts), "--max-new-tokens", str(new))
    output = capsys.readouterr().out
    assert output.startswith(f"a b {continuation}\n")
    assert f"Acceptance rate {acceptance} drafts" in output


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ([], ["verify_chain_greedy"]),
        (["--top-k", "1"], ["sampling_probs", "verify_chain_rejection"]),
    ],
)
def test_a_draft_model_on_the_kernels(folder, draft, options, ops, capsys):
    run(folder, "--draft", draft, "--max-new-tokens", "5", *options)
    first, *lines = capsys.readouterr().out.splitlines()
    assert first == "a b c d e f g"
    assert {line.split()[0] for line in lines if "cuda" in line.split()} == {"sample", *ops}


def test_a_mixture_of_experts(folder, capsys):
    shapes = {"router.layer": (4, 16), "input_linear": (4, 16, 16), "output_linear": (4, 16, 8)}
    name = "model.layers.0.block_sparse_moe.{}.weight".format
    experts = {name(part): random(*shape) / 20 for part, shape in shapes.items()}
    layer = load_file(folder / "model-0.safetensors")
    attention = {name: x for name, x in layer.items() if ".mlp." not in name}
    save_file(attention | experts, folder / "model-0.safetensors")
    configure(folder, model_type="granitemoe", num_experts_per_tok=2)
    run(folder)
    first, *lines = capsys.readouterr().out.splitlines()
    assert first == "a b c d e f"
    assert sum(line.startswith("fused_moe") for line in lines) == 2


def test_a_draft_model_with_another_vocabulary(folder, draft):
    Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>")).save(f"{draft}/tokenizer.json")
    with pytest.raises(SystemExit, match="another vocabulary"):
        run(folder, "--draft", draft)


def test_a_bad_setting_is_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(SystemExit, match="top_p must be from 0 to 1, got 90"):
        run(tmp_path / "absent", "--top-p", "90")


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_stops_at_the_end_token(folder, dtype, capsys):
    configure(folder, encoding="utf-8-sig", eos_token_id=[0, WORDS.index("d")])
    run(folder, "--dtype", dtype)
    assert capsys.readouterr().out.startswith("a b c d\n")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'"),
        ({"model_type": "qwen3"}, "lack 'model.layers.0.self_attn.q_norm.weight'"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "unsupported use_sliding_window"),
        ({"attention_bias": True}, "unsupported attention_bias"),
        ({"quantization_config": {"quant_method": "hqq"}}, "unsupported quant_method 'hqq'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "unsupported bits 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "version 'gemv'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"is_causal": False}, "unsupported is_causal False"),
        ({"layer_types": ["chunked_attention"]}, "unsupported layer_types"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "unsupported partial_rotary_factor"),
        (
            {
                "rope_parameters": {"rope_theta": 1e4},
                "rope_scaling": {"type": "linear", "factor": 2},
            },
            "rope_scaling .* contradicts rope_parameters",
        ),
        (
            {"num_hidden_layers": 0},
            "nothing reads: model.layers.0.input_layernorm.weight, .* 5 more",
        ),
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
    with pytest.raises(SystemExit, match="a prompt is empty"):
        run(folder, "--prompt", "")


def test_a_missing_folder(tmp_path):
    with pytest.raises(SystemExit, match="is not a folder"):
        run(tmp_path / "absent")


@pytest.mark.parametrize(
    "changes", [{"model_type": "gpt2"}, {"quantization_config": {"quant_method": "hqq"}}]
)
def test_a_model_that_cannot_run_is_not_downloaded(folder, changes, monkeypatch):
    asked = []
    configure(folder, **changes)
    monkeypatch.setattr(
        "examples.hub.snapshot_download",
        lambda name, allow_patterns: asked.extend(allow_patterns) or folder,
    )
    with pytest.raises(SystemExit, match="unsupported"):
        run("someone/model")
    assert asked == ["*config.json"]
