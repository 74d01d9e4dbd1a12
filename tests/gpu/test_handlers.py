"""The CUDA handlers: their own checks, CUDA graphs, and compute-sanitizer."""

import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.sampling import kernels
from tests.kernels import filters
from tests.support import FIRST_CASES, assert_same_bits, each

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("rows", "size", "top_k", "message"),
    [
        ((2, 2), 8, (), "logits must have the number of axes"),
        ((2,), 8, (3,), "top_k must have the shape"),
        ((1,), 2**20 + 1, (), "vocabulary must be at most"),
    ],
)
def test_a_handler_checks_shapes(rows, size, top_k, message):
    logits, one = jnp.zeros((*rows, size)), jnp.float32(1)
    operands = logits, one, jnp.ones(top_k, jnp.int32), one, one
    results = [jax.ShapeDtypeStruct(logits.shape, logits.dtype)]
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(kernels._SAMPLING.call("sampling_probs", results, *operands))


@each(FIRST_CASES, lambda case: case.kernel == "cuda")
def test_a_handler_joins_a_cuda_graph(case, tmp_path):
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    in_graph = jax.jit(case.function("cuda"), compiler_options=options)
    for seed in range(3):
        inputs = case.draw(3, seed)
        assert_same_bits(in_graph(inputs), case.function("cuda")(inputs))
    [dump] = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    [call] = (line for line in dump.read_text().splitlines() if "kCustomCall" in line)
    assert "kCommandBuffer" in dump.read_text()
    assert call.startswith(" ")


def exercise():
    """Every kernel and every way through it, on ragged rows and on indices out of range."""
    for size, dtype in (8193, jnp.float32), (40964, jnp.bfloat16), (3, jnp.float16):
        rows = filters.hard_rows(size, dtype)
        names = "flat", "peaked", "ties", "some NaN", "all NaN"
        logits = jnp.asarray(np.stack([rows[name] for name in names]))
        for top_k, top_p in (0, 1), (50, 0.9), (0, 0.9), (700, 0.8):
            po.sampling_probs(logits, top_k=top_k, top_p=top_p).block_until_ready()
        po.sample(jax.random.key(0), logits, temperature=[0, 1, 0, 1, 0]).block_until_ready()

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


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "summary"), [("memcheck", "SUMMARY: 0 errors"), ("racecheck", "SUMMARY: 0 hazards")]
)
def test_compute_sanitizer_finds_nothing(tool, summary, monkeypatch, request):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # An allocation for each array.
    command = ["compute-sanitizer", f"--tool={tool}", "--report-api-errors=no"]
    ours = ["--kernel-name", "regex=filter_and_draw|verify_chain|marlin_repack"]
    run = subprocess.run(
        [*command, *ours, sys.executable, "-m", __name__],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[:4000] + run.stderr[-2000:]
    assert summary in run.stdout, run.stdout[:4000]


if __name__ == "__main__":
    with po.implementation("cuda"):
        exercise()
