"""Hard inputs for rope and for the KV cache."""

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops.check.case import Case, most_of
from pallas_ops.check.command import kernel_error
from pallas_ops.rope import cases, kernels
from tests.support import assert_agree, assert_same_bits, random

NO_ROTATION = np.float32([[1] * 4 + [0] * 4])


def write(k, v, caches, slots, implementation, table=NO_ROTATION, **options):
    results = po.apply_rope_and_cache(
        k, k, v, 0, table, *caches, slots, implementation=implementation, **options
    )
    return results[2:]


@pytest.mark.parametrize("rotary", [6, 96, 192])
@pytest.mark.parametrize("interleaved", [False, True])
def test_odd_rotary_widths_at_the_last_position(rotary, interleaved, implementation):
    x, table, half = random(1, 3, 256), random(7, rotary, seed=1), rotary // 2
    a, b = (
        (np.s_[0:rotary:2], np.s_[1:rotary:2])
        if interleaved
        else (np.s_[:half], np.s_[half:rotary])
    )
    turned = (x[..., a] + 1j * x[..., b]) * (table[6, :half] + 1j * table[6, half:])
    want = x.copy()
    want[..., a], want[..., b] = turned.real, turned.imag
    got = po.apply_rope(
        x, x[:, :1], [6], table, interleaved=interleaved, implementation=implementation
    )
    assert_agree(got, (want, want[:, :1]))


def test_positions_outside_the_table_are_clamped(implementation):
    x, table = random(5, 2, 8), random(4, 8)
    wild, clamped = np.array([-1, 2, 4, 2**32 + 1, -(2**31)]), [0, 2, 3, 3, 0]
    assert_same_bits(
        *(po.apply_rope(x, x, p, table, implementation=implementation) for p in (wild, clamped))
    )


def test_slots_out_of_range_write_nothing(implementation):
    k, v = random(5, 2, 8), random(5, 2, 4, seed=1)
    caches = random(2, 3, 2, 8, seed=2), random(2, 3, 2, 4, seed=3)
    want = [cache.copy() for cache in caches]
    want[0][1, 1], want[1][1, 1] = k[1], v[1]
    got = write(k, v, caches, np.array([-1, 4, 6, 2**32, -6]), implementation)
    assert_same_bits(got, want)


def test_padding_tokens_write_nothing(implementation):
    k, cache = random(2, 3, 1, 8), np.zeros((6, 1, 8), np.float32)
    want = cache.copy()
    want[[0, 3, 4]] = k[0, 0], k[1, 0], k[1, 1]
    slots = np.arange(6).reshape(2, 3)
    got = write(k, k, (cache, cache), slots, implementation, num_rows=np.array([1, 2]))
    assert_same_bits(got, (want, want))


@pytest.mark.parametrize(("dtype", "largest"), [(jnp.float8_e4m3fn, 448), (jnp.float8_e5m2, 57344)])
def test_fp8_caches_saturate(dtype, largest, implementation):
    k = np.float32([1e6, -1e6, largest * 1.04, 1] * 2).reshape(1, 1, 8)
    for cache in write(k, k, [jnp.zeros((1, 1, 8), dtype)] * 2, [0], implementation):
        np.testing.assert_array_equal(
            np.float32(cache).ravel(), [largest, -largest, largest, 1] * 2
        )


def test_a_cached_key_is_rounded_once(implementation):
    # Just above the tie between 1 and 1.125. Rounding to bf16 first would land on it, and give 1.
    table, k = NO_ROTATION * np.float32(1.0626), jnp.ones((1, 1, 8), jnp.bfloat16)
    keys, _ = write(k, k, [jnp.zeros((1, 1, 8), jnp.float8_e4m3fn)] * 2, [0], implementation, table)
    np.testing.assert_array_equal(np.float32(keys), 1.125)


def test_a_cache_that_is_not_donated_keeps_its_contents(implementation):
    k, cache = random(1, 1, 8), jnp.zeros((2, 1, 8))
    keys, _ = write(k, k, (cache, cache), [1], implementation)
    np.testing.assert_array_equal(keys[1], k[0])
    np.testing.assert_array_equal(cache, 0)


def test_a_joined_projection_gives_what_its_parts_do(implementation):
    qkv, norms, table = random(2, 3, 7, 16), random(2, 16, seed=1), random(4, 8, seed=2)
    slots, cache = np.array([[5, 0, -1], [2, 7, 1]]), random(2, 4, 2, 16, seed=3)
    others = [0, 3, 1], table, cache, cache, slots
    got = po.split_rope_and_cache(
        qkv, *others, q_norm=norms[0], k_norm=norms[1], eps=0.1, implementation=implementation
    )
    q, k, v = np.split(qkv, [3, 5], 2)
    with po.implementation("xla"):
        q, k = po.rms_norm(q, norms[0], eps=0.1), po.rms_norm(k, norms[1], eps=0.1)
        q, k, *caches = po.apply_rope_and_cache(q, k, v, *others)
    assert_agree(got, (q, k, v, *caches))


def test_small_tokens_as_they_run_in_large_arrays(kernel, monkeypatch):
    monkeypatch.setattr(kernels, "is_small", lambda x: False)
    case = Case(
        po.split_rope_and_cache,
        "",
        lambda n: cases.joined(n, (7, 3), 64, rotary=32, num_rows=most_of(n)),
    )
    assert kernel_error(case, kernel, 5) <= 1
