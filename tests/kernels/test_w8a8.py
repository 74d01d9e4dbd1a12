"""FP8 weights times FP8 tokens on the tensor cores, against the reference's formula."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, E4M3, F16, Case
from pallas_ops.check.command import kernel_error
from pallas_ops.gemm import config, dense_config
from tests.kernels.w8a8_tiles import TILES, each_tile_and_epilogue, leave_only, product
from tests.support import random, relative_error

IS_SLOW_TO_INTERPRET = True

KINDS = {
    "blocks": po.FP8Weight.quantize,
    "channels": partial(po.FP8Weight.quantize, block=None),
    "static": lambda w: po.FP8Weight((9 * w).astype(E4M3), np.float32(0.1), np.float32(0.03)),
}


def uneven(*shape, dtype=np.float32, seed=0):
    """No two rows, and no two blocks of columns, have the same scale."""
    sizes = np.outer(np.geomspace(0.2, 2, shape[-2]), np.geomspace(0.5, 2, shape[-1]))
    return (random(*shape, seed=seed) * sizes).astype(dtype)


def assert_follows_the_formula(op, kernel, *arguments, **options):
    """Tokens that land on a tie may round either way. Unrounded ones would be 2% to 3% off."""
    run = partial(op, *arguments, **options, quantize_input=True)
    got, want = (jax.jit(partial(run, implementation=name))() for name in (kernel, "xla"))
    assert relative_error(got, want) < 0.008


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "dtype"), [(2, BF16), (9, BF16), (150, F16)])
def test_blocks_that_end_short(kind, tokens, dtype, kernel):
    x, weight = uneven(tokens, 328, dtype=dtype), KINDS[kind](uneven(200, 328, seed=1))
    assert_follows_the_formula(po.linear, kernel, x, weight, random(200))


@pytest.mark.parametrize("is_pair", [False, True], ids=["joined", "pair"])
def test_a_whole_epilogue(is_pair, kernel):
    pair = tuple(KINDS["blocks"](uneven(128, 256, seed=i) / 16) for i in (1, 2))
    weight = pair if is_pair else po.concatenate_weights(pair)
    x, norm, residual = (random(*shape, dtype=BF16) for shape in [(40, 256), [256], (40, 128)])
    assert_follows_the_formula(
        po.linear, kernel, x, weight, norm=norm, gated=True, residual=residual
    )


@pytest.mark.parametrize("by_token", [False, True])
def test_a_result_in_f32(by_token, kernel, monkeypatch):
    tiles = config.Config(64, 1 + by_token, 2, 1, 64, 2, by_token=by_token)
    monkeypatch.setattr(dense_config, "choose", lambda problem: tiles)
    x, weight = uneven(70, 256, dtype=BF16), KINDS["blocks"](uneven(136, 256, seed=1))
    assert_follows_the_formula(po.linear, kernel, x, weight, out_dtype=np.float32)


@pytest.mark.parametrize("epilogue", ["residual", "gated", "channels", "f32"])
def test_a_last_tile_that_begins_early(epilogue, kernel, monkeypatch):
    leave_only("128x128x128", monkeypatch)
    case = Case(po.linear, "", lambda _: product(epilogue, 141, 256, 128), rounds_weights=True)
    assert kernel_error(case, kernel, 1) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("tile", TILES)
def test_tiles_that_overlap_agree_on_every_bit(tile, monkeypatch):
    """A token's result does not depend on its row in a tile."""
    leave_only(tile, monkeypatch)
    x, weight = uneven(768, 4096, dtype=BF16), KINDS["blocks"](uneven(1024, 4096, seed=1))
    run = partial(po.linear, weight=weight, quantize_input=True, implementation="pallas")
    np.testing.assert_array_equal(run(x[3:408]), run(x)[3:408])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(33, 128, 64), (200, 1152, 520), (1530, 4224, 8200)], ids=["one", "uneven", "waves"]
)
@each_tile_and_epilogue
def test_every_tile_by_token(tile, epilogue, shape, monkeypatch):
    leave_only(tile, monkeypatch)
    case = Case(po.linear, "", lambda _: product(epilogue, *shape), rounds_weights=True)
    assert kernel_error(case, "pallas", 1) <= 1


def test_a_norm_quantises_its_own_result(kernel):
    x, weight = uneven(3, 1152, dtype=BF16), KINDS["blocks"](uneven(64, 1152, seed=1))
    options = {"norm": random(1152, dtype=BF16), "norm_offset": 1.0, "eps": 0.1}
    assert_follows_the_formula(po.linear, kernel, x, weight, **options)


@pytest.mark.parametrize("sizes", [[3, 0, 34], [150, 0, 70]], ids=["few", "many"])
@pytest.mark.parametrize("kind", ["blocks", "channels"])
def test_experts(kind, sizes, kernel):
    stack = po.stack_weights(map(KINDS[kind], uneven(3, 136, 328)))
    stack = replace(stack, scales=stack.scales.at[1].set(np.nan))
    x = uneven(sum(sizes) + 3, 328, dtype=BF16, seed=1)
    assert_follows_the_formula(po.grouped_matmul, kernel, x, stack, np.array(sizes))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_layer_of_experts(tokens, kernel):
    """The second product's tokens are rounded twice, so ties are more frequent."""
    stacks = (
        po.stack_weights(map(KINDS["blocks"], uneven(3, *s) / 9)) for s in [(256, 128), (128, 128)]
    )
    ids = np.arange(2 * tokens).reshape(-1, 2) % 4 - 1
    run = partial(po.fused_moe, random(tokens, 128, dtype=BF16), random(tokens, 2), ids, *stacks)
    got, want = (run(quantize_input=True, implementation=name) for name in (kernel, "xla"))
    assert relative_error(got, want) < 0.6 * relative_error(run(implementation="xla"), want)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 128, 500, 3000])
def test_a_real_shape(tokens):
    weight = KINDS["blocks"](uneven(4096, 7168, seed=1))
    x = random(tokens, 7168).astype(E4M3).astype(BF16)
    x[:, ::128] = 448  # Every scale is then 1, and nothing is rounded.
    got = po.linear(x, weight, quantize_input=True, implementation="pallas")
    assert relative_error(got, np.float32(x) @ np.asarray(weight.dequantize(np.float32)).T) < 0.003
