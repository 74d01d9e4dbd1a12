"""Cases of arbitrary shape. Each shape has its own register layout, which only a GPU exercises."""

from functools import partial

from hypothesis import strategies as st

import pallas_ops as po
from pallas_ops.activation.cases import apart, biased, fused
from pallas_ops.attention.cases import packed, paged
from pallas_ops.check.case import BF16, E4M3, E5M2, F16, F32, Case, most_of, normal
from pallas_ops.gemm import cases as gemm
from pallas_ops.moe import cases as moe
from pallas_ops.norm.cases import add, add_layer, layer, rms
from pallas_ops.quant.cases import codes, dequantize_nvfp4, floats, nvfp4, quantize_nvfp4, scaled
from pallas_ops.rope.cases import cached, joined, rope
from pallas_ops.rows.cases import gathered, typed
from pallas_ops.ternary import cases as ternary

rows = st.integers(1, 19)
_dtypes = st.sampled_from([BF16, F16, F32])
_widths = st.builds(lambda odd, power: odd << power, st.integers(1, 23), st.integers(0, 7))


@st.composite
def _case(draw, op, arguments, **strategies):
    options = {name: draw(strategy) for name, strategy in strategies.items()} | {
        "dtype": draw(_dtypes)
    }
    build, is_padded = partial(arguments, **options), draw(st.booleans())
    label = f"{options}, padded: {is_padded}"
    return Case(op, label, lambda n: build(n, num_rows=most_of(n) if is_padded else None))


@st.composite
def _rope_case(draw, op, arguments, **strategies):
    half = draw(st.sampled_from([1, 3, 4, 12, 16, 32, 40, 64]))
    return draw(
        _case(
            op,
            arguments,
            heads=st.tuples(st.integers(1, 20), st.integers(1, 5)),
            rotary=st.just(2 * half),
            dim=st.sampled_from([2 * half + rest for rest in (0, 2, 32)]),
            **{"interleaved": st.booleans()} | strategies,
        )
    )


def _nvfp4_case(op, arguments):
    def build(width, dtype):
        return Case(op, f"{width} {dtype}", partial(arguments, width=width, dtype=dtype))

    return st.builds(build, st.integers(1, 40).map(lambda n: 16 * n), _dtypes)


