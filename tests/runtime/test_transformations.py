"""`jit`, `scan`, `vmap` and `grad` give what a plain loop or the reference gives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import pallas_ops as po
from pallas_ops import references
from tests.support import assert_agree, each_op, random, row_count, shared, sweep


def looped(function, inputs, in_axes, size):
    def item(i):
        return jax.tree.map(
            lambda axis, x: x if axis is None else x.take(i, axis),
            in_axes,
            inputs,
            is_leaf=lambda x: x is None,
        )

    return jax.tree.map(lambda *ys: jnp.stack(ys), *(function(item(i)) for i in range(size)))


@sweep()
def test_vmap_of_a_kernel_equals_a_loop(case, kernel):
    assert_vmap_equals_a_loop(case, "rows", kernel)


@pytest.mark.gpu
@each_op
def test_vmap_of_a_kernel_over_its_weights_too_equals_a_loop(case):
    assert_vmap_equals_a_loop(case, "all", case.kernel)


@sweep()
@pytest.mark.parametrize("mapped", ["first", "last"])
def test_vmap_over_one_argument_equals_a_loop(case, mapped):
    assert_vmap_equals_a_loop(case, mapped, None)


def assert_vmap_equals_a_loop(case, mapped, implementation):
    draws = [case.draw(1 + (mapped == "rows"), seed) for seed in range(2)]
    names = list(case.arguments(1).keys() & draws[0].keys())
    chosen = {
        "rows": set(names) - shared(case),
        "first": [min(names)],
        "last": [max(names)],
        "all": names,
    }[mapped]
    axis = -1 if mapped == "first" else 0
    in_axes = {name: axis if name in chosen else None for name in names}
    inputs = draws[0] | {name: np.stack([draw[name] for draw in draws], axis) for name in chosen}
    got = jax.jit(jax.vmap(case.function(implementation), in_axes=(in_axes,)))(inputs)
    assert case.error(got, looped(case.function("xla"), inputs, in_axes, 2)) <= 1


@pytest.mark.parametrize("in_axes", [(0, None, 0), (0, None, None), (None, None, 0), (None, 0, 0)])
def test_vmap_with_row_counts(in_axes, implementation):
    batch = random(3, 4, 64), random(3, 64), np.array([0, 4, 2])
    inputs = tuple(x[-1] if axis is None else x for x, axis in zip(batch, in_axes, strict=True))

    def norm(inputs, name=implementation):
        return po.rms_norm(*inputs[:2], num_rows=inputs[2], implementation=name)

    got = jax.vmap(norm, in_axes=(in_axes,))(inputs)
    assert_agree(got, looped(lambda inputs: norm(inputs, "xla"), inputs, in_axes, 3))


def test_nested_mixed_vmap_under_grad(implementation):
    def gradients(norm):
        nested = jax.vmap(jax.vmap(norm, in_axes=(1, None)), in_axes=(None, 0))
        return jax.grad(lambda x, w: jnp.sin(nested(x, w)).sum(), (0, 1))(
            random(2, 3, 64), random(2, 64)
        )

    got = gradients(lambda x, w: po.rms_norm(x, w, implementation=implementation))
    chex.assert_trees_all_close(got, gradients(references.norm.rms_norm), atol=1e-4, rtol=1e-4)


def _rope_and_cache(q, v, table):
    caches = jnp.zeros((4, 2, 8)), jnp.ones((4, 2, 8))
    return po.apply_rope_and_cache(q, 2 * q, v, [0, 2, 2], table, *caches, [3, -1, 0])


def _split_rope_and_cache(qkv, table, norm):
    caches = jnp.zeros((4, 1, 8)), jnp.ones((4, 1, 8))
    return po.split_rope_and_cache(qkv, [0, 2, 2], table, *caches, [3, -1, 0], k_norm=norm)


FLOAT_OPS = {
    "rms_norm": (po.rms_norm, [(3, 8), (8,)]),
    "add_rms_norm": (po.add_rms_norm, [(3, 8), (3, 8), (8,)]),
    "dual_rms_norm": (po.dual_rms_norm, [(3, 8), (8,), (3, 4), (4,)]),
    "layer_norm": (po.layer_norm, [(3, 8), (8,), (8,)]),
    "add_layer_norm": (po.add_layer_norm, [(3, 8), (3, 8), (8,), (8,)]),
    "silu_and_mul": (po.silu_and_mul, [(3, 8)]),
    "gelu_and_mul": (po.gelu_and_mul, [(3, 8), (3, 8)]),
    "bias_act": (
        lambda x, b, out: po.bias_act(x, b, activation="gelu", num_rows=2, out=out),
        [(3, 8), (8,), (3, 8)],
    ),
    "apply_rope": (
        lambda q, k, table: po.apply_rope(q, k, [0, 2, 2], table),
        [(3, 2, 8), (3, 1, 8), (3, 4)],
    ),
    "gather_rows": (lambda table: po.gather_rows(table, [2, -1, 2]), [(3, 8)]),
    "add_type_rows": (lambda x, table: po.add_type_rows(x, table, [1], [0, 2]), [(3, 8), (2, 8)]),
    "decision_features": (
        lambda hidden, logits: po.decision_features(hidden, logits, [0, 2, 2], [0, 3, 3]),
        [(3, 8), (4,)],
    ),
    "router_gemm": (po.router_gemm, [(3, 8), (4, 8)]),
    "norm_and_route": (lambda *arrays: po.norm_and_route(*arrays, 3)[:2], [(3, 8), (8,), (4, 8)]),
    "topk_softmax": (lambda logits: po.topk_softmax(logits, 3)[0], [(2, 8)]),
    "grouped_topk": (
        lambda logits, bias: po.grouped_topk(logits, 3, bias=bias, num_groups=2, top_groups=1)[0],
        [(2, 8), (8,)],
    ),
    "shared_expert_gate": (po.shared_expert_gate, [(3, 8), (3, 8), (8,)]),
    "apply_rope_and_cache": (_rope_and_cache, [(3, 2, 8), (3, 2, 8), (3, 8)]),
    "split_rope_and_cache": (_split_rope_and_cache, [(3, 4, 8), (3, 8), (8,)]),
}


@pytest.mark.parametrize("name", FLOAT_OPS)
@pytest.mark.parametrize("where", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_derivatives_match_finite_differences(name, where):
    function, shapes = FLOAT_OPS[name]
    arguments = [jnp.asarray(random(*shape, seed=i)) for i, shape in enumerate(shapes)]
    with po.implementation(where):
        check_grads(function, arguments, order=1, eps=4e-3, atol=2e-3, rtol=2e-3)


def test_the_derivatives_of_a_fused_linear():
    def fused(x, weight, norm, residual):
        return po.linear(x, weight / 3, norm=norm, gated=True, residual=residual)

    shapes = (3, 8), (4, 8), (8,), (3, 2)
    arguments = [jnp.asarray(random(*shape, seed=i)) for i, shape in enumerate(shapes)]
    check_grads(fused, arguments, order=1, eps=4e-3, atol=2e-3, rtol=2e-3)


def test_second_derivatives():
    check_grads(
        po.silu_and_mul, [jnp.asarray(random(3, 8))], order=2, eps=4e-3, atol=2e-3, rtol=2e-3
    )


@pytest.mark.parametrize("name", FLOAT_OPS)
@pytest.mark.parametrize("where", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_checkpoint_keeps_the_gradient_and_stores_only_the_arguments(name, where):
    function, shapes = FLOAT_OPS[name]
    arguments = [jnp.asarray(random(*shape, seed=i)) for i, shape in enumerate(shapes)]

    def loss(*arguments):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(*arguments)))

    with po.implementation(where):
        got, want = (jax.jit(jax.grad(f))(*arguments) for f in (jax.checkpoint(loss), loss))
        stored = jax.eval_shape(lambda: jax.vjp(jax.checkpoint(loss), *arguments)[1])
    assert_agree(got, want)
    assert {x.shape for x in jax.tree.leaves(stored) if x.dtype == jnp.float32} <= set(shapes)


def test_nan_padding_stays_out_of_the_gradient(implementation):
    x, weight = random(4, 64), random(64)
    x[2:] = np.nan

    def loss(weight, x, **options):
        return po.rms_norm(x, weight, implementation=implementation, **options).sum()

    assert_agree(jax.grad(loss)(weight, x, num_rows=2), jax.grad(loss)(weight, x[:2]))


@pytest.mark.gpu
@each_op
def test_scan_over_stacked_layers(case):
    layers = [case.draw(2, seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *layers)
    want = jax.tree.map(lambda *ys: np.stack(ys), *map(case.function("xla"), layers))
    assert case.error(jax.lax.map(case.function(case.kernel), stacked), want) <= 1


def test_a_loop_that_updates_slices_of_one_buffer(implementation):
    def step(i, rows):
        return rows.at[i].set(po.bias_act(rows[i], jnp.ones(256), implementation=implementation))

    got = jax.lax.fori_loop(0, 64, step, jnp.zeros((64, 1, 256), jnp.bfloat16))
    np.testing.assert_array_equal(np.float32(got), 1)


def test_a_new_row_count_does_not_retrace(implementation):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def real_rows(count):
        y = po.silu_and_mul(jnp.ones((4, 16)), num_rows=count, implementation=implementation)
        return jnp.count_nonzero(y[:, 0])

    chex.clear_trace_counter()
    assert [real_rows(count) for count in (1, 3)] == [1, 3]


def test_without_jit(implementation):
    x = random(2, 16)
    with jax.disable_jit():
        y = po.silu_and_mul(x, implementation=implementation)
    assert_agree(y, references.activation.silu_and_mul(x))


@sweep()
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_x64_mode_changes_nothing(case, on_gpu):
    implementation = case.kernel if on_gpu else "interpret" if case.op is po.rms_norm else "xla"
    inputs = case.draw(2) | row_count(case, 1)
    with jax.enable_x64(True):
        got = case.function(implementation)(inputs)
    assert case.error(got, case.function("xla")(inputs)) <= 1
