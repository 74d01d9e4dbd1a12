"""Rotary frequencies under the context-extension schemes that model configs name."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pallas_ops.runtime import Check

_check = Check("rope_cache")


def frequencies(
    rotary_dim: int, theta: float, scaling: Mapping[str, Any] | None
) -> tuple[np.ndarray, float]:
    """The f32 angle per position of each pair of channels, and a factor for the whole table."""
    plain = theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    if scaling is None:
        return plain.astype(np.float32), 1.0
    if not isinstance(scaling, Mapping):
        raise TypeError(f"rope_cache: scaling must be a mapping, got {scaling!r}")
    own_theta = scaling.get("rope_theta", theta)
    _check.that(own_theta == theta, "theta", f"equal scaling['rope_theta'], {own_theta}", theta)
    kind = scaling.get("rope_type", scaling.get("type"))
    _check.one_of("scaling['rope_type']", kind, ("default", "linear", "llama3", "yarn"))
    if kind == "default":
        return plain.astype(np.float32), 1.0

    # Each scheme slows some share of every frequency by `factor`, and leaves the rest of it.
    factor, magnitude = _setting(scaling, "factor"), 1.0
    if kind == "linear":
        slowed = np.ones_like(plain)
    elif kind == "llama3":
        slowed = _llama3_share(plain, scaling)
    else:
        slowed, magnitude = _yarn_share(rotary_dim, theta, scaling), _yarn_magnitude(scaling)
    return (plain * (1 - slowed + slowed / factor)).astype(np.float32), magnitude


def _llama3_share(plain: np.ndarray, scaling: Mapping[str, Any]) -> np.ndarray:
    """Falls from 1 to 0 with the number of turns that a pair makes in the original context."""
    low, high = _setting(scaling, "low_freq_factor"), _setting(scaling, "high_freq_factor")
    _check.that(high >= low, "scaling['high_freq_factor']", f"be at least {low}", high)
    turns = plain * _setting(scaling, "original_max_position_embeddings") / (2 * math.pi)
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1)


def _yarn_share(rotary_dim: int, theta: float, scaling: Mapping[str, Any]) -> np.ndarray:
    """Rises from 0 to 1 between the pairs that make `beta_fast` and `beta_slow` turns."""
    context = _setting(scaling, "original_max_position_embeddings")

    def pair_making(turns: float) -> float:
        return rotary_dim / 2 * math.log(context / (2 * math.pi * turns), theta)

    first = pair_making(_setting(scaling, "beta_fast", 32))
    last = pair_making(_setting(scaling, "beta_slow", 1))
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return np.clip((np.arange(rotary_dim // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(scaling: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(_setting(scaling, "factor"), 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        above, below = _setting(scaling, "mscale"), _setting(scaling, "mscale_all_dim")
        return _setting(scaling, "attention_factor", (1 + above * growth) / (1 + below * growth))
    return _setting(scaling, "attention_factor", 1 + growth)


def _setting(scaling: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if scaling.get(key) is None else scaling[key]
    _check.that(value is not None, "scaling", f"have {key!r}", dict(scaling))
    number = _check.number(f"scaling[{key!r}]", value)
    _check.that(number > 0, f"scaling[{key!r}]", "be positive", number)
    return number
