"""`marlin_matmul` and `nvfp4_matmul`: against float64, on hard values, and in every tiling."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, E4M3, F16, Case
from pallas_ops.check.command import kernel_error
from pallas_ops.gemm import cases, config, dense_config
from pallas_ops.gemm.config import Config
from pallas_ops.runtime import gpu
from tests.checkpoints import gptq_tensors, random_layer
from tests.support import assert_agree, assert_same_bits, golden, random, relative_error

KERNEL, IS_SLOW_TO_INTERPRET = "pallas and sm80", True

each_half = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])


def assert_product(got, x, w):
    want = np.float64(x) @ np.float64(w)
    assert got.dtype == x.dtype
    assert np.abs(np.float64(got) - want).max() < 0.006 * np.abs(want).max()


def test_an_autogptq_layer(implementation):
    g = golden("gptq", "b4_asym_actorder")
    w, bits = g.pop("w"), int(g.pop("bits"))
    x, weight = random(2, 3, len(w), dtype=F16), po.MarlinWeight.from_gptq(**g, bits=bits)
    assert_product(po.marlin_matmul(x, weight, implementation=implementation), x, w)


def test_a_flashinfer_weight_with_swizzled_scales(implementation):
    g = golden("nvfp4", "ragged")
    weight = po.NVFP4Array(g["packed"], g["scales_swizzled"], g["global_scale"], is_swizzled=True)
    x = random(weight.shape[1], dtype=BF16)
    assert_product(po.nvfp4_matmul(x, weight, implementation=implementation), x, g["dequant"].T)


@each_half
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_every_integer_weight_is_exact(bits, is_symmetric, dtype, kernel):
    """An identity matrix reads the weights out. The scales span all that is promised."""
    layer = random_layer(64, 64, bits, 64)
    exponents = np.linspace(-93, 24, 64) if dtype == BF16 else np.linspace(-22, 6.5, 64)
    layer = layer._replace(scales=((-1) ** np.arange(64) * 2**exponents)[None].astype(dtype))
    tensors = gptq_tensors(layer, bits, "gptq") | ({"qzeros": None} if is_symmetric else {})
    weight = po.MarlinWeight.from_gptq(**tensors, bits=bits)
    got = po.marlin_matmul(np.eye(64, dtype=dtype), weight, implementation=kernel)
    np.testing.assert_array_equal(np.float32(got), np.float32(weight.dequantize(dtype)))


@each_half
def test_every_nvfp4_code_and_scale_is_exact(dtype, kernel):
    scales = np.arange(256, dtype=np.uint8)[:, None]
    packed = np.tile(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]), (256, 1))
    weight = po.NVFP4Array(packed, scales.view(E4M3), 4.0)
    got = po.nvfp4_matmul(np.eye(16, dtype=dtype), weight, implementation=kernel)
    want = po.dequantize_nvfp4(weight, dtype, implementation="xla").T
    np.testing.assert_array_equal(np.float32(got), np.float32(want))


@pytest.mark.parametrize("columns", [48, 192])
def test_gates_and_ups_that_share_a_tile(columns, kernel):
    x, weight = random(2, 3, 64, dtype=BF16), po.MarlinWeight.quantize(random(64, columns) / 8)
    ending = {"gated": True, "residual": random(2, 3, columns // 2, dtype=BF16, seed=1)}
    got, want = (
        np.float32(po.marlin_matmul(x, weight, **ending, implementation=name))
        for name in (kernel, "xla")
    )
    assert np.linalg.norm(got - want) < 0.006 * np.linalg.norm(want)


def test_a_nan_stays_in_its_token(kernel):
    x, weight = random(3, 192, dtype=BF16), po.MarlinWeight.quantize(random(192, 64))
    x[1, 100] = np.nan
    is_nan = np.isnan(np.float32(po.marlin_matmul(x, weight, implementation=kernel)))
    assert is_nan.sum(1).tolist() == [0, 64, 0]


def test_an_order_out_of_range_is_clamped(implementation):
    weight = replace(po.MarlinWeight.quantize(random(64, 64)), rows=64)
    x, wild = random(2, 64, dtype=BF16), np.arange(64) * 2 - 30
    got = po.marlin_matmul(x, replace(weight, perm=wild), implementation=implementation)
    assert_agree(got, po.marlin_matmul(x[:, wild.clip(0, 63)], weight, implementation="xla"))


def product(op, k, n, **options):
    arguments = getattr(cases, op.replace("matmul", "product"))
    return Case(getattr(cases, op), "", partial(arguments, k=k, n=n, **options))


@pytest.mark.parametrize("op", ["marlin_matmul", "nvfp4_matmul"])
@pytest.mark.parametrize(
    ("tokens", "forced"),
    [(13, Config(16, 2, 2, 2, 128, 2)), (77, Config(8, 1, 1, 1, 128, 2))],
    ids=["stages come round", "bands of tokens"],
)
@pytest.mark.slow
def test_what_only_large_shapes_choose(op, tokens, forced, kernel, monkeypatch):
    monkeypatch.setattr(dense_config, "choose", lambda problem: forced)
    k, n = (640, 320) if tokens == 13 else (128, 72)
    assert kernel_error(product(op, k, n), kernel, tokens) <= 1


def test_a_tile_twice_as_wide_as_the_result(kernel, monkeypatch):
    monkeypatch.setattr(dense_config, "choose", lambda problem: Config(8, 1, 2, 1, 128, 1))
    assert kernel_error(product("marlin_matmul", 128, 64), kernel, 3) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["marlin_matmul", "nvfp4_matmul"])
@pytest.mark.parametrize(
    ("tokens", "k", "n"),
    [
        (1, 10944, 2048),
        (20, 10944, 2048),
        (16, 4096, 28672),
        (47, 4096, 14336),
        (9, 8192, 1024),
        (128, 8192, 1024),
        (1100, 4096, 14336),
        (77, 192, 576),
    ],
)
def test_real_shapes(op, tokens, k, n):
    """Against f32 proper. Tensor cores truncate as they add, so the reference's sums drift too."""
    case = product(op, k, n, **({"group_size": 64} if op == "marlin_matmul" else {}))
    inputs, function = jax.device_put(case.draw(tokens)), jax.jit(case.function("pallas"))
    arrays = inputs["codes"], inputs["weight_scales"]
    if op == "marlin_matmul":
        w = po.MarlinWeight(*arrays, group_size=64).dequantize(BF16)
    else:
        w = po.dequantize_nvfp4(po.NVFP4Array(*arrays, inputs["global_scale"]), jnp.float32).T
    want = np.asarray(
        jnp.matmul(*(x.astype(jnp.float32) for x in (inputs["x"], w)), precision="highest")
    )
    first = function(inputs)
    np.testing.assert_allclose(np.float32(first), want, rtol=2**-8, atol=1e-4 * want.std())
    for _ in range(10):
        assert_same_bits(function(inputs), first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "forced"),
    [
        (3, Config(8, 1, 1, 1, 256, 3, 2, 2)),
        (13, Config(16, 1, 2, 2, 128, 2, 4, 2)),
        (100, Config(56, 1, 2, 1, 128, 2, 3, 2)),
        (111, Config(112, 1, 2, 1, 128, 2, 3)),
        (70, Config(40, 2, 2, 1, 128, 2, 2)),
        (64, Config(64, 1, 1, 2, 128, 2, 2)),
    ],
)
def test_every_block_of_a_cluster_adds_up_its_own_strips(tokens, forced, monkeypatch):
    monkeypatch.setattr(dense_config, "choose", lambda problem: forced)
    x, weight = random(tokens, 1536, dtype=BF16), po.MarlinWeight.quantize(random(1536, 640) / 40)
    residual = random(tokens, 640 // forced.matrices, dtype=BF16, seed=1)
    run = partial(po.marlin_matmul, x, weight, gated=forced.matrices == 2, residual=residual)
    assert relative_error(run(implementation="pallas"), run(implementation="xla")) < 0.006


@pytest.mark.parametrize("bits", [4.125, 4.5, 9])
@pytest.mark.parametrize("least_rows", [64, 128])
def test_every_size_on_any_number_of_sms_leaves_no_block_idle(bits, least_rows, monkeypatch):
    sizes = np.int64(2 ** np.random.default_rng(0).uniform(0, 17, (200, 3)))
    for sms, (tokens, rows, columns) in enumerate(sizes, 1):
        monkeypatch.setattr(gpu, "sm_count", lambda sms=sms: sms)
        problem = config.Problem(int(tokens), int(rows), int(columns), bits, least_rows)
        chosen = dense_config.choose(problem)
        assert (chosen.split_k - 1) * chosen.steps(problem) * chosen.tile_k < rows


@pytest.mark.parametrize(
    ("matmul", "weight"),
    [
        (po.marlin_matmul, lambda w: po.MarlinWeight.quantize(w)),
        (po.nvfp4_matmul, lambda w: po.quantize_nvfp4(w.T)),
    ],
    ids=["marlin", "nvfp4"],
)
class TestBoth:
    def test_the_gradient(self, matmul, weight, implementation):
        x, weight = random(2, 64, dtype=BF16), weight(random(64, 64))
        w = matmul(np.eye(64, dtype=np.float32), weight, implementation="xla")
        pullback = jax.vjp(partial(matmul, weight=weight, implementation=implementation), x)[1]
        assert_product(pullback(jnp.asarray(x))[0], x, w.T)

    def test_a_scan_over_stacked_weights(self, matmul, weight, implementation):
        x, stack = random(2, 64, dtype=BF16), jax.vmap(weight)(random(2, 64, 64))
        _, got = jax.lax.scan(
            lambda _, w: (None, matmul(x, w, implementation=implementation)), None, stack
        )
        assert_agree(got[1], matmul(x, jax.tree.map(lambda a: a[1], stack), implementation="xla"))

    def test_bad_arguments(self, matmul, weight):
        x, weight = random(2, 64), weight(random(64, 64))
        with pytest.raises(TypeError, match=r"weight must be of type \w+, got ndarray"):
            matmul(x, x)
        with pytest.raises(ValueError, match=r"must have .*(64|32).*got"):
            matmul(x[:, :32], weight)
        with pytest.raises(ValueError, match="takes bf16 or f16, not f32"):
            matmul(x, weight, implementation="pallas")


@pytest.mark.parametrize("sms", [1, 3, 11, 12, 13])
def test_split_k_is_weighed_on_a_slice_of_a_gpu(sms, monkeypatch):
    monkeypatch.setattr(gpu, "sm_count", lambda: sms)
    assert dense_config.choose(config.Problem(1, 8192, 64, bits=4.125)).split_k == min(sms, 4)
