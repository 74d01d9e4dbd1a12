"""`examples/serve.py`, its pages, and the same command in two processes."""

import json
import os
import random
import socket
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from examples import checkpoint, logits, serve
from examples.serving.engine import Engine, Limits
from examples.serving.pages import Pages, prefix_keys
from examples.serving.requests import Request
from tests.examples.tiny_model import configure
from tests.support import GOLDEN

MODELS = GOLDEN / "models"


def crowd(count=9):
    rng = random.Random(0)
    prefix = rng.choices(range(64), k=35)
    settings = {"temperature": 1.5, "top_p": 0.95, "presence_penalty": 0.5, "logprobs": 2}
    prompts = (
        prefix[: rng.choice([0, 32, 35])] + rng.choices(range(64), k=rng.choice([1, 9, 40]))
        for _ in range(count)
    )
    return [
        Request(tuple(x), rng.choice([1, 4, 12]), seed=i, **settings) for i, x in enumerate(prompts)
    ]


def run(model, limits, requests, among=None):
    """An engine that is sized for `among` compiles nothing new."""
    jobs = {job.request: job for job in Engine(model, limits, among or requests).run(requests)}
    return [jobs[request] for request in requests]


@pytest.mark.parametrize(
    "name", ["gemma2", "qwen3_next", pytest.param("deepseek_v3", marks=pytest.mark.slow)]
)
def test_a_seeded_request_is_the_same_alone_and_in_a_crowd(name):
    model, requests = checkpoint.load_model(MODELS / name, jnp.float32), crowd()
    limits = Limits(rows=3, step_tokens=12, pages=9)
    together = run(model, limits, requests)
    assert any(job.cached for job in together) == (name != "qwen3_next")
    for job in together:
        [alone] = run(model, limits, [job.request], among=requests)
        assert (alone.tokens, alone.cached) == (job.tokens, 0)
        assert len(job.tokens) == job.request.max_new_tokens

    job = max(together, key=lambda job: (len(job.tokens), job.cached))
    whole = logits.all_logits(model, [*job.request.tokens, *job.tokens[:-1]])
    for token, got, want in zip(job.tokens, job.logprobs, log_softmax(whole[-12:], 1), strict=True):
        assert got["logprob"] == pytest.approx(want[token], abs=1e-4)
        assert [x for x, _ in got["top"]] == np.argsort(-want)[:2].tolist()


def test_a_step_fills_a_smaller_bucket_rather_than_pad_a_large_one():
    limits = Limits(rows=32, step_tokens=2048, pages=1)
    rooms = {1: 128, 383: 128, 384: 512, 1535: 512, 1536: 2048, 9000: 2048}
    assert {unread: limits.room(unread) for unread in rooms} == rooms
    assert Limits(rows=32, step_tokens=16, pages=1).room(40) == 16


def test_nothing_is_compiled_after_the_warm_up(caplog):
    model = checkpoint.load_model(MODELS / "qwen2", jnp.float32)
    engine = Engine(model, Limits(rows=2, step_tokens=20, pages=16), crowd())
    with jax.log_compiles():
        engine.warm_up()
        assert "Compiling" in caplog.text
        caplog.clear()
        assert len(list(engine.run(crowd()))) == 9
    assert "Compiling" not in caplog.text


def test_pages_are_shared_only_for_equal_prefixes():
    rng, pages, held, contents = random.Random(0), Pages(12), [], {}
    shares = 0
    for _ in range(500):
        tokens = tuple(x for _ in range(rng.randint(1, 4)) for x in [rng.randrange(2)] * 16)
        keys = prefix_keys(tokens)
        if taken := pages.take(len(keys) + 1, keys):
            own, count = taken
            assert [contents[x] for x in own[:count]] == [
                tokens[: 16 * i + 16] for i in range(count)
            ]
            assert all(
                Counter(x for other in [own, *held] for x in other)[x] == 1 for x in own[count:]
            )
            for i in range(count, len(own)):
                contents[own[i]] = tokens[: 16 * i + 16] if i < len(keys) else None
                if i < len(keys):
                    pages.publish(own[i], keys[i])
            held.append(own)
            shares += count
        if held and (not taken or rng.random() < 0.4):
            pages.release(held.pop(rng.randrange(len(held))))
    for own in held:
        pages.release(own)
    assert shares > 100
    assert sorted(pages.take(12, [])[0]) == list(range(12))


