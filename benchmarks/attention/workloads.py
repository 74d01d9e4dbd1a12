"""Packed attention, beside FlashAttention-3, tokamax, cuDNN and plain JAX, and linear attention."""

import importlib.util
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.attention import xla
from benchmarks.ops import COPY, Form, OpWorkload, Peer, fixed, least_bytes, on_sm80
from pallas_ops.attention import cases
from pallas_ops.check.case import F32, Case, Inputs
from pallas_ops.linear_attention import cases as linear
from pallas_ops.norm.cases import gated

CUDNN, FA3, TOKAMAX, BANDED = "cuDNN", "FA3", "tokamax", "banded JAX"
_MIXED = np.random.default_rng(0).permutation(np.linspace(128, 896, 32).round().astype(int))


def log_uniform(low: int, high: int, count: int) -> list[int]:
    """Returns seeded lengths, of which there are as many in each doubling."""
    exponents = np.random.default_rng(0).uniform(np.log(low), np.log(high), count)
    return np.exp(exponents).astype(int).tolist()


def cudnn(arguments: Inputs, **options: Any) -> jax.Array:
    return jax.nn.dot_product_attention(**arguments, **options, implementation="cudnn")


def _in_plain_jax(lengths: Any, window: int | None, causal: bool) -> dict[str, Form]:
    offsets, longest = np.cumsum([0, *lengths]), max(lengths)
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    position = np.arange(offsets[-1]) - offsets[sequence]

    def padded(inputs: Inputs) -> Inputs:
        """cuDNN has no window that looks ahead, so it takes that as a mask."""
        at, counts = jnp.arange(longest), jnp.array(lengths, jnp.int32)
        rows = jnp.minimum(offsets[:-1, None] + at, offsets[-1] - 1)
        arguments = {name: inputs[name[0]][rows] for name in ("query", "key", "value")}
        if window is not None:
            arguments["mask"] = (jnp.abs(at - at[:, None]) <= window)[None, None]
        if min(lengths) < longest:
            arguments |= {"query_seq_lengths": counts, "key_value_seq_lengths": counts}
        return arguments

    def banded(backend: Any, block: int, inputs: Inputs) -> jax.Array:
        arrays = *(inputs[name] for name in "qkv"), jnp.asarray(sequence)
        return xla.banded(*arrays, window=window or 0, backend=backend, block=block)

    forms = {CUDNN: Form(partial(cudnn, is_causal=causal), padded, lambda y: y[sequence, position])}
    for how in [("cudnn", 128), ("cudnn", 256), ("xla", 128)] if window else ():
        forms["{}, {} on {} rows".format(BANDED, *how)] = Form(partial(banded, *how))
    return forms


def _packed(label: str, lengths: Any, *sizes: Any, targets: Any = None, **how: Any) -> OpWorkload:
    offsets, mask = np.cumsum([0, *lengths]), (how.get("window"), how.get("causal", False))

    def arguments(rows: int) -> Inputs:
        return cases.packed(rows, *sizes, **how) | {"cu_seqlens": fixed(offsets)}

    case = Case(po.varlen_attention, label, arguments)
    if {"rotary", "sinks", "softcap"} & how.keys() or sizes[-1] == F32:
        return OpWorkload(case, int(offsets[-1]))
    forms = _in_plain_jax(lengths, *mask)
    if importlib.util.find_spec("jax_triton"):
        forms["our Triton"] = Form(case.function("triton"))
    if importlib.util.find_spec("tokamax"):
        from benchmarks.peers import tokamax

        forms |= tokamax.forms(offsets, sizes[1], *mask)
    fa3 = Peer("flash_attn_interface", "flash_attention", "varlen")
    return OpWorkload(case, int(offsets[-1]), targets or {FA3: 1}, forms, [fa3])


