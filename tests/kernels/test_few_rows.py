"""What the grouped GEMM's producer does for a few rows, against the launches that it saves."""

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, Case
from pallas_ops.gemm.raw_tokens import TokenLoader
from pallas_ops.gemm.rows import RowOrder
from pallas_ops.gemm.weights import format_of
from pallas_ops.moe import layer
from pallas_ops.moe.cases import routed
from tests.kernels.test_w8a8 import uneven
from tests.support import assert_same_bits, relative_error

KERNEL = "pallas and sm80"


@pytest.fixture
def watch(monkeypatch):
    """`watch(owner, name)` returns a list that grows whenever that method is traced."""

    def start(owner, name):
        calls, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: calls.append(name) or method(*x))
        return calls

    jax.clear_caches()
    yield start
    jax.clear_caches()


@pytest.mark.parametrize(
    ("tokens", "experts"),
    [(35, 140), pytest.param(128, 512, marks=pytest.mark.slow_to_interpret)],
)
def test_each_block_sorts_a_few_ids(tokens, experts, kernel, watch, monkeypatch):
    """An expert has several tiles, whose blocks must agree on rows that different warps counted."""
    case = Case(po.fused_moe, "", lambda n: routed(n, experts, 4, 64, 32, expert_offset=3))
    pool = 3 + np.array([-1, experts, 0, 1, 1, 77, experts - 1])
    inputs = case.draw(tokens) | {"ids": np.random.default_rng(0).choice(pool, (tokens, 4))}
    sorts, got = watch(RowOrder, "sort"), case.function(kernel)(inputs)
    assert relative_error(got, case.function("xla")(inputs)) < 0.005
    assert len(sorts) == 2
    monkeypatch.setattr(layer, "MOST_UNSORTED", 0)
    jax.clear_caches()
    assert_same_bits(case.function(kernel)(inputs), got)
    assert len(sorts) == 2


@pytest.mark.parametrize(
    "quantize",
    [
        pytest.param(po.quantize_mxfp4, id="MXFP4"),
        pytest.param(po.quantize_nvfp4, id="NVFP4", marks=pytest.mark.slow_to_interpret),
        pytest.param(po.FP8Weight.quantize, id="W8A8"),
    ],
)
@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param("interpret", marks=pytest.mark.interpret),
        pytest.param("pallas", marks=pytest.mark.gpu),
    ],
)
def test_hoppers_producer_prepares_a_few_tokens(quantize, kernel, watch, monkeypatch):
    """A group takes several passes and two tiles, and K ends within a run of its third stage."""
    sizes, quantize_input = (
        np.bincount([0] + [4] * 19 + [11] * 2),
        quantize == po.FP8Weight.quantize,
    )
    x, stack = uneven(24, 608, dtype=BF16), po.stack_weights(map(quantize, uneven(12, 64, 608)))
    x[22:] = np.nan

    def product(name):
        return po.grouped_matmul(
            x, stack, sizes, quantize_input=quantize_input, implementation=name
        )

    gathers, got = watch(TokenLoader, "gather"), product(kernel)
    assert relative_error(got, product("xla")) < 0.005
    assert len(gathers) == 1
    monkeypatch.setattr(format_of(stack, quantize_input), "most_raw_tokens", lambda *x, **o: 0)
    jax.clear_caches()
    assert_same_bits(product(kernel), got)
    assert len(gathers) == 1
