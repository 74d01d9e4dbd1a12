"""`python -m pallas_ops check`, and the comparison that it and the other tests rest on."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.__main__ import main
from pallas_ops.check import bench
from pallas_ops.check.cases import CASES
from pallas_ops.check.command import check
from pallas_ops.check.compare import (
    error,
    error_but_for_ties,
    error_of_averages,
    error_of_recurrence,
)
from pallas_ops.norm import kernels
from tests.support import each_op, ops, random, relative_error

pytestmark = pytest.mark.interpret


def test_every_op_with_a_kernel_has_cases():
    with_kernels = {op.name for op in ops() if op.kernels}
    assert {case.op.__name__ for case in CASES} == with_kernels & set(po.__all__)


@each_op
def test_an_error_of_one_percent_in_any_result_fails(case):
    results = jax.tree.leaves(case.function("xla")(case.draw(5)))
    for y in results:
        if jnp.issubdtype(y.dtype, jnp.integer):
            assert error(y.at[-1].add(1), y) > 1
        elif y.dtype.itemsize > 1:  # FP8 cannot show 1%, but its scales do.
            assert case.error((np.float32(y) * 1.01).astype(y.dtype), y) > 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("wrong", [np.nan, 1.5])
def test_one_wrong_value_fails(dtype, wrong):
    want = np.ones(10000, dtype)
    got = want.copy()
    got[7] = wrong
    assert error(want, want) == 0
    assert error(got, want) > 1


def _by_norm(got, want):
    with np.errstate(invalid="ignore"):
        return max(map(relative_error, got, want))


@pytest.mark.parametrize("compare", [error, error_of_recurrence, _by_norm])
@pytest.mark.parametrize(("got", "want"), [(np.nan, 1), (np.inf, 1), (1, np.inf), (1, np.nan)])
def test_a_value_that_is_not_finite_fails_in_a_later_result(compare, got, want):
    ones = np.ones((2, 4), np.float32)
    assert compare([ones, np.float32([[got, 1]])], [ones, np.float32([[want, 1]])]) > 1


def test_an_infinite_average_hides_no_error_beside_it():
    assert (
        error_of_averages(np.float32([[np.inf, 1], [2, 2]]), np.float32([[np.inf, 1], [1, 1]])) > 1
    )


def test_another_dtype_or_shape_fails():
    want = random(4, 1)
    assert error(want.astype(np.float16), want) > 1
    assert error(want[:, 0], want) > 1


@pytest.mark.parametrize(
    ("rows", "wrong", "passes"), [(127, 1, False), (133, 1, True), (133, 2, False)]
)
def test_a_tie_may_tip_one_row_in_128(rows, wrong, passes):
    want = np.arange(rows)
    assert (error_but_for_ties(want + (want < wrong), want) <= 1) == passes


def test_the_command_skips_a_cuda_kernel_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setattr(jax, "devices", partial(jax.devices, "cpu"))
    assert main(["check", "verify_chain_greedy"]) == 0
    assert capsys.readouterr().out.endswith("0 passed, 0 failed, 2 skipped\n")


def test_the_command_passes(capsys):
    assert main(["check", "dual_rms_norm"]) == 0
    assert capsys.readouterr().out.endswith("3 passed, 0 failed, 0 skipped\n")


@pytest.mark.parametrize(
    ("broken", "verdict"), [(lambda block, x, eps: x, "MISMATCH"), (None, "ERROR")]
)
def test_the_command_fails_on_a_broken_kernel(broken, verdict, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "_unit_rms", broken)
    jax.clear_caches()
    status = main(["check", "dual_rms_norm"])
    jax.clear_caches()
    assert status == 1
    assert capsys.readouterr().out.count(verdict) == 3


def test_quick_takes_one_case_of_each_op_and_counts_them(capsys):
    assert main(["check", "--quick", "dual_rms_norm", "to_float16"]) == 0
    out = capsys.readouterr().out
    assert "1/2  dual_rms_norm" in out
    assert out.endswith("2 passed, 0 failed, 0 skipped\n")


@pytest.mark.compile
def test_a_kernel_whose_extra_is_not_installed_is_skipped(h100s, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    monkeypatch.setattr(jax, "devices", lambda: h100s)
    with jax.default_device(h100s[0]):
        assert check([case for case in CASES if case.kernel == "triton"])
    assert capsys.readouterr().out.count("skipped: the Triton kernel needs the triton extra") == 4


def test_an_unknown_op_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["check", "rmsnorm"])
    assert "unknown op 'rmsnorm'" in capsys.readouterr().err


def test_bench_prints_a_table_of_calls_that_agree(capsys):
    assert bench.bench(shrink=64)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:-2]]
    assert len(rows) == 9
    assert all(len(row) == 5 and row[-1].endswith("x |") for row in rows)


def test_bench_gives_no_speed_for_a_wrong_result(monkeypatch, capsys):
    x = np.ones((2, 8), np.float32)
    wrong = bench.Workload("norm", partial(po.rms_norm, x, x[0]), partial(lambda x: 1.05 * x, x))
    monkeypatch.setattr(bench, "workloads", lambda shrink: [wrong])
    assert not bench.bench()
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.compile
def test_on_an_h100_bench_times_kernels(h100s):
    sharding, calls = jax.sharding.make_single_device_sharding(h100s[0]), []
    jax.eval_shape(lambda: calls.extend(w.ours for w in bench.workloads(1)))
    for call in calls:
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), call.args
        )
        assert po.explain(call.func, *types, **call.keywords, platform="cuda")[0].kernel