def _prefill(name: str, lengths: Any, heads: tuple[int, int], dim: int, **how: Any) -> OpWorkload:
    """Causal attention beside FA3 alone, since the others are far behind it on long sequences."""
    offsets, label = np.cumsum([0, *lengths]), "causal {}, {}/{} x {}".format(name, *heads, dim)

    def arguments(rows: int) -> Inputs:
        return cases.packed(rows, heads, dim, causal=True, **how) | {"cu_seqlens": fixed(offsets)}

    fa3 = Peer("flash_attn_interface", "flash_attention", "varlen")
    if "value_dim" in how:
        fa3 = Peer("fa3_fwd_interface", "flash_mla", "prefill")
    case = Case(po.varlen_attention, label, arguments)
    return OpWorkload(case, int(offsets[-1]), {FA3: 0.97}, peers=[fa3])


def _drop_in(batch: int, tokens: int) -> OpWorkload:
    def arguments(rows: int) -> Inputs:
        arrays = cases.padded(rows, tokens, tokens, *_DECODER, is_causal=True)
        return {name: x for name, x in arrays.items() if not name.endswith("lengths")}

    case = Case(po.dot_product_attention, f"causal {batch} x {tokens}", arguments)
    return OpWorkload(case, batch, {CUDNN: 1}, {CUDNN: Form(partial(cudnn, is_causal=True))})


def _delta_rule(label: str, lengths: Any, targets: Any) -> OpWorkload:
    def arguments(rows: int) -> Inputs:
        inputs = linear.recurring(rows, (16, 32), 128, sequences=len(lengths))
        return inputs | {"cu_seqlens": fixed(np.cumsum([0, *lengths]))}

    states = 2 * len(lengths) * 32 * 128 * 128 * 4 if COPY in targets else None
    case = Case(po.gated_delta_rule, label, arguments)
    return OpWorkload(case, int(sum(lengths)), targets, bytes_moved=states, implementation="pallas")


def _beside_the_rule(op: Any, arguments: Any) -> OpWorkload:
    case = Case(op, "16384", arguments)
    moved = least_bytes(case, 16384)
    return OpWorkload(case, 16384, {COPY: 0.9}, bytes_moved=moved, implementation="pallas")


_ENCODER, _DECODER = ((12, 12), 64), ((32, 8), 128)
_PROMPTS = np.diff(np.unique(np.cumsum([0, *log_uniform(64, 4096, 64)]).clip(0, 16384)))

WORKLOADS = (
    _packed("mixed, window 64", _MIXED, *_ENCODER, window=64, targets={TOKAMAX: 1, FA3: 1}),
    _packed("mixed, window 64, rope", _MIXED, *_ENCODER, window=64, rotary=64),
    _packed("mixed, window 64, f32", _MIXED, *_ENCODER, F32, window=64),
    _packed("mixed", _MIXED, *_ENCODER),
    _packed("mixed, rope", _MIXED, *_ENCODER, rotary=64),
    _packed("causal 4096", [4096], *_DECODER, causal=True, targets={CUDNN: 1, FA3: 1}),
    _packed("causal 4096, sinks", [4096], *_DECODER, causal=True, sinks=cases.sinks(32)),
    _packed("causal 4096, soft-cap", [4096], *_DECODER, causal=True, softcap=50.0),
    _packed("causal 8 x 512", [512] * 8, *_DECODER, causal=True),
    *(
        _prefill(*lengths, *sizes)
        for sizes in [_DECODER, ((32, 8), 64), ((16, 8), 256)]
        for lengths in [("prompts", _PROMPTS), ("16384", [16384])]
    ),
    _prefill("16384", [16384], (32, 32), 128),
    _prefill("8192", [8192], (64, 64), 128),
    _prefill("4096", [4096], (128, 128), 128),
    _prefill("4096", [4096], (16, 16), 192, value_dim=128),
    _prefill("4096", [4096], (128, 128), 192, value_dim=128),
    _drop_in(4, 2048),
    on_sm80(_prefill("4096", [4096], *_DECODER), {}),
    _delta_rule("4096", [4096], {}),
    _delta_rule("prompts", _PROMPTS, {}),
    _delta_rule("a step of 1", [1], {}),
    _delta_rule("a step of 32", [1] * 32, {COPY: 0.95}),
    _beside_the_rule(po.causal_conv1d, lambda n: linear.convolved(n, 8192)),
    _beside_the_rule(po.gated_rms_norm, lambda n: gated(n, 32, 128)),
)
