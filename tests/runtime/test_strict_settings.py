"""Every op works under the settings of JAX that forbid implicit promotion."""

import jax
import pytest

from pallas_ops.check.cases import CASES
from tests.support import each, is_pallas

pytestmark = pytest.mark.reference  # The mark turns both settings on.


@each(CASES)
def test_the_reference_traces(case):
    assert (jax.config.jax_numpy_rank_promotion, jax.config.jax_numpy_dtype_promotion) == (
        "raise",
        "strict",
    )
    assert jax.eval_shape(case.function("xla"), case.types(5)) is not None


@each(CASES, is_pallas)
def test_the_kernel_lowers(case, h100s):
    types = case.types(133, jax.sharding.make_single_device_sharding(h100s[0]))
    assert "mosaic_gpu" in jax.jit(case.function("pallas")).lower(types).as_text()
