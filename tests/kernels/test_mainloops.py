"""Each tensor-core kernel, named, on inputs long enough to go twice around its pipelines."""

import os
import subprocess
import sys
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.attention.cases import latent, packed, padded, paged, ragged
from pallas_ops.attention.split_kv import SplitKV
from pallas_ops.check.case import BF16, E4M3, F16, Case, Random, normal
from pallas_ops.check.cases import FIRST_CASES
from pallas_ops.check.command import kernel_error
from pallas_ops.gemm import cases as gemm
from pallas_ops.gemm import config, dense_config
from pallas_ops.linear_attention.cases import recurring
from pallas_ops.moe.cases import routed
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.runtime import gpu
from pallas_ops.ternary import cases as ternary
from pallas_ops.ternary import split_kv
from tests.kernels.backward_cases import BACKWARD_CASES
from tests.kernels.w8a8_tiles import TILES, leave_only, product
from tests.support import is_on_tensor_cores, ops, shared


class Long(NamedTuple):
    """A case for the kernel `name`, and how many pipelines that has."""

    name: str
    pipelines: int
    case: Case

    def __str__(self):
        return f"{self.case} {self.name}"


def given(*values):
    return Random((len(values),), np.int32, lambda rng, size: np.array(values))


def long(op, name, pipelines, label, arguments, **more):
    averages = op.__name__.endswith(("attention", "moe")) or "norm" in label or "A8" in label
    case = Case(
        op,
        label,
        lambda _: arguments | more,
        rounds_weights=averages,
        is_recurrent=op is po.gated_delta_rule,
    )
    return Long(name, pipelines, case)


PEAKED = 0.6
"""With this scale, rows' maxima outgrow the softmax's slack, so the mainloop has to rescale."""

