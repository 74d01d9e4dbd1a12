"""The cases of every family."""

from pallas_ops.activation import cases as activation
from pallas_ops.attention import cases as attention
from pallas_ops.gemm import cases as gemm
from pallas_ops.linear_attention import cases as linear_attention
from pallas_ops.moe import cases as moe
from pallas_ops.norm import cases as norm
from pallas_ops.quant import cases as quant
from pallas_ops.rope import cases as rope
from pallas_ops.rows import cases as rows
from pallas_ops.sampling import cases as sampling
from pallas_ops.ternary import cases as ternary

_FAMILIES = (
    norm,
    rope,
    activation,
    rows,
    quant,
    gemm,
    sampling,
    attention,
    moe,
    linear_attention,
    ternary,
)
CASES = tuple(case for family in _FAMILIES for case in family.CASES)

FIRST_CASES = tuple({case.op: case for case in reversed(CASES)}.values())[::-1]
"""Each op's first case is its smallest."""
