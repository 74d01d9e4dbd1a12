"""Which implementation runs, and what `po.explain` says of it."""

import dataclasses
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import pallas_ops as po
from pallas_ops.references import norm as references
from pallas_ops.runtime import Op, choice, dispatch, gpu
from tests.support import assert_agree, random

WIDTH = 4096
MANY_ROWS = jax.ShapeDtypeStruct((4096, WIDTH), jnp.bfloat16)
TOO_WIDE = jax.ShapeDtypeStruct((1, 40000), jnp.bfloat16)


def norm(x, **options):
    return po.rms_norm(x, jnp.ones(x.shape[-1]), **options)


def has_kernel(function, x, platform):
    return (
        "mosaic_gpu" in jax.jit(function).trace(x).lower(lowering_platforms=(platform,)).as_text()
    )


@pytest.mark.parametrize("platform", ["cuda", "cpu", "tpu", "rocm"])
def test_the_default_follows_the_platform_lowered_for(platform):
    assert has_kernel(norm, MANY_ROWS, platform) == (platform == "cuda")
    [decision] = po.explain(norm, MANY_ROWS, platform=platform)
    assert decision.implementation == ("pallas" if platform == "cuda" else "xla")
    assert not decision.is_fallback


def test_the_default_is_xla_where_that_is_faster():
    few_rows = MANY_ROWS.update(shape=(8, WIDTH))
    [decision] = po.explain(norm, few_rows, platform="cuda")
    assert "faster" in decision.reason
    assert not decision.is_fallback
    assert not has_kernel(norm, few_rows, "cuda")
    assert has_kernel(partial(norm, implementation="pallas"), few_rows, "cuda")


@pytest.mark.parametrize(
    ("rows", "name"), [(8, "xla"), (64, "pallas"), (112, "xla"), (256, "pallas")]
)
def test_the_default_for_an_activation_depends_on_its_size(rows, name):
    [decision] = po.explain(po.bias_act, MANY_ROWS.update(shape=(rows, WIDTH)), platform="cuda")
    assert (decision.implementation, decision.is_fallback) == (name, False)


def test_a_fallback_warns_once_and_only_for_a_gpu():
    choice.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not has_kernel(norm, TOO_WIDE, "cpu")
        assert not caught
        for rows in 1, 2:
            assert not has_kernel(norm, TOO_WIDE.update(shape=(rows, 40000)), "cuda")
    [warning] = caught
    assert warning.category is po.FallbackWarning
    assert "rms_norm" in str(warning.message)
    assert "40000 wide" in str(warning.message)
    assert po.explain(norm, TOO_WIDE, platform="cuda")[0].is_fallback


@pytest.mark.parametrize(
    ("name", "width", "message"),
    [
        ("pallas", 64, "needs an NVIDIA GPU.*lowered for cpu"),
        ("pallas", 40000, "40000 wide"),
        ("interpret", 40000, "40000 wide"),
        ("cuda", 64, "no cuda kernel"),
        ("triton", 64, "no triton kernel"),
        ("fastest", 64, "must be None or one of"),
    ],
)
def test_a_named_implementation_runs_or_raises(name, width, message):
    with pytest.raises(ValueError, match=f"rms_norm: .*{message}"):
        norm(jnp.ones((2, width)), implementation=name)


def test_interpret_runs_the_kernel_and_not_the_reference():
    [kernel] = po.norm.api._RMS_NORM.kernels
    doubled = dataclasses.replace(
        kernel, run=lambda x, w, **options: kernel.run(x, 2 * w, **options)
    )
    op = dataclasses.replace(po.norm.api._RMS_NORM, kernels=(doubled,))
    x, options = random(2, 64), {"eps": 1e-6, "weight_offset": 0.0}
    assert_agree(dispatch(op, x, jnp.ones(64), implementation="interpret", **options), 2 * norm(x))


