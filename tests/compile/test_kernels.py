"""Every kernel compiles to sm_90a machine code, as one launch with nothing around it."""

import jax
import pytest
from hypothesis import Phase, given, note, settings
from jax.sharding import make_single_device_sharding

from benchmarks.timing import Repeatable
from tests.kernels import shapes
from tests.support import each_case, each_op, instructions

pytestmark = pytest.mark.compile


def compiled(case, rows, devices, implementation="pallas"):
    """As the benchmarks compile it, with any KV caches donated."""
    types = case.types(rows, make_single_device_sharding(devices[0]))
    return Repeatable(case.function(implementation), types).compiled


@each_case
@pytest.mark.parametrize(("rows", "implementation"), [(1, "pallas"), (16384, None)])
def test_one_launch_and_no_temporaries(case, rows, implementation, h100s):
    program = compiled(case, rows, h100s, implementation)
    assert instructions(program) == {"mosaic_gpu": 1}
    assert program.memory_analysis().temp_size_in_bytes <= 32  # A tuple's table of pointers.


@pytest.mark.parametrize("op", shapes.CASES)
def test_any_shape_compiles(op, h100s):
    @settings(max_examples=6, phases=[Phase.generate])
    @given(shapes.CASES[op], shapes.rows)
    def compiles(case, rows):
        note(str(case))
        assert instructions(compiled(case, rows, h100s))["mosaic_gpu"] == 1

    compiles()


@each_op
def test_no_rows_launch_nothing(case, h100s):
    assert "mosaic_gpu" not in instructions(compiled(case, 0, h100s))


@each_op
@pytest.mark.parametrize("capability", [(8, 0), (8, 9)], ids=str)
def test_ampere_and_ada(case, capability, gpus):
    devices = gpus(*capability)
    with jax.default_device(devices[0]):  # Which is where Mosaic GPU looks for the architecture.
        if "fp8" in case.op.__name__ and capability < (8, 9):
            with pytest.raises(ValueError, match=r"needs compute capability 8\.9"):
                compiled(case, 16384, devices)
        else:
            assert instructions(compiled(case, 16384, devices)) == {"mosaic_gpu": 1}


@each_op
@pytest.mark.parametrize("capability", [(10, 0), (12, 0)], ids=str)
def test_blackwell_lowers(case, capability, gpus):
    """With no GPU present, the plugin assembles for Hopper only."""
    device = gpus(*capability)[0]
    with jax.default_device(device):
        lowered = jax.jit(case.function(None)).lower(
            case.types(16384, make_single_device_sharding(device))
        )
    assert "mosaic_gpu" in lowered.as_text()
