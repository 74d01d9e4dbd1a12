"""Rotary frequencies under the context-extension schemes that model configs name."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from pallas_ops.runtime import Check

_check = Check("rope_cache")

_CONTEXT = "original_max_position_embeddings"
_COMMON_KEYS = "rope_type", "type", "rope_theta", "max_position_embeddings", _CONTEXT
_MAGNITUDE_KEYS = "attention_factor", "attn_factor", "mscale", "mscale_all_dim"
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "truncate", *_MAGNITUDE_KEYS),
    # Its lists vouch for `rotary_dim`.
    "longrope": (
        "factor",
        "short_factor",
        "long_factor",
        "attention_factor",
        "partial_rotary_factor",
    ),
    "proportional": ("factor", "partial_rotary_factor"),
}
_OLD_NAMES = {"mrope": "default", "su": "longrope"}
_NEUTRAL = {"partial_rotary_factor": 1, "factor": 1, "extrapolation_factor": 1}
_ADVICE = {
    "partial_rotary_factor": "rotary_dim must already be the head size times it",
    "mrope_section": "the table is right for text, whose three positions are equal",
}


def frequencies(
    max_positions: int, rotary_dim: int, theta: float | None, scaling: Mapping[str, Any] | None
) -> tuple[np.ndarray, float]:
    """Returns the f32 angle per position of each pair of channels, and a scale for the table."""
    if not isinstance(scaling, Mapping | None):
        raise TypeError(f"rope_cache: scaling must be a mapping, got {scaling!r}")
    scaling = dict(scaling or {})
    theta, exponents = _theta(theta, scaling), -np.arange(0, rotary_dim, 2) / rotary_dim
    plain = theta**exponents
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    kind = _OLD_NAMES.get(kind, kind) if isinstance(kind, str) else kind
    _check.one_of("scaling['rope_type']", kind, tuple(_KEYS))
    _warn_of_unused_keys(kind, scaling)
    if kind == "default":
        return plain.astype(np.float32), 1.0
    if kind == "dynamic":
        factor, trained = _setting(scaling, "factor"), _setting(scaling, "max_position_embeddings")
        stretch = factor * max(max_positions / trained, 1) - factor + 1
        theta *= stretch ** (rotary_dim / max(rotary_dim - 2, 1))
        return (theta**exponents).astype(np.float32), 1.0
    if kind == "proportional":
        turning = int(_setting(scaling, "partial_rotary_factor", 1) * rotary_dim / 2)
        angles = np.where(
            np.arange(len(plain)) < turning, plain / _setting(scaling, "factor", 1), 0
        )
        return angles.astype(np.float32), 1.0

    # These two defaults are those of transformers.
    longest = _setting(scaling, "max_position_embeddings", max_positions)
    if kind in ("yarn", "longrope") and scaling.get(_CONTEXT) is not None:
        scaling["factor"] = _setting(scaling, "factor", longest / _setting(scaling, _CONTEXT))
    if kind == "longrope":
        return _longrope(plain, max_positions, scaling)
    scaling[_CONTEXT] = _setting(scaling, _CONTEXT, longest)

    # Each scheme slows some share of every frequency by `factor`, and leaves the rest of it.
    factor, magnitude = _setting(scaling, "factor"), 1.0
    if kind == "linear":
        slowed = np.ones_like(plain)
    elif kind == "llama3":
        slowed = _llama3_share(plain, scaling)
    else:
        slowed, magnitude = _yarn_share(rotary_dim, theta, scaling), _yarn_magnitude(scaling)
        magnitude *= _setting(scaling, "attn_factor", 1)  # As in vLLM.
    return (plain * (1 - slowed + slowed / factor)).astype(np.float32), magnitude


def _theta(theta: float | None, scaling: Mapping[str, Any]) -> float:
    own = scaling.get("rope_theta")
    agree = theta is None or own is None or own == theta
    _check.that(agree, "theta", f"equal scaling['rope_theta'], {own}", theta)
    theta = _check.number("theta", next(x for x in (theta, own, 10000.0) if x is not None))
    _check.that(theta > 1, "theta", "be above 1", theta)
    return theta


def _longrope(
    plain: np.ndarray, max_positions: int, scaling: Mapping[str, Any]
) -> tuple[np.ndarray, float]:
    """Each pair has its own factor, from one list within the original context and one past it."""
    context = _setting(scaling, _CONTEXT)
    key = "long_factor" if max_positions > context else "short_factor"
    factors = np.asarray(scaling.get(key), np.float64)
    fits = factors.shape == plain.shape and bool((factors > 0).all())
    _check.that(fits, f"scaling[{key!r}]", f"be {len(plain)} positive numbers", scaling.get(key))
    growth = math.log(max(_setting(scaling, "factor"), 1)) / math.log(max(context, 2))
    magnitude = _setting(scaling, "attention_factor", math.sqrt(1 + growth))
    return (plain / factors).astype(np.float32), magnitude


def _warn_of_unused_keys(kind: str, scaling: Mapping[str, Any]) -> None:
    for key, value in scaling.items():
        is_neutral = value is None or (key in _NEUTRAL and value == _NEUTRAL[key])
        if key not in _COMMON_KEYS + _KEYS[kind] and not is_neutral:
            advice = _ADVICE.get(key, f"rope_type {kind!r} has no such setting")
            warnings.warn(
                f"rope_cache does not apply scaling[{key!r}] = {value!r}: {advice}. "
                "Leave the key out to accept that without a warning.",
                stacklevel=4,
            )


def _llama3_share(plain: np.ndarray, scaling: Mapping[str, Any]) -> np.ndarray:
    """The share falls from 1 to 0 with the turns that a pair makes in the original context."""
    low, high = _setting(scaling, "low_freq_factor"), _setting(scaling, "high_freq_factor")
    _check.that(high >= low, "scaling['high_freq_factor']", f"be at least {low}", high)
    turns = plain * scaling[_CONTEXT] / (2 * math.pi)
    return np.clip((high - turns) / max(high - low, 1e-9), 0, 1)


def _yarn_share(rotary_dim: int, theta: float, scaling: Mapping[str, Any]) -> np.ndarray:
    """The share rises from 0 to 1 between the pairs that make `beta_fast` and `beta_slow` turns."""
    context = scaling[_CONTEXT]

    def pair_making(turns: float) -> float:
        return rotary_dim / 2 * math.log(context / (2 * math.pi * turns), theta)

    first = pair_making(_setting(scaling, "beta_fast") if scaling.get("beta_fast") else 32)
    last = pair_making(_setting(scaling, "beta_slow") if scaling.get("beta_slow") else 1)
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
