"""Hard rows of logits, and what filtering and drawing must make of them, in float64."""

import numpy as np

import pallas_ops as po
from pallas_ops.references.sampling import SEGMENT

ROUNDING = 3e-6
"""How near a boundary, as a share of the mass, either side of it is right."""

# temperature, top_k, top_p, min_p
SETTINGS = [
    (1, 0, 1, 0),
    (0, 7, 0.5, 0.1),
    (0.7, 1, 1, 0),
    (1, 50, 0.9, 0),
    (2, 128, 0.99, 0.01),
    (1, 129, 1, 0),
    (1.5, 700, 0.8, 0),
    (1, 5000, 1, 0.001),
    (1, 0, 0.9, 0),
    (0.5, 0, 0.3, 0.2),
    (1, 0, 0, 0),
    (1, 0, 0.999, 0),
    (1, 0, 1, 0.05),
    (1, 0, 1, 1),
    (1e-6, 0, 0.9, 0),
    (np.inf, 20, 0.5, 0),
]


def hard_rows(size, dtype, seed=0):
    rng = np.random.default_rng(seed)
    x, index = rng.normal(size=size), np.arange(size)

    def some(share):
        return rng.random(size) < share

    rows = {
        "flat": x,
        "peaked": 5 * x,
        "far below zero": 3 * x - 1000,
        "ties": np.round(2 * x),
        "zeros of both signs": np.where(some(10 / size), 1, np.copysign(0, x)),
        "ascending": 20 * index / size,
        "one hot segment": x + 9 * (index < SEGMENT),
        "one thread's tokens": x + 9 * (index % 8192 < 4),
        "a few allowed": np.where(some(30 / size), x, -np.inf),
        "half masked": np.where(index % 2, x, -6e4),
        "some NaN": np.where(some(0.3), np.nan, 4 * x),
        "some infinite": np.where(some(3 / size), np.inf, x),
        "all NaN": np.full(size, np.nan),
    }
    return {name: row.astype(dtype) for name, row in rows.items()}


def assert_filtered(probs, logits, temperature, top_k, top_p, min_p):
    x = np.float64(logits)
    x[np.isnan(x)] = -np.inf
    if temperature == 0 or x.max() == -np.inf:
        np.testing.assert_array_equal(probs, np.arange(len(x)) == x.argmax())
        return
    values, which, counts = np.unique(-x, return_inverse=True, return_counts=True)
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(np.exp((values[0] - values) / temperature))
    weights[0] = 1
    if top_k:
        weights[counts.cumsum() - counts >= top_k] = 0
    mass = weights * counts
    running = np.append(0, mass.cumsum() / mass.sum())

    def kept(slack):  # Weights that f32 cannot tell apart may tie.
        heavier = running[np.searchsorted(-weights, -weights * (1 + slack))]
        if slack < 0:
            heavier = running[np.searchsorted(-weights, -weights)]
        passes = (top_p == 1) | (heavier < top_p + slack) | (heavier == 0)
        return passes & (weights >= min(min_p - slack, 1)) & (weights > (1e-30 if slack < 0 else 0))

    is_kept = probs > 0
    assert is_kept[kept(-ROUNDING)[which]].all(), "a token is missing"
    assert not is_kept[~kept(ROUNDING)[which]].any(), "a token should have been dropped"
    assert np.isin(np.bincount(which, is_kept) / counts, [0, 1]).all(), "a tie is split"
    want = weights[which] * is_kept
    np.testing.assert_allclose(probs, want / want.sum(), rtol=2e-5, atol=1e-30)


def assert_drawn(index, weights, uniform):
    running = np.float64(weights).cumsum()
    low, high = (running[index] - weights[index]) / running[-1], running[index] / running[-1]
    assert weights[index] > 0
    assert low - ROUNDING <= uniform <= high + ROUNDING


def assert_sampled(token, probs, uniforms):
    segments = np.pad(np.float64(probs), (0, -len(probs) % SEGMENT)).reshape(-1, SEGMENT)
    assert_drawn(token // SEGMENT, segments.sum(1), uniforms[0])
    assert_drawn(token % SEGMENT, segments[token // SEGMENT], uniforms[1])


def check_log_probabilities_of_hard_rows(size, top, dtype=np.float32):
    """Compares the kernel with the reference. One token is outside the vocabulary."""
    logits = np.stack(list(hard_rows(size, dtype).values()))
    tokens = np.arange(len(logits)) * 37 % size - 1
    both = (po.token_logprobs(logits, tokens, top=top, implementation=x) for x in ("cuda", "xla"))
    for got, want in zip(*both, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=2e-6)
