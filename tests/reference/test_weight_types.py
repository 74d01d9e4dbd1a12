"""Every weight type: its values against other implementations, and what they all share."""

from functools import partial

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import pallas_ops as po
from tests.checkpoints import gptq_tensors, random_layer
from tests.support import (
    QUANTIZERS,
    assert_same_bits,
    golden,
    import_nnx,
    random,
    relative_error,
    values,
)

pytestmark = pytest.mark.reference

each_type = pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize(
    ("case", "scale", "block"),
    [
        ("block_ue8m0", "weight_scale_inv", (128, 128)),
        ("block_ue8m0", "weight_scale_inv_e8m0", (128, 128)),
        ("block_ragged", "weight_scale", (128, 128)),
        ("channel", "weight_scale", None),
        ("tensor", "weight_scale", None),
    ],
)
def test_fp8_values(case, scale, block):
    g = golden("fp8_weights", case)
    np.testing.assert_array_equal(
        values(po.FP8Weight(g["weight"], g[scale], block=block)), g["dequant"]
    )


@pytest.mark.parametrize(
    "case", ["w4_sym", "w4_asym", "w4_actorder", "w4_channel", "w8_channel", "w8_asym"]
)
def test_packed_integer_values(case):
    g = golden("packed_int", case)
    want, bits, size = g.pop("dequant"), int(g.pop("bits")), int(g.pop("group_size"))
    weight = po.MarlinWeight.from_compressed_tensors(**g, bits=bits, group_size=size)
    np.testing.assert_array_equal(values(weight), want)


def test_mxfp4_values():
    g = golden("fp4_weights", "mxfp4_gpt_oss")
    weight = po.MXFP4Array(g["blocks"].reshape(*g["scales"].shape[:2], -1), g["scales"])
    np.testing.assert_array_equal(values(weight).mT, g["dequant"])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_every_mxfp4_code_under_every_scale(dtype):
    packed = np.tile(np.uint8(np.arange(16) * 17), (256, 1))
    got = po.MXFP4Array(packed, np.uint8(np.arange(256))[:, None]).dequantize(dtype)
    with np.errstate(over="ignore"):
        want = np.float32(E2M1.repeat(2) * 2.0 ** np.arange(-127, 128)[:, None]).astype(dtype)
    assert_same_bits(got[:255], want)
    assert np.isnan(np.float32(got[255])).all()


def test_mxfp4_weights_beyond_the_range_of_f16():
    weight = po.quantize_mxfp4(np.full((8, 32), 2.0**20, np.float32))
    assert po.linear(np.full(32, 2.0**-12, np.float16), weight).tolist() == [2**13] * 8


def test_quantize_mxfp4_clips_nothing():
    w = np.zeros((6, 32), np.float32)
    w[:, 0], w[:, 1] = [6, 6.5, -(2.0**100), 0, np.inf, np.nan], [0.5, 5, 0, 0, 1, 1]
    got = po.quantize_mxfp4(w)
    assert got.scales.ravel().tolist() == [127, 128, 225, 0, 255, 255]
    np.testing.assert_array_equal(values(got)[:4, :2], [[6, 0.5], [6, 4], [-(2.0**100), 0], [0, 0]])


@pytest.mark.parametrize("block", [(128, 128), (1, 64), None])
def test_a_short_last_fp8_block_has_its_own_scale(block):
    w = random(2, 130, 200)
    w[:, 128:, 128:] *= 1000
    weight = po.FP8Weight.quantize(w, block=block)
    assert weight.scales.shape[1:] == {(128, 128): (2, 2), (1, 64): (130, 4), None: (130, 1)}[block]
    assert 0.02 < relative_error(values(weight)[:, :128], w[:, :128]) < 0.03
    assert relative_error(values(weight), w) < 0.03


@pytest.mark.parametrize("kind", ["block", "channel", "static"])
def test_w8a8_follows_its_formula(kind):
    x, w = random(32, 200, seed=1), random(130, 200)
    weight = po.FP8Weight.quantize(w, block=(128, 128) if kind == "block" else None)
    if kind == "static":
        weight = po.FP8Weight(weight.codes, weight.scales, np.float32([0.006]))
    rounded = []
    for run in np.split(x, [128], 1) if kind == "block" else [x]:
        scale = 0.006 if kind == "static" else np.abs(run).max(1, keepdims=True) / 448
        rounded.append(np.float32((run / scale).clip(-448, 448).astype(jnp.float8_e4m3fn)) * scale)
    got = po.linear(x, weight, quantize_input=True)
    assert relative_error(got, np.hstack(rounded) @ values(weight).T) < 1e-3
    assert 0.02 < relative_error(got, po.linear(x, weight)) < 0.05


@each_type
@pytest.mark.parametrize("rows", [(128, 128, 64), (72, 130, 8)], ids=["aligned", "ragged"])
def test_concatenated_parts_keep_their_values(quantize, rows):
    parts = [quantize(random(n, 128, seed=n + i) * 10**i) for i, n in enumerate(rows)]
    joined = po.concatenate_weights(parts)
    np.testing.assert_array_equal(values(joined), np.vstack([values(w) for w in parts]))
    x = random(3, 128)
    np.testing.assert_allclose(po.linear(x, joined), x @ values(joined).T, rtol=1e-4, atol=1e-3)


