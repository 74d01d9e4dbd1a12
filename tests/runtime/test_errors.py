"""A bad argument is refused while tracing, by an error that names the op and the argument."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po

X, W = jnp.ones((4, 256)), jnp.ones(256)
Q, TABLE, AT = jnp.ones((4, 2, 8)), jnp.ones((16, 8)), jnp.arange(4)
CODES = X.astype(jnp.float8_e4m3fn)
ROPE = Q, Q, AT, TABLE
CACHED = {
    "q": Q,
    "k": Q,
    "v": Q,
    "positions": AT,
    "cache": TABLE,
    "k_cache": Q,
    "v_cache": Q,
    "slots": AT,
}
YARN = {"rope_type": "yarn", "factor": 2.0}
KEY, IDS, PROBS = jax.random.key(0), jnp.zeros((4, 2), jnp.int32), jnp.ones((4, 2, 8))
CHAIN = {"candidates": IDS, "target_probs": PROBS, "uniform": X[:, :2], "uniform_final": W[:4]}
EXPERTS, TRITS = jnp.ones((2, 4, 256)), po.quantize_ternary(Q)
WORDS, FP4 = jnp.zeros((2, 64), jnp.int32), po.quantize_nvfp4(X)


def fp4(**changes):
    return po.dequantize_nvfp4(dataclasses.replace(FP4, **changes), "float32")


def chain(**changes):
    return po.verify_chain_sampling(**CHAIN | changes)


def cached(**changes):
    return po.apply_rope_and_cache(**CACHED | changes)


def packed(**changes):
    return po.varlen_attention(**{"q": Q, "k": Q, "v": Q, "cu_seqlens": AT} | changes)


def paged(**changes):
    arrays = {"q": Q[None], "k_cache": Q[None], "v_cache": Q[None], "page_table": [[0]]}
    return po.paged_attention(**arrays | {"lengths": [4]} | changes)


def layer(**changes):
    arrays = {"x": X, "weights": X[:, :2], "ids": IDS, "gate_up": EXPERTS}
    return po.fused_moe(**arrays | {"down": jnp.ones((2, 256, 2))} | changes)


def in_groups(k=2, **changes):
    return po.grouped_topk(X, k, **{"bias": W, "num_groups": 8, "top_groups": 2} | changes)


def ternary(**changes):
    return po.ternary_attention(**{"q": Q, "keys": TRITS, "v": Q} | changes)


BAD_VALUES = {
    "quantize_ternary: calibration must be one of": lambda: po.quantize_ternary(
        X, calibration="max"
    ),
    "quantize_ternary: param must be given": lambda: po.quantize_ternary(X, calibration="manual"),
    "quantize_ternary: param must be at most 1": lambda: po.quantize_ternary(X, param=70),
    "ternary_scores: keys must be .keys, heads, 4.": lambda: po.ternary_scores(Q[..., :4], TRITS),
    "ternary_attention: keys must have a number of heads": lambda: ternary(q=Q[:, :1]),
    "ternary_attention: keys must have planes of shape": lambda: ternary(
        keys=dataclasses.replace(TRITS, dim=40)
    ),
    "ternary_attention: v must have the axes": lambda: ternary(v=Q[:3]),
    "ternary_attention: offset must come with causal": lambda: ternary(offset=3),
    "ternary_attention: lengths must broadcast": lambda: ternary(lengths=AT),
    "hybrid_attention: k must have shape": lambda: po.hybrid_attention(Q, TRITS, Q[:3], Q),
    "HybridPolicy: mode must be one of": lambda: po.HybridPolicy(mode="fast"),
    "norm_and_route: norm must have shape": lambda: po.norm_and_route(X, X, X, 1),
    "norm_and_route: k must be at most": lambda: po.norm_and_route(X, W, X, len(X) + 1),
    "router_gemm: bias must have shape": lambda: po.router_gemm(X, X, bias=X),
    "router_gemm: weight must be .experts, 256.": lambda: po.router_gemm(X, X.T),
    "topk_softmax: k must be at most the 256 experts, got 257": lambda: po.topk_softmax(X, 257),
    "topk_softmax: k must be positive": lambda: po.topk_softmax(X, 0),
    "topk_softmax: bias must have shape": lambda: po.topk_softmax(X, 1, bias=W[1:]),
    "grouped_topk: num_groups must divide the 256 experts": lambda: in_groups(num_groups=3),
    "grouped_topk: top_groups must be at most the 8 groups": lambda: in_groups(top_groups=9),
    "grouped_topk: k must be at most the 64 experts in top_groups": lambda: in_groups(65),
    "sort_by_expert: ids must be": lambda: po.sort_by_expert(AT, 4),
    "shared_expert_gate: x must have shape": lambda: po.shared_expert_gate(X, X[1:], W),
    "grouped_matmul: group_sizes must have shape": lambda: po.grouped_matmul(X, EXPERTS, AT),
    "grouped_matmul: weights must be .experts, out, 256.": lambda: po.grouped_matmul(X, X, AT),
    "fused_moe: weights must have one or more slots": lambda: layer(weights=W),
    "fused_moe: gate_up must have an even number": lambda: layer(gate_up=EXPERTS[:, :3]),
    "fused_moe: down must have shape": lambda: layer(down=EXPERTS),
    "fused_moe: expert_offset must be from 0": lambda: layer(expert_offset=-1),
    "varlen_attention: k must have the leading axes and the tokens": lambda: packed(k=Q[:2]),
    "varlen_attention: k must have a number of heads that divides": lambda: packed(q=Q[:, :1]),
    "varlen_attention: k must have the head size of q, 8": lambda: packed(k=Q[..., :4]),
    "varlen_attention: v must have the shape of k": lambda: packed(v=Q[:, :1]),
    "varlen_attention: cu_seqlens must have one axis of offsets": lambda: packed(cu_seqlens=IDS),
    "varlen_attention: window must be a number or a pair": lambda: packed(window=(1, 2, 3)),
    "varlen_attention: scale must be at least": lambda: packed(scale=0),
    "varlen_attention: rope_cache must .* at most 8": lambda: packed(rope_cache=X),
    "paged_attention: k_cache must be .pages, page_size, heads, dim": lambda: paged(k_cache=Q),
    "paged_attention: page_table must have a row of pages": lambda: paged(page_table=IDS),
    r"paged_attention: lengths must have shape \(1,\)": lambda: paged(lengths=AT),
    "gather_rows: table must be a matrix": lambda: po.gather_rows(W, AT),
    "add_type_rows: table must have the width of x": lambda: po.add_type_rows(X, TABLE, AT[:3], AT),
    r"add_type_rows: types must have shape \(3,\)": lambda: po.add_type_rows(X, X, AT, AT),
    "decision_features: cu_markers must have shape": lambda: po.decision_features(X, W, AT, AT[1:]),
    r"rms_norm: weight must have shape \(256,\), got \(128,\)": lambda: po.rms_norm(X, W[:128]),
    "rms_norm: x must have at least 1 axes": lambda: po.rms_norm(1.0, W),
    "rms_norm: eps must be at least 0, got -1": lambda: po.rms_norm(X, W, eps=-1),
    "rms_norm: eps must be finite": lambda: po.rms_norm(X, W, eps=float("nan")),
    r"rms_norm: num_rows must .* got shape \(3,\)": lambda: po.rms_norm(X, W, num_rows=AT[:3]),
    "rms_norm: out must come with num_rows": lambda: po.rms_norm(X, W, out=X),
    "rms_norm: out must have shape": lambda: po.rms_norm(X, W, num_rows=1, out=X[:1]),
    "rms_norm: out must have shape .*, got ..56,": lambda: po.rms_norm(X, W, num_rows=1, out=W),
    "add_rms_norm: out must hold 2": lambda: po.add_rms_norm(X, X, W, num_rows=1, out=X),
    "add_rms_norm: residual must have shape": lambda: po.add_rms_norm(X, X[:1], W),
    "dual_rms_norm: x2 must have the leading axes": lambda: po.dual_rms_norm(X, W, X[:2], W),
    "layer_norm: bias must have shape": lambda: po.layer_norm(X, W, X),
    "silu_and_mul: x must have an even width": lambda: po.silu_and_mul(X[:, :3]),
    "gelu_and_mul: up must have shape": lambda: po.gelu_and_mul(X, W),
    "bias_act: activation must be one of .* got 'tanh'": lambda: po.bias_act(X, activation="tanh"),
    "silu_and_mul_fp8: x must .* multiple of 128": lambda: po.silu_and_mul_fp8(X[:, :128]),
    r"silu_and_mul_fp8: counts must have shape \(1,\)": lambda: po.silu_and_mul_fp8(
        X[None], counts=AT
    ),
    "counts must come without num_rows": lambda: po.silu_and_mul_fp8(X, counts=1, num_rows=1),
    "quantize_fp8: x must .* multiple of 128": lambda: po.quantize_fp8(X[:, :100]),
    r"dequantize_fp8: scales must have shape \(4, 2\)": lambda: po.dequantize_fp8(
        CODES, X[:2, :4], "float32"
    ),
    "apply_rope: cache must .* at most the head size 8": lambda: po.apply_rope(
        Q, Q, AT, jnp.ones((4, 16))
    ),
    r"apply_rope: cache must .* got shape \(16, 3\)": lambda: po.apply_rope(Q, Q, AT, TABLE[:, :3]),
    "apply_rope: k must": lambda: po.apply_rope(Q, Q[:2], AT, TABLE),
    "apply_rope: positions must broadcast": lambda: po.apply_rope(Q, Q, AT[:3], TABLE),
    "apply_rope_and_cache: v must": lambda: cached(v=Q[:, :1]),
    "apply_rope_and_cache: k_cache must have shape": lambda: cached(k_cache=Q[..., :4]),
    "apply_rope_and_cache: v_cache must have shape": lambda: cached(v_cache=Q[:2]),
    "apply_rope_and_cache: slots must have shape": lambda: cached(slots=0),
    "split_rope_and_cache: qkv must have query heads": lambda: po.split_rope_and_cache(
        Q, AT, TABLE, Q, Q, AT
    ),
    "add_layer_norm: residual must have shape": lambda: po.add_layer_norm(X, X[:1], W),
    r"linear: weight must have shape \[N, 256\]": lambda: po.linear(X, X.T),
    "linear: weight must have an even N to be gated": lambda: po.linear(X, X[:3], gated=True),
    r"linear: norm must have shape \(256,\)": lambda: po.linear(X, X, norm=W[1:]),
    r"linear: residual must have shape \(4, 2\)": lambda: po.linear(X, X, gated=True, residual=X),
    "rope_cache: rotary_dim must be even": lambda: po.rope_cache(8, 7),
    "rope_cache: max_positions must be positive": lambda: po.rope_cache(0, 8),
    "rope_cache: max_positions must be at most": lambda: po.rope_cache(2**40, 8),
    "rope_cache: .* got 'spiral'": lambda: po.rope_cache(8, 8, scaling={"rope_type": "spiral"}),
    "scaling must have 'factor'": lambda: po.rope_cache(8, 8, scaling={"rope_type": "yarn"}),
    "rope_cache: theta must equal": lambda: po.rope_cache(
        8, 8, theta=1e4, scaling=YARN | {"rope_theta": 5e5}
    ),
    "sample: logits must have at least one token": lambda: po.sample(KEY, X[:, :0]),
    "sample: key must be a single key": lambda: po.sample(jax.random.split(KEY, 3), X),
    "sample: temperature must be from 0 to inf, got -1": lambda: po.sample(KEY, X, temperature=-1),
    "sample: temperature must .* got nan": lambda: po.sample(KEY, X, temperature=float("nan")),
    "sample: top_k must be from -1": lambda: po.sample(KEY, X, top_k=-2),
    "sampling_probs: top_p must be from 0 to 1, got 90": lambda: po.sampling_probs(X, top_p=90),
    "sampling_probs: min_p must be from 0 to 1": lambda: po.sampling_probs(X, min_p=[0, 0, 2, 0]),
    r"top_k must broadcast to the row axes \(4,\)": lambda: po.sampling_probs(X, top_k=AT[:3]),
    "verify_chain_greedy: target_tokens must have shape": lambda: po.verify_chain_greedy(IDS, AT),
    "candidates must .* N at least 1": lambda: po.verify_chain_greedy(IDS[:, :0], IDS[:, :0]),
    r"candidates must have fewer than 2\*\*31": lambda: po.verify_chain_greedy(
        *[jnp.zeros((2**30, 2), jnp.int32)] * 2
    ),
    "verify_chain_sampling: fill must fit in int32": lambda: chain(fill=2**31),
    "target_probs must have the axes of candidates": lambda: chain(target_probs=PROBS[:, :1]),
    "target_probs must .* at least one token": lambda: chain(target_probs=PROBS[..., :0]),
    r"draft_probs must have shape \(4, 2, 8\)": lambda: chain(draft_probs=PROBS[:, :1]),
    r"uniform must have shape \(4, 2\)": lambda: chain(uniform=X[:, :1]),
    r"uniform_final must have shape \(4,\)": lambda: chain(uniform_final=0.5),
    "threshold_acc must be at most 1": lambda: chain(threshold_acc=1.5),
    "gptq_marlin_repack: bits must be 4 or 8, got 3": lambda: po.gptq_marlin_repack(WORDS, bits=3),
    "qweight must hold a multiple .* K = 8 and": lambda: po.gptq_marlin_repack(WORDS, bits=8),
    "perm must be empty or have K = 16": lambda: po.gptq_marlin_repack(WORDS, AT, bits=4),
    "awq_marlin_repack: qweight must .* N = 16": lambda: po.awq_marlin_repack(WORDS.T),
    "scales must have a multiple of 64 columns": lambda: po.marlin_permute_scales(X[:, :32]),
    "quantize_nvfp4: x must .* multiple of 16": lambda: po.quantize_nvfp4(X[:, :24]),
    "quantize_nvfp4: global_scale must be from .* got 0": lambda: po.quantize_nvfp4(X, 0),
    r"quantize_nvfp4: global_scale must .* got shape \(4,\)": lambda: po.quantize_nvfp4(X, W[:4]),
    r"array.scales must have shape \(128, 16\)": lambda: fp4(is_swizzled=True),
    "array.packed must have 8 bytes for each block": lambda: fp4(packed=FP4.packed[:, :12]),
    r"swizzled must end in the axes \(128, 16\)": lambda: po.unswizzle_scales(FP4.scales, 4, 16),
}

BAD_TYPES = {
    "ternary_attention: keys must be of type TernaryArray": lambda: ternary(keys=Q),
    "topk_softmax: k must be a static integer": lambda: jax.jit(po.topk_softmax)(X, 2),
    "fused_moe: gate_up must be bfloat16, got float32": lambda: layer(x=X.astype("bfloat16")),
    "rms_norm: x must be bfloat16 or float16 or float32, got int32": lambda: po.rms_norm(AT, W[:4]),
    "linear: weight must be float32, got float16": lambda: po.linear(X, X.astype("float16")),
    "rms_norm: weight must be an array, got NoneType": lambda: po.rms_norm(X, None),
    "rms_norm: eps must be a static number": lambda: jax.jit(po.rms_norm)(X, W, eps=1e-6),
    "rms_norm: num_rows must hold integers": lambda: po.rms_norm(X, W, num_rows=2.0),
    "rms_norm: out must be float32": lambda: po.rms_norm(X, W, num_rows=1, out=X.astype("float16")),
    "layer_norm: out_dtype must be .* got int8": lambda: po.layer_norm(X, W, out_dtype=jnp.int8),
    "dequantize_fp8: q must be float8_e4m3fn": lambda: po.dequantize_fp8(X, X[:, :2], "float32"),
    "dequantize_fp8: dtype must be .* got half-ish": lambda: po.dequantize_fp8(
        CODES, X[:, :2], "half-ish"
    ),
    "apply_rope: positions must hold integers": lambda: po.apply_rope(Q, Q, W[:4], TABLE),
    "apply_rope: interleaved must be a static bool": lambda: po.apply_rope(*ROPE, interleaved="no"),
    "rope_cache: max_positions must be a static integer": lambda: po.rope_cache(8.5, 8),
    "linear: out_dtype must be float32, got float16": lambda: po.linear(X, X, out_dtype="float16"),
    "sample: key must be a PRNG key, got float32": lambda: po.sample(X, X),
    "sample: top_k must hold integers": lambda: po.sample(KEY, X, top_k=0.9),
    "sample: top_p must hold real numbers, got bool": lambda: po.sample(KEY, X, top_p=True),
    "sample: temperature must be an array": lambda: po.sample(KEY, X, temperature=None),
    "sampling_probs: logits must be .* got int32": lambda: po.sampling_probs(IDS),
    "target_probs must be float32, got bfloat16": lambda: chain(
        target_probs=PROBS.astype("bfloat16")
    ),
    "verify_chain_sampling: fill must be a static integer": lambda: chain(fill=0.5),
    "qweight must be int32 or uint32, got int64": lambda: po.awq_marlin_repack(np.int64(WORDS)),
    "dequantize_nvfp4: array must be of type NVFP4Array": lambda: po.dequantize_nvfp4(X, "float32"),
    "array.scales must be float8_e4m3fn or uint8, got float32": lambda: fp4(scales=X[:, :16]),
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values(message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(BAD_VALUES[message])


@pytest.mark.parametrize("message", BAD_TYPES)
def test_bad_types(message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(BAD_TYPES[message])
