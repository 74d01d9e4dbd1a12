"""The whole-model suite compares like with like, and our side compiles to few launches."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from benchmarks import runner, timing
from benchmarks.finetune import workloads as finetune
from benchmarks.models.families import DeepSeek, GptOss, Qwen35
from benchmarks.models.plain import Form
from benchmarks.models.tasks import Decode, Encode, Finetune, Prefill, abstract
from benchmarks.models.weights import Shape
from benchmarks.models.workloads import PLAIN, WORKLOADS, check_agreement
from benchmarks.moe import xla
from benchmarks.runner import OURS
from benchmarks.serving.workloads import ServingWorkload
from examples.serving.engine import Limits
from tests.support import instructions

DENSE = Shape(2, 32, 16, 4, 2, 8, 50, dtype=jnp.float32)
EXPERTS = replace(DENSE, experts=4, experts_per_token=2, has_head_norms=True)
ENCODER = replace(DENSE, kv_heads=4, window=2)
GPT_OSS = GptOss(2, 32, 32, 4, 2, 8, 50, 4, 2, window=5, dtype=jnp.float32)
DEEPSEEK = DeepSeek(
    1, 32, 16, 4, 1, 8, 50, 8, 2, dtype=jnp.float32, query_rank=24, rank=16, groups=(4, 2)
)
QWEN35 = Qwen35(2, 32, 16, 4, 2, 8, 50, 4, 2, dtype=jnp.float32, key_heads=1, key_dim=8)
FORMS = {PLAIN: Form("xla")}


@pytest.mark.parametrize(
    ("shape", "task", "form"),
    [
        (replace(DENSE, layers=1), Decode(1, 5, int4=True, steps=2), Form("xla")),
        (EXPERTS, Decode(2, 15, steps=3), Form("xla", xla.dense_layer)),
        (EXPERTS, Prefill(20), Form("xla", xla.ragged_layer)),
        (EXPERTS, Prefill(20), Form("xla", xla.gathered_layer)),
        (EXPERTS, Prefill(20), Form("xla", partial(xla.padded_layer, slack=0.5))),
        (ENCODER, Encode((9, 1, 4)), Form("xla")),
        (ENCODER, Encode((9, 1, 4)), Form("xla", packs=True)),
        (DENSE, Finetune(2, 6), Form("xla")),
        (GPT_OSS, Decode(1, 15, steps=2), Form("xla")),
        (DEEPSEEK, Decode(2, 15, steps=2), Form("xla")),
        (DEEPSEEK, Prefill(20), Form("xla")),
        (QWEN35, Decode(2, 15, steps=2), Form("xla")),
        (QWEN35, Prefill(20), Form("xla")),
    ],
    ids=[
        *("int4", "decode", "ragged", "gathered", "padded", "encode", "packed", "LoRA", "gpt-oss"),
        *("deepseek decode", "deepseek prefill", "qwen3.5 decode", "qwen3.5 prefill"),
    ],
)
def test_plain_jax_computes_what_we_do(shape, task, form):
    ours, plain = task.programs(shape, {PLAIN: form}).values()
    every = ... if isinstance(task, Decode) else plain.comparable
    call = ours.bind()
    np.testing.assert_allclose(call(), plain.bind()()[every], atol=1e-4, rtol=0)
    if shape is not QWEN35:  # Its states move on.
        np.testing.assert_array_equal(call(), call())


def test_both_loops_agree_and_serve_without_compiling(monkeypatch):
    monkeypatch.setattr(timing, "trace_kernels", lambda call: [("step", call())])
    workload = ServingWorkload(
        "tiny", replace(DENSE, layers=1), (20, 3), Limits(8, 8, 16), Form("xla")
    )
    [record] = runner.run([workload])
    assert "failed" not in record
    assert record["us"].keys() == {OURS, PLAIN}


def test_a_model_that_differs_is_not_timed():
    ours, plain = Encode((9, 1, 4)).programs(ENCODER, FORMS).values()
    wrong = plain._replace(model=replace(plain.model, final_norm=plain.model.final_norm * 1.011))
    with pytest.raises(RuntimeError, match=r"plain JAX differ by 1\.1%"):
        check_agreement(PLAIN, ours.states(), wrong.states())


def ours(workload, layers, device=None):
    """Our function, and the types of its arguments."""
    shape = replace(workload.shape, layers=layers)
    program = abstract(lambda: workload.task.programs(shape, {}))[OURS]
    sharding = device and jax.sharding.make_single_device_sharding(device)
    return program.function, jax.tree.map(lambda x: x.update(sharding=sharding), program.arguments)


@pytest.mark.parametrize("workload", [*WORKLOADS, *finetune.WORKLOADS], ids=str)
def test_no_op_falls_back_at_the_real_shape(workload):
    function, types = ours(workload, 2)
    decisions = po.explain(function, *types, platform="cuda")
    assert not any(decision.is_fallback for decision in decisions)
    assert any(d.op.endswith("attention") and d.implementation == "pallas" for d in decisions)


@pytest.mark.compile
def test_the_encoder_does_not_copy_its_queries_keys_and_values(h100s):
    function, types = ours(WORKLOADS[-1], 1, h100s[0])
    found = instructions(jax.jit(function).lower(*types).compile())
    assert found["custom-call"] == 6  # The matmuls, none of which XLA has joined to another.


@pytest.mark.gpu
@pytest.mark.parametrize("workload", [*WORKLOADS, *finetune.WORKLOADS], ids=str)
def test_the_kernels_agree_with_cudnn_at_the_real_width(workload):
    shape = replace(workload.shape, layers=2, vocabulary=1024)
    programs = workload.task.programs(shape, {PLAIN: Form("cudnn")})
    check_agreement(PLAIN, programs[OURS].states(), programs[PLAIN].states(), workload.tolerance)
