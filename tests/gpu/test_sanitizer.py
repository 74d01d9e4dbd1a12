"""compute-sanitizer finds no fault in the CUDA kernels or the Pallas tensor-core kernels.

Each test runs this file as a program under the sanitizer.
"""

import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.kernels import filters
from tests.kernels.test_mainloops import LONG

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
SUMMARIES = {"memcheck": "SUMMARY: 0 errors", "racecheck": "SUMMARY: 0 hazards"}


def assert_clean(tool, kernels, job):
    command = ["compute-sanitizer", f"--tool={tool}", "--report-api-errors=no"]
    command.append("--target-processes=application-only")  # It hangs on XLA's many assemblers.
    run = subprocess.run(
        [*command, "--kernel-name", f"regex={kernels}", sys.executable, "-m", __name__, job],
        env=os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},  # One allocation an array.
        capture_output=True,
        text=True,
    )
    if "not supported" in run.stdout:
        pytest.skip("compute-sanitizer does not support this machine")
    assert run.returncode == 0, run.stdout[:4000] + run.stderr[-2000:]
    assert SUMMARIES[tool] in run.stdout, run.stdout[:4000]


@pytest.mark.parametrize("tool", SUMMARIES)
def test_the_cuda_kernels(tool):
    assert_clean(tool, "draw|penalties|logprobs|verify_|marlin_repack", "cuda")


@pytest.mark.parametrize("op", sorted({long.case.op.__name__ for long in LONG}))
def test_the_tensor_core_kernels(op):
    assert_clean("memcheck", "attention|decoding|matmul|linear|moe|delta_rule", op)


def exercise_tensor_cores(op):
    for long in LONG:
        if long.case.op.__name__ == op:
            kernel = jax.jit(long.case.function(f"pallas:{long.name}"))
            assert np.isfinite(np.float32(jax.tree.leaves(kernel(long.case.draw(1)))[0])).all()


def exercise_cuda():
    """Every kernel and every way through it, on ragged rows and on indices out of range."""
    for size, dtype in (8193, jnp.float32), (40964, jnp.bfloat16), (3, jnp.float16):
        rows = filters.hard_rows(size, dtype)
        names = "flat", "peaked", "ties", "some NaN", "all NaN"
        logits = jnp.asarray(np.stack([rows[name] for name in names]))
        for top_k, top_p in (0, 1), (50, 0.9), (0, 0.9), (700, 0.8):
            po.sampling_probs(logits, top_k=top_k, top_p=top_p).block_until_ready()
        po.sample(jax.random.key(0), logits, temperature=[0, 1, 0, 1, 0]).block_until_ready()
        ids = jnp.array([0, -1, size, size - 1, 2**31 - 1])
        po.apply_penalties(logits, ids, ids, repetition=2.0).block_until_ready()
        jax.block_until_ready(po.token_logprobs(logits, ids, top=3))

    qweight, strays = jnp.ones((2, 16, 2112), jnp.int32), jnp.arange(-5, 123) * 3
    for bits, perm in (4, None), (8, None), (4, strays), (8, strays[:64]):
        po.gptq_marlin_repack(qweight, perm, bits=bits).block_until_ready()
    po.awq_marlin_repack(qweight[..., :264]).block_until_ready()

    candidates = jnp.array([[0, 1, 2], [0, -1, 2], [0, 1, 2**31 - 1], [0, 0, 0]])
    jax.block_until_ready(po.verify_chain_greedy(candidates, candidates + 1))
    for size in 3, 8193, 128256:
        probs = jnp.ones((4, 3, size)).at[3].set(0.25)
        for drafts in None, probs:
            uniform = jnp.full((4, 3), 0.5)
            jax.block_until_ready(
                po.verify_chain_sampling(
                    candidates, probs, uniform, uniform[:, 0], draft_probs=drafts
                )
            )
            rest = uniform, uniform[:, 0]
            jax.block_until_ready(po.verify_chain_rejection(candidates, probs, drafts, *rest))
        jax.block_until_ready(po.verify_tree_sampling(candidates, candidates - 1, probs, *rest))
    jax.block_until_ready(po.verify_tree_greedy(candidates, candidates - 1, candidates))


if __name__ == "__main__":
    if sys.argv[1] == "cuda":
        with po.implementation("cuda"):
            exercise_cuda()
    else:
        exercise_tensor_cores(sys.argv[1])
