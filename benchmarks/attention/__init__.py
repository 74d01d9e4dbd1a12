"""Packed attention, beside cuDNN on padded arrays."""

import importlib.util
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.contest import Calls, Rival, Workload
from pallas_ops.attention import cases
from pallas_ops.check.case import F32, Case, Inputs, Random

PEERS = ("tokamax",)
CUDNN, TOKAMAX, TRITON = "cuDNN", "tokamax", "our Triton"
CUDNN_WITH_LENGTHS = "cuDNN given lengths"

_MIXED = np.random.default_rng(0).permutation(np.linspace(128, 896, 32).round().astype(int))
cudnn = jax.jit(
    partial(jax.nn.dot_product_attention, implementation="cudnn"),
    static_argnames="is_causal",
)


def fixed(values: Any) -> Random:
    return Random(np.shape(values), jnp.int32, lambda rng, size: np.asarray(values))


def _packed(label: str, lengths: Any, *sizes: Any, targets: Any = None, **options: Any) -> Workload:
    offsets = np.cumsum([0, *lengths])
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    position = np.arange(offsets[-1]) - offsets[sequence]
    window, causal = options.get("window"), options.get("causal", False)
    is_ragged = len(set(lengths)) > 1

    def padded(inputs: Inputs, *, skips_padding: bool) -> Rival:
        """cuDNN has no window that looks ahead, so it takes that as a mask."""
        at, counts = jnp.arange(max(lengths)), jnp.array(lengths, jnp.int32)
        rows = jnp.minimum(offsets[:-1, None] + at, offsets[-1] - 1)
        call = partial(cudnn, *(inputs[name][rows] for name in "qkv"), is_causal=causal)
        mask = None if window is None else (jnp.abs(at - at[:, None]) <= window)[None, None]
        if skips_padding:
            call = partial(call, query_seq_lengths=counts, key_value_seq_lengths=counts)
        elif is_ragged:
            is_real = (at < counts[:, None, None, None]).repeat(len(at), 2)
            mask = is_real if mask is None else is_real & mask
        return Rival(partial(call, mask=mask), lambda out: out[sequence, position])

    def rivals(inputs: Inputs) -> Calls:
        if "rope_cache" in inputs or inputs["q"].dtype == F32:
            return {}
        calls: Calls = {CUDNN: padded(inputs, skips_padding=False)}
        if is_ragged:
            calls[CUDNN_WITH_LENGTHS] = padded(inputs, skips_padding=True)
        if importlib.util.find_spec("jax_triton"):
            calls[TRITON] = partial(jax.jit(case.function("triton")), inputs)
        if importlib.util.find_spec("tokamax"):
            from benchmarks.attention import peers

            calls[TOKAMAX] = peers.packed(inputs, offsets, sequence, window, causal)
        return calls

    def arguments(rows: int) -> Inputs:
        return cases.packed(rows, *sizes, **options) | {"cu_seqlens": fixed(offsets)}

    case = Case(po.varlen_attention, label, arguments)
    return Workload(case, int(offsets[-1]), rivals, targets or {})


_ENCODER, _DECODER = ((12, 12), 64), ((32, 8), 128)

WORKLOADS = (
    _packed(
        "mixed, window 64",
        _MIXED,
        *_ENCODER,
        window=64,
        targets={TOKAMAX: 1, CUDNN: 7, CUDNN_WITH_LENGTHS: 7},
    ),
    _packed("mixed, window 64, rope", _MIXED, *_ENCODER, window=64, rotary=64),
    _packed("mixed, window 64, f32", _MIXED, *_ENCODER, F32, window=64),
    _packed("mixed", _MIXED, *_ENCODER),
    _packed("mixed, rope", _MIXED, *_ENCODER, rotary=64),
    _packed("causal 4096", [4096], *_DECODER, causal=True, targets={CUDNN: 1}),
    _packed("causal 8 x 512", [512] * 8, *_DECODER, causal=True),
)