def results(folder, lines, *options):
    encoded = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in lines)
    (folder / "in").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(encoded))
    serve.main([str(folder / "in"), "--out", str(folder / "out"), "--model", str(folder), *options])
    return {x.pop("line"): x for x in map(json.loads, (folder / "out").read_text().splitlines())}


def test_each_request_has_its_own_settings(folder):
    """The model names the next letter, with a logit of 4 where the others have about 0."""
    configure(folder, eos_token_id=7)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} d")
    got = results(
        folder,
        [
            {"id": "x", "prompt": "a b", "max_new_tokens": 2},
            b"",
            {"tokens": [1], "max_new_tokens": 9, "stop_tokens": [4], "logprobs": 0},
            {"messages": [{"role": "user", "content": "a"}], "max_new_tokens": 9, "top_k": None},
            {"prompt": "b a", "max_new_tokens": 1, "repetition_penalty": 1e9, "logprobs": 1},
        ],
        *["--batch", "2", "--step-tokens", "2"],
    )
    usual = {"prompt_tokens": 2, "cached_tokens": 0}
    assert got[1] == {"id": "x", "tokens": [3, 4], "text": "c d", "finish_reason": "length"} | usual
    assert got[4] == {"tokens": [5, 6, 7], "text": "e f", "finish_reason": "stop"} | usual
    assert (got[3]["tokens"], got[3]["logprobs"][0]["top"]) == ([2, 3, 4], [])
    assert got[5]["tokens"] != [2]
    assert got[5]["logprobs"][0]["top"][0][0] == 2


BAD = {
    "not valid JSON": b"{",
    "'utf-8' codec": b'{"prompt": "\xff"}',
    "must be a JSON object": [1],
    "unknown field 'max_tokens'": {"prompt": "a", "max_tokens": 1},
    "exactly one of": {"prompt": "a", "tokens": [1]},
    "the prompt is empty": {"prompt": ""},
    "prompt must be a string": {"prompt": 1},
    "surrogates": {"prompt": "\ud800"},
    "tokens must be a list of token ids from 0 to 7": {"tokens": [8]},
    "top_p must be a number from 0 to 1, got 90": {"prompt": "a", "top_p": 90},
    "temperature must be a number": {"prompt": "a", "temperature": float("nan")},
    "seed must be an integer": {"prompt": "a", "seed": True},
    "logprobs exceeds": {"prompt": "a", "logprobs": 9},
    "messages must be a list": {"messages": "a"},
    "no chat template": {"messages": [{"role": "user", "content": "a"}]},
    "exceed the model's context of 40": {"prompt": "a"},
    "exceed the whole cache, which holds 16": {"prompt": "a", "max_new_tokens": 16},
}


def test_a_bad_line_gets_its_own_error_and_the_rest_go_on(folder):
    configure(folder, max_position_embeddings=40)
    good = {"prompt": "a", "max_new_tokens": 2}
    got = results(folder, [good, *BAD.values(), good], "--pages", "1", "--step-tokens", "4")
    assert got[1]["text"] == got[len(BAD) + 2]["text"] == "b c"
    for line, message in enumerate(BAD, 2):
        assert message in got[line]["error"]
    assert "error" in results(folder, [[]])[1]


def test_two_processes_give_what_one_does(tmp_path):
    lines = [{"tokens": x.tokens, "max_new_tokens": 5, "temperature": 1} for x in crowd(4)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    arguments = [
        str(tmp_path / "in"),
        "--model",
        str(MODELS / "llama_ct_w4_asym"),
        "--dtype",
        "f32",
    ]
    arguments += ["--batch", "2", "--step-tokens", "8", "--out"]
    serve.main([*arguments, str(tmp_path / "one")])
    with socket.socket() as free:
        free.bind(("localhost", 0))
        cluster = ["--coordinator", f"localhost:{free.getsockname()[1]}", "--processes", "2"]
    command = [
        sys.executable,
        serve.__file__,
        *arguments,
        tmp_path / "two",
        "--tensor-parallel",
        "2",
    ]
    on_the_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen([*command, *cluster, "--process-id", i], env=on_the_cpu) for i in "01"
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert (tmp_path / "two").read_text() == (tmp_path / "one").read_text()
