"""The kernels of the delta rule and of its convolution on hard inputs, against their references."""

from functools import partial

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, Case
from pallas_ops.linear_attention import scheduler
from pallas_ops.linear_attention.cases import convolved, recurring
from tests.support import assert_agree, assert_same_bits, relative_error

OFFSETS = np.array([2, 72, 73, 76, 82, 89, 89, 89, 95])
POOL = {
    "slots": np.array([3, 0, 5, -1, 9, 3, 1, 6]),
    "fresh": np.array([0, 1, 0, 0, 1, 0, 1, 1], bool),
}
"""Two sequences go on, two start on NaN, two are skipped, and of two empty ones one is fresh."""


def both(op, inputs, kernel):
    return (jax.jit(partial(op, implementation=name))(**inputs) for name in (kernel, "xla"))


def in_a_dirty_pool(op, arguments, *by_token):
    inputs = Case(op, "", lambda _: arguments).draw(1) | POOL | {"cu_seqlens": OFFSETS}
    inputs["state"][[0, 1, 6]] = np.nan
    for name in by_token:
        inputs[name][:2] = inputs[name][76:89] = inputs[name][95:] = np.nan
    return inputs


def test_a_convolution_in_a_dirty_pool(kernel):
    inputs = in_a_dirty_pool(po.causal_conv1d, convolved(99, 24, sequences=8), "x")
    got, want = both(po.causal_conv1d, inputs, kernel)
    assert_agree(got[0], want[0])
    assert_same_bits(got[1], want[1])


def test_more_offsets_than_a_warp_reads_at_once(kernel, monkeypatch):
    """Some fall, and two sequences have chunks after their first."""
    monkeypatch.setattr(scheduler, "_AT_ONCE", 32)
    inputs = Case(po.causal_conv1d, "", lambda _: convolved(300, 8, sequences=40)).draw(1)
    inputs["cu_seqlens"] = np.r_[3, 128, np.zeros(33, int), 130, 129, 140, 290, 290, 295]
    got, want = both(po.causal_conv1d, inputs, kernel)
    assert_agree(got[0], want[0])
    assert_same_bits(got[1], want[1])


@pytest.mark.slow
def test_the_delta_rule_in_a_dirty_pool(kernel):
    arguments = recurring(99, (1, 1), 64, sequences=8)
    inputs = in_a_dirty_pool(po.gated_delta_rule, arguments, "q", "k", "v", "g", "beta")
    got, want = both(po.gated_delta_rule, inputs, kernel)
    assert max(map(relative_error, got, want)) < 0.005
    assert not np.float32(got[0])[np.isnan(inputs["g"])].any()
    assert_same_bits(got[1][np.array([2, 4, 7, 8])], inputs["state"][[2, 4, 7, 8]])


@pytest.mark.slow
@pytest.mark.parametrize("what", ["huge decays", "one key"])
def test_hard_chunks(what, kernel):
    """With one key at full strength, every update erases the last."""
    inputs = Case(
        po.gated_delta_rule, "", partial(recurring, heads=(1, 1), dim=64, sequences=1)
    ).draw(100)
    inputs["cu_seqlens"] = np.array([0, 100])
    if what == "one key":
        inputs["k"][:], inputs["g"][:], inputs["beta"][:] = inputs["k"][0], 0, 1
    else:
        inputs["g"][3:50:2], inputs["g"][70] = -1e30, -np.inf
    got, want = both(po.gated_delta_rule, inputs, kernel)
    assert max(map(relative_error, got, want)) < 0.01


@pytest.mark.gpu
def test_32768_tokens():
    arguments = partial(recurring, heads=(2, 4), dim=128, dtype=BF16, sequences=1)
    inputs = Case(po.gated_delta_rule, "", arguments).draw(32768)
    inputs |= {"cu_seqlens": np.array([0, 32768]), "g": inputs["g"] / 50}
    (out, state), want = both(po.gated_delta_rule, inputs, "pallas")
    assert relative_error(out[-64:], want[0][-64:]) < 0.01
    assert relative_error(state, want[1]) < 0.01
