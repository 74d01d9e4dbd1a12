"""An integer beyond int32 saturates, in whatever form it is given. It never wraps around."""

import numpy as np
import pytest

import pallas_ops as po
from tests.support import random

pytestmark = pytest.mark.reference
WIDE = [
    2**31,
    2**70,
    np.int64(2**32 + 1),
    np.uint64(2**63 + 1),
    np.uint32(2**31 + 1),
    np.array(2**32 + 1),
]
each_wide = pytest.mark.parametrize("wide", WIDE, ids=repr)


@each_wide
def test_a_huge_top_k_keeps_everything(wide):
    logits = random(2, 7)
    for top_k in wide, [wide, wide]:
        got = po.sampling_probs(logits, top_k=top_k)
        np.testing.assert_allclose(got, po.sampling_probs(logits), rtol=1e-6)


@each_wide
def test_a_huge_row_count_is_every_row(wide):
    x, weight = random(3, 8), random(8)
    np.testing.assert_array_equal(po.rms_norm(x, weight, num_rows=wide), po.rms_norm(x, weight))


@each_wide
def test_a_huge_index_stays_out_of_range(wide):
    table = random(3, 8)
    want = po.gather_rows(table, [2**31 - 1, 1])
    np.testing.assert_array_equal(po.gather_rows(table, [wide, 1]), want)


@each_wide
def test_a_huge_temperature_is_flat(wide):
    np.testing.assert_allclose(po.sampling_probs(random(1, 4), temperature=wide), 0.25, rtol=1e-6)
