"""The kernels on seeded random shapes."""

import pytest
from hypothesis import Phase, given, note, settings

from pallas_ops.check.command import kernel_error
from tests.kernels import shapes


@pytest.mark.parametrize("op", shapes.CASES)
@pytest.mark.slow
def test_any_shape_matches_the_reference(op, kernel):
    on_gpu, on_cpu = (8, 1) if op.endswith(("matmul", "linear", "attention", "moe")) else (20, 2)

    @settings(max_examples=on_gpu if kernel == "pallas" else on_cpu, phases=[Phase.generate])
    @given(shapes.CASES[op], shapes.rows)
    def matches(case, rows):
        note(str(case))
        assert kernel_error(case, kernel, rows) <= 1

    matches()
