"""Each backward pass against JAX's own gradient of the reference, in f32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import pallas_ops as po
from pallas_ops.attention.cases import packed, padded
from pallas_ops.check.case import BF16, F16, F32, Case, normal
from pallas_ops.gemm.cases import grouped
from pallas_ops.moe.cases import routed
from pallas_ops.references import attention_backward
from pallas_ops.runtime import derivatives
from tests.support import assert_near, assert_same_bits, random

KERNEL, IS_SLOW_TO_INTERPRET = "pallas and sm80", True


def attention(tokens, heads, dim, offsets, dtype=BF16, **options):
    return po.varlen_attention, packed(tokens, heads, dim, dtype, **options) | {
        "cu_seqlens": offsets
    }


def layer(dtype=BF16):
    inputs = routed(9, 4, 2, 128, 64, dtype, activation="gpt_oss", expert_offset=1)
    biases = {"gate_up_bias": normal(4, 128), "down_bias": normal(4, 128)}
    return po.fused_moe, inputs | biases | {"residual": normal(9, 128, dtype=dtype)}


def with_a_pair(gate, up, gate_bias, up_bias, **others):
    return po.fused_moe(gate_up=(gate, up), gate_up_bias=(gate_bias, up_bias), **others)


def paired():
    inputs = layer()[1] | dict.fromkeys(["gate", "up"], normal(4, 64, 128, std=0.1))
    del inputs["gate_up"], inputs["gate_up_bias"]
    return with_a_pair, inputs | dict.fromkeys(["gate_bias", "up_bias"], normal(4, 64))


CALLS = {
    "causal, GQA, lse": attention(90, (3, 1), 64, (2, 9, 9, 83), causal=True, return_lse=True),
    "window, soft-cap, sinks": attention(
        150, (4, 2), 40, (0, 140, 147), F16, window=(20, 3), softcap=1.0, sinks=normal(4, dtype=F32)
    ),
    "rope, wide": attention(40, (1, 1), 192, (0, 7, 38), rotary=32),
    "key offsets": (
        po.varlen_attention,
        {"q": normal(30, 2, 64), "k": normal(70, 1, 64), "v": normal(70, 1, 100), "causal": True}
        | {"cu_seqlens": (0, 9, 12, 28), "cu_seqlens_k": (1, 5, 5, 66)},
    ),
    "cross-attention": (
        po.dot_product_attention,
        padded(2, 20, 45, (2, 2), 64, is_causal=True)
        | {"query_seq_lengths": (20, 7), "key_value_seq_lengths": (11, 45)},
    ),
    "groups": (po.grouped_matmul, grouped(150, 3, 72, 136)),
    "experts": layer(),
    "experts in pairs": paired(),
}
each_call = pytest.mark.parametrize("name", CALLS)


def prepared(op, arguments):
    """A scalar function of the op's float arrays, and those arrays."""
    case = Case(op, "", lambda _: arguments)
    drawn = case.draw(1)
    floats = {k: x for k, x in drawn.items() if jnp.issubdtype(x.dtype, jnp.floating)}

    def loss(floats, implementation):
        results = jax.tree.leaves(case.function(implementation)(drawn | floats))
        finite = (jnp.where(jnp.isfinite(x), x, 0).astype(F32) for x in results)
        return sum((x * random(*x.shape, seed=7)).sum() for x in finite)

    return loss, floats


def in_f32(tree):
    return jax.tree.map(lambda x: x.astype(F32), tree)