_paged = partial(long, po.paged_attention)
_latent = partial(long, po.mla_attention, scale=PEAKED)
_ternary = partial(long, ternary.ternary_attention)
LONG = [
    long(
        po.varlen_attention,
        "sm90",
        3,
        "causal",
        packed(700, (2, 1), 128, causal=True, return_lse=True, cu_seqlens=given(0, 37, 37, 680)),
    ),
    long(
        po.varlen_attention,
        "sm90",
        3,
        "window, rope",
        packed(470, (2, 2), 64, F16, rotary=32, window=(150, 70), cu_seqlens=given(0, 450, 470)),
    ),
    _paged("sm80_decode", 0, "", paged(2, (2, 1), 128, pages=26), lengths=given(409, 37)),
    _paged(
        "sm80_decode",
        0,
        "FP8, window",
        paged(1, (2, 1), 128, stored=E4M3, page_size=64, pages=8, window=430),
        lengths=given(501),
    ),
    _paged(
        "sm90",
        2,
        "window",
        paged(2, (4, 1), 128, queries=5, page_size=32, pages=30, window=830),
        lengths=given(909, 37),
    ),
    _paged(
        "sm90",
        3,
        "ragged, FP8",
        ragged(190, (2, 1), 128, sequences=4, stored=E4M3, page_size=7, pages=60),
        cu_seqlens=given(0, 150, 151, 151, 180),
        lengths=given(409, 37, 8, 20),
    ),
    _paged(
        "sm90",
        2,
        "a chunk",
        ragged(40, (2, 1), 128, sequences=1, pages=44),
        cu_seqlens=given(0, 37),
        lengths=given(650),
        scale=PEAKED,
    ),
    _latent("sm90", 1, "", latent(2, 5, pages=20), lengths=given(309, 37)),
    long(
        po.dot_product_attention,
        "sm90",
        2,
        "causal",
        padded(1, 650, 650, (1, 1), 128, is_causal=True, scale=PEAKED),
        query_seq_lengths=given(640),
        key_value_seq_lengths=given(600),
    ),
    _ternary("sm80_decode", 1, "", ternary.attended(2, 1, 400, (2, 1), 64), lengths=given(391, 9)),
    _ternary(
        "sm80_decode",
        1,
        "causal",
        ternary.attended(2, 2, 400, (2, 1), 64, causal=True),
        offset=given(389, 2),
    ),
    _ternary(
        "sm90",
        3,
        "causal",
        ternary.attended(1, 70, 700, (2, 1), 128, causal=True),
        offset=given(610),
    ),
    long(gemm.marlin_matmul, "sm90", 1, "4 bits", gemm.marlin_product(5, 3584, 64)),
    long(
        gemm.marlin_matmul,
        "sm90",
        1,
        "8 bits, zero points",
        gemm.marlin_product(5, 3584, 64, F16, bits=8, has_zeros=True),
    ),
    long(gemm.nvfp4_matmul, "sm90", 1, "", gemm.nvfp4_product(5, 3584, 64)),
    long(
        po.linear,
        "sm90",
        1,
        "norm, gated, residual",
        gemm.linear_product(5, 1152, 128, has_norm=True, gated=True),
        residual=normal(5, 64, std=0.1),
    ),
    long(po.grouped_matmul, "sm90", 1, "small groups", gemm.grouped(40, 3, 1664, 128)),
    long(po.grouped_matmul, "sm90", 1, "large groups", gemm.grouped(300, 2, 384, 128)),
    long(po.fused_moe, "sm90", 1, "", routed(9, 4, 2, 896, 64)),
    long(po.linear, "sm90", 1, "FP8", gemm.linear_product(5, 3584, 64, weight=gemm.fp8(64, 3584))),
    long(
        po.linear,
        "sm90",
        1,
        "FP8 in skewed rows",
        gemm.linear_product(5, 3520, 64, weight=gemm.fp8(64, 3520)),
    ),
    long(
        po.linear, "sm90", 1, "MXFP4", gemm.linear_product(5, 3584, 64, weight=gemm.mxfp4(64, 3584))
    ),
    long(
        po.grouped_matmul,
        "sm90",
        1,
        "FP8",
        gemm.grouped(40, 3, 1664, 64),
        weights=gemm.fp8(3, 64, 1664),
    ),
    long(gemm.marlin_matmul, "sm80", 1, "", gemm.marlin_product(5, 2304, 64, has_zeros=True)),
    long(gemm.nvfp4_matmul, "sm80", 1, "", gemm.nvfp4_product(5, 2304, 64)),
    long(po.linear, "sm80", 1, "", gemm.linear_product(5, 1152, 64), residual=normal(5, 64)),
    long(po.grouped_matmul, "sm80", 1, "large groups", gemm.grouped(200, 2, 256, 128)),
    long(po.fused_moe, "sm80", 1, "", routed(9, 3, 2, 384, 64)),
    long(
        po.varlen_attention,
        "sm80",
        3,
        "window, rope",
        packed(300, (2, 1), 128, rotary=32, window=(150, 70), cu_seqlens=given(0, 37, 37, 290)),
    ),
    _paged(
        "sm80",
        2,
        "FP8",
        paged(2, (4, 1), 128, queries=5, stored=E4M3, page_size=7, pages=60),
        lengths=given(409, 37),
    ),
    _latent("sm80", 1, "", latent(2, 5, pages=5), lengths=given(69, 7)),
    long(
        po.dot_product_attention,
        "sm80",
        2,
        "",
        padded(1, 70, 330, (1, 1), 128, scale=PEAKED),
        key_value_seq_lengths=given(325),
    ),
    *(
        long(
            po.gated_delta_rule,
            name,
            1,
            "",
            recurring(460, (1, 1), 64, sequences=2),
            cu_seqlens=given(0, 457, 460),
        )
        for name in ("sm90", "sm80")
    ),
    long(
        po.linear,
        "sm90",
        1,
        "W8A8",
        gemm.linear_product(5, 4608, 64, weight=gemm.fp8(64, 4608), quantize_input=True),
        x=gemm.exact_in_fp8(5, 4608),  # A warp holds the scales of 4,096 columns.
    ),
    *(
        long(po.linear, "sm90", 1, f"W8A8 by token, {tile}, {epilogue}", product(epilogue, *shape))
        for tile, epilogue, *shape in [  # No tiles overlap here, so races are reported.
            ("128x256x128", "plain", 252, 1152, 256),
            ("128x256x128", "residual", 252, 896, 256),
            ("64x256x128", "residual", 252, 1152, 256),
            ("192x128x128", "gated", 380, 896, 128),
            ("128x192x128", "channels", 252, 896, 200),
            ("128x128x256", "plain", 252, 1664, 128),
            ("128x128x256", "gated", 252, 1664, 64),
            ("64x64x512", "residual", 124, 6656, 64),
        ]
    ),
    long(
        gemm.marlin_matmul,
        "sm90",
        1,
        "a lone token",
        gemm.marlin_product(1, 3584, 200, residual=normal(1, 200)),
    ),
    long(gemm.marlin_matmul, "sm90", 1, "running on", gemm.marlin_product(70, 2560, 256)),
    long(
        gemm.marlin_matmul,
        "sm90",
        1,
        "persistent",
        gemm.marlin_product(330, 512, 256, residual=normal(330, 256, std=0.05)),
    ),
    *(
        Long(name, count, case)
        for case, count in BACKWARD_CASES.items()
        for name in ("sm90", "sm80")
    ),
]
each_long = pytest.mark.parametrize("long", LONG, ids=str)


@pytest.fixture(autouse=True)
def _no_splits(request, monkeypatch):
    """Nothing is split among blocks, so each mainloop runs for long."""
    if request.node.get_closest_marker("interpret"):
        monkeypatch.setattr(gpu, "sm_count", lambda: 1)
        monkeypatch.setattr(split_kv, "num_splits", lambda blocks, keys: 1)
        monkeypatch.setattr(SplitKV, "slots", lambda self, tiles: 0)


