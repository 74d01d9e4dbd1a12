"""The GEMMs in each format, at shapes that leave partial tiles."""

from functools import wraps
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_ops.check.case import BF16, E4M3, F16, F32, Case, Random, distinct, normal
from pallas_ops.gemm import api
from pallas_ops.gemm.api import grouped_matmul, linear
from pallas_ops.quant.api import FP8Weight, MarlinWeight, MXFP4Array, NVFP4Array
from pallas_ops.quant.cases import nvfp4, random_bits
from pallas_ops.quant.groups import padded_shape


# A case has plain arrays for arguments and results, so these spell the quantised types out.
@wraps(api.nvfp4_matmul)
def nvfp4_matmul(x: Any, codes: Any, weight_scales: Any, global_scale: Any, **options: Any) -> Any:
    return api.nvfp4_matmul(x, NVFP4Array(codes, weight_scales, global_scale), **options)


@wraps(api.marlin_matmul)
def marlin_matmul(
    x: Any, codes: Any, weight_scales: Any, zeros: Any, order: Any, layout: Any, **options: Any
) -> Any:
    weight = MarlinWeight(codes, weight_scales, zeros, order, **dict(layout))
    return api.marlin_matmul(x, weight, **options)


def grouped(rows: int, groups: int, k: int, n: int, dtype: Any = BF16) -> dict[str, Any]:
    """The sizes are uneven, and leave a fifth of the rows over."""

    def sizes(rng: np.random.Generator, size: int) -> np.ndarray:
        return rng.multinomial(rows - rows // 5, rng.dirichlet(np.full(size, 0.5)))

    return {
        "x": normal(rows, k, dtype=dtype),
        "weights": normal(groups, n, k, dtype=dtype, std=k**-0.5),
        "group_sizes": Random((groups,), jnp.int32, sizes),
    }


def marlin_product(
    tokens: int,
    k: int,
    n: int,
    dtype: Any = BF16,
    *,
    bits: int = 4,
    group_size: int | None = 128,
    scale_dtype: Any = BF16,
    has_zeros: bool = False,
    has_perm: bool = False,
    **more: Any,
) -> dict[str, Any]:
    rows, columns = padded_shape((k, n), group_size)
    by_group = rows // (group_size or rows), columns // 64, 64
    scale = 0.1 / 2**bits
    zeros = Random(by_group, scale_dtype, lambda rng, size: rng.integers(0, 2**bits + 1, size))
    layout = {
        "group_size": group_size,
        "rows": k if has_perm or k < rows else None,
        "columns": n if n < columns else None,
    }
    return {
        "x": normal(tokens, k, dtype=dtype),
        "codes": random_bits(rows // 16, columns // 64, 32 * bits, dtype=np.int32),
        "weight_scales": normal(*by_group, dtype=scale_dtype, mean=scale, std=scale / 4),
        "zeros": zeros if has_zeros else None,
        "order": distinct(k, high=k) if has_perm else None,
        "layout": tuple(layout.items()),
    } | more


def nvfp4_product(tokens: int, k: int, n: int, dtype: Any = BF16, **more: Any) -> dict[str, Any]:
    weight = nvfp4(n, k)
    return {
        "x": normal(tokens, k, dtype=dtype),
        "codes": weight["packed"],
        "weight_scales": weight["scales"],
        "global_scale": normal(dtype=F32, mean=20000, std=1000),
    } | more


def fp8(*shape: int, block: Any = (128, 128)) -> FP8Weight:
    *stack, n, k = shape
    by_block = (-(-n // block[0]), -(-k // block[1])) if block else (n, 1)
    scale = k**-0.5 / 100
    scales: Any = normal(*stack, *by_block, dtype=F32, mean=scale, std=scale / 4)
    codes: Any = Random(shape, E4M3, lambda rng, size: rng.uniform(-200, 200, size))
    return FP8Weight(codes, scales, block=block)


def exact_in_fp8(tokens: int, k: int) -> Random:
    """Tokens that W8A8 does not round, though each block of 128 has a scale of its own."""

    def sample(rng: np.random.Generator, size: int) -> np.ndarray:
        blocks = rng.normal(0, 50, (-(-size // 128), 128)).astype(E4M3).astype(np.float32)
        blocks[:, 0] = 448
        return (blocks * 2.0 ** rng.integers(-9, -5, (len(blocks), 1))).ravel()

    return Random((tokens, k), BF16, sample)


def int4(*shape: int) -> MarlinWeight:
    """Whole tiles, in groups of 128."""
    *stack, n, k = shape
    codes: Any = random_bits(*stack, k // 16, n // 64, 128, dtype=np.int32)
    scales: Any = normal(*stack, k // 128, n // 64, 64, mean=k**-0.5 / 4, std=k**-0.5 / 16)
    return MarlinWeight(codes, scales, group_size=128)


def mxfp4(*shape: int) -> MXFP4Array:
    *rows, k = shape
    scales: Any = Random((*rows, k // 32), np.uint8, lambda rng, size: rng.integers(118, 122, size))
    packed: Any = random_bits(*rows, k // 2, dtype=np.uint8)
    return MXFP4Array(packed, scales)


def linear_product(
    tokens: int, k: int, n: int, dtype: Any = BF16, has_norm: bool = False, **more: Any
) -> dict[str, Any]:
    return {
        "x": normal(tokens, k, dtype=dtype, std=3 if has_norm else 1),
        "weight": normal(n, k, dtype=dtype, std=k**-0.5),
        "norm": normal(k, dtype=dtype, mean=1, std=0.2) if has_norm else None,
    } | more


def _marlin(label: str, *sizes: Any, **options: Any) -> Case:
    return Case(marlin_matmul, label, lambda n: marlin_product(n, *sizes, **options))


CASES = (
    _marlin("256x128, 4 bits", 256, 128),
    _marlin("576x192, AWQ", 576, 192, group_size=64, scale_dtype=F16, has_zeros=True),
    _marlin("192x200 f16, act-order", 192, 200, F16, group_size=32, has_perm=True),
    _marlin("1152x64, 8 bits by column", 1152, 64, bits=8, group_size=None),
    _marlin("320x64 f16, 8 bits", 320, 64, F16, bits=8, scale_dtype=F16, has_zeros=True),
    Case(
        marlin_matmul,
        "128x384, gated, residual",
        lambda n: marlin_product(n, 128, 384, gated=True, residual=normal(n, 192, std=0.05)),
    ),
    Case(nvfp4_matmul, "256x128 bf16", lambda n: nvfp4_product(n, 256, 128)),
    Case(nvfp4_matmul, "592x100 f16, gated", lambda n: nvfp4_product(n, 592, 100, F16, gated=True)),
    Case(linear, "256x128 bf16", lambda n: linear_product(n, 256, 128)),
    Case(linear, "576x400 f16, gated", lambda n: linear_product(n, 576, 400, F16, gated=True)),
    Case(
        linear,
        "1088x136, norm, residual",
        lambda n: linear_product(n, 1088, 136, has_norm=True, residual=normal(n, 136, std=0.5)),
        rounds_weights=True,
    ),
    Case(
        linear, "384x200, FP8 blocks", lambda n: linear_product(n, 384, 200, weight=fp8(200, 384))
    ),
    Case(
        linear,
        "352x128 f16, FP8 channels, bias",
        lambda n: linear_product(
            n, 352, 128, F16, weight=fp8(128, 352, block=None), bias=normal(128)
        ),
    ),
    Case(linear, "320x200, to f32", lambda n: linear_product(n, 320, 200, out_dtype=F32)),
    Case(linear, "352x136, MXFP4", lambda n: linear_product(n, 352, 136, weight=mxfp4(136, 352))),
    Case(grouped_matmul, "8 of 256x128 bf16", lambda n: grouped(n, 8, 256, 128)),
    Case(grouped_matmul, "3 of 200x328 f16", lambda n: grouped(40 * n, 3, 200, 328, F16)),
    Case(
        grouped_matmul,
        "3 of 256x200, FP8 blocks",
        lambda n: grouped(n, 3, 256, 200) | {"weights": fp8(3, 200, 256)},
    ),
)
