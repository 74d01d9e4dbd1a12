"""What a server relies on in a compiled attention call: its memory, its schedule and its cache."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import make_single_device_sharding

import pallas_ops as po
from pallas_ops.attention.cases import latent, packed, paged, ragged
from pallas_ops.check.case import BF16, E4M3, Case
from tests.support import instructions

pytestmark = pytest.mark.compile


@pytest.fixture
def types(h100s):
    def of(arguments):
        case = Case(None, "", lambda _: arguments)
        return case.types(1, make_single_device_sharding(h100s[0])), case.options

    return of


@pytest.fixture
def dumped(types, dumps):
    """`dumped(op, arguments, pattern)` compiles a call, and reads Mosaic GPU's reports on it."""

    def read(op, arguments, pattern):
        inputs, options = types(arguments)
        jax.jit(partial(op, **options)).lower(**inputs).compile()
        return "".join(file.read_text() for file in dumps.glob(pattern))

    return read


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("implementation", "sequences", "queries", "most_mib"),
    [("xla", 256, 4, 512), ("pallas", 4, 8192, 64)],
)
def test_memory_does_not_follow_the_capacity(implementation, sequences, queries, most_mib, types):
    inputs, _ = types(paged(sequences, (32, 8), 128, queries=queries, pages=32768 // 16))
    attend = jax.jit(partial(po.paged_attention, implementation=implementation))
    assert temporaries(attend.lower(**inputs).compile()) < most_mib * 2**20


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (po.paged_attention, paged(64, (32, 8), 128, pages=2048)),
        (po.varlen_attention, packed(8192, (8, 2), 128, sequences=20, causal=True)),
    ],
    ids=["paged", "packed"],
)
def test_layers_share_one_schedule(op, arguments, types):
    inputs, options = types(arguments)

    def fusions(layers):
        def model(q, **rest):
            for _ in range(layers):
                q = op(q, **rest, **options)
            return q

        found = instructions(jax.jit(model).lower(**inputs).compile())
        return found["fusion"] + found["schedule"]

    assert fusions(3) == fusions(1) > 0


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=["bf16", "fp8"])
@pytest.mark.parametrize("is_latent", [False, True], ids=["heads", "latent"])
def test_scanned_layers_update_their_cache_in_place(is_latent, dtype, types):
    inputs, options = types(
        latent(8, 16, stored=dtype) if is_latent else paged(8, (32, 8), 128, stored=dtype)
    )
    names = ["cache"] if is_latent else ["k_cache", "v_cache"]
    caches = [(t := inputs.pop(name)).update(shape=(6, 4096, *t.shape[1:])) for name in names]

    def model(caches, q, page_table, lengths):
        def step(carry, layer):
            q, caches = carry
            if is_latent:
                caches = [po.write_cache(*caches, q[:, 0, 0], lengths, layer=layer)]
                out = po.mla_attention(q, *caches, page_table, lengths, layer=layer, **options)
                return (q.at[..., :512].set(out), caches), None
            new, table = q[:, 0, :8], jnp.ones((64, 128))
            q, _, *caches = po.apply_rope_and_cache(
                q[:, 0], new, new, lengths, table, *caches, lengths, layer=layer
            )
            q = po.paged_attention(q[:, None], *caches, page_table, lengths, layer=layer)
            return (q, caches), None

        return jax.lax.scan(step, (q, caches), jnp.arange(6))[0]

    program = jax.jit(model, donate_argnums=0).lower(caches, **inputs).compile()
    assert temporaries(program) < caches[0].size // 6 // 8


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (po.paged_attention, paged(64, (32, 8), 128, pages=256)),
        (po.paged_attention, paged(64, (64, 4), 128, pages=256)),
        (po.paged_attention, paged(64, (16, 8), 256, pages=256)),
        (po.paged_attention, ragged(2048, (32, 8), 128, pages=256)),
        (po.paged_attention, ragged(2048, (32, 8), 128, pages=256, stored=E4M3)),
        (po.paged_attention, ragged(2048, (32, 8), 64, pages=256)),
        (po.paged_attention, ragged(2048, (16, 8), 256, pages=256)),
        (po.mla_attention, latent(32, 128, pages=256)),
        (po.varlen_attention, packed(4096, (32, 8), 128, causal=True)),
        (po.varlen_attention, packed(4096, (32, 8), 128, causal=True, softcap=50.0)),
        (po.varlen_attention, packed(4096, (16, 8), 256, causal=True)),
    ],
)
@pytest.mark.slow
def test_the_mainloop_keeps_to_its_registers(op, arguments, dumped):
    report = dumped(op, arguments, "*.ptxas")
    assert max(map(int, re.findall(r"(\d+) bytes spill", report))) < 128, report
    assert "Performance Loss" not in report  # As when it has to serialise `wgmma`.


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (po.paged_attention, ragged(2048, (32, 8), 128, pages=256)),
        (po.varlen_attention, packed(4096, (16, 8), 256, causal=True)),
        (po.varlen_attention, packed(4096, (12, 12), 64, causal=True)),
    ],
    ids=["paged", "256", "64"],
)
def test_the_maximum_overlaps_the_product_with_the_values(op, arguments, dumped, disassembler):
    """Between the waits for scores and values lies a step's maximum."""
    sass = dumped(op, arguments, "*attention*.sass*")
    waits = r"DEPBAR.LE gsb0, 0x[1-9](.*?)DEPBAR.LE gsb0, 0x0"
    [between] = re.findall(waits, sass, re.DOTALL)
    assert between.count("FMNMX") >= 32
