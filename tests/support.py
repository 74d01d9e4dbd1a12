"""Assertions and inputs that several test files share."""

import gc
import inspect
import re
from collections import Counter
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.cases import FIRST_CASES
from pallas_ops.check.compare import error
from pallas_ops.runtime import Op

_SHARED = {
    "weight",
    "weight1",
    "weight2",
    "bias",
    "cache",
    "key",
    "global_scale",
    "gate_up",
    "down",
}
_SHARED |= {"codes", "weight_scales", "zeros", "order", "table", "rope_cache"}
_SHARED |= {"norm", "q_norm", "k_norm", "sinks", "k_scale", "v_scale"}

GOLDEN = Path(__file__).parent / "golden"

TARGETS = {
    "triton": 'call_target="triton',
    "pallas": 'call_target="mosaic_gpu',
    "cuda": 'call_target="pallas_ops_',
}


_ONE_OF_EACH_FAMILY = (
    po.rms_norm,
    po.apply_rope_and_cache,
    po.silu_and_mul_fp8,
    po.gather_rows,
    po.marlin_matmul,
    po.sample,
    po.paged_attention,
    po.topk_softmax,
    po.quantize_ternary,
)


def each(cases, where=lambda case: True, *, is_slow=lambda case: False):
    def marked(case):
        marks = {"variant": case not in FIRST_CASES, "slow": is_slow(case)}
        return pytest.param(case, marks=[getattr(pytest.mark, m) for m in marks if marks[m]])

    return pytest.mark.parametrize("case", [*map(marked, filter(where, cases))], ids=str)


def sweep(where=lambda case: True):
    """Every op, for a test of what they share. All but one of each family are marked slow."""
    return each(FIRST_CASES, where, is_slow=lambda case: case.op not in _ONE_OF_EACH_FAMILY)


def shared(case):
    """The arguments that every row shares."""
    if case.op in (po.mla_attention, po.dot_product_attention):
        return _SHARED - {"cache", "key"}
    return _SHARED | {"weights"} if case.op is po.grouped_matmul else _SHARED


def writes_caches(case):
    return case.op in (po.apply_rope_and_cache, po.split_rope_and_cache)


def is_pallas(case):
    return case.kernel == "pallas"


def launches(case, rows):
    """A sort of over 1,024 ids takes two, and a layer of experts has three more, or for up to 512
    ids only those.

    The delta rule needs its two chunked kernels only for more than a few tokens.
    """
    if case.op is po.gated_delta_rule:
        return 3 if rows > 4 * (case.types(rows)["cu_seqlens"].size - 1) else 1
    if case.op not in (po.sort_by_expert, po.fused_moe):
        return 1
    ids = case.types(rows)["ids"]
    if case.op is po.fused_moe and ids.size <= 512:
        return 3
    return 1 + (ids.size > 1024) + 3 * (case.op is po.fused_moe)


def row_count(case, count):
    """`num_rows`, for an op that takes it."""
    return {"num_rows": count} if "num_rows" in inspect.signature(case.op).parameters else {}


def has_independent_rows(case):
    """Whether every argument that is not shared has a row for each row of the results."""
    return not {"cu_seqlens", "page_table", "group_sizes", "num_experts"} & case.arguments(1).keys()


each_op = each(FIRST_CASES)


def assert_agree(got, want):
    assert error(got, want) <= 1


def assert_same_bits(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def golden(file, case=None):
    """The arrays of a case, with raw bits read as their dtype and its suffix dropped."""
    arrays = {}
    for key, x in np.load(GOLDEN / f"{file}.npz").items():
        group, _, name = key.rpartition(".")
        if group == (case or ""):
            stem, _, suffix = name.rpartition("_")
            dtype = {"bf16": jnp.bfloat16, "e4m3": jnp.float8_e4m3fn}.get(suffix)
            arrays[stem if dtype else name] = x.view(dtype) if dtype else x
    return arrays


def golden_in_f32(file, case):
    arrays = golden(file, case)
    return {k: np.float32(x) if x.dtype == jnp.bfloat16 else x for k, x in arrays.items()}


def instructions(compiled):
    """How often a compiled program does each thing that costs time. A kernel goes by its kind,
    but for those that list attention's tiles and merge its KV splits."""
    kinds = {"schedule": "list_tiles", "combine": "combine_splits", "empty": "AllocateBuffer"}
    kinds |= TARGETS
    entry = compiled.as_text().partition("\nENTRY")[2].partition("\n}")[0]
    names = [
        next((kind for kind, target in kinds.items() if target in line), match[1])
        if match[1] == "custom-call"
        else match[1]
        for line in entry.splitlines()
        if (match := re.search(r" = .*? ([a-z][\w-]*)\(", line))
        and not re.search(r" = \w+\[[\d,]*\b0\b\S* copy\(", line)  # Of an empty result.
    ]
    free = {"parameter", "bitcast", "tuple", "get-tuple-element", "constant", "empty"}
    return Counter(name for name in names if name not in free)


def collectives(compiled):
    return set(
        re.findall("all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text())
    )


def ops():
    return [
        x
        for x in gc.get_objects()
        if type(x) is Op and x.reference.__module__.startswith("pallas_ops")
    ]


def is_on_tensor_cores(case):
    return case.op.__name__.endswith(("matmul", "linear", "attention", "moe"))


def has_sm80(case):
    """Whether the op has a kernel on `mma.sync` beside Hopper's own."""
    return is_pallas(case) and is_on_tensor_cores(case) and "ternary" not in case.op.__name__


QUANTIZERS = {
    "int4": lambda w: po.MarlinWeight.quantize(w.T, group_size=32),
    "int8 by channel": lambda w: po.MarlinWeight.quantize(w.T, bits=8, group_size=None),
    "nvfp4": po.quantize_nvfp4,
    "mxfp4": po.quantize_mxfp4,
    "fp8 blocks": partial(po.FP8Weight.quantize, block=(64, 64)),
    "fp8 by channel": partial(po.FP8Weight.quantize, block=None),
}
"""Each takes an `[N, K]` matrix."""


def values(weight):
    """The f32 `[..., N, K]` matrix of a weight of any type."""
    w = np.asarray(weight.dequantize(jnp.float32) if hasattr(weight, "dequantize") else weight)
    return np.float32(w.mT if isinstance(weight, po.MarlinWeight) else w)


def relative_error(got, want):
    """It is never NaN, which `max` would pass over."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    return np.inf if np.isnan(error) else error


def assert_near(got, want, tolerance):
    """Compares each array of two pytrees by relative norm. Zeros must be exactly that."""
    errors = jax.tree.map(
        lambda a, b: relative_error(a, b) if np.any(b) else float(np.any(a)), got, want
    )
    assert max(jax.tree.leaves(errors)) < tolerance, errors


def import_nnx():
    """NNX uses JAX's private names, so it can lag a release. CI also runs these on the oldest."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
