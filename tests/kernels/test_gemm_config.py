"""Every format has a GEMM configuration at every size."""

import itertools

import jax
import pytest

import pallas_ops as po
from pallas_ops.check.case import BF16
from pallas_ops.gemm import config, dense_config, grouped_config
from pallas_ops.gemm.formats.half import TiledHalf
from pallas_ops.gemm.rows import MOST_UNSORTED
from pallas_ops.gemm.scheduler import DenseTile
from pallas_ops.gemm.weights import format_of
from pallas_ops.runtime import gpu

FORMATS = {
    "bf16": lambda w: w,
    "int4": po.MarlinWeight.quantize,
    "int8 in groups of 32": lambda w: po.MarlinWeight.quantize(w, bits=8, group_size=32),
    "nvfp4": po.quantize_nvfp4,
    "mxfp4": po.quantize_mxfp4,
    "fp8": po.FP8Weight.quantize,
    "w8a8": po.FP8Weight.quantize,
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("matrices", [1, 2], ids=["plain", "gated"])
def test_a_pipeline_of_two_stages_always_fits(name, matrices):
    def stored(w):
        weight = FORMATS[name](w)
        return format_of(weight, name == "w8a8", TiledHalf).of(weight, BF16)

    storage = jax.eval_shape(stored, jax.ShapeDtypeStruct((256, 256), BF16)).storage
    for m, k, n in itertools.product((1, 9, 32, 33, 128, 129, 700), (128, 7168), (64, 2880, 18432)):
        problem = config.Problem(m, k, n, *storage, matrices)
        chosen = dense_config.choose(problem)
        assert chosen.stages >= min(2, chosen.steps(problem))
        experts = grouped_config.GroupedProblem(8 * m, 8, k, n, matrices, storage)
        assert grouped_config.choose_sm90(experts).stages >= 2
        sorting = experts._replace(rows=min(8 * m, MOST_UNSORTED), sorts=True)
        for groups in 1, 8, 32, MOST_UNSORTED:
            assert grouped_config.choose_sm90(sorting._replace(groups=groups)).stages >= 2
            with gpu.assumed_capability((8, 6)):
                assert grouped_config.choose_sm80(sorting._replace(groups=groups)).stages >= 2


@pytest.mark.parametrize(("is_h200", "consumers"), [(False, 1), (True, 4)])
def test_one_token_of_int4_is_narrow_only_on_slower_memory(is_h200, consumers, monkeypatch):
    monkeypatch.setattr(gpu, "is_h200", lambda: is_h200)
    problem = config.Problem(1, 4096, 14336, bits=4.125, matrices=2)
    assert dense_config.choose(problem).consumers == consumers


@pytest.mark.parametrize(
    ("n", "slices"),
    [
        (2112, 6),
        (4096, None),
        (5120, 4),
        (6144, 2),
        (8448, None),
        (8704, 2),
        (14336, None),
        (18432, 2),
        (28672, None),
    ],
)
def test_fp8_is_cut_in_slices_where_its_last_wave_would_leave_many_sms_idle(n, slices):
    chosen = dense_config.choose(config.Problem(9, 7168, n, bits=8, least_k=128))
    assert (chosen.split_k if chosen.consumers == 1 else None) == slices


@pytest.mark.parametrize(
    ("n", "stages", "depth"), [(2880, 4, 256), (6144, 3, 256), (28672, 3, 256), (128256, 2, 512)]
)
def test_the_stages_of_a_lone_token_in_bf16(n, stages, depth):
    chosen = dense_config.choose(config.Problem(1, 4096, n, bits=16))
    assert (chosen.stages, chosen.tile_k) == (stages, depth)


@pytest.mark.parametrize(
    ("m", "k", "n", "tile"),
    [
        (128, 7168, 4096, (64, 64)),
        (512, 7168, 2112, (128, 64)),
        (402, 2432, 6272, (128, 192)),
        (1024, 4096, 6144, (128, 128)),
        (4096, 7168, 2112, (192, 128)),
        (4096, 7168, 4096, (128, 256)),
    ],
)
def test_w8a8_takes_the_tile_that_fills_its_last_wave(m, k, n, tile):
    chosen = dense_config.choose(config.Problem(m, k // 2, n, 16, most_k=256, promotes=True))
    assert chosen.by_token
    assert (chosen.tile_m, chosen.tile_n) == tile


@pytest.mark.parametrize(("adds_residual", "stages", "depth"), [(False, 3, 128), (True, 5, 64)])
def test_a_wide_weight_in_w8a8_is_read_in_long_runs_if_they_fit(adds_residual, stages, depth):
    storage = config.Storage(16, most_k=256, promotes=True)
    chosen = dense_config.choose(config.Problem(128, 2048, 14336, *storage, 1, 1, adds_residual))
    assert (chosen.tile_n, chosen.stages, chosen.tile_k) == (128, stages, depth)


def test_one_buffer_makes_room_for_a_fourth_stage_in_w8a8s_widest_tile():
    chosen = dense_config.choose(config.Problem(4096, 3584, 4096, 16, most_k=256, promotes=True))
    assert (chosen.tile_n, chosen.stages, chosen.shares_buffer) == (256, 4, True)


def test_a_tile_of_experts_is_no_taller_than_the_tokens():
    problem = grouped_config.GroupedProblem(96, 16, 3840, 1408, 2, config.Storage(4.125), tokens=16)
    assert grouped_config.choose_sm90(problem).tile_m == 16


@pytest.mark.parametrize(
    ("groups", "rows", "k", "n", "matrices", "consumers", "slots"),
    [(128, 128, 2048, 768, 2, 4, 2), (128, 128, 768, 2048, 1, 4, 1), (32, 64, 2944, 2944, 2, 2, 2)],
)
def test_experts_of_four_bits_fill_their_last_wave(groups, rows, k, n, matrices, consumers, slots):
    problem = grouped_config.GroupedProblem(rows, groups, k, n, matrices, config.Storage(4.125))
    chosen = grouped_config.choose_sm90(problem)
    assert (chosen.consumers, chosen.slots) == (consumers, slots)


@pytest.mark.parametrize("split_k", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("tile_m", "consumers_n", "consumers_k"), [(8, 2, 2), (64, 2, 1), (64, 1, 2)]
)
def test_the_warpgroups_that_share_a_strip_agree_on_who_adds(
    split_k, tile_m, consumers_n, consumers_k
):
    """The interpreter runs no cluster, so this checks split-K's numbering by itself."""
    tiles = config.Config(tile_m, 1, consumers_n, consumers_k, 128, 2, split_k)
    blocks = [DenseTile(tiles, 1, 0, tile_m, 0, split, 0) for split in range(split_k)]
    for strip in range(consumers_n):
        sharers = list(itertools.product(blocks, range(strip, tiles.consumers, consumers_n)))
        by_rank = {int(block.rank(consumer)): block.split for block, consumer in sharers}
        assert sorted(by_rank) == list(range(tiles.partials))
        assert {int(block.adding_block(consumer)) for block, consumer in sharers} == {by_rank[0]}
        assert by_rank[0] == (strip if split_k > 1 and tile_m > config.FEW_TOKENS else 0)
