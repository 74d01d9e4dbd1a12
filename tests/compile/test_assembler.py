"""The machine code is free of the assembler's known faults. CI runs this on its oldest CUDA too."""

import re
from functools import partial

import jax
import pytest
from jax.sharding import make_single_device_sharding

import pallas_ops as po
from pallas_ops.attention.cases import latent, packed, paged
from pallas_ops.check.case import BF16, E4M3, F16, Case
from pallas_ops.gemm.cases import fp8, linear_product, marlin_matmul, marlin_product, mxfp4
from pallas_ops.moe.cases import routed
from tests.compile.sass import Kernel
from tests.kernels.w8a8_tiles import TILES, leave_only, product

pytestmark = pytest.mark.compile

CHUNK = 16
"""The registers that hold 64 columns of a left operand."""


@pytest.fixture
def assembled(h100s, dumps, disassembler):
    """`assembled(op, arguments)` compiles a call, and returns a function that finds its kernels."""

    def kernel(name):
        [sass], [report] = (list(dumps.glob(f"*{name}*.{x}")) for x in ("sass*", "ptxas"))
        assert "Performance Loss" not in report.read_text()  # As when it serialises `wgmma`.
        return Kernel(sass.read_text())

    def compile(op, arguments):
        case = Case(op, "", lambda _: arguments)
        types = case.types(1, make_single_device_sharding(h100s[0]))
        jax.jit(case.function(None)).lower(types).compile()
        return kernel

    return compile


def attention_gradients(q, k, v, **others):
    out, pull_back = jax.vjp(partial(po.varlen_attention, **others), q, k, v)
    return pull_back(out)


@pytest.mark.parametrize(
    ("dim", "dtype", "options", "chunks"),
    [
        (128, BF16, {"causal": True}, 2),
        (80, F16, {"window": 700, "softcap": 30.0}, 2),
        (64, BF16, {"causal": True}, 0),
    ],
)
def test_attention_keeps_what_it_holds(dim, dtype, options, chunks, assembled):
    kernel = assembled(attention_gradients, packed(4096, (8, 2), dim, dtype, **options))
    for name, arrays in ("varlen_attention", 1), ("backward_dq", 2), ("backward_dkv", 0):
        assert len(kernel(name).held()) == arrays * chunks * CHUNK
        assert not kernel(name).races()


@pytest.mark.parametrize(
    "shape", [(188, 1280, 7808), (384, 4096, 6144), (71, 3328, 1024), (1, 4096, 6144)], ids=str
)
def test_unpacking_spares_a_running_product(shape, assembled):
    kernel = assembled(marlin_matmul, marlin_product(*shape, has_zeros=True))
    assert not kernel("marlin").races()


@pytest.mark.parametrize("stored", [fp8, mxfp4], ids=["fp8", "mxfp4"])
@pytest.mark.parametrize("tokens", [16, 600])
def test_other_formats_spare_it_too(stored, tokens, assembled):
    arguments = linear_product(tokens, 2048, 4096, weight=stored(4096, 2048))
    assert not assembled(po.linear, arguments)("matmul").races()


@pytest.mark.parametrize("tile", TILES)
def test_every_w8a8_tile_keeps_its_sums_in_registers(tile, assembled, monkeypatch):
    leave_only(tile, monkeypatch)
    epilogue = "gated" if TILES[tile].tile_n == 128 else "residual"
    lines = assembled(po.linear, product(epilogue, 3072, 4096, 8192))("matmul").lines
    assert sum(bool(re.search(r"\bSTL\b", line)) for line in lines) < 16


@pytest.mark.parametrize("tile", [name for name, tile in TILES.items() if tile.consumer_k == 128])
def test_w8a8_adds_one_product_while_the_next_runs(tile, assembled, monkeypatch):
    leave_only(tile, monkeypatch)
    lines = assembled(po.linear, product("plain", 3072, 4096, 8192))("matmul").lines
    after_first_wait = "\n".join(lines).split("DEPBAR.LE gsb0, ")[1]
    assert after_first_wait.startswith("0x1")
    assert after_first_wait.count("FFMA") >= 16 * TILES[tile].strips


@pytest.mark.parametrize("tokens", [16, 200])
def test_so_do_experts_with_many_consumers(tokens, assembled):
    stacks = {"gate_up": mxfp4(128, 1536, 2048), "down": mxfp4(128, 2048, 768)}
    kernel = assembled(po.fused_moe, routed(tokens, 128, 8, 2048, 768) | stacks)
    assert not kernel("gate_up").races() | kernel("down").races()


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (po.paged_attention, paged(8, (64, 4), 128)),
        (po.paged_attention, paged(8, (32, 2), 100, queries=2, stored=E4M3)),
        (po.mla_attention, latent(8, 16)),
    ],
    ids=["bf16", "fp8", "latent"],
)
def test_a_gather_with_a_policy_has_its_whole_target_in_one_register(op, arguments, assembled):
    lines = assembled(op, arguments)(op.__name__).lines
    targets = re.findall(r"LDGSTS\.\S+ \[(.*?)\]", "\n".join(lines))
    assert targets
    assert not [target for target in targets if "UR" in target]


@pytest.mark.parametrize(("pending", "races"), [(0, set()), (1, {"MOV R9, R2"})])
def test_a_race_is_seen_around_a_loop(pending, races):
    lines = (
        "MOV R9, R2",
        "HGMMA.64x8x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}",
        "@P0 BRA `(.L_x_0)",
    )
    kernel = Kernel(".L_x_0:\n" + "".join(f"/*0000*/ {line} ;\n" for line in lines))
    assert (kernel.races(), kernel.held()) == (races, {8, 10, 11})
