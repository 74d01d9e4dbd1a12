"""`jax.export`, through bytes and back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import FIRST_CASES, assert_agree, assert_same_bits, each, is_pallas, random

each_pallas_op = each(FIRST_CASES, is_pallas)


def reloaded(function, *arguments, platforms=None):
    exported = jax.export.export(jax.jit(function), platforms=platforms)(*arguments)
    return jax.export.deserialize(exported.serialize())


def norm(x):
    return po.rms_norm(x, jnp.ones(x.shape[-1]))


@pytest.mark.compile
@each_pallas_op
def test_a_program_for_a_gpu_holds_the_kernel(case):
    program = reloaded(case.function("pallas"), case.types(8), platforms=["cuda"])
    assert "custom_call @mosaic_gpu" in program.mlir_module()


@pytest.mark.gpu
@each_pallas_op
def test_the_kernel_runs_from_the_bytes(case):
    inputs = case.draw(8)
    got = reloaded(case.function("pallas"), inputs).call(inputs)
    assert case.error(got, case.function("xla")(inputs)) <= 1


def test_one_program_serves_cpu_and_gpu():
    x = random(1, 64)
    program = reloaded(norm, x, platforms=("cpu", "cuda"))
    assert "custom_call @mosaic_gpu" in program.mlir_module()
    assert_agree(program.call(x), norm(x))


PYTREES = {
    po.MarlinWeight: lambda x: po.MarlinWeight.quantize(x, group_size=32),
    po.NVFP4Array: lambda x: po.quantize_nvfp4(x, swizzle=True),
    po.FP8Weight: po.FP8Weight.quantize,
    po.MXFP4Array: lambda x: po.quantize_mxfp4(x[:, :32]),
    po.TernaryArray: po.quantize_ternary,
    po.HybridPolicy: lambda x: (x, po.HybridPolicy(np.float32(0.5), np.int64(9), mode="ternary")),
    po.HybridDecision: lambda x: po.hybrid_attention(
        x[:, None], po.quantize_ternary(x[:, None]), x[:, None], x[:, None]
    ),
    po.ExpertSort: lambda x: po.sort_by_expert(po.topk_softmax(x, 2)[1], 48),
    po.LogProbs: lambda x: po.token_logprobs(x, x.argmin(1), top=2),
    po.Verified: lambda x: po.verify_chain_greedy(x.argmin(1), x.argmax(1)),
}


def test_every_public_pytree_is_listed():
    classes = {value for name in po.__all__ if isinstance(value := getattr(po, name), type)}
    assert (
        classes - {po.FallbackWarning, po.GatherWarning, po.ScalarType, po.scalar_types}
        == PYTREES.keys()
    )


@pytest.mark.parametrize("kind", PYTREES, ids=lambda kind: kind.__name__)
def test_a_pytree_goes_in_and_comes_out(kind):
    tree = jax.jit(PYTREES[kind])(random(40, 48))
    got = reloaded(lambda tree: tree, tree).call(tree)
    assert jax.tree.structure(got) == jax.tree.structure(tree)
    assert_same_bits(got, tree)


def test_a_program_refuses_a_weight_of_another_format():
    x, weight = random(2, 40), po.MarlinWeight.quantize(random(40, 48), group_size=32)
    program = reloaded(po.marlin_matmul, x, weight)
    assert_agree(program.call(x, weight), x @ weight.dequantize(jnp.float32))
    with pytest.raises(ValueError, match="pytree structure"):
        program.call(x, po.MarlinWeight.quantize(random(41, 48), group_size=32))


def test_a_symbolic_shape_exports_on_the_reference():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), jnp.float32)
    assert "symbolic" in po.explain(norm, rows, platform="cuda")[0].reason
    assert_agree(reloaded(norm, rows).call(random(3, 64)), norm(random(3, 64)))


@pytest.mark.slow
def test_the_references_that_loop_export_for_any_count_of_tokens():
    @jax.jit
    def model(x):
        x = po.varlen_attention(x, x, x, jnp.array([0, 200]))
        x = po.ternary_attention(x, po.quantize_ternary(x), x, causal=True)[:, 0]
        return po.fused_moe(x, *po.topk_softmax(x, 2), random(8, 4, 8), random(8, 8, 2))

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1, 8"), jnp.float32)
    x = random(300, 1, 8)
    assert_agree(reloaded(model, rows).call(x), model(x))