@st.composite
def _product_case(draw, op, arguments, step, gated_step=1, **strategies):
    """Rows become up to 133 tokens."""
    gated = draw(st.booleans())
    width = gated_step * draw(st.integers(1, 150 // gated_step)) if gated else draw(_columns)
    options = {name: draw(strategy) for name, strategy in strategies.items()} | {
        "k": step * draw(st.integers(1, 700 // step)),
        "n": width << gated,
        "dtype": draw(_halves),
        "gated": gated,
    }
    more, adds = draw(st.sampled_from([1, 2, 7])), draw(st.booleans())

    def build(rows):
        residual = normal(rows * more, width, dtype=options["dtype"], std=0.1) if adds else None
        return arguments(rows * more, **options, residual=residual)

    label = f"{options}, rows x {more}, residual: {adds}"
    return Case(op, label, build)


@st.composite
def _attention_case(draw, op, arguments, more, **strategies):
    """There are `more` times as many rows."""
    key_heads = draw(st.integers(1, 3))
    options = {name: draw(strategy) for name, strategy in strategies.items()} | {
        "heads": (key_heads * draw(st.integers(1, 3)), key_heads),
        "dtype": draw(_halves),
    }
    return Case(op, str(options), lambda n: arguments(n * more, **options), rounds_weights=True)


@st.composite
def _drawn_case(draw, op, arguments, more=(1,), traits=None, **strategies):
    """There are one of `more` times as many rows."""
    options = {name: draw(strategy) for name, strategy in strategies.items()}
    times = draw(st.sampled_from(more))
    label = f"{options}, rows x {times}"
    return Case(op, label, lambda n: arguments(n * times, **options), **traits or {})


def _in_groups(rows, size, num_groups, top_groups, k, **options):
    top_groups = min(top_groups, num_groups)
    groups = {"num_groups": num_groups, "top_groups": top_groups, "bias": 0.1}
    return moe.scored(rows, size * num_groups, min(k, size * top_groups), **groups, **options)


def _to_ternary_keys(arguments, rows, queries, keys, key_heads, group, dim, dtype, **options):
    heads = key_heads * group, key_heads
    return arguments(1 + rows % 3, queries, keys, heads, dim, dtype, **options)


_halves = st.sampled_from([BF16, F16])
_columns = st.integers(1, 300)
_norm_widths = _widths.filter(lambda width: width > 1)
_fp8 = {"width": st.integers(1, 5).map(lambda n: 128 * n), "transpose_scales": st.booleans()}

_ternary = {
    "queries": st.integers(1, 3) | st.integers(1, 70),
    "keys": st.integers(1, 250),
    "key_heads": st.integers(1, 2),
    "group": st.integers(1, 3),
    "dim": st.integers(8, 256),
    "is_shared": st.booleans(),
    "causal": st.booleans(),
}

CASES = {
    "rms_norm": _case(po.rms_norm, rms, width=_norm_widths),
    "add_rms_norm": _case(po.add_rms_norm, add, width=_norm_widths),
    "layer_norm": _case(
        po.layer_norm, layer, width=_norm_widths.filter(lambda width: width > 2), out_dtype=_dtypes
    ),
    "add_layer_norm": _case(
        po.add_layer_norm, add_layer, width=_norm_widths.filter(lambda width: width > 2)
    ),
    "silu_and_mul": _case(po.silu_and_mul, fused, width=_widths),
    "gelu_and_mul": _case(po.gelu_and_mul, apart, width=_widths, approximate=st.booleans()),
    "bias_act": _case(
        po.bias_act, biased, width=_widths, activation=st.sampled_from(["gelu", "relu"])
    ),
    "silu_and_mul_fp8": _case(po.silu_and_mul_fp8, fused, **_fp8),
    "quantize_fp8": _case(po.quantize_fp8, floats, **_fp8),
    "dequantize_fp8": _case(po.dequantize_fp8, codes, **_fp8),
    "quantize_nvfp4": _nvfp4_case(quantize_nvfp4, scaled),
    "dequantize_nvfp4": _nvfp4_case(dequantize_nvfp4, nvfp4),
    "marlin_matmul": _product_case(
        gemm.marlin_matmul,
        gemm.marlin_product,
        step=4,
        gated_step=64,
        bits=st.sampled_from([4, 8]),
        group_size=st.sampled_from([32, 64, 128, 512, None]),
        scale_dtype=_dtypes,
        has_zeros=st.booleans(),
        has_perm=st.booleans(),
    ),
    "nvfp4_matmul": _product_case(gemm.nvfp4_matmul, gemm.nvfp4_product, step=16),
    "linear": _product_case(po.linear, gemm.linear_product, step=1),
    "gather_rows": _case(po.gather_rows, gathered, width=_widths),
    "add_type_rows": _case(po.add_type_rows, typed, width=_widths),
    "varlen_attention": _attention_case(
        po.varlen_attention,
        packed,
        more=23,
        dim=st.sampled_from([32, 64, 80, 128, 192]),
        sequences=st.integers(1, 9),
        causal=st.booleans(),
        window=st.none() | st.tuples(st.integers(-1, 140), st.integers(-1, 140)),
        rotary=st.sampled_from([0, 32]),
    ),
    "paged_attention": _attention_case(
        po.paged_attention,
        paged,
        more=1,
        dim=st.sampled_from([64, 128, 192]),
        queries=st.integers(1, 8),
        page_size=st.sampled_from([8, 16, 32, 64, 128]),
        pages=st.integers(1, 9),
        stored=st.sampled_from([None, None, E5M2]),
        window=st.none() | st.integers(0, 200),
    ),
    "one step of paged_attention": _attention_case(
        po.paged_attention,
        paged,
        more=1,
        dim=st.sampled_from([32, 64, 96, 128]),
        queries=st.integers(1, 2),
        page_size=st.integers(1, 70),
        pages=st.integers(1, 9),
        stored=st.sampled_from([None, E4M3, E5M2]),
        window=st.none() | st.integers(0, 200),
    ),
    "router_gemm": _drawn_case(
        po.router_gemm,
        moe.projected,
        experts=st.integers(1, 20),
        width=_widths,
        dtype=_dtypes,
        weight_dtype=_dtypes,
        bias=st.booleans(),
    ),
    "norm_and_route": _drawn_case(
        po.norm_and_route,
        moe.normed,
        experts=st.integers(4, 70),
        width=_norm_widths,
        k=st.integers(1, 4),
        dtype=st.just(F32),
        bias=st.booleans(),
    ),
    "topk_softmax": _drawn_case(
        po.topk_softmax,
        moe.scored,
        experts=st.integers(40, 900),
        k=st.integers(1, 40),
        dtype=_dtypes,
        renormalize=st.booleans(),
    ),
    "grouped_topk": _drawn_case(
        po.grouped_topk,
        _in_groups,
        size=st.integers(2, 70),
        num_groups=st.integers(1, 9),
        top_groups=st.integers(1, 5),
        k=st.integers(1, 12),
        dtype=_dtypes,
    ),
    "sort_by_expert": _drawn_case(
        po.sort_by_expert, moe.chosen, (1, 23), experts=st.integers(1, 700), k=st.integers(1, 9)
    ),
    "shared_expert_gate": _case(po.shared_expert_gate, moe.gated, width=_norm_widths),
    "grouped_matmul": _drawn_case(
        po.grouped_matmul,
        gemm.grouped,
        (1, 7, 40),
        groups=st.integers(1, 20),
        k=st.integers(1, 400),
        n=st.integers(1, 300),
        dtype=_halves,
    ),
    "fused_moe": _drawn_case(
        po.fused_moe,
        moe.routed,
        (1, 9),
        {"rounds_weights": True},
        experts=st.integers(1, 20),
        k=st.integers(1, 4),
        width=st.integers(16, 300),
        inner=st.integers(16, 200),
        dtype=_halves,
    ),
    "quantize_ternary": _drawn_case(
        ternary.quantize_ternary,
        ternary.floats,
        dim=st.integers(1, 1024),
        dtype=_dtypes,
        calibration=st.sampled_from(["absmax", "percentile", "meanstd", "manual"]),
        param=st.floats(0, 1, width=16),
    ),
    "ternary_scores": _drawn_case(
        ternary.ternary_scores, partial(_to_ternary_keys, ternary.scored), dtype=_dtypes, **_ternary
    ),
    "ternary_attention": _drawn_case(
        ternary.ternary_attention,
        partial(_to_ternary_keys, ternary.attended),
        traits={"rounds_weights": True},
        dtype=_halves,
        value_dim=st.integers(8, 256),
        is_cache=st.booleans(),
        float_queries=st.booleans(),
        **_ternary,
    ),
    "apply_rope": _rope_case(po.apply_rope, rope),
    "apply_rope_and_cache": _rope_case(
        po.apply_rope_and_cache,
        cached,
        stored=st.sampled_from([None, E4M3, E5M2]),
        value_dim=st.sampled_from([None, 1, 24]),
    ),
    "split_rope_and_cache": _rope_case(
        po.split_rope_and_cache, joined, norms=st.booleans(), interleaved=st.just(False)
    ),
}
