"""Every kernel compiles to sm_90a machine code, as one launch with nothing around it."""

import re
from collections import Counter
from functools import partial

import jax
import pytest
from hypothesis import Phase, given, note, settings
from jax.sharding import make_single_device_sharding

import pallas_ops as po
from benchmarks.timing import lower_repeatable
from pallas_ops.attention.cases import paged
from pallas_ops.check.case import Case, integers, normal
from pallas_ops.check.cases import CASES
from pallas_ops.gemm.cases import fp8, linear_product, marlin_matmul, marlin_product, mxfp4
from pallas_ops.moe.cases import routed
from pallas_ops.norm import kernels as norm_kernels
from pallas_ops.rows.cases import typed
from pallas_ops.runtime import Padding
from pallas_ops.ternary import cases as ternary
from tests.kernels import shapes
from tests.kernels.backward_cases import BACKWARD_CASES, grouped_matmul_backward
from tests.support import (
    FIRST_CASES,
    each,
    each_op,
    instructions,
    is_on_tensor_cores,
    launches,
    sweep,
)

pytestmark = pytest.mark.compile

LEFT_TO_XLA = po.router_gemm, po.linear
"""Their cases have too many tokens, or too small a weight, for a kernel to be the default."""

PREPARED = {
    "causal_conv1d": (6, 1),  # The runs and their chunks.
    "gated_delta_rule": (9, 700),  # Those, the gates by chunk, and what is solved for each chunk.
    "sample": (1, 8),  # Its uniforms.
    "marlin_matmul 192x200 f16, act-order": (2, 900),  # The reordered x, and the padded result.
    "add_type_rows": (3, 16),  # Each row's type.
    "varlen_attention": (7, 1200),  # The tiles, their order, and a padded rope table.
    "varlen_attention 3/3 x 96 and 40, rope": (8, 400),
    "varlen_attention 2/1 x 192, key offsets": (8, 1),  # The tiles, from two lists of offsets.
    "varlen_attention 4/2 x 100, soft-cap, sinks": (11, 2100),  # Padded heads, in and out.
    "paged_attention": (12, 20_000),  # The schedule, and the splits' results.
    "paged_attention 32/1 x 128 f16, 3 queries": (12, 100_000),  # They grow with a tile's rows.
    "mla_attention": (12, 70_000),
    "mla_attention 40 heads f16, 2 queries, lse": (12, 272_000),
    "dot_product_attention": (9, 1200),
    "linear 352x136, MXFP4": (1, 768),  # The reordered x.
    "nvfp4_matmul 256x128 bf16": (1, 512),  # The same.
    "nvfp4_matmul 592x100 f16, gated": (
        4,
        1500,
    ),  # That, and padding for the weight and the result.
    "linear 1088x136, norm, residual": (1, 2200),  # On many tokens, the norm.
    "ternary_attention": (1, 2400),  # The padded scales of fewer than four key heads.
    "ternary_attention 4/4 x 64, 9 queries": (0, 0),
    "ternary_attention 1/1 x 200 f16, float": (4, 1024),  # Those, and padded planes and queries.
    "ternary_attention 2/1 x 80 f32, float": (6, 17100),  # Those, and the values in three terms.
    "sort_by_expert": (0, 16),  # Each block's counts.
    "fused_moe": (1, 1700),  # The experts' ids, and the sorted slots' activations and results.
    "fused_moe 2 of 4, MXFP4, biases": (2, 1700),  # Each matmul's input is reordered.
    "fused_moe 3 of 4, 200x72 f16, offset": (3, 1700),  # f16 takes its routing weights early.
}


def compiled(case, rows, devices, is_default=False):
    """As the benchmarks compile it, with what it updates in place donated."""
    if case.kernel == "triton":
        pytest.importorskip("jax_triton")
    types = case.types(rows, make_single_device_sharding(devices[0]))
    function = case.function(None if is_default else case.kernel)
    return lower_repeatable(function, types, case.in_place).compile()


