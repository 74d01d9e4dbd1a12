"""`ScalarType` against vLLM's, and against the ranges of ml_dtypes."""

import jax.numpy as jnp
import pytest

import pallas_ops as po
from tests.support import golden

pytestmark = pytest.mark.reference

TYPES = {n: t for n, t in vars(po.scalar_types).items() if isinstance(t, po.ScalarType)}


def test_vectors():
    g = golden("scalar_types")
    for i, name in enumerate(g.pop("name")):
        for field, values in g.items():
            got = getattr(TYPES[name], field)
            assert (got() if callable(got) else got) == values[i], (name, field)


@pytest.mark.parametrize("name", TYPES)
def test_names_and_ids_round_trip(name):
    aliases = {"float16": "float16_e5m10", "bfloat16": "float16_e8m7"}
    assert str(TYPES[name]) == aliases.get(name, name)
    assert {po.ScalarType.from_id(TYPES[name].id)} == {TYPES[name]}


@pytest.mark.parametrize(
    ("name", "dtype", "has_infs", "has_nans"),
    [
        ("bfloat16", "bfloat16", True, True),
        ("float8_e5m2", "float8_e5m2", True, True),
        ("float8_e4m3fn", "float8_e4m3fn", False, True),
        ("float6_e3m2f", "float6_e3m2fn", False, False),
        ("float6_e2m3f", "float6_e2m3fn", False, False),
    ],
)
def test_floats(name, dtype, has_infs, has_nans):
    t, limits = TYPES[name], jnp.finfo(dtype)
    assert (t.min(), t.max()) == (float(limits.min), float(limits.max))
    assert (t.has_infs(), t.has_nans()) == (has_infs, has_nans)


def test_a_negative_bias():
    t = po.ScalarType(0, 3, True, bias=-2)
    assert (po.ScalarType.from_id(t.id), t.min(), t.max()) == (t, -6, 9)
    assert 0 <= t.id < 2**63


@pytest.mark.parametrize("id", [-1, 2**58, 3 << 50, 1.5])
def test_a_bad_id(id):
    with pytest.raises(ValueError, match=r"ScalarType: (id|nan_repr) must"):
        po.ScalarType.from_id(id)
