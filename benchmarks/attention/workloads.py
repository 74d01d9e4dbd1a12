"""Packed attention, beside FlashAttention-3, tokamax, cuDNN and plain JAX."""

import importlib.util
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po
from benchmarks.attention import xla
from benchmarks.ops import Form, OpWorkload, Peer, fixed, on_sm80
from pallas_ops.attention import cases
from pallas_ops.check.case import F32, Case, Inputs

CUDNN, FA2, FA3, BANDED = "cuDNN", "FA2", "FA3", "banded JAX"
_MIXED = np.random.default_rng(0).permutation(np.linspace(128, 896, 32).round().astype(int))


def log_uniform(low: int, high: int, count: Any, seed: int = 0) -> list[int]:
    """Returns seeded lengths, of which there are as many in each doubling."""
    exponents = np.random.default_rng(seed).uniform(np.log(low), np.log(high), count)
    return np.exp(exponents).astype(int).tolist()


def drawn_heads(rng: np.random.Generator) -> tuple[tuple[int, int], int]:
    """Returns the query heads and the KV heads, and their size."""
    kv_heads, group = (int(rng.choice(x)) for x in ([1, 2, 4, 8], [2, 3, 4, 5, 7, 8, 12, 16]))
    return (kv_heads * group, kv_heads), int(rng.choice([64, 128, 128, 256]))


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
        return OpWorkload(case, int(offsets[-1]), reference=None)
    forms = _in_plain_jax(lengths, *mask)
    if importlib.util.find_spec("jax_triton"):
        forms["our Triton"] = Form(case.function("triton"))
    if importlib.util.find_spec("tokamax"):
        from benchmarks.peers import tokamax

        forms |= tokamax.forms(offsets, sizes[1], *mask)
    fa3 = Peer("flash_attn_interface", "flash_attention", "varlen")
    return OpWorkload(case, int(offsets[-1]), targets or {FA3: 0.97}, forms, [fa3], reference=None)


def _prefill(name: str, lengths: Any, heads: tuple[int, int], dim: int, **how: Any) -> OpWorkload:
    """Causal attention beside FA3 alone, since the others are far behind it on long sequences."""
    offsets, label = np.cumsum([0, *lengths]), "causal {}, {}/{} x {}".format(name, *heads, dim)

    def arguments(rows: int) -> Inputs:
        return cases.packed(rows, heads, dim, causal=True, **how) | {"cu_seqlens": fixed(offsets)}

    fa3 = Peer("flash_attn_interface", "flash_attention", "varlen")
    if "value_dim" in how:
        fa3 = Peer("fa3_fwd_interface", "flash_mla", "prefill")
    case = Case(po.varlen_attention, label, arguments)
    return OpWorkload(case, int(offsets[-1]), {FA3: 0.97}, peers=[fa3], reference=None)


def _drop_in(batch: int, tokens: int) -> OpWorkload:
    def arguments(rows: int) -> Inputs:
        arrays = cases.padded(rows, tokens, tokens, *_DECODER, is_causal=True)
        return {name: x for name, x in arrays.items() if not name.endswith("lengths")}

    case = Case(po.dot_product_attention, f"causal {batch} x {tokens}", arguments)
    forms = {CUDNN: Form(partial(cudnn, is_causal=True))}
    return OpWorkload(case, batch, {CUDNN: 1}, forms, reference=None)


def _on_sm80() -> OpWorkload:
    workload = on_sm80(_prefill("4096", [4096], *_DECODER), {FA2: 0.9})
    return replace(workload, peers=[Peer("torch", "pytorch", "flash_attention_2")])


def _drawn(seed: int) -> OpWorkload:
    """A call that the rules for tiles were not tuned on."""
    rng = np.random.default_rng([1, seed])
    (heads, dim), shortest = drawn_heads(rng), int(rng.integers(16, 1024))
    lengths = log_uniform(shortest, shortest * int(rng.integers(2, 16)), rng.integers(2, 16), seed)
    name = f"drawn, {sum(lengths)} in {len(lengths)}"
    return replace(_prefill(name, lengths, heads, dim), targets={FA3: 0.87})


_ENCODER, _DECODER = ((12, 12), 64), ((32, 8), 128)
PROMPTS = np.diff(np.unique(np.cumsum([0, *log_uniform(64, 4096, 64)]).clip(0, 16384))).tolist()

WORKLOADS = (
    _packed("mixed, window 64", _MIXED, *_ENCODER, window=64, targets={CUDNN: 1, FA3: 1}),
    _packed("mixed, window 64, rope", _MIXED, *_ENCODER, window=64, rotary=64),
    _packed("mixed, window 64, f32", _MIXED, *_ENCODER, F32, window=64),
    _packed("mixed", _MIXED, *_ENCODER),
    _packed("mixed, rope", _MIXED, *_ENCODER, rotary=64),
    _packed("causal 4096", [4096], *_DECODER, causal=True, targets={CUDNN: 1, FA3: 0.97}),
    _packed("causal 4096, sinks", [4096], *_DECODER, causal=True, sinks=cases.sinks(32)),
    _packed("causal 4096, soft-cap", [4096], *_DECODER, causal=True, softcap=50.0),
    _packed("causal 8 x 512", [512] * 8, *_DECODER, causal=True),
    *(
        _prefill(*lengths, *sizes)
        for sizes in [_DECODER, ((32, 8), 64), ((16, 8), 256)]
        for lengths in [("prompts", PROMPTS), ("16384", [16384])]
    ),
    _prefill("16384", [16384], (32, 32), 128),
    _prefill("8192", [8192], (64, 64), 128),
    _prefill("4096", [4096], (128, 128), 128),
    _prefill("4096", [4096], (16, 16), 192, value_dim=128),
    _prefill("4096", [4096], (128, 128), 192, value_dim=128),
    _drop_in(4, 2048),
    _on_sm80(),
    *map(_drawn, range(4)),
)
