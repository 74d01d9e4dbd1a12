"""FP8 and MXFP4 in the GEMMs, and experts in every format, against the dequantised weights."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, E4M3, E5M2, F16
from pallas_ops.gemm import config, dense_config, grouped_config, slabs
from pallas_ops.gemm.formats.fp8 import FP8
from pallas_ops.mosaic import registers
from pallas_ops.quant.api.weight import checked_weight
from pallas_ops.runtime import Check, gpu
from tests.support import QUANTIZERS, assert_agree, random, relative_error, values

KERNEL, IS_SLOW_TO_INTERPRET = "pallas and sm80", True

each_half = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
each_kind = pytest.mark.parametrize("kind", QUANTIZERS)


def read_out(weight, dtype, kernel):
    return np.float32(
        po.linear(np.eye(weight.shape[1], dtype=dtype), weight, implementation=kernel)
    )


def uneven(rows, columns, seed=0):
    """No two rows, and no two blocks of columns, have the same scale."""
    sizes = np.outer(np.geomspace(0.02, 0.2, rows), np.geomspace(0.5, 2, columns))
    return np.float32(random(rows, columns, seed=seed) * sizes)


@each_half
@pytest.mark.parametrize("block", [None, (3, 16)], ids=str)
def test_every_fp8_code_is_exact(block, dtype, kernel):
    """Each code has a row of its own, since a NaN spreads along it."""
    codes = np.tile(np.arange(256, dtype=np.uint8)[:, None], 32)
    scales = np.float32(random(*((86, 2) if block else (256, 1))))
    weight = po.FP8Weight(codes, scales, block=block)
    want = np.float32(weight.dequantize(dtype)).T
    np.testing.assert_array_equal(read_out(weight, dtype, kernel), want)


@pytest.mark.parametrize("stored", [E4M3, E5M2])
def test_ampere_widens_every_pair_of_fp8_codes(stored):
    codes = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    words = np.int32(codes.view(np.uint16)[:, 0]) | 0x5A5A0000
    with (
        gpu.assumed_capability(gpu.AMPERE),
        gpu.is_simulated(True),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(
            registers,
            "constant",
            lambda x, dtype: np.full((len(words), 2), x, dtype).view(np.int32)[:, 0],
        )
        pairs = np.asarray(registers.convert(jnp.asarray(words), stored, jnp.float16))
    np.testing.assert_array_equal(pairs.view(F16).reshape(-1, 2), codes.view(stored).astype(F16))


def test_every_mxfp4_code_and_scale_is_exact(kernel):
    """The last scales overflow, or are NaN. A CPU takes subnormal results for zeros."""
    packed = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (256, 2))
    weight = po.MXFP4Array(packed, np.arange(256, dtype=np.uint8)[:, None])
    got, want = read_out(weight, BF16, kernel), np.float32(weight.dequantize(BF16)).T
    np.testing.assert_allclose(got[:, :253], want[:, :253], rtol=0, atol=2.0**-126)
    assert not np.isfinite(got[:, 253:]).any()
    assert np.isnan(got[:, 255]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 13])
@pytest.mark.parametrize(("strips_per_sm", "split"), [(1, 2), (0.55, 4), (0.25, 6)])
def test_fp8_in_slices_with_a_norm_and_a_residual(strips_per_sm, split, tokens, monkeypatch):
    chosen, choose = [], dense_config.choose
    monkeypatch.setattr(dense_config, "choose", lambda x: chosen.append(choose(x)) or chosen[-1])
    k, n = 2688, 64 * int(strips_per_sm * gpu.sm_count()) + 144
    x, norm, residual = (random(*s, dtype=BF16) for s in [(tokens, k), [k], (tokens, n)])
    weight = po.FP8Weight.quantize(uneven(n, k))
    got = po.linear(x, weight, norm=norm, residual=residual, implementation="pallas")
    normed = np.float32(po.rms_norm(x, norm, implementation="xla"))
    assert relative_error(got, normed @ values(weight).T + np.float32(residual)) < 0.004
    assert {(x.consumers, x.split_k) for x in chosen} == {(1, split)}


def assert_not_rounded(kind, tokens, kernel):
    x, weight = random(tokens, 256, dtype=BF16), QUANTIZERS[kind](uneven(200, 256))
    terms = {"bias": random(200), "residual": random(tokens, 200), "out_dtype": jnp.float32}
    got, want = (po.linear(x, weight, **terms, implementation=name) for name in (kernel, "xla"))
    assert got.dtype == jnp.float32
    assert relative_error(got, want) < 1e-5


@each_kind
@pytest.mark.parametrize("tokens", [1, 11])
def test_a_result_in_f32(kind, tokens, kernel):
    assert_not_rounded(kind, tokens, kernel)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("name", ["pallas", "pallas:sm80"])
def test_many_tokens_in_f32(kind, name):
    assert_not_rounded(kind, 530, name)


@each_half
@pytest.mark.parametrize("block", [(128, 128), (1, 64), (48, 80), "tensor"], ids=str)
def test_fp8_blocks_that_end_short(block, dtype, kernel):
    x, w = random(3, 328, dtype=dtype), uneven(200, 328)
    if block == "tensor":
        weight = po.FP8Weight((64 * w).astype(E4M3), np.float32(1 / 64))
    else:
        weight = po.FP8Weight.quantize(w, block=block)
    got = po.linear(x, weight, implementation=kernel)
    assert relative_error(got, np.float32(x) @ values(weight).T) < 0.004


@pytest.mark.parametrize(("tokens", "block"), [(3, (128, 128)), (70, (48, 80)), (3, None)], ids=str)
def test_fp8_in_whole_tiles_that_a_stage_overhangs(tokens, block, kernel):
    """The up begins in the middle of a strip, and each code's place in its tile matters."""
    x, weight = (
        random(tokens, 640, dtype=BF16),
        po.FP8Weight.quantize(uneven(208, 640), block=block),
    )
    assert FP8.of(weight, BF16).is_tiled
    got, want = (po.linear(x, weight, gated=True, implementation=name) for name in (kernel, "xla"))
    assert relative_error(got, want) < 0.006


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("n", "block"), [(1024, (4, 2)), (712, (3, 2)), (512, (4, 1))], ids=str)
def test_several_waves_of_small_groups(kind, n, block, kernel, monkeypatch):
    chosen, choose = [], grouped_config.choose_sm90
    monkeypatch.setattr(gpu, "sm_count", lambda: 6)
    monkeypatch.setattr(
        grouped_config, "choose_sm90", lambda x: chosen.append(choose(x)) or chosen[-1]
    )
    stack = po.stack_weights(QUANTIZERS[kind](uneven(n, 640, seed)) for seed in range(3))
    x, sizes = random(15, 640, dtype=BF16), [2, 9, 4]
    got = po.grouped_matmul(x, stack, sizes, implementation=kernel)
    want = np.einsum("tk,tnk->tn", np.float32(x), values(stack)[np.repeat([0, 1, 2], sizes)])
    assert relative_error(got, want) < 0.004
    assert [(x.consumers, x.slots) for x in chosen] == [block] * ("sm80" not in kernel)


