"""`rope_cache` applies each key of `scaling` or warns of it, and has transformers' defaults."""

import json

import numpy as np
import pytest

import pallas_ops as po
from tests.support import golden

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("error")]
CONTEXT = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, CONTEXT: 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def table(scaling):
    return po.rope_cache(128, 16, scaling=scaling)


@pytest.mark.parametrize("known", [{"rope_type": "default"}, YARN])
@pytest.mark.parametrize(
    ("key", "value"), [("partial_rotary_factor", 0.5), ("mrope_section", [2, 3, 3]), ("fator", 2)]
)
def test_a_key_that_is_not_applied_is_named(known, key, value):
    with pytest.warns(UserWarning, match=key) as caught:
        np.testing.assert_array_equal(table(known | {key: value}), table(known))
    assert caught[0].filename == __file__


def test_attn_factor_scales_a_yarn_table():
    np.testing.assert_allclose(table(YARN | {"attn_factor": 0.5}), table(YARN) / 2, rtol=1e-6)
    with pytest.warns(UserWarning, match="attn_factor"):
        table({"rope_type": "linear", "factor": 2, "attn_factor": 0.5})


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, None),
        ({"rope_theta": 10000.0, "partial_rotary_factor": 1.0}, None),
        ({"type": "mrope"}, None),
        (YARN | {"factor": None}, YARN),
        (YARN | {"factor": None, "max_position_embeddings": 64}, YARN | {"factor": 2}),
        (YARN | {"beta_fast": 0, "beta_slow": None}, YARN),
        ({"type": "yarn", "factor": 4.0}, YARN | {CONTEXT: 128}),
        (LLAMA3, LLAMA3 | {CONTEXT: 128}),
    ],
)
def test_defaults(given, meant):
    np.testing.assert_array_equal(table(given), table(meant))


@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "dynamic",
        "llama3",
        "yarn",
        "yarn_untruncated",
        "yarn_mscale",
        "longrope_short",
        "longrope_long",
        "proportional",
    ],
)
def test_each_rope_type_equals_transformers(name):
    g = golden("rope_types", name)
    config, positions = json.loads(str(g["config"])), g["positions"]
    scaling = config["rope_parameters"] | {
        "max_position_embeddings": config["max_position_embeddings"]
    }
    table = po.rope_cache(int(positions.max()) + 1, g["cos_sin"].shape[1], scaling=scaling)
    assert (abs(table[positions] - g["cos_sin"]) <= 1e-6 + 3e-7 * positions[:, None]).all()
