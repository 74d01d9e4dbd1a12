"""W8A8's tiles by token, with each kind of epilogue, for tests that pick the tile themselves."""

import itertools

import pytest

from pallas_ops.check.case import BF16, F32, Random, normal
from pallas_ops.gemm import cases, dense_config, promoting

TILES = {f"{x.tile_m}x{x.tile_n}x{2 * x.tile_k}": x for x in dense_config.BY_TOKEN}
"""A name has the tokens, the columns and the rows of a stage."""


def product(epilogue, tokens, k, n):
    """The arguments of `linear`. No token is rounded, and no two strips share a scale."""
    columns = n * (1 + (epilogue == "gated"))
    weight = cases.fp8(columns, k, block=None if epilogue == "channels" else (64, 128))
    exact = Random((tokens, k), BF16, lambda rng, size: rng.choice([-2, -1, 0, 0.5, 1, 2], size))
    more = {
        "plain": {},
        "residual": {"residual": normal(tokens, n, std=0.1)},
        "gated": {"residual": normal(tokens, n, std=0.1), "gated": True},
        "channels": {"x": exact, "bias": normal(n)},
        "f32": {"out_dtype": F32},
    }[epilogue]
    x = cases.exact_in_fp8(tokens, k)
    return {"x": x, "weight": weight, "quantize_input": True} | more


each_tile_and_epilogue = pytest.mark.parametrize(
    ("tile", "epilogue"),
    [
        (name, epilogue)
        for (name, tile), epilogue in itertools.product(
            TILES.items(), ["plain", "residual", "gated", "channels", "f32"]
        )
        if epilogue != "gated" or tile.tile_n == 128
        if (name, epilogue) != ("128x128x256", "residual")  # That leaves no room for three stages.
    ],
)


def leave_only(tile, monkeypatch):
    """The rules still pick the stages and the cluster."""
    monkeypatch.setattr(dense_config, "_by_column", lambda problem: ())
    monkeypatch.setattr(dense_config, "BY_TOKEN", {TILES[tile]: 1000})
    monkeypatch.setattr(promoting, "by_column", None)
