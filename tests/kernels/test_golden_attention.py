"""Ragged, merged and latent attention against vectors from other implementations."""

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16, E4M3
from pallas_ops.check.compare import error_of_averages
from tests.support import GOLDEN, assert_same_bits, golden

KERNEL, IS_SLOW_TO_INTERPRET = "pallas and sm80", True
G = golden("ragged_attention")
BITS = np.load(GOLDEN / "ragged_attention.npz")
CACHES = {name: BITS[f"{name}_bf16"].view(BF16) for name in ("k_cache", "v_cache")}
FP8 = {name: BITS[f"{name}_e4m3"].view(E4M3) for name in CACHES}
WINDOW = {"window": int(G["sliding_window"]) - 1}
OPTIONS = {
    "": {},
    "_window": WINDOW,
    "_softcap": {"softcap": G["softcap"]},
    "_sinks": {"sinks": G["sinks"]},
    "_sinks_window": {"sinks": G["sinks"]} | WINDOW,
    "_fp8": FP8 | {"k_scale": G["k_scale"], "v_scale": G["v_scale"]},
    "_tree": {"tree_mask": G["tree_mask"]},
}


def assert_rounded(got, want):
    assert error_of_averages(got, want.astype(got.dtype)) <= 1


@pytest.mark.parametrize("name", OPTIONS)
def test_ragged_attention(name, implementation):
    tables = {"page_table": G["page_table"], "lengths": G["lengths"], "cu_seqlens": G["cu_q"]}
    arguments = CACHES | tables | OPTIONS[name] | {"scale": G["scale"], "return_lse": True}
    out, lse = po.paged_attention(G["q"], **arguments, implementation=implementation)
    assert_rounded(out, G[f"out{name}"])
    if f"lse{name}" in G:
        np.testing.assert_allclose(lse, G[f"lse{name}"], 1e-4, 1e-4)


def test_merging_a_prefix_with_the_rest():
    out, lse = po.merge_attention(G["out_prefix"], G["lse_prefix"], G["out_new"], G["lse_new"])
    np.testing.assert_allclose(out, G["out"], 1e-5, 1e-5)
    np.testing.assert_allclose(lse, G["lse"], 1e-5, 1e-5)


def test_a_part_with_no_keys_adds_nothing_whatever_it_holds():
    empty = np.full((1, 2), np.nan, np.float32), np.float32([-np.inf])
    part = np.float32([[1, 2]]), np.float32([-1e4])
    both = po.merge_attention(*empty, *empty)
    assert_same_bits(both, (np.zeros((1, 2), np.float32), empty[1]))
    assert_same_bits(po.merge_attention(*both, *part), part)
    gradients = jax.grad(lambda x: po.merge_attention(*x)[0].sum())((*empty, *part))
    assert [x.sum() for x in gradients] == [0, 0, 2, 0]


def test_writing_an_fp8_cache():
    slots = np.arange(80).reshape(10, 8)
    for name in "kv":
        empty, rows = np.zeros_like(FP8[f"{name}_cache"]), CACHES[f"{name}_cache"]
        got = po.write_cache(empty, rows, slots, scale=G[f"{name}_scale"])
        np.testing.assert_array_equal(np.float32(got), np.float32(FP8[f"{name}_cache"]))


def test_a_write_saturates_and_skips_slots_and_layers_out_of_range():
    cache, rows = np.zeros((2, 3, 1), E4M3), np.float32([[-1e9], [4], [5], [6]])
    got = po.write_cache(cache, rows, [2, -1, 3, 0], scale=2, layer=0)
    assert np.float32(got).ravel().tolist() == [3, 0, -448, 0, 0, 0]
    assert not np.float32(po.write_cache(cache, rows, [0, 1, 2, 3], layer=-1)).any()


def test_mla_expanded(implementation):
    g = golden("mla", "prefill")
    options = {"cu_seqlens_k": [0, 10], "causal": True, "scale": g["scale"]}
    got = po.varlen_attention(
        g["q"], g["k"], g["v"], [0, 7], **options, implementation=implementation
    )
    assert_rounded(got, g["out"])


def test_mla_absorbed(implementation):
    g, table = golden("mla", "absorbed"), np.array([[2, 0]])
    slots = (table[0, :, None] * 16 + np.arange(16)).ravel()[:19]
    cache = po.write_cache(np.full((3, 16, 576), np.nan, BF16), g["cache"], slots)
    got = po.mla_attention(
        g["q"][None], cache, table, [19], scale=g["scale"], implementation=implementation
    )
    assert_rounded(got[0], g["out"])


def test_an_absorbed_layer_equals_deepseeks_expanded_one():
    g = golden("mla", "layer")
    up_k, up_v = np.split(np.float32(g["kv_b_proj"]).reshape(3, 80, 64), [32], 1)
    q = np.concatenate([np.einsum("thd,hdc->thc", g["q"][..., :32], up_k), g["q"][..., 32:]], -1)
    cache = np.concatenate([g["latent"], g["k_rope"]], -1)[None]
    options = {"scale": g["scale"], "rank": 64, "cu_seqlens": [0, 11], "implementation": "xla"}
    out = po.mla_attention(q, cache, [[0]], [11], **options)
    np.testing.assert_allclose(np.einsum("thc,hdc->thd", out, up_v), g["heads_out"], 1e-4, 1e-5)
