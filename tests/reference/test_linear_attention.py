"""The gated delta rule, its convolution and its norm."""

from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pallas_ops as po
from tests.support import collectives, golden_in_f32, random, relative_error

pytestmark = pytest.mark.reference

assert_close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
wide = partial(golden_in_f32, "gated_delta")


def test_against_transformers():
    g = wide("gdn")
    got = po.gated_delta_rule(*(g[x] for x in ("q", "k", "v", "g", "beta", "cu")), state=g["state"])
    jax.tree.map(assert_close, got, (g["out"], g["final_state"]))
    g = wide("conv")
    conv = partial(po.causal_conv1d, g["x"], g["weight"], g["cu"], state=g["state"])
    jax.tree.map(assert_close, conv(), (g["out"], g["final_state"]))
    assert_close(conv(bias=g["bias"], activation=None)[0], g["out_bias_linear"])
    g = wide("norm")
    for name in ("silu", "sigmoid"):
        got = po.gated_rms_norm(g["x"], g["z"], g["weight"], eps=g["eps"], activation=name)
        assert_close(got, g[f"out_{name}"])


def tokens(count, decay=0.1, dim=8):
    q, k = random(2, count, 2, dim)
    g, beta = random(2, count, 4, seed=2)
    return [q, k, random(count, 4, 6, seed=1), -decay * np.abs(g), 1 / (1 + np.exp(-beta))]


@jax.jit
def recurrence(q, k, v, g, beta, state):
    def step(s, token):
        q, k, v, g, beta = token
        s = jnp.exp(g)[:, None, None] * s
        s += k[..., None] * (beta[:, None] * (v - (k[..., None] * s).sum(1)))[:, None]
        return s, (q[..., None] * s).sum(1)

    q, k = (x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    return jax.lax.scan(
        step, state, (q.repeat(2, 1) * q.shape[-1] ** -0.5, k.repeat(2, 1), v, g, beta)
    )[::-1]


@pytest.mark.parametrize("decay", [0, 0.1, 30, np.inf])
def test_chunks_equal_the_recurrence(decay):
    cu = np.cumsum([2, 65, 0, 1, 63, 64, 200])
    inputs, states = tokens(cu[-1] + 70, decay), random(6, 4, 8, 6, seed=3)
    for x in inputs:
        x[:2] = x[cu[-1] :] = np.nan
    out, got = po.gated_delta_rule(*inputs, cu, state=states)
    assert not out[:2].any()
    assert not out[cu[-1] :].any()
    for i, (start, stop) in enumerate(pairwise(cu)):
        want = recurrence(*(x[start:stop] for x in inputs), states[i])
        jax.tree.map(assert_close, (out[start:stop], got[i]), want)


def test_one_key_again_and_again_at_full_strength():
    """Every update erases the last, which an inverse by a power series does not survive."""
    q, k, v, g, beta = tokens(128, decay=0)
    inputs = q, np.ones_like(k), v, g, np.ones_like(beta)
    want = recurrence(*inputs, np.zeros((4, 8, 6), np.float32))[0]
    assert_close(po.gated_delta_rule(*inputs, [0, 128])[0], want)


def test_32768_tokens_in_bf16():
    *halves, g, beta = tokens(32768, decay=1e-3, dim=32)
    halves = [x.astype(jnp.bfloat16) for x in halves]
    out, state = po.gated_delta_rule(*halves, g, beta, [0, 32768])
    want = recurrence(*map(np.float32, halves), g, beta, np.zeros_like(state[0]))
    assert relative_error(out[-64:], want[0][-64:]) < 0.003
    assert relative_error(state[0], want[1]) < 1e-4


def delta_rule(rows, cu, **options):
    return po.gated_delta_rule(*(x[rows] for x in tokens(150)), cu, **options)


def conv(rows, cu, **options):
    return po.causal_conv1d(random(150, 8)[rows], random(8, 1, 4, seed=1), cu, **options)


each_op = pytest.mark.parametrize("op", [delta_rule, conv])


@each_op
def test_a_sequence_can_be_cut_anywhere(op):
    state, parts = None, []
    for start, stop in pairwise([0, 1, 3, 3, 80, 150]):
        out, state = op(slice(start, stop), [0, stop - start], state=state)
        parts.append(out)
    jax.tree.map(assert_close, (np.concatenate(parts), state), op(slice(None), [0, 150]))


@each_op
def test_a_pool_of_states(op):
    """The sequences go on, start on a slot of NaN, are skipped twice, and are empty padding."""
    pool = random(4, *op(slice(1), [0, 1])[1].shape[1:], seed=5)
    pool[0] = np.nan
    options = {"slots": [3, 0, -1, 4, 3], "fresh": np.array([0, 1, 0, 1, 0], bool)}
    out, got = op(slice(None), [0, 70, 72, 140, 150, 150], state=pool, **options)
    want = op(slice(72), [0, 70, 72], state=np.stack([pool[3], 0 * pool[3]]))
    jax.tree.map(assert_close, (out[:72], got[np.array([3, 0])]), want)
    assert not out[72:].any()
    np.testing.assert_array_equal(got[1:3], pool[1:3])


def test_gradients_are_the_recurrence_s_and_zero_for_padding():
    inputs, state = tokens(140, decay=5), random(1, 4, 8, 6)

    def gradients(function, *arguments):
        def loss(*arguments):
            return sum(jnp.sin(y).sum() for y in function(*arguments))

        return jax.jit(jax.grad(loss, range(6)))(*arguments)

    want = gradients(recurrence, *(x[:130] for x in inputs), state[0])
    for x in inputs:
        x[130:] = np.nan
    *got, by_state = gradients(
        lambda *x: po.gated_delta_rule(*x[:5], [0, 130], state=x[5]), *inputs, state
    )
    assert max(map(relative_error, [*(x[:130] for x in got), by_state[0]], want)) < 1e-5
    assert not any(x[130:].any() for x in got)


def test_the_memory_of_a_gradient_is_linear_in_the_length():
    def temporaries(count):
        gradient = jax.grad(lambda x: po.gated_delta_rule(*x, [0, count])[0].sum())
        return jax.jit(gradient).lower(tokens(count)).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(4096) < 4.5 * temporaries(1024)


def test_vmap_folds_into_buckets():
    inputs, cu = [x.reshape(2, 70, *x.shape[1:]) for x in tokens(140)], np.array([[0, 70], [1, 5]])
    got = jax.vmap(po.gated_delta_rule)(*inputs, cu)
    want = po.gated_delta_rule(*(x[1] for x in inputs), cu[1])
    jax.tree.map(lambda x, y: assert_close(x[1], y), got, want)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_heads_stay_split(axis_type):
    def rule(inputs, pool):
        return po.gated_delta_rule(*inputs, [0, 1, 150], state=pool, slots=[2, 0])

    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("model",), axis_types=(axis_type,))
    given = tokens(150), random(3, 4, 8, 6)
    placed = jax.device_put(given, NamedSharding(mesh, P(None, "model")))
    program = jax.jit(rule).lower(*placed).compile()
    assert not collectives(program)
    jax.tree.map(assert_close, program(*placed), rule(*given))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slots": [0]}, "slots must come with a pool"),
        ({"state": np.zeros((2, 4, 8, 6), np.float32)}, r"state must have shape \(1, 4, 8, 6\)"),
        ({"state": np.zeros((1, 4, 8, 6), np.float16)}, "state must be float32"),
        ({"fresh": [1]}, "fresh must be bool"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=f"gated_delta_rule: {message}"):
        delta_rule(slice(3), [0, 3], **options)
