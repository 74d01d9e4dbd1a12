"""The sampling family's CUDA source, built by g++ against a stand-in for CUDA and run on the CPU.

That shows its logic with one block to a row. Clusters and timing are left to the gpu tests.
"""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.cases import CASES, FIRST_CASES
from pallas_ops.ffi import library
from pallas_ops.runtime import choice
from tests.kernels import filters
from tests.support import assert_same_bits, each

pytestmark = [
    pytest.mark.interpret,
    pytest.mark.skipif(not shutil.which("g++"), reason="needs g++"),
]
HOST = Path(__file__).parent / "host"


@pytest.fixture(scope="module")
def register(tmp_path_factory):
    @functools.cache
    def build(source):
        built = tmp_path_factory.mktemp("host") / f"{source.stem}.so"
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{HOST}", f"-I{jax.ffi.include_dir()}"]
        command = ["g++", *flags, "-include", "cuda_runtime.h", "-xc++", source, "-o", built]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(built))

    @functools.cache
    def register(source, architecture, handler):
        function = getattr(build(source), f"pallas_ops_{handler}")
        jax.ffi.register_ffi_target(f"host_{handler}", jax.ffi.pycapsule(function), platform="cpu")
        return f"host_{handler}"

    return register


def chosen(call, *others, choose=choice.choose):
    if call.implementation == "cuda":
        return choice.Choice("cuda", call.op.kernels[0], "requested")
    return choose(call, *others)


@pytest.fixture(autouse=True)
def _on_the_host(register, monkeypatch):
    monkeypatch.setattr(library, "_register", register)
    monkeypatch.setattr(choice, "choose", chosen)


def both(case, inputs):
    program = jax.jit(case.function("cuda")).lower(inputs)
    assert f"host_{case.op.__name__}" in program.as_text()
    return program.compile()(inputs), jax.jit(case.function("xla"))(inputs)


def is_large(case):
    return any(x.size > 10**5 for x in case.types(21).values()) and case not in FIRST_CASES


@each(CASES, lambda case: case.op.__name__.startswith("verify"), is_slow=is_large)
def test_a_verifier_matches_its_reference(case):
    inputs = case.draw(21)
    for name in inputs.keys() & {"target_probs", "draft_probs"}:
        inputs[name][0], inputs[name][1, :, ::2], inputs[name][2, :, ::3] = 0, np.nan, -1
    assert_same_bits(*both(case, inputs))


def has_logits(case):
    """Widening f16 takes assembly, which the stand-in lacks."""
    logits = case.types(1).get("logits")
    return case.kernel == "cuda" and logits is not None and logits.dtype != np.float16


@each(CASES, has_logits, is_slow=is_large)
def test_an_op_on_logits_matches_its_reference(case):
    assert case.error(*both(case, case.draw(21))) <= 1


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_no_filter_draws_what_filters_that_are_off_do(temperature):
    logits = np.stack(list(filters.hard_rows(2100, np.float32).values()))
    draw = functools.partial(po.sample, jax.random.key(0), logits, temperature=temperature)
    assert_same_bits(draw(implementation="cuda"), draw(top_k=0, implementation="cuda"))


def test_log_probabilities_of_hard_rows():
    filters.check_log_probabilities_of_hard_rows(2100, top=7)