@pytest.fixture
def by_the_reference(monkeypatch):
    """Calls a function with no backward pass in any op."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(derivatives, "_takes_backward", lambda *_: False)
            return jax.jit(lambda *x: function(*x))(*arguments)

    return call


@each_call
def test_half_gradients(name, implementation, by_the_reference):
    loss, floats = prepared(*CALLS[name])
    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    want = by_the_reference(jax.grad(partial(loss, implementation="xla")), in_f32(floats))
    assert_near(gradient(floats, implementation), want, 0.008)


@pytest.mark.reference
@each_call
def test_f32_gradients_over_several_blocks(name, by_the_reference, monkeypatch):
    monkeypatch.setattr(attention_backward, "_BLOCK", 16)
    loss, floats = prepared(*CALLS[name])
    gradient, floats = jax.grad(partial(loss, implementation=None)), in_f32(floats)
    assert_near(jax.jit(gradient)(floats), by_the_reference(gradient, floats), 1e-5)


def test_padding_has_no_gradient_whatever_it_holds(implementation):
    loss, floats = prepared(*CALLS["causal, GQA, lse"])
    is_padding = ((np.arange(90) < 2) | (np.arange(90) >= 83))[:, None, None]
    dirty = {k: np.where(is_padding, BF16(np.nan), x) for k, x in floats.items()}
    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    got = gradient(dirty, implementation)
    assert_same_bits(got, gradient(floats, implementation))
    assert not any(np.float32(x)[is_padding.ravel()].any() for x in got.values())


def _second(loss):
    return jax.grad(lambda x: sum(jnp.square(g).sum() for g in jax.grad(loss)(x).values()))


def _twice(x):
    return jax.tree.map(lambda x: jnp.stack([x, x / 2]), x)


TRANSFORMS = {
    "jvp": lambda loss: lambda x: jax.jvp(loss, [x], [x])[1],
    "linearize": lambda loss: lambda x: jax.vmap(jax.linearize(loss, x)[1])(_twice(x)),
    "grad of grad": _second,
    "jvp of grad": lambda loss: lambda x: jax.jvp(jax.grad(loss), [x], [x])[1],
    "grad of jvp": lambda loss: jax.grad(lambda x: jax.jvp(loss, [x], [x])[1]),
    "checkpoint": lambda loss: jax.grad(jax.checkpoint(loss)),
    "vmap of grad": lambda loss: lambda x: jax.vmap(jax.grad(loss))(_twice(x)),
    "grad of vmap": lambda loss: lambda x: jax.grad(lambda x: jax.vmap(loss)(x).sum())(_twice(x)),
    "scan": lambda loss: lambda x: jax.grad(lambda x: jax.lax.map(loss, x).sum())(_twice(x)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "name",
    [
        "window, soft-cap, sinks",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("groups", "experts")),
    ],
)
def test_other_derivatives(name, transform, by_the_reference):
    loss, floats = prepared(*CALLS[name])
    function, floats = TRANSFORMS[transform](partial(loss, implementation=None)), in_f32(floats)
    assert_near(jax.jit(function)(floats), by_the_reference(function, floats), 1e-4)


SPECS = {
    "window, soft-cap, sinks": dict.fromkeys("qkv", P(None, "x")) | {"sinks": P("x")},
    "groups": {"x": P(), "weights": P(None, "x")},
    "experts": dict.fromkeys(["gate_up", "down", "gate_up_bias", "down_bias"], P("x")),
    "experts in pairs": dict.fromkeys(["gate", "up"], P(None, "x")) | {"down": P(None, None, "x")},
}


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", SPECS)
def test_sharded_gradients(name, axis_type):
    loss, floats = prepared(*CALLS[name])
    gradient, floats = jax.jit(jax.grad(partial(loss, implementation=None))), in_f32(floats)
    want = gradient(floats)
    with jax.set_mesh(jax.make_mesh([2], ["x"], (axis_type,), devices=jax.devices("cpu")[:2])):
        sharded = {k: jax.device_put(x, SPECS[name].get(k, P())) for k, x in floats.items()}
        assert_near(gradient(sharded), want, 1e-5)


def test_attention_saves_only_its_output_and_log_sum_exp():
    q, k = random(64, 4, 32, dtype=BF16), random(64, 1, 32, dtype=BF16)
    attend = partial(po.varlen_attention, cu_seqlens=np.array([0, 64]))
    saved = jax.tree.leaves(jax.vjp(attend, *map(jnp.asarray, (q, k, -k)))[1])
    assert sum(x.nbytes for x in saved) <= 2 * q.nbytes + 2 * k.nbytes + 4 * 64 * 4 + 8


@pytest.mark.parametrize(
    ("name", "op"),
    [("cross-attention", "attention_backward"), ("experts", "grouped_matmul_backward")],
)
def test_explain_shows_the_backward_op(name, op):
    loss, floats = prepared(*CALLS[name])
    for asked, kernel in (
        (None, "pallas:sm90"),
        ("xla", None),
        *((f"pallas:sm{n}",) * 2 for n in (80, 90)),
    ):
        decisions = po.explain(jax.grad(loss), floats, asked, platform="cuda")
        assert {(d.kernel, d.is_fallback) for d in decisions if d.op == op} == {(kernel, False)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pallas:sm90", "pallas:sm80"])
@pytest.mark.parametrize(
    "call",
    [
        attention(3000, (16, 8), 128, (0, 1, 700, 2950), causal=True),
        attention(1500, (2, 2), 256, (0, 1500), window=(300, 0)),
        (po.grouped_matmul, grouped(5000, 16, 2048, 1536)),
    ],
    ids=["128", "256", "groups"],
)
def test_real_sizes_give_the_same_bits_every_time(call, name, by_the_reference):
    loss, floats = prepared(*call)
    gradient = jax.jit(jax.grad(partial(loss, implementation=name)))
    want = by_the_reference(jax.grad(partial(loss, implementation="xla")), in_f32(floats))
    assert_near(first := gradient(floats), want, 0.008)
    for _ in range(5):
        assert_same_bits(gradient(floats), first)


@pytest.mark.gpu
def test_each_pass_of_a_loop_has_a_fresh_queue_of_tiles():
    loss, floats = prepared(*attention(3000, (16, 8), 128, (0, 1, 700, 2950), causal=True))
    gradient = jax.jit(jax.grad(partial(loss, implementation="pallas")))
    batches = [jax.tree.map(lambda x, by=by: x * by, floats) for by in np.array([1, -1, 2], BF16)]
    stacked = jax.lax.map(gradient, jax.tree.map(lambda *x: jnp.stack(x), *batches))
    for i, batch in enumerate(batches):
        assert_same_bits(jax.tree.map(lambda x, i=i: x[i], stacked), gradient(batch))
