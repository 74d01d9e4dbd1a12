"""The lists of tiles that the attention kernels work through."""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.attention import query_tiles as tiling
from pallas_ops.attention.cases import paged
from pallas_ops.attention.list_tiles import list_tiles
from pallas_ops.attention.mask import Mask
from pallas_ops.attention.pack_gqa import PackGQA
from pallas_ops.attention.query_tiles import QueryTile
from pallas_ops.attention.scheduler import heads_in_l2
from pallas_ops.attention.split_kv import SplitKV
from pallas_ops.check.case import Case
from pallas_ops.check.command import kernel_error
from pallas_ops.runtime import gpu


@pytest.fixture(params=["masked reductions", "sorts"])
def either_way(request, monkeypatch):
    if request.param == "sorts":
        monkeypatch.setattr("pallas_ops.mosaic.offsets.FEW_PAIRS", 0)


def listed(tiles):
    return list(map(QueryTile._make, tiles.tolist()))


def decoding(lengths, shares, window=None):
    """The schedule of one query for each sequence, and how many slots it has for splits."""
    split = SplitKV(PackGQA(len(lengths), 1, 1, 4), 4, 64, 2**17, shares)
    sequences = tiling.cached_sequences(jnp.asarray(lengths), None, 1, 4)
    tiles = tiling.query_tiles(sequences, 4 * len(lengths), 4, are_equal=True)
    return listed(split.schedule(tiles, Mask(window, 0))), split.slots(len(tiles))


@pytest.mark.parametrize("seed", range(4))
def test_tiles_cover_each_row_once_whatever_the_offsets(seed, either_way):
    offsets = jnp.asarray(np.random.default_rng(seed).integers(-20, 120, (2, 6)))
    offsets, mask = jnp.sort(offsets) if seed else offsets, Mask(None, 0 if seed % 2 else None)
    tiles = tiling.query_tiles(tiling.Offsets(offsets, 100, offsets, 100).sequences(), 200, 16)
    tiles = listed(tiling.longest_first(tiles, mask, 16))
    assert sorted(row for t in tiles for row in range(t.row, t.row_stop)[:16]) == list(range(200))
    keys = [int(t.keys_seen(mask, 1, 16).tiles(1)) for t in tiles]
    assert keys == sorted(keys, reverse=True)


@pytest.mark.parametrize(
    "mask", [Mask(None, 0), Mask(), Mask(20, 5)], ids=["causal", "full", "window"]
)
def test_one_launch_lists_the_same_tiles(mask, kernel):
    rng = np.random.default_rng(0)
    given = [np.sort(rng.integers(-20, 170, (2, 20))).astype(np.int32) for _ in "qk"]
    given[0][0, 7], given[0][1, 3:12] = 0, 40
    offsets = tiling.Offsets(given[0], 150, given[mask.right is None], 150)
    with gpu.simulated() if kernel.startswith("interpret") else nullcontext():
        tiles = listed(jax.jit(partial(list_tiles, mask=mask, tile_m=8))(offsets))
    assert sorted(tiles) == sorted(listed(tiling.query_tiles(offsets.sequences(), 300, 8)))
    steps = [int(t.keys_seen(mask, 1, 8).tiles(8)) for t in tiles]
    assert mask.left or steps == sorted(steps, reverse=True)


@pytest.mark.parametrize("seed", range(12))
def test_splits_cover_each_key_once_and_fit_their_slots(seed, either_way):
    rng = np.random.default_rng(seed)
    lengths = np.exp(rng.uniform(-1, np.log(2**17), (1, 3, 40)[seed % 3])).astype(int)
    window = 3000 if seed % 4 == 0 else None
    tiles, slots = decoding(lengths, (2, 33, 264, 792)[seed % 4], window)
    assert slots <= len(tiles)
    for sequence, length in enumerate(lengths):
        own = [(i, t) for i, t in enumerate(tiles) if t.row_stop and t.sequence == sequence]
        keys = [key for _, t in own for key in range(t.key_start, t.key_stop)]
        assert keys == list(range(length))[0 if window is None else -window - 1 :]
        assert [(i - own[0][0], len(own)) for i, _ in own] == [(t.split, t.splits) for _, t in own]
        assert len(own) == 1 or own[-1][0] < slots


def test_splits_are_in_proportion_to_the_lengths():
    tiles, _ = decoding([512] * 15 + [32768] + [512] * 16, 33)
    splits = Counter(t.sequence for t in tiles if t.row_stop)
    assert splits.pop(15) == 21
    assert set(splits.values()) == {1}
    assert tiles[0].sequence == 15


def test_an_even_batch_that_fills_the_gpu_is_not_split():
    assert {t.splits for t in decoding([4096] * 32, 33)[0] if t.row_stop} == {1}


@pytest.mark.parametrize(("heads", "keys", "want"), [(8, 4096, 8), (128, 4096, 16), (12, 9000, 6)])
def test_the_heads_of_a_section_fit_in_l2(heads, keys, want):
    assert heads_in_l2(heads, keys * 512) == want


@pytest.mark.parametrize("heads", [2, 10], ids=["mma.sync", "wgmma"])
def test_a_batch_with_more_possible_splits_than_the_gpu_has_room_for(heads, kernel, monkeypatch):
    """The list of tiles is then shorter than twice the shares, which also bounds the slots."""
    if kernel == "interpret":
        monkeypatch.setattr(gpu, "sm_count", lambda: 2)
    arguments = paged(3 if kernel == "interpret" else 64, (heads, 1), 64, page_size=128, pages=12)
    case = Case(po.paged_attention, "", lambda n: arguments, rounds_weights=True)
    assert kernel_error(case, kernel, 1) <= 1
