"""Every kernel compiles to sm_90a machine code, as one launch with nothing around it."""

import re

import jax
import pytest
from hypothesis import Phase, given, note, settings
from jax.sharding import make_single_device_sharding

import pallas_ops as po
from benchmarks.timing import Repeatable
from tests.kernels import shapes
from tests.support import FIRST_CASES, each, each_case, each_op, instructions, is_pallas

pytestmark = pytest.mark.compile


def compiled(case, rows, devices, is_default=False):
    """As the benchmarks compile it, with what it updates in place donated."""
    types = case.types(rows, make_single_device_sharding(devices[0]))
    function = case.function(None if is_default else case.kernel)
    return Repeatable(function, types, case.in_place).compiled


@each_case
@pytest.mark.parametrize(("rows", "is_default"), [(1, False), (16384, True)])
def test_one_launch_and_no_temporaries(case, rows, is_default, h100s):
    program = compiled(case, rows, h100s, is_default)
    if case.op is po.sample:  # XLA draws its uniforms.
        assert instructions(program) == {"fusion": 1, "cuda": 1}
        assert program.memory_analysis().temp_size_in_bytes <= 8 * rows
        return
    assert instructions(program) == {case.kernel: 1}
    assert program.memory_analysis().temp_size_in_bytes <= 32  # A tuple's table of pointers.


@pytest.mark.parametrize("op", shapes.CASES)
def test_any_shape_compiles(op, h100s):
    @settings(max_examples=6, phases=[Phase.generate])
    @given(shapes.CASES[op], shapes.rows)
    def compiles(case, rows):
        note(str(case))
        assert instructions(compiled(case, rows, h100s))["pallas"] == 1

    compiles()


@each_op
def test_no_rows_launch_nothing(case, h100s):
    assert case.kernel not in instructions(compiled(case, 0, h100s))


@each(FIRST_CASES, is_pallas)
@pytest.mark.parametrize("capability", [(8, 0), (8, 9)], ids=str)
def test_ampere_and_ada(case, capability, gpus):
    devices = gpus(*capability)
    with jax.default_device(devices[0]):  # Which is where Mosaic GPU looks for the architecture.
        if case.op.__name__.endswith(("fp8", "nvfp4")) and capability < (8, 9):
            with pytest.raises(ValueError, match=r"needs compute capability 8\.9"):
                compiled(case, 16384, devices)
        else:
            assert instructions(compiled(case, 16384, devices)) == {"pallas": 1}


@each(FIRST_CASES, is_pallas)
@pytest.mark.parametrize("capability", [(10, 0), (12, 0)], ids=str)
def test_blackwell_lowers(case, capability, gpus):
    """With no GPU present, the plugin assembles for Hopper only."""
    device = gpus(*capability)[0]
    with jax.default_device(device):
        lowered = jax.jit(case.function(None)).lower(
            case.types(16384, make_single_device_sharding(device))
        )
    assert "mosaic_gpu" in lowered.as_text()


@each(FIRST_CASES, lambda case: case.kernel == "cuda")
@pytest.mark.parametrize(("capability", "name"), [((8, 0), "sm_80"), ((12, 0), "sm_120")], ids=str)
def test_cuda_builds_for_ampere_and_blackwell(case, capability, name, gpus):
    device = gpus(*capability)[0]
    with jax.default_device(device):
        lowered = jax.jit(case.function("cuda")).lower(
            case.types(64, make_single_device_sharding(device))
        )
    assert re.search(rf"pallas_ops_{case.op.__name__}_\w+-{name}-", lowered.as_text())
