"""The whole-model suite compares like with like, and our side compiles to few launches."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from benchmarks import timing
from benchmarks.contest import OURS
from benchmarks.models import run
from benchmarks.models.plain import Form
from benchmarks.models.tasks import Decode, Encode, Prefill, abstract
from benchmarks.models.weights import Shape
from benchmarks.models.workloads import PLAIN, WORKLOADS, Workload
from benchmarks.moe import xla
from benchmarks.suites import SUITES
from tests.support import instructions

DENSE = Shape(2, 32, 16, 4, 2, 8, 50, dtype=jnp.float32)
EXPERTS = replace(DENSE, experts=4, experts_per_token=2, has_head_norms=True)
ENCODER = replace(DENSE, kv_heads=4, window=2)
FORMS = {PLAIN: Form("xla")}


@pytest.mark.parametrize(
    ("shape", "task", "form"),
    [
        (replace(DENSE, layers=1), Decode(1, 5, int4=True, steps=2), Form("xla")),
        (EXPERTS, Decode(2, 15, steps=3), Form("xla", xla.dense_layer)),
        (EXPERTS, Prefill(20), Form("xla", xla.ragged_layer)),
        (ENCODER, Encode((9, 1, 4)), Form("xla")),
    ],
    ids=["int4", "decode", "prefill", "encode"],
)
def test_plain_jax_computes_what_we_do(shape, task, form):
    ours, plain = task.programs(shape, {PLAIN: form}).values()
    every = ... if isinstance(task, Decode) else plain.comparable
    call = ours.bind()
    np.testing.assert_allclose(call(), plain.bind()()[every], atol=1e-4, rtol=0)
    np.testing.assert_array_equal(call(), call())


def test_a_model_that_differs_is_not_timed():
    programs = Encode((9, 1, 4)).programs(ENCODER, FORMS)
    model = programs[PLAIN].model
    programs[PLAIN] = programs[PLAIN]._replace(
        model=replace(model, final_norm=model.final_norm * 1.011)
    )
    with pytest.raises(RuntimeError, match=r"plain JAX differ by 1\.1%"):
        run.check_agreement(programs, {})


def test_a_run_reports_a_step_of_the_fastest_form(monkeypatch):
    times = iter([(6000, 8000), (20000, 21000), (9000, 10000)])
    monkeypatch.setattr(timing, "step_times", lambda call: next(times))
    monkeypatch.setattr(timing, "trace_kernels", lambda call: [("gemm_1", 1), ("gemm_2", 3)] * 2)
    forms = {f"{PLAIN}, {name}": Form("xla") for name in ("slow", "fast")}
    monkeypatch.setattr(Workload, "programs", lambda self: self.task.programs(self.shape, forms))
    results = run.run([Workload("tiny", "decode", DENSE, Decode(1, 5, steps=2), 2)])
    assert (results["calls"][0]["launches"], results["calls"][0]["kernels"]) == (2, {"gemm": 4000})
    page = SUITES["models"].tables(results)
    assert "| tiny decode | 3.00 | 4.50 | 1.50x | 2x | 1.25x | 2 |" in page
    assert "- tiny decode: 1.50x plain JAX, against 2x." in page


def ours(workload, layers, device=None):
    """Our function, and the types of its arguments."""
    shape = replace(workload.shape, layers=layers)
    program = abstract(lambda: workload.task.programs(shape, {}))[OURS]
    sharding = device and jax.sharding.make_single_device_sharding(device)
    return program.function, jax.tree.map(lambda x: x.update(sharding=sharding), program.arguments)


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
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
@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_the_kernels_agree_with_cudnn_at_the_real_width(workload):
    shape = replace(workload.shape, layers=2, vocabulary=1024)
    run.check_agreement(workload.task.programs(shape, {PLAIN: Form("cudnn")}), {})
