"""`paged_attention` on what `apply_rope_and_cache` wrote, and on hard inputs."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import pallas_ops as po
from pallas_ops.attention.cases import paged
from pallas_ops.check.case import BF16, E4M3, Case
from pallas_ops.check.command import kernel_error
from pallas_ops.check.compare import error_of_averages
from tests.support import random

IS_SLOW_TO_INTERPRET = True


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("queries", [3, 5], ids=["mma.sync", "wgmma"])
def test_equals_packed_attention_on_the_same_tokens(queries, window, implementation):
    """The longer sequence is split between blocks, and all that is not written is NaN."""
    lengths, table = np.array([301, 5]), np.random.default_rng(0).permutation(40).reshape(2, 20)
    table[1, 1:] = -1
    sequence, position = np.repeat([0, 1], lengths), np.r_[:301, :5]
    slots = table[sequence, position // 16] * 16 + position % 16
    q, k, v = (random(306, heads, 64, dtype=BF16, seed=i) for i, heads in enumerate((4, 2, 2)))
    empty = np.full((40, 16, 2, 64), np.nan, BF16)
    q, k, *caches = po.apply_rope_and_cache(
        q, k, v, position, po.rope_cache(512, 64), empty, empty, slots
    )
    last = np.cumsum(lengths)[:, None] + np.arange(-queries, 0)
    got = po.paged_attention(
        q[last], *caches, table, lengths, window=window, implementation=implementation
    )
    want = po.varlen_attention(
        q, k, v, [0, 301, 306], causal=True, window=window, implementation="xla"
    )
    assert error_of_averages(got, want[last]) <= 1


@pytest.mark.parametrize("heads", [1, 5], ids=["mma.sync", "wgmma"])
def test_worked_examples(heads, implementation):
    """No keys, one with a very negative score, and a length and pages out of range."""
    values = np.full((2, 16, 1, 128), np.nan)
    values[0, 0], values[1] = 1, 3
    q, k = np.full((4, 2, heads, 128), 64, BF16), np.full(values.shape, -64, BF16)
    table, lengths = [[0, 0], [0, 9], [9, 2**31 - 1], [0, 0]], [0, 1, 2**31 - 1, -(2**31)]
    got = po.paged_attention(
        q, k, values.astype(BF16), table, lengths, implementation=implementation
    )
    np.testing.assert_allclose(np.float32(got[..., 0, 0]), [[0, 0], [0, 1], [3, 3], [0, 0]], 2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (1, {"pages": 2048}),
        (16, {"pages": 66}),
        (40, {"pages": 600, "stored": E4M3}),
        (40, {"pages": 200, "queries": 8}),
        (3, {"pages": 160, "page_size": 128, "window": 4095, "queries": 20}),
    ],
    ids=str,
)
def test_real_sizes(batch, options):
    case = Case(
        po.paged_attention, "", lambda n: paged(n, (32, 8), 128, **options), rounds_weights=True
    )
    assert kernel_error(case, "pallas", batch) <= 1


def test_derivatives_match_finite_differences():
    arguments = [jnp.asarray(random(2, 2, 1, 8, seed=i)) for i in range(3)]
    check_grads(
        lambda *arrays: po.paged_attention(*arrays, [[1, 0], [0, 0]], [3, 0]),
        arguments,
        order=1,
        eps=4e-3,
        atol=2e-3,
        rtol=2e-3,
    )
