"""The CUDA handlers: their own checks, and CUDA graphs."""

import jax
import jax.numpy as jnp
import pytest

from pallas_ops.sampling import kernels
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
