"""Every case's kernel against its reference."""

import jax
import pytest

from pallas_ops.check.cases import CASES
from pallas_ops.check.command import ROWS, kernel_error
from tests.support import FIRST_CASES, assert_same_bits, each, each_op, is_pallas


@each(CASES, is_slow=lambda case: case not in FIRST_CASES)
def test_matches_the_reference(case, kernel):
    assert kernel_error(case, kernel, ROWS[kernel.partition(":")[0]]) <= 1


@pytest.mark.gpu
@each(CASES, is_pallas)
@pytest.mark.parametrize("rows", [1, 2051])
def test_matches_at_decode_and_prefill_sizes(case, rows):
    assert kernel_error(case, "pallas", rows) <= 1


@pytest.mark.gpu
@each_op
def test_matches_on_arrays_larger_than_l2(case):
    assert kernel_error(case, case.kernel, 22001) <= 1


@pytest.mark.gpu
@each_op
def test_repeats_and_donation_give_the_same_bits(case):
    inputs, function = case.draw(67), case.function(case.kernel)
    first = jax.jit(function)(inputs)
    assert_same_bits(jax.jit(function)(inputs), first)
    assert_same_bits(jax.jit(function, donate_argnums=0)(jax.device_put(inputs)), first)
