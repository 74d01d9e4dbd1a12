"""`varlen_attention` on golden vectors and hard inputs, in each of its kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import pallas_ops as po
from pallas_ops.attention.cases import packed
from pallas_ops.check.case import BF16, F32, Case
from pallas_ops.check.command import kernel_error
from pallas_ops.check.compare import error_of_averages
from tests.support import golden, random

IS_SLOW_TO_INTERPRET = True

on_gpu = [pytest.param(name, marks=pytest.mark.gpu) for name in ("pallas", "triton", "pallas:sm80")]
everywhere = pytest.mark.parametrize(
    "name",
    [
        pytest.param("xla", marks=pytest.mark.reference),
        pytest.param("interpret", marks=pytest.mark.interpret),
        pytest.param("interpret:sm80", marks=pytest.mark.interpret),
        *on_gpu,
    ],
)


@pytest.mark.parametrize("name", ["xla", on_gpu[1]])
@pytest.mark.parametrize("kind", ["global", "local", "global_rope", "local_rope"])
def test_f32_matches_modernbert(kind, name):
    g = golden("encoder_attention")
    q, k, v = np.float32(g["qkv"]).reshape(len(g["qkv"]), 3, -1, 64).swapaxes(0, 1)
    layer, _, rope = kind.partition("_")
    got = po.varlen_attention(
        q,
        k,
        v,
        g["cu"],
        window=int(g["window"]) if layer == "local" else -1,
        rope_cache=po.rope_cache(128, 64, theta=g[f"theta_{layer}"]) if rope else None,
        implementation=name,
    )
    np.testing.assert_allclose(got.reshape(len(q), -1), g[f"out_{kind}"], atol=2e-5, rtol=2e-5)


def attend(values, offsets, name, q=0, k=0, **options):
    """One head whose rows are constant. The shapes are always the same, to compile once."""
    values, offsets = np.resize([*values, *[np.nan] * 6], 6), [*offsets, -1, -1][:4]
    q, k, v = (
        np.broadcast_to(np.reshape(x, (-1, 1, 1)), (6, 1, 64)).astype(BF16) for x in (q, k, values)
    )
    out, lse = po.varlen_attention(
        q, k, v, offsets, return_lse=True, implementation=name, **options
    )
    return np.float32(out[:, 0, 63]), np.asarray(lse[:, 0])


@everywhere
@pytest.mark.parametrize(
    ("values", "offsets", "want"),
    [
        ([1], [0, 1], [1, 0, 0, 0, 0, 0]),
        ([1, 3], [0, 1, 2], [1, 3, 0, 0, 0, 0]),
        ([1, 3, 5], [0, 3], [1, 2, 4, 0, 0, 0]),
        ([np.nan, 3, 5, np.nan, 7], [1, 3, 4, 5], [0, 3, 4, np.nan, 7, 0]),
        ([2] * 6, [0, 0, 0], [0] * 6),
        ([1, 3, 5, 7, 9, 11], [-5, 4, 2, 99], [1, 2, 4, 6, 9, 10]),
    ],
    ids=["NaN in padding", "apart", "window", "NaN beside", "no keys", "wild offsets"],
)
def test_worked_examples(values, offsets, want, name):
    out, lse = attend(values, offsets, name, window=(1, 0))
    np.testing.assert_array_equal(out, want)
    np.testing.assert_array_equal(lse == -np.inf, np.equal(want, 0))


@everywhere
@pytest.mark.parametrize("k", [-90, 90])
def test_huge_scores(k, name):
    out, lse = attend([1], [0, 1], name, q=90, k=k, window=(1, 0))
    np.testing.assert_allclose(out[0], 1, atol=2**-8)
    np.testing.assert_allclose(lse[0], 90 * k * 8, rtol=1e-6)


@everywhere
def test_a_position_past_the_rope_table_gives_nan(name):
    out, _ = attend([1] * 5, [0, 2, 5], name, causal=True, rope_cache=po.rope_cache(2, 64))
    np.testing.assert_array_equal(out, [1, 1, 1, 1, np.nan, 0])


@everywhere
@pytest.mark.parametrize(
    ("dim", "options"), [(64, {"window": (70, 5)}), (128, {"causal": True})], ids=str
)
def test_unaligned_sequences_match_jax_s_own(dim, options, name):
    """They are long enough for several tiles, and for the rings of shared memory to come round."""
    offsets = [0, 1, 130, 130, 421]
    q, k, v = (random(430, heads, dim, dtype=BF16, seed=i) for i, heads in enumerate((2, 1, 1)))
    got = po.varlen_attention(q, k, v, offsets, implementation=name, **options)
    sequence = np.searchsorted(offsets, np.arange(430), "right")
    with jax.default_matmul_precision("highest"):
        want = jax.nn.dot_product_attention(
            *map(np.float32, (q, k, v)),
            mask=(sequence == sequence[:, None])[None],
            is_causal=options.get("causal", False),
            local_window_size=options.get("window"),
        )
    assert error_of_averages(got, want.at[421:].set(0).astype(BF16)) <= 1


@pytest.mark.parametrize("name", on_gpu)
@pytest.mark.parametrize(
    ("tokens", "sequences", "dim", "options"),
    [
        (9000, 1, 128, {"causal": True}),
        (9000, 400, 64, {}),
        (9000, 2500, 64, {}),
        (9000, 20, 64, {"window": 64, "rotary": 64}),
        (5000, 6, 256, {"causal": True, "window": 1000, "out_dtype": F32}),
    ],
    ids=str,
)
def test_real_sizes(tokens, sequences, dim, options, name):
    def arguments(rows):
        return packed(rows, (12, 4), dim, sequences=sequences, **options)

    case = Case(po.varlen_attention, "", arguments, rounds_weights=True)
    assert kernel_error(case, name, tokens) <= 1


def test_derivatives_match_finite_differences():
    def function(q, k, v):
        table = po.rope_cache(8, 4)
        out, lse = po.varlen_attention(
            q, k, v, [0, 3, 7], window=2, rope_cache=table, return_lse=True
        )
        return out, lse[:7]

    arguments = [jnp.asarray(random(8, heads, 8, seed=i)) for i, heads in enumerate((2, 1, 1))]
    check_grads(function, arguments, order=1, eps=4e-3, atol=2e-3, rtol=2e-3)


def test_nan_padding_stays_out_of_the_gradient():
    x = random(4, 1, 8)
    x[2:] = np.nan
    gradient = jax.grad(lambda x: po.varlen_attention(x, x, x, [0, 2]).sum())
    np.testing.assert_allclose(gradient(x), np.pad(gradient(x[:2]), [(0, 2), (0, 0), (0, 0)]), 1e-5)
