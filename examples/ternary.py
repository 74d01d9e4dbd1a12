"""Measures what ternary keys cost a model in accuracy, for each calibration and kind of query."""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs as a script too.

import pallas_ops as po
from examples import decoder, perplexity

CALIBRATIONS = {"absmax": 0.7, "percentile": 50.0, "meanstd": 0.0, "manual": 0.5}


def layers_of(model: decoder.Model, tokens: Array) -> list[tuple[Array, ...]]:
    """Each layer's q, k, v and result, under ordinary attention."""
    seen: list[tuple[Array, ...]] = []

    def attention(q: Array, k: Array, v: Array, cu_seqlens: Array, **options: Any) -> Array:
        seen.append((q, k, v, po.varlen_attention(q, k, v, cu_seqlens, **options)))
        return seen[-1][-1]

    perplexity.hidden_states(model, tokens, attention)
    return seen


def measure(
    model: decoder.Model, windows: np.ndarray, layers: Sequence[Any], quantize: Any, floats: bool
) -> tuple[float, ...]:
    """The layers' mean sparsity and relative error, and the perplexity."""

    def attention(q: Array, k: Array, v: Array, cu_seqlens: Any = None, **options: Any) -> Array:
        return po.ternary_attention(q, quantize(k), v, float_queries=floats, **options)

    @jax.jit
    def judge(q: Array, k: Array, v: Array, want: Array) -> tuple[Array, Array]:
        got = attention(q, k, v, causal=True, scale=model.config.attention_scale)
        want = want.astype(jnp.float32)
        return quantize(k).sparsity(), jnp.linalg.norm(got - want) / jnp.linalg.norm(want)

    means = np.mean([judge(*layer) for layer in layers], 0)
    return *means, perplexity.perplexity(model, windows, attention)


def compare_calibrations(load: Callable[[], decoder.Model], windows: np.ndarray) -> None:
    model = load()
    layers = jax.jit(layers_of)(model, windows[0])
    print(f"{'keys':16} {'queries':8} sparsity  error  perplexity")
    print(f"{'float':16} {'float':8} {perplexity.perplexity(model, windows):27.2f}", flush=True)
    for (name, param), floats in itertools.product(CALIBRATIONS.items(), (False, True)):
        quantize = partial(po.quantize_ternary, calibration=name, param=param)
        figures = "{:8.0%} {:6.0%} {:11.2f}".format(
            *measure(model, windows, layers, quantize, floats)
        )
        print(
            f"{f'{name} {param:g}':16} {'float' if floats else 'ternary':8} {figures}", flush=True
        )


def main(arguments: Sequence[str] | None = None) -> None:
    perplexity.main(arguments, compare_calibrations, __doc__)


if __name__ == "__main__":
    main()