@each_kind
@pytest.mark.parametrize("sizes", [[3, 0, 14], [150, 0, 70]], ids=["few", "many"])
def test_experts_read_only_their_own_codes_and_scales(kind, sizes, kernel):
    """The empty expert is NaN, and so is the last one for the rows that are left over."""
    stack = po.stack_weights(QUANTIZERS[kind](uneven(136, 160, seed)) for seed in range(4))
    x, want = random(sum(sizes) + 3, 160, dtype=BF16), values(stack)[np.repeat([0, 1, 2], sizes)]

    def spoilt(leaf):
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.at[1::2].set(np.nan if is_float else ~leaf.dtype.type(0))

    got = po.grouped_matmul(x, jax.tree.map(spoilt, stack), [*sizes, 0], implementation=kernel)
    assert relative_error(got[:-3], np.einsum("tk,tnk->tn", np.float32(x[:-3]), want)) < 0.004
    assert not np.float32(got[-3:]).any()


@pytest.mark.reference
@each_kind
@pytest.mark.parametrize("columns", [1024, 200])
def test_slabs_give_what_the_whole_weight_does(kind, columns, monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB", 2**15)
    x, weight = random(9, 128, dtype=BF16), QUANTIZERS[kind](uneven(columns, 128))
    bias, residual = random(columns), random(9, columns // 2, dtype=BF16)
    checked = checked_weight(Check("linear"), "weight", weight)
    run = jax.jit(partial(slabs.linear, gated=True, out_dtype=BF16))
    assert_agree(
        run(x, [checked], residual, [bias]),
        po.linear(x, weight, bias, gated=True, residual=residual),
    )
    assert ("dynamic_update_slice" in str(run.trace(x, [checked], residual, [bias]).jaxpr)) == (
        columns == 1024
    )


def test_a_gate_and_an_up_in_different_formats(kernel):
    x, bias = random(3, 128, dtype=BF16), random(128)
    pair = QUANTIZERS["int4"](uneven(64, 128)), QUANTIZERS["mxfp4"](uneven(64, 128, seed=1))
    got, want = (po.linear(x, pair, bias, implementation=name) for name in (kernel, "xla"))
    assert relative_error(got, want) < 0.006


X, W = jax.ShapeDtypeStruct((4, 128), BF16), np.ones((64, 128), np.float32)


@pytest.mark.parametrize(
    ("kind", "arch", "name"),
    [("mxfp4", "sm_90", "sm90"), ("fp8 blocks", "sm_90", "sm90"), ("int4", "sm_80", "sm80")],
)
def test_each_card_has_a_kernel_by_default(kind, arch, name):
    weight = QUANTIZERS[kind](W)
    [default] = po.explain(po.linear, X, weight, arch=arch)
    assert default.kernel == f"pallas:{name}"


def test_what_no_kernel_takes_is_refused_by_name():
    linear, fp8 = partial(po.linear, implementation="pallas"), po.FP8Weight.quantize(W)
    x, int4 = np.ones((4, 128), BF16), po.stack_weights([po.MarlinWeight.quantize(W.T)])
    with pytest.raises(ValueError, match="only Hopper's kernel quantises its input"):
        linear(x, fp8, quantize_input=True, implementation="pallas:sm80")
    with pytest.raises(ValueError, match="blocks of 64n x 128"):
        linear(x, po.FP8Weight.quantize(W, block=(1, 128)), quantize_input=True)
    with pytest.raises(ValueError, match="blocks that are a multiple of 16 wide"):
        linear(x, po.FP8Weight.quantize(W, block=(8, 8)))
    with pytest.raises(ValueError, match="f16 lacks the range"):
        linear(x.astype(F16), po.quantize_mxfp4(W))
    reordered = replace(int4, perm=np.arange(128)[None], rows=128)
    with pytest.raises(ValueError, match="no experts with act-order"):
        po.grouped_matmul(x, reordered, [4], implementation="pallas")


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (9, 0)], ids=str)
def test_every_grouped_tiling_has_two_stages(capability):
    sizes = np.int64(2 ** np.random.default_rng(0).uniform(0, [17, 11, 14, 15], (200, 4))).tolist()
    storages = [config.Storage(16), config.Storage(9, 128), config.Storage(4.125)]
    storages += [config.Storage(4.5, 128), config.Storage(8, 128)]
    choosers = [grouped_config.choose_sm80, grouped_config.choose_sm90][
        : 1 + (capability == gpu.HOPPER)
    ]
    with gpu.assumed_capability(capability):
        for size in sizes:
            problems = [grouped_config.GroupedProblem(*size, 2, storage) for storage in storages]
            assert min(choose(x).stages for choose in choosers for x in problems) >= 2
