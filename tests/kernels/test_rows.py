"""The rows family on golden vectors, the worked examples and hard values."""

import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import Case
from pallas_ops.check.command import kernel_error
from pallas_ops.rows import cases, kernels
from tests.support import assert_agree, assert_same_bits, golden, random


def test_to_float16_matches_pytorch(implementation):
    g = golden("encoder_rows", "to_f16")
    assert_same_bits(po.to_float16(g["x"], implementation=implementation), g["y"])


def test_to_float16_at_its_limits(implementation):
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 65504, 65519, 65520, 1e-5, -3e-7, -0.0])
    with np.errstate(over="ignore"):
        assert_same_bits(po.to_float16(x, implementation=implementation), x.astype(np.float16))


def test_an_id_out_of_range_gives_zeros(implementation):
    table, ids = random(50, 200), np.int32([[49, -1], [50, 0], [-(2**31), 2**31 - 1]])
    want = np.zeros((3, 2, 200), np.float32)
    want[0, 0], want[1, 1] = table[49], table[0]
    assert_same_bits(po.gather_rows(table, ids, implementation=implementation), want)


@pytest.mark.parametrize("padding", [11, 0, -1])
def test_add_type_rows(padding, implementation):
    x, table = random(16, 160), random(3, 160, seed=1)
    x[11:] = [[np.nan], [-0.0], [1], [1], [1]]
    want = np.concatenate([x[:4] + table[2], x[4:11] + table[1], x[11:]])
    offsets = [0, 4, 4, 11, padding]
    got = po.add_type_rows(x, table, [2, 0, 1, -1], offsets, implementation=implementation)
    assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("op", "arguments"), [(po.gather_rows, cases.gathered), (po.add_type_rows, cases.typed)]
)
def test_several_rows_in_a_block(op, arguments, kernel, monkeypatch):
    monkeypatch.setattr(kernels, "is_small", lambda x: False)
    case = Case(op, "", lambda n: arguments(n, 1160, num_rows=np.int32(6)))
    assert kernel_error(case, kernel, 11) <= 1


def test_decision_features_match_kime(implementation):
    g = golden("encoder_rows", "act_features")
    got = po.decision_features(
        g["h"], g["logits"], g["cu"], g["mcu"], implementation=implementation
    )
    assert_agree(got, g["y"])


def test_decision_features_of_few_markers_and_of_padding(implementation):
    hidden, logits = random(8, 64), np.float32([3, 5, 5, np.nan])
    hidden[6:] = np.nan
    got = po.decision_features(
        hidden,
        logits,
        [0, 2, 2, 6, 99],
        [0, 1, 1, 3, -1],
        num_sequences=3,
        out=np.full((4, 68), 7, np.float32),
        implementation=implementation,
    )
    features = [[1, 1, 0, 2 / 255], [0, 0, 0, 2 / 255], [0.5, 0, 1, 2 / 255], [7] * 4]
    rows = [hidden[0], np.zeros(64), hidden[2], np.full(64, 7)]
    assert_agree(got, np.float32(np.concatenate([rows, features], 1)))
