"""What reaches a results file from a run that is partial, is cut short or loses a process."""

import json
import os
import sys
from functools import partial

import jax
import pytest

import pallas_ops as po
from benchmarks import pool, report, timing
from benchmarks.__main__ import main
from benchmarks.ops import COPY, OpWorkload
from benchmarks.runner import OURS
from benchmarks.suites import SUITES
from pallas_ops.check.case import Case
from pallas_ops.norm.cases import rms


def row(name, measure=None):
    case = Case(po.rms_norm, name, partial(rms, width=64))
    return OpWorkload(case, 4, clock=timing.Clock(measure))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def run(monkeypatch, file):
    """Runs the command on a suite of the rows a, b and c, whose times are all `us`."""
    monkeypatch.setitem(SUITES, "tiny", [row(name) for name in "abc"])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def run(us, *flags, finished=None):
        def last_row_first(load, *_):
            for number, workload in [*enumerate(load())][::-1][:finished]:
                yield number, {"case": str(workload), "us": {OURS: us}, "bytes": 10**6}
            if finished is not None:
                raise TimeoutError

        monkeypatch.setattr(pool, "run", last_row_first)
        monkeypatch.setattr(timing, "copy_ceiling", lambda: 1000 * us)
        monkeypatch.setattr(sys, "argv", ["", "run", "tiny", "--out", str(file), *flags])
        assert main() == 0

    return run


def saved(file):
    results = json.loads(file.read_text())
    return [(x["case"][-1], x["us"][OURS]) for x in results["calls"]], results["copy_gb_per_s"]


def change(file, **fields):
    file.write_text(report.to_json(json.loads(file.read_text()) | fields))


def test_a_run_of_some_rows_keeps_the_others(run, file):
    run(1)
    change(file, versions={"peer": "1"})
    run(2, "--rows", "b$")
    assert saved(file) == ([("a", 1), ("b", 2), ("c", 1)], 2000)
    assert json.loads(file.read_text())["versions"].keys() == {"peer", "jax"}

    del SUITES["tiny"][0]
    run(3)
    assert saved(file) == ([("b", 3), ("c", 3)], 3000)
    assert json.loads(file.read_text())["versions"].keys() == {"jax"}


def test_a_run_that_is_cut_short_keeps_what_it_finished_and_what_it_did_not_reach(run, file):
    with pytest.raises(TimeoutError):
        run(1, finished=2)
    assert saved(file) == ([("b", 1), ("c", 1)], None)
    assert COPY not in report.table(json.loads(file.read_text()))

    run(2, "--rows", "a$")
    assert COPY in report.table(json.loads(file.read_text()))
    with pytest.raises(TimeoutError):
        run(3, finished=1)
    assert saved(file) == ([("a", 2), ("b", 1), ("c", 3)], 2000)


def test_a_file_never_mixes_two_cards(run, file, capsys):
    run(1)
    change(file, device="another card")
    with pytest.raises(SystemExit):
        run(2, "--rows", "b$")
    assert "other rows from another card" in capsys.readouterr().err
    with pytest.raises(TimeoutError):
        run(2, finished=1)
    assert saved(file) == ([("c", 2)], None)


def rows_that_take(*times):
    """A row whose time is None ends the process that measures it."""

    def measure(us, call):
        if us is None:
            os._exit(1)
        timing.trace_kernels = lambda call: [("norm", 1)]  # This runs in a process of the pool.
        return {"us": us}

    return [row(str(us), partial(measure, us)) for us in times]


def test_processes_share_the_rows():
    records = pool.run(partial(rows_that_take, 5, 6), processes=2)
    assert sorted((number, record["us"][OURS]) for number, record in records) == [(0, 5), (1, 6)]


def test_a_process_that_dies_loses_only_the_rows_that_it_had_not_finished():
    records = dict(pool.run(partial(rows_that_take, 5, 6, None), processes=1))
    assert [records[i]["us"].get(OURS) for i in range(3)] == [5, 6, None]
    assert [*records[2]["failed"].values()] == ["its process died"]