def assert_one_launch(case, rows, program):
    """But for the few that XLA prepares for, in as many fusions and bytes a row as listed."""
    fusions, row_bytes = PREPARED.get(str(case), PREPARED.get(case.op.__name__, (0, 0)))
    found = instructions(program)
    assert found[case.kernel] == launches(case, rows)
    most = {case.kernel: launches(case, rows), "fusion": fusions, "schedule": 1, "combine": 1}
    assert found <= Counter(most)
    spare = 2**16 * fusions + 256  # A tuple of results is a buffer of pointers, which XLA aligns.
    assert program.memory_analysis().temp_size_in_bytes <= row_bytes * rows + spare


@each(CASES, is_slow=lambda case: is_on_tensor_cores(case) and case not in FIRST_CASES)
def test_one_launch_and_no_temporaries_by_default(case, h100s):
    is_default = case.kernel != "triton" and case.op not in LEFT_TO_XLA
    is_short = "page_table" in case.arguments(1) or case.op is po.dot_product_attention
    rows = 64 if case.op is po.norm_and_route else 256 if is_short else 16384
    assert_one_launch(case, rows, compiled(case, rows, h100s, is_default))


@sweep()
def test_one_launch_for_one_row(case, h100s):
    assert_one_launch(case, 1, compiled(case, 1, h100s))


@pytest.mark.parametrize("op", shapes.CASES)
@pytest.mark.slow
def test_any_shape_compiles(op, h100s):
    @settings(max_examples=2, phases=[Phase.generate])
    @given(shapes.CASES[op], shapes.rows)
    def compiles(case, rows):
        note(str(case))
        assert instructions(compiled(case, rows, h100s))["pallas"] == launches(case, rows)

    compiles()


@pytest.mark.parametrize("width", [1160, 2056])
def test_a_look_up_compiles_with_columns_left_over(width, h100s):
    case = Case(po.add_type_rows, "", lambda n: typed(n, width))
    assert instructions(compiled(case, 4099, h100s))["pallas"] == 1


@pytest.mark.parametrize(("stored", "quantize_input"), [(mxfp4, False), (fp8, True)])
def test_a_few_tokens_of_quantised_experts_take_three_launches(stored, quantize_input, h100s):
    stacks = {"gate_up": stored(32, 256, 256), "down": stored(32, 256, 128)}
    arguments = routed(16, 32, 4, 256, 128, quantize_input=quantize_input) | stacks
    program = compiled(Case(po.fused_moe, "", lambda _: arguments), 16, h100s)
    assert instructions(program) == {"pallas": 3}


def test_tokens_that_two_ops_share_are_quantised_once(h100s):
    def both(x, weight, stack, sizes, implementation):
        options = {"quantize_input": True, "implementation": implementation}
        return po.linear(x, weight, **options), po.grouped_matmul(x, stack, sizes, **options)

    others = {"weight": fp8(128, 256), "stack": fp8(2, 128, 256), "sizes": integers(2, high=9)}
    case = Case(both, "", lambda rows: {"x": normal(rows, 256)} | others)
    assert instructions(compiled(case, 64, h100s))["pallas"] == 3


@pytest.mark.parametrize(
    ("op", "product", "tokens", "is_hinted"),
    [
        (po.linear, linear_product, 3, True),
        (po.linear, linear_product, 300, False),
        (marlin_matmul, marlin_product, 3, True),
    ],
)
def test_a_weight_that_is_read_once_leaves_l2_first(op, product, tokens, is_hinted, h100s, dumps):
    compiled(Case(op, "", partial(product, k=448, n=320)), tokens, h100s)
    [ptx] = dumps.glob("*.ptx")
    assert ("L2::cache_hint" in ptx.read_text()) == is_hinted


