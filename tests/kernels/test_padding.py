"""`num_rows=`, `out=` and empty inputs, on every op."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import (
    FIRST_CASES,
    assert_agree,
    assert_same_bits,
    each,
    random,
    row_count,
    shared,
    sweep,
)

ROWS, REAL = 6, 3
UPDATED = {
    po.bias_act: ["x"],
    po.add_type_rows: ["x"],
    po.apply_rope: ["q", "k"],
    po.apply_rope_and_cache: ["q", "k"],
}


def poisoned(case, inputs):
    inputs = {name: x.copy() for name, x in inputs.items()}
    for name in inputs.keys() - shared(case) - {"k_cache", "v_cache", "types", "cu_seqlens"}:
        inputs[name][REAL:] = -1 if inputs[name].dtype == np.int32 else np.nan
    return inputs


@sweep(lambda case: row_count(case, REAL))
@pytest.mark.parametrize("has_out", [False, True])
def test_padding_rows(case, has_out, implementation):
    clean, new = case.draw(ROWS), slice(-len(case.in_place) or None)
    want = jax.tree.leaves(case.function("xla")(clean))[new]
    inputs = poisoned(case, clean) | {"num_rows": REAL}
    if has_out:
        padding = inputs["out"] = tuple(np.full(y.shape, 7, y.dtype) for y in want)
    elif case.op in UPDATED:
        padding = [inputs[name] for name in UPDATED[case.op]]
    else:
        padding = [np.zeros(y.shape, y.dtype) for y in want]

    got = jax.tree.leaves(jax.jit(case.function(implementation))(inputs))[new]
    assert_agree([y[:REAL] for y in got], [y[:REAL] for y in want])
    assert_same_bits([y[REAL:] for y in got], [y[REAL:] for y in padding])


@pytest.mark.parametrize(
    ("num_rows", "real"),
    [
        (7, [5, 2, 0]),
        (0, [0, 0, 0]),
        (-(2**31), [0, 0, 0]),
        (99, [5, 5, 5]),
        ([1, 9, 4], [1, 5, 4]),
    ],
)
def test_counts_over_several_row_axes(num_rows, real, implementation):
    x = random(3, 5, 128)
    is_real = np.arange(5) < np.array(real)[:, None]
    q, scales = po.quantize_fp8(x, implementation="xla")
    want = [jnp.where(is_real[..., None], y, jnp.zeros_like(y)) for y in (q, scales)]
    got = po.quantize_fp8(
        x, num_rows=num_rows, transpose_scales=True, implementation=implementation
    )
    assert_agree(got, (want[0], want[1].mT))


@each(FIRST_CASES, lambda case: case.op not in (po.decision_features, po.sort_by_expert))
def test_no_rows(case, implementation):
    inputs = case.draw(0)
    results = jax.tree.leaves(case.function(implementation)(inputs))
    one_row = jax.tree.leaves(jax.eval_shape(case.function("xla"), case.types(1)))
    new = len(results) - len(case.in_place)
    for got, like in zip(results[:new], one_row, strict=False):
        assert (got.shape, got.dtype) == ((0, *like.shape[1:]), like.dtype)
    assert_same_bits(results[new:], [inputs[name] for name in case.in_place])