@pytest.fixture(autouse=True)
def _tall_tiles(request, monkeypatch):
    """These cases are too small to be given the tiles that they are for."""
    for tile in TILES:
        if f"by token, {tile}" in request.node.name:
            leave_only(tile, monkeypatch)
    if "running on" in request.node.name:
        tiles = config.Config(40, 2, 2, 1, 128, 4, runs_on=True)
        monkeypatch.setattr(dense_config, "choose", lambda problem: tiles)


@pytest.fixture
def wraps(monkeypatch):
    """How often the consumers of each pipeline came back to its first stage."""
    counts, wait = defaultdict(int), Pipeline.consumer_wait

    def counted(pipeline, step):
        def record(key, stages, step):
            counts[key] = max(counts[key], int(step) // stages)

        jax.debug.callback(partial(record, pipelines(pipeline), pipeline.stages), step)
        return wait(pipeline, step)

    seen = []

    def pipelines(pipeline):
        if not any(pipeline.full is full for full in seen):
            seen.append(pipeline.full)
        return next(i for i, full in enumerate(seen) if full is pipeline.full)

    monkeypatch.setattr(Pipeline, "consumer_wait", counted)
    return counts


@pytest.mark.interpret
@each_long
def test_the_interpreted_mainloop_wraps_its_pipelines_twice(long, wraps):
    assert kernel_error(long.case, f"interpret:{long.name}", 1) <= 1
    assert sum(count >= 2 for count in wraps.values()) >= long.pipelines, dict(wraps)


@pytest.mark.gpu
@each_long
def test_the_mainloop_on_a_gpu(long):
    assert kernel_error(long.case, f"pallas:{long.name}", 1) <= 1


@pytest.mark.parametrize(
    "long",
    [
        pytest.param(x, marks=[pytest.mark.slow_to_interpret] * (x.case.op is not po.fused_moe))
        for x in LONG
        if x.name == "sm80"
    ],
    ids=str,
)
@pytest.mark.has_tma
def test_the_mma_sync_mainloop_behind_tma(long, kernel):
    assert kernel_error(long.case, f"{kernel}:sm80", 1) <= 1


@pytest.mark.interpret
def test_the_triton_mainloop_in_tritons_interpreter():
    pytest.importorskip("jax_triton")
    environment = os.environ | {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton_on_cpu"], env=environment, check=True
    )


def test_every_pallas_kernel_on_tensor_cores_has_a_long_case():
    names = {case.op.__name__ for case in FIRST_CASES if is_on_tensor_cores(case)}
    names |= {op.name for op in ops() if op.name.endswith(("backward", "transposed", "rule"))}
    declared = {(op.name, k.name) for op in ops() for k in op.kernels if k.kind == "pallas"}
    covered = {(long.case.op.__name__, long.name) for long in LONG}
    assert {kernel for kernel in declared if kernel[0] in names} == covered


def _short_cases():
    firsts = {case.op.__name__: case for case in FIRST_CASES}
    forward = (long for long in LONG if long.case not in BACKWARD_CASES)
    named = {(firsts[long.case.op.__name__], long.name) for long in forward}
    # The fixture `kernel` adds "sm80".
    return sorted((pair for pair in named if pair[1] != "sm80"), key=str)


@pytest.mark.parametrize(("case", "name"), _short_cases(), ids=str)
def test_vmap_of_each_kernel_equals_a_loop(case, name, kernel):
    chosen = kernel if ":" in kernel else f"{kernel}:{name}"
    draws = [case.draw(2, seed) for seed in range(2)]
    mapped = {key for key in draws[0] if key not in shared(case)}
    inputs = draws[0] | {key: np.stack([draw[key] for draw in draws]) for key in mapped}
    in_axes = {key: 0 if key in mapped else None for key in inputs}
    got = jax.jit(jax.vmap(case.function(chosen), in_axes=(in_axes,)))(inputs)
    reference = jax.jit(case.function("xla"))
    want = [reference(draws[0] | {key: draw[key] for key in mapped}) for draw in draws]
    assert case.error(got, jax.tree.map(lambda *x: np.stack(x), *want)) <= 1


@pytest.mark.parametrize("share", [0, 0.03], ids=["alone in a warp", "many"])
def test_large_mxfp4_scales_among_usual_ones(share, kernel):
    """Scales over 2 take a second product, which a warp skips where none of its threads has one."""
    rng = np.random.default_rng(0)
    scales = np.where(rng.random((64, 8)) < share, 131, rng.integers(125, 129, (64, 8)))
    scales[[3, 28], [1, 6]] = 129  # In a thread's first column, and in another's second.
    weight = po.MXFP4Array(rng.integers(256, size=(64, 128), dtype=np.uint8), np.uint8(scales))
    got = po.linear(np.eye(256, dtype=BF16), weight, implementation=kernel)
    np.testing.assert_array_equal(np.float32(got), np.float32(weight.dequantize(BF16)).T)
