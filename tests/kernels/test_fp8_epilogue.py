"""The rounding to FP8 between the two products of a layer of experts."""

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16
from pallas_ops.gemm import grouped
from pallas_ops.gemm.formats.w8a8 import W8A8
from tests.kernels.test_w8a8 import KINDS, uneven
from tests.support import random, relative_error


@pytest.mark.parametrize(
    ("tokens", "activation"),
    [
        (9, "silu"),
        *(
            pytest.param(*x, marks=pytest.mark.slow_to_interpret)
            for x in [(130, "silu"), (9, "relu2")]
        ),
    ],
)
def test_an_epilogue_rounds_the_tokens_of_the_next_product(tokens, activation, kernel, monkeypatch):
    """It gives what a launch between the products does. No two blocks have the same scale."""
    shapes = (384 * (1 + (activation == "silu")), 128), (128, 384)
    stacks = [po.stack_weights(map(KINDS["blocks"], uneven(3, *s) / 9)) for s in shapes]
    ids = np.arange(2 * tokens).reshape(-1, 2) % 4 - 1
    arrays = uneven(tokens, 128, dtype=BF16), random(tokens, 2), ids, *stacks
    options = {"activation": activation, "quantize_input": True, "implementation": kernel}
    launches = []

    def counted(x, weight, tokens=W8A8.tokens):
        launches.append(x.shape[1])
        return tokens(x, weight)

    monkeypatch.setattr(W8A8, "tokens", counted)
    got = po.fused_moe(*arrays, **options)
    assert set(launches) == {128}
    monkeypatch.setattr(grouped, "can_round_between", lambda *arguments: False)
    jax.clear_caches()
    assert relative_error(got, po.fused_moe(*arrays, **options)) < 0.002
    assert set(launches) == {128, 384}
    jax.clear_caches()