@each_type
def test_stacks_keep_their_values_and_concatenate(quantize):
    parts = [quantize(random(72, 128, seed=i) * 10**i) for i in range(3)]
    stack, want = po.stack_weights(parts), np.stack([values(w) for w in parts])
    np.testing.assert_array_equal(values(stack), want)
    joined = po.concatenate_weights([stack, po.stack_weights(parts[::-1])])
    np.testing.assert_array_equal(values(joined), np.hstack([want, want[::-1]]))


def gptq(seed, shuffles=False):
    layer = random_layer(128, 64, 4, 32, shuffles, seed)
    tensors = gptq_tensors(layer._replace(scales=layer.scales.astype(jnp.bfloat16)), 4, "gptq_v2")
    return po.MarlinWeight.from_gptq(**tensors, bits=4, checkpoint_format="gptq_v2")


def test_a_stack_of_weights_with_and_without_zero_points_and_act_order():
    parts = [gptq(0), gptq(1, True), po.MarlinWeight.quantize(random(128, 64), group_size=32)]
    np.testing.assert_array_equal(values(po.stack_weights(parts)), [*map(values, parts)])
    with pytest.raises(ValueError, match="concatenate_weights: weights must have one act-order"):
        po.concatenate_weights(parts)


def test_joined_tensor_scales_stay_and_the_largest_input_scale_wins():
    codes = random(4, 8).astype(jnp.float8_e4m3fn)
    joined = po.concatenate_weights(po.FP8Weight(codes, s, s / 4) for s in np.float32([[1], [3]]))
    assert joined.scales.ravel().tolist() == [1] * 4 + [3] * 4
    assert joined.input_scale == 0.75


def test_a_shared_global_scale_stays_a_scalar():
    parts = [po.quantize_nvfp4(random(8, 16, seed=i), 100.0) for i in range(2)]
    assert po.concatenate_weights(parts).global_scale.shape == ()


W, CODES = random(64, 128), random(200, 256).astype(jnp.float8_e4m3fn)
REFUSED = {
    "weights must hold at least one": lambda: po.stack_weights([]),
    "one type, got float32 and MXFP4Array": lambda: po.stack_weights([W, po.quantize_mxfp4(W)]),
    "one K, got 128 and 64": lambda: po.concatenate_weights([W, W.T]),
    "one shape": lambda: po.stack_weights([W, W[1:]]),
    "one number of bits": lambda: po.stack_weights(
        po.MarlinWeight.quantize(W, bits=bits) for bits in (4, 8)
    ),
    "one width of block": lambda: po.concatenate_weights(
        po.FP8Weight.quantize(W, block=block) for block in (None, (128, 128))
    ),
    r"scales must .* or come with block=": lambda: values(po.FP8Weight(CODES, W[:2, :2])),
    r"scales must have shape \(2, 2\)": lambda: values(
        po.FP8Weight(CODES, W[:1, :2], block=[128, 128])
    ),
    "block must be None or": lambda: po.FP8Weight.quantize(W, block=128),
    "rows must be None for a weight whose last block": lambda: po.FP8Weight.quantize(
        W
    ).partition_specs("x"),
    "stack must be None for one matrix": lambda: po.quantize_mxfp4(W).partition_specs(stack="x"),
    "multiple of 32": lambda: po.quantize_mxfp4(W[:, :48]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def assert_same_weight(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bits(got, want)


@each_type
def test_in_flax_serialization(quantize):
    weight = quantize(W)
    blank, stored = jax.tree.map(jnp.zeros_like, weight), flax.serialization.to_bytes({"w": weight})
    assert_same_weight(flax.serialization.from_bytes({"w": blank}, stored)["w"], weight)


@each_type
def test_in_nnx_and_orbax(quantize, tmp_path):
    nnx = import_nnx()

    class Projection(nnx.Module):
        def __init__(self, weight):
            self.weight = nnx.Param(weight)

        def __call__(self, x):
            return po.linear(x, self.weight)

    weight, x = quantize(W), random(2, 128)
    blank = jax.tree.map(jnp.zeros_like, weight)
    got = nnx.jit(Projection.__call__)(Projection(weight), x)
    assert relative_error(got, po.linear(x, weight)) < 1e-6
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(Projection(weight)))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", nnx.state(Projection(blank)))
    assert_same_weight(state, nnx.state(Projection(weight)))


@each_type
def test_a_backward_pass_keeps_only_the_packed_weight(quantize):
    weight, x = quantize(random(256, 512)), random(2, 512, dtype=jnp.bfloat16)
    y, pullback = jax.vjp(partial(po.linear, weight=weight), x)
    assert sum(kept.nbytes for kept in jax.tree.leaves(pullback)) < 1.2 * 256 * 512
    assert relative_error(pullback(y)[0], np.float32(y) @ values(weight)) < 0.005