@pytest.mark.parametrize(("queries", "is_hinted"), [(1, True), (64, False)])
def test_keys_that_one_tile_reads_leave_l2_first(queries, is_hinted, h100s, dumps):
    """No other test has these heads, since a kernel that was compiled before is not dumped."""
    arguments = partial(paged, heads=(80, 5), dim=128, queries=queries)
    compiled(Case(po.paged_attention, "", arguments), 8, h100s)
    [ptx] = dumps.glob("*paged_attention*.ptx")
    assert ("L2::cache_hint" in ptx.read_text()) == is_hinted


def test_a_weights_gradient_leaves_l2_first(h100s, dumps):
    compiled(next(x for x in BACKWARD_CASES if x.op is grouped_matmul_backward), 1, h100s)
    [ptx] = dumps.glob("*.ptx")
    assert re.search(r"global.shared::cta\S*L2::cache_hint", ptx.read_text())


@each_op
def test_no_rows_launch_nothing(case, h100s):
    assert case.kernel not in instructions(compiled(case, 0, h100s))


@pytest.mark.parametrize("implementation", ["pallas", "xla"])
@pytest.mark.slow
def test_a_layer_of_experts_takes_memory_linear_in_its_slots(implementation, h100s):
    tokens, k, width, inner = 4096, 8, 2048, 768
    case = Case(po.fused_moe, "", lambda n: routed(n, 128, k, width, inner))
    types = case.types(tokens, make_single_device_sharding(h100s[0]))
    memory = jax.jit(case.function(implementation)).lower(types).compile().memory_analysis()
    needed = 2 * tokens * k * (width + inner)
    assert memory.temp_size_in_bytes < needed * (1.01 if implementation == "pallas" else 6)


@pytest.mark.parametrize(("implementation", "row_bytes"), [("pallas", 0), ("xla", 2**17)])
def test_a_ternary_prefill_takes_memory_linear_in_its_length(implementation, row_bytes, h100s):
    tokens, sharding = 2**16, make_single_device_sharding(h100s[0])
    arguments = partial(ternary.attended, 1, tokens, tokens, (32, 8), 128, causal=True)
    case = Case(ternary.ternary_attention, "", lambda _: arguments())
    program = jax.jit(case.function(implementation)).lower(case.types(1, sharding)).compile()
    assert program.memory_analysis().temp_size_in_bytes <= row_bytes * tokens + 1024


@pytest.mark.parametrize("window", [None, 64])
def test_the_gradient_of_attention_stores_no_score_matrix(window, h100s):
    def loss(q, k, v):
        return po.varlen_attention(q, k, v, [0, len(q)], window=window).sum()

    tokens, sharding = 2**16, make_single_device_sharding(h100s[0])
    x = jax.ShapeDtypeStruct((tokens, 1, 64), "bfloat16", sharding=sharding)
    program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < tokens**2 // 8


@each(FIRST_CASES, lambda case: case.kernel == "cuda")
@pytest.mark.parametrize(("capability", "name"), [((8, 0), "sm_80"), ((12, 0), "sm_120")], ids=str)
@pytest.mark.slow
def test_cuda_builds_for_ampere_and_blackwell(case, capability, name, gpus):
    device = gpus(*capability)[0]
    with jax.default_device(device):
        lowered = jax.jit(case.function("cuda")).lower(
            case.types(64, make_single_device_sharding(device))
        )
    assert re.search(rf"pallas_ops_{case.op.__name__}_\w+-{name}-", lowered.as_text())


@pytest.mark.parametrize("width", [897, 32767])
def test_a_layer_norm_of_odd_width_is_a_short_program(width):
    """The time to lower it grows faster than its number of stores."""
    x = jax.ShapeDtypeStruct((4096, width), "bfloat16")
    norm = partial(
        norm_kernels.layer_norm, eps=1e-5, out_dtype=x.dtype, padding=Padding(None, (None,))
    )
    program = str(jax.make_jaxpr(norm)(x, x.update(shape=(width,)), None))
    assert 0 < len(re.findall(r"<-|store\[", program)) <= 9
