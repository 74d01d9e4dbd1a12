"""Every kernel compiles to sm_90a machine code, as one launch with nothing around it."""

import jax
import pytest
from hypothesis import Phase, given, note, settings
from jax.sharding import SingleDeviceSharding

from tests.kernels import shapes
from tests.support import each_case, each_op, instructions

pytestmark = pytest.mark.compile


def compiled(case, rows, devices, implementation="pallas"):
    inputs = case.types(rows, SingleDeviceSharding(devices[0]))
    caches = {name: inputs.pop(name) for name in ("k_cache", "v_cache") if name in inputs}
    function = case.function(implementation)
    return (
        jax.jit(lambda caches, rest: function(caches | rest), donate_argnums=0)
        .lower(caches, inputs)
        .compile()
    )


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
