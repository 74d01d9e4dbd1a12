"""The runner, with a profiler that is a stand-in: what it checks, records and reports."""

import itertools
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import pallas_ops as po
from benchmarks import baseline, report, runner, timing
from benchmarks.models.plain import Form as PlainForm
from benchmarks.models.tasks import Decode
from benchmarks.models.weights import Shape
from benchmarks.models.workloads import PLAIN, ModelWorkload
from benchmarks.ops import COPY, REFERENCE, XLA, Form, OpWorkload
from benchmarks.runner import BASELINE, OURS
from benchmarks.suites import SUITES
from pallas_ops.check.case import Case
from pallas_ops.norm.cases import rms
from pallas_ops.rope.cases import cached
from tests.support import assert_agree, random

NORM = Case(po.rms_norm, "64", partial(rms, width=64))


@pytest.fixture(autouse=True)
def _two_kernels_of_a_millisecond(monkeypatch):
    monkeypatch.setattr(timing, "trace_kernels", lambda call: [("gemm_1", 1), ("gemm_2", 1)])


def clock(*times, **options):
    readings = itertools.cycle(times)
    return timing.Clock(lambda call: call() is None or {"us": next(readings)}, **options)


def test_the_fastest_form_counts_and_a_wrong_one_is_not_timed():
    right = Form(NORM.function("xla"))
    wrong = Form(lambda inputs: right.function(inputs) * 1.02)
    forms = {f"{XLA}, slow": right, f"{XLA}, wrong": wrong, f"{XLA}, fast": right}
    targets = {XLA: 2, COPY: 0.1, "FA3": 1}
    workload = OpWorkload(NORM, 4, targets, forms, bytes_moved=10**6, clock=clock(4, 9, 8, 6))
    [record] = runner.run([workload])
    assert record["us"] == {OURS: 4, REFERENCE: 9, XLA: 6}
    assert (record["launches"], record["kernels"]) == (2, {"gemm": 2000})

    results = report.results_of([record], copy_gb_per_s=1000)
    assert "| rms_norm 64 | 4.0 | 6.0 (1.50x) | 1.0 (0.25x) | 9.0 (2.25x) | 2 |" in report.table(
        results
    )
    failure, *misses = report.misses(results, [workload])
    assert "XLA, wrong differs from the reference" in failure
    assert misses == [
        "rms_norm 64: 1.50x XLA, against a target of 2x.",
        "rms_norm 64: FA3 was not timed.",
    ]


def test_what_precedes_a_pallas_kernel_is_its_schedule(monkeypatch):
    names = "flush", "sort_fusion", "attend_mosaic_gpu_kernel", "combine_mosaic_gpu_kernel"
    monkeypatch.setattr(timing, "_flush", lambda: (None, 1))
    monkeypatch.setattr(
        timing, "trace_kernels", lambda run: [*zip(names, (8, 4, 2, 1), strict=True)] * 15
    )
    assert timing.SCHEDULED.measure(None) == {"us": 3000, "schedule_us": 4000}
    assert timing.COLD.measure(None) == {"us": 7000}


@pytest.mark.parametrize("how", [clock(1, copies=3), timing.IN_LOOP], ids=["copies", "loop"])
def test_an_op_that_donates_its_caches_can_be_repeated(how):
    case = Case(po.apply_rope_and_cache, "", partial(cached, heads=(2, 1), dim=8))
    [record] = runner.run([OpWorkload(case, 4, clock=how)])
    assert "failed" not in record
    assert record["us"].keys() == {OURS, REFERENCE}


def test_another_checkout_is_timed_beside_this_one(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    other = baseline.load(Path(po.__file__).parents[1], tmp_path)
    assert other.rms_norm is not po.rms_norm
    monkeypatch.setattr(ModelWorkload, "forms", lambda self: {PLAIN: PlainForm("xla")})
    shape = Shape(1, 32, 16, 4, 2, 8, 50, dtype=jnp.float32)
    workloads = [
        OpWorkload(NORM, 4, clock=clock(5, 9, 4, 5, 4, 5, 4)),
        ModelWorkload("tiny", "decode", shape, Decode(1, 5, int4=True, steps=2)),
    ]
    op, model = runner.run(workloads, other)
    assert model["us"].keys() == model["awaited_us"].keys() == {OURS, PLAIN, BASELINE}
    results = report.results_of([op], 1000)
    assert list(report.misses(results, workloads)) == [
        "rms_norm 64: 0.80x baseline, against a target of 0.97x."
    ]
    assert BASELINE not in report.table(results, with_baseline=False)


def test_a_model_calls_an_older_version_with_the_arguments_that_it_has():
    def linear(x, weight, *, norm=None, eps=1e-6, gated=False, residual=None):
        assert isinstance(weight, jax.Array)
        return po.linear(x, weight, norm=norm, eps=eps, gated=gated, residual=residual)

    older = baseline.called_as_today(SimpleNamespace(**vars(po) | {"linear": linear}))
    x, w, norm = random(2, 32), jnp.asarray(random(8, 32)), random(32)
    options = {"norm": norm, "eps": 0.5, "bias": None, "norm_offset": 0.0, "quantize_input": False}
    for weight in w, po.MarlinWeight.quantize(w.T, bits=4, group_size=32):
        assert_agree(older.linear(x, weight, **options), po.linear(x, weight, **options))
    with pytest.raises(TypeError, match="norm_offset"):
        older.linear(x, w, norm=norm, norm_offset=1.0)


@pytest.mark.parametrize("suite", sorted(SUITES.keys() - {"models", "serving", "finetune"}))
def test_every_form_traces_at_its_real_size(suite):
    assert len({str(workload) for workload in SUITES[suite]}) == len(SUITES[suite])
    for workload in SUITES[suite]:
        types = workload.case.types(workload.rows)
        for name, form in workload.forms.items():
            prepared = jax.eval_shape(form.prepare, types)
            if not any(word in name.lower() for word in ("cudnn", "tokamax", "triton")):
                assert jax.tree.leaves(jax.eval_shape(form.function, prepared))


@pytest.mark.parametrize(
    "workload",
    [x for x in SUITES["sampling"] if x.rows == 1 and "262144" not in str(x)],
    ids=str,
)
def test_the_samplers_baselines_pass_their_check(workload):
    """One that failed it would go untimed, and flatter our kernel."""
    programs = workload.programs(None)
    compiled = {name: lower().compile() for name, lower in programs.items() if name != OURS}
    calls = workload.calls(compiled)
    check = workload.checker(compiled, calls)
    assert workload.reference in calls
    for name in calls:
        check(name)