@pytest.mark.parametrize(("capability", "fallbacks"), [((7, 5), 2), ((8, 0), 1), ((8, 9), 0)])
def test_older_gpus(capability, fallbacks, monkeypatch):
    monkeypatch.setattr(gpu, "compute_capability", lambda: capability)
    decisions = po.explain(lambda x: po.quantize_fp8(norm(x)), MANY_ROWS, platform="cuda")
    assert sum(d.is_fallback and "compute capability" in d.reason for d in decisions) == fallbacks


def test_the_context_is_part_of_the_jit_cache_key():
    jitted = jax.jit(norm)
    for name in None, "xla", "pallas", "cuda", None:
        with po.implementation(name):
            assert has_kernel(jitted, MANY_ROWS, "cuda") == (name in (None, "pallas"))


def test_an_argument_overrides_the_context():
    with po.implementation("xla"):
        assert has_kernel(partial(norm, implementation="pallas"), MANY_ROWS, "cuda")


def test_the_context_refuses_an_unknown_name():
    with pytest.raises(ValueError, match="'mosaic'"):
        po.implementation("mosaic")


def test_an_op_with_no_kernel_is_its_reference():
    op, x = Op(references.rms_norm, (), axes="...d, d -> ...d"), random(2, 64)
    with po.implementation("pallas"):
        y = dispatch(op, x, jnp.ones(64), implementation=None)
    assert_agree(y, norm(x))


def test_explain_sees_through_transformations_and_counts_calls():
    def model(x, *, layers):
        for _ in range(layers):
            x = jax.jit(norm)(x)
        return jax.lax.map(jax.checkpoint(jax.vmap(po.silu_and_mul)), x[None])

    explanation = po.explain(model, MANY_ROWS, layers=3, platform="cuda")
    assert [(d.op, d.calls) for d in explanation] == [("rms_norm", 3), ("silu_and_mul", 1)]
    header, first, _ = (line.split() for line in str(explanation).splitlines())
    assert header == ["op", "calls", "shapes", "implementation", "why"]
    assert first[:5] == ["rms_norm", "3", "bf16[4096,4096]", "f32[4096]", "pallas"]


def test_an_index_that_int32_cannot_hold_is_refused():
    [decision] = po.explain(po.bias_act, MANY_ROWS.update(shape=(2**31,)), platform="cuda")
    assert decision.is_fallback
    assert "2**31" in decision.reason


def decode(**options):
    q, cache = jnp.ones((1, 1, 4, 64), jnp.bfloat16), jnp.ones((2, 16, 1, 64), jnp.bfloat16)
    return po.paged_attention(q, cache, cache, [[0, 1]], [20], **options)


@pytest.mark.parametrize("name", ["pallas:sm90", "pallas:sm80_decode"])
def test_a_kernel_is_chosen_by_its_name(name):
    [decision] = po.explain(decode, implementation=name, arch="sm_90")
    assert (decision.implementation, decision.kernel) == ("pallas", name)
    with po.implementation(name):
        assert name in str(po.explain(decode, arch="sm_90"))


def test_a_name_that_the_op_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(ValueError, match=r"no pallas:sm90 kernel \(it has pallas:sm80\)"):
        norm(jnp.ones((1, 8)), implementation="pallas:sm90")
    with pytest.raises(ValueError, match="implementation must be"):
        decode(implementation="pallas:fast")


def test_explain_answers_for_a_card_that_is_not_there():
    [ampere], [turing] = (po.explain(decode, arch=arch) for arch in ("sm_80", "sm_75"))
    assert (ampere.kernel, ampere.architectures) == ("pallas:sm80_decode", "sm_80+")
    assert po.explain(decode, arch="sm_90a")[0].kernel == "pallas:sm80_decode"
    assert (turing.kernel, turing.is_fallback) == (None, True)
    assert "this GPU has 7.5" in turing.reason
    with pytest.raises(ValueError, match="arch must name an architecture"):
        po.explain(lambda: decode(), arch="hopper")
