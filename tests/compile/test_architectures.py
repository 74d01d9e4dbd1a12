"""Every kernel that a card is offered compiles for it, within that card's shared memory.

The CUDA plugin assembles for the architecture of its first kernel ever after, so each card has a
process of its own, which runs this file as a program.
"""

import importlib.util
import itertools
import os
import subprocess
import sys
from functools import partial

import jax
import pytest
from jax.sharding import make_single_device_sharding

import pallas_ops as po
from pallas_ops.attention.cases import packed
from pallas_ops.check.case import BF16, F32, Case
from pallas_ops.check.cases import CASES, FIRST_CASES
from pallas_ops.runtime.choice import UnavailableError
from tests.compile.cards import SMEM_KIB, cards
from tests.kernels.backward_cases import BACKWARD_CASES, WIDE_HEADS
from tests.support import has_sm80, instructions, is_on_tensor_cores, is_pallas, launches

pytestmark = [pytest.mark.compile, pytest.mark.usefixtures("gpus")]
ROWS = 16384
each_card = pytest.mark.parametrize("capability", SMEM_KIB, ids="sm_{0[0]}{0[1]}".format)


def run(job, capability):
    command = [sys.executable, "-m", __name__, job, *map(str, capability)]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)


@each_card
def test_each_op_compiles_or_is_refused(capability):
    run("first", capability)


@each_card
@pytest.mark.slow
def test_every_case_compiles_or_is_refused(capability):
    run("all", capability)


@pytest.mark.parametrize(
    "capability",
    [pytest.param(c, marks=[pytest.mark.slow] * (c != (8, 6))) for c in SMEM_KIB],
    ids="sm_{0[0]}{0[1]}".format,
)
def test_triton_fits_at_every_head_size(capability):
    pytest.importorskip("jax_triton")
    run("triton", capability)


def compiled(case, implementation, device, rows=ROWS):
    types = case.types(rows, make_single_device_sharding(device))
    return jax.jit(case.function(implementation)).lower(types).compile()


def compile_pallas(cases, capability, device):
    """Mosaic GPU itself refuses a kernel that is over the limit of the default device."""
    assert device.shared_memory_per_block_optin == SMEM_KIB[capability] * 1024
    for case in filter(is_pallas, cases):
        needs_ada = any(word in str(case).lower() for word in ("fp8", "nvfp4", "e4m3", "e5m2"))
        needs_hopper = is_on_tensor_cores(case) and not has_sm80(case)
        needs_ada &= not is_on_tensor_cores(case)
        if (needs_hopper and capability != (9, 0)) or (needs_ada and capability < (8, 9)):
            with pytest.raises(UnavailableError, match="needs compute capability"):
                compiled(case, "pallas", device)
        else:
            is_dense = case.op.__name__ in ("linear", "marlin_matmul", "nvfp4_matmul")
            rows = 500 if is_dense and capability != (9, 0) else ROWS  # More go to XLA in slabs.
            found = instructions(compiled(case, "pallas", device, rows))
            norms = capability != (9, 0) and is_dense and "norm" in case.arguments(1)
            norms |= case.op is po.norm_and_route
            assert 0 <= found["pallas"] - launches(case, rows) <= norms, case


def compile_triton(shapes, capability, device):
    from jax_triton import triton_lib

    sizes, result = [], triton_lib.CompilationResult

    def recorded(**fields):
        sizes.append(fields["shared_mem_bytes"])
        return result(**fields)

    triton_lib.CompilationResult = recorded
    for dim, dtype, rotates in shapes:
        sizes.clear()
        arguments = partial(packed, heads=(2, 1), dim=dim, dtype=dtype, rotary=dim * rotates)
        case = Case(po.varlen_attention, "", arguments)
        assert instructions(compiled(case, "triton", device))["triton"] == 1
        assert max(sizes) <= SMEM_KIB[capability] * 1024, (dim, dtype, rotates, sizes)


def few(capability):
    """The card with the least of everything gets the formats too. `test_kernels` has Hopper."""
    if capability == (9, 0):
        return [], BACKWARD_CASES
    if capability != (8, 6):
        return FIRST_CASES, []
    labels = "e4m3 with scales", "3 of 256x200, FP8", "352x136, MXFP4", "ragged 2/1 x 128, FP8"
    more = (next(case for case in CASES if label in case.label) for label in labels)
    return [*FIRST_CASES, *more], BACKWARD_CASES


def main(job, capability):
    device = cards(*capability)[0]
    with jax.default_device(device):
        if job == "triton":
            shapes = itertools.product((32, 64, 128, 256), (BF16, F32), (False, True))
            return compile_triton(shapes, capability, device)
        forward, backward = (
            (CASES, [*BACKWARD_CASES, *WIDE_HEADS]) if job == "all" else few(capability)
        )
        compile_pallas(forward, capability, device)
        for case in backward:
            name = "pallas:sm90" if capability == (9, 0) else "pallas:sm80"
            assert instructions(compiled(case, name, device))["pallas"] >= 1
        if importlib.util.find_spec("jax_triton"):
            compile_triton([(64, F32, True)], capability, device)


if __name__ == "__main__":
    main(sys.argv[1], (int(sys.argv[2]), int(sys.argv[3])))
