"""The cache and the `build` command, with a script standing in for nvcc."""

import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import jaxlib
import pytest

import pallas_ops as po
from pallas_ops.__main__ import main
from pallas_ops.ffi import SOURCES, cache, compiler, library
from pallas_ops.runtime import choice
from pallas_ops.sampling import kernels

SOURCE = SOURCES / "speculative.cu"
IDS = jnp.zeros((2, 3), jnp.int32)
WRITES_SLOWLY = 'echo first > "$out"; sleep "${PAUSE:-0}"; echo second >> "$out"'


def forget():
    jax.clear_caches()
    for cached in library._open, choice.warn_once:
        cached.cache_clear()
    kernels._SPECULATIVE._failures.clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PALLAS_OPS_CACHE", str(tmp_path / "the cache"))
    forget()
    yield tmp_path / "the cache"
    forget()


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    """`nvcc(script)` installs it, and returns a function that counts its runs."""

    def install(script):
        file, log = tmp_path / "bin" / "nvcc", tmp_path / "runs"
        file.parent.mkdir(exist_ok=True)
        file.write_text(f'#!/bin/sh\nfor out; do :; done\necho "$@" >> "{log}"\n{script}\n')
        file.chmod(0o755)
        log.touch()
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("NVCC_CCBIN", "sh")
        return lambda: len(log.read_text().splitlines())

    return install


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setattr(compiler, "_places", lambda: ["/nowhere"])


def start_build(**environment):
    command = [sys.executable, "-m", "pallas_ops", "build", "sm_80"]
    return subprocess.Popen(
        command, env=os.environ | environment, cwd=SOURCES.resolve().parents[1], process_group=0
    )


def lowered(implementation=None):
    verify = jax.jit(partial(po.verify_chain_greedy, implementation=implementation))
    return verify.trace(IDS, IDS).lower(lowering_platforms=("cuda",)).as_text()


def assert_falls_back_once(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "custom_call @pallas_ops" not in lowered() + lowered()
    [warning] = caught
    assert warning.category is po.FallbackWarning
    assert reason in str(warning.message)
    assert reason in po.explain(po.verify_chain_greedy, IDS, IDS, platform="cuda")[0].reason
    with pytest.raises(ValueError, match=f"(?s)verify_chain_greedy: .*{reason}"):
        lowered("cuda")


def test_the_key_follows_source_headers_flags_jaxlib_and_architecture(tmp_path, monkeypatch):
    source = shutil.copytree(SOURCES, tmp_path / "cuda") / SOURCE.name
    assert cache.path_of(source, "sm_80") == cache.path_of(SOURCE, "sm_80")
    paths = {cache.path_of(source, "sm_80")}
    for change in (
        lambda: source.write_text("// Another source."),
        lambda: source.with_name("row.cuh").write_text("// Another header."),
        lambda: monkeypatch.setattr(compiler, "FLAGS", (*compiler.FLAGS, "-G")),
        lambda: monkeypatch.setattr(jaxlib, "__version__", "99.0"),
        lambda: None,
    ):
        paths.add(cache.path_of(source, "sm_120"))
        change()
    assert len(paths) == 6


def test_the_command_builds_each_library_once(nvcc, folder, capsys):
    runs = nvcc(WRITES_SLOWLY)
    assert main(["build", "sm_90", "sm_90a", "sm_120"]) == main(["build", "sm_120"]) == 0
    built = {str(file) for file in folder.glob("*.so")}
    assert set(capsys.readouterr().out.splitlines()) == built
    assert str(cache.path_of(SOURCE, "sm_90a")) in built
    assert runs() == len(built) == 2 * len(list(SOURCES.glob("*.cu")))


@pytest.mark.parametrize("name", ["9.0", "sm_75", "hopper"])
def test_the_command_refuses_an_unknown_architecture(name, capsys):
    with pytest.raises(SystemExit):
        main(["build", name])
    assert "must be sm_80 or later" in capsys.readouterr().err


def test_the_command_reports_what_nvcc_said(nvcc, folder, capsys):
    nvcc('echo half > "$out"; echo unsupported GNU version >&2; exit 1')
    assert main(["build"]) == 1
    assert "unsupported GNU version" in capsys.readouterr().err
    assert not list(folder.glob("*.so"))


def test_processes_that_start_at_once_share_one_build(nvcc, folder):
    runs = nvcc(WRITES_SLOWLY)
    processes = [start_build(PAUSE="2") for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [file.read_text() for file in folder.glob("*.so")] == ["first\nsecond\n"] * runs()


def test_a_killed_build_leaves_nothing_in_the_way(nvcc, folder, tmp_path):
    runs = nvcc(WRITES_SLOWLY)
    process = start_build(PAUSE="600", TMPDIR=str(tmp_path))
    while not runs():
        assert process.poll() is None
        time.sleep(0.1)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not list(folder.glob("*.so"))
    assert main(["build", "sm_80"]) == 0
    assert {file.read_text() for file in folder.glob("*.so")} == {"first\nsecond\n"}


@pytest.mark.usefixtures("no_nvcc")
def test_without_nvcc():
    assert_falls_back_once("pip install")


def test_without_a_host_compiler(nvcc, monkeypatch):
    nvcc("")
    monkeypatch.setenv("NVCC_CCBIN", "g++-absent")
    assert_falls_back_once("name another C")


def test_a_failed_build_is_not_tried_again(nvcc):
    runs = nvcc("echo unsupported GNU version; exit 1")
    assert_falls_back_once("unsupported GNU version")
    assert runs() == 1


def test_a_cache_that_cannot_be_written(nvcc, folder):
    nvcc(WRITES_SLOWLY)
    folder.write_text("A file, not a folder.")
    assert_falls_back_once("PALLAS_OPS_CACHE picks another folder")


def test_a_damaged_library(nvcc):
    nvcc(WRITES_SLOWLY)
    assert_falls_back_once("to have it built again")


def test_a_full_cache_needs_no_compiler(nvcc, request):
    nvcc(WRITES_SLOWLY)
    main(["build"])
    request.getfixturevalue("no_nvcc")
    [decision] = po.explain(po.verify_chain_greedy, IDS, IDS, platform="cuda")
    assert decision.implementation == "cuda"


def test_nothing_is_compiled_for_a_cpu_or_to_explain(nvcc):
    runs = nvcc("exit 1")
    po.verify_chain_greedy(IDS.tolist(), IDS.tolist())
    assert po.explain(po.verify_chain_greedy, IDS, IDS, platform="cuda")[0].implementation == "cuda"
    assert runs() == 0


def test_an_export_holds_the_reference(nvcc):
    nvcc("exit 1")
    export = jax.export.export(
        jax.jit(lambda ids: po.verify_chain_greedy(ids, ids).accept_index),
        platforms=("cpu", "cuda"),
    )
    with pytest.warns(po.FallbackWarning, match="exported program cannot hold a cuda kernel"):
        exported = export(IDS)
    with pytest.warns(po.FallbackWarning, match="symbolic"):
        symbolic = export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), jnp.int32))
    for program in exported, symbolic:
        assert program.call(IDS).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_library_cut_short_is_built_again(has_checksum, nvcc):
    """Loading it would kill the process. Version 0.1.0 left no checksum beside it."""
    runs = nvcc('cp /bin/sh "$out"')
    built = cache.build(SOURCE, "sm_80")
    whole = built.read_bytes()
    if not has_checksum:
        built.with_suffix(".sha256").unlink()
    assert (cache.build(SOURCE, "sm_80"), runs()) == (built, 1)
    built.write_bytes(whole[: len(whole) // 2])
    assert (cache.build(SOURCE, "sm_80").read_bytes(), runs()) == (whole, 2)


@pytest.mark.parametrize("variable", ["PALLAS_OPS_CACHE", "XDG_CACHE_HOME"])
def test_a_tilde_is_the_home_folder(variable, tmp_path, monkeypatch):
    monkeypatch.delenv("PALLAS_OPS_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/x")
    assert cache.folder().is_relative_to(tmp_path / "x")
