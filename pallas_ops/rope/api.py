"""Rotary position embedding, alone or fused with the write to a KV cache."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.references import rope as references
from pallas_ops.rope import kernels
from pallas_ops.rope.frequencies import frequencies
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.checks import FLOATS, FP8
from pallas_ops.runtime.padding import real_rows
from pallas_ops.runtime.sharding import gathered, merge_leading


def rope_cache(
    max_positions: int,
    rotary_dim: int,
    *,
    theta: float | None = None,
    scaling: Mapping[str, Any] | None = None,
) -> Array:
    """`[cos(angle) | sin(angle)]`, with `angle[p, i] = p * theta ** (-2 * i / rotary_dim)`.

    A table to build once and pass to `apply_rope`. It is plain JAX, with no kernel to choose.

    Args:
      max_positions: At most 2**24, past which f32 cannot tell positions apart. It is the context
        length that "dynamic" and "longrope" choose their frequencies by.
      rotary_dim: How many channels of each head are rotated. Even. For "proportional" it is the
        whole head.
      theta: By default the `rope_theta` of `scaling`, or else 10,000.
      scaling: A model config's `rope_scaling` or `rope_parameters`, whose `rope_type` is "default",
        "linear", "dynamic", "llama3", "yarn", "longrope" or "proportional". A key that is not
        applied gets a warning. As in transformers, `original_max_position_embeddings` defaults to
        `max_position_embeddings`, and the `factor` of YaRN and LongRoPE to their ratio. Put that
        key in `scaling` unless it is `max_positions`, and always for "dynamic".

    Returns:
      f32, `[max_positions, rotary_dim]`.
    """
    check = Check("rope_cache")
    max_positions = check.size("max_positions", max_positions)
    rotary_dim = check.size("rotary_dim", rotary_dim)
    check.that(max_positions <= 2**24, "max_positions", "be at most 2**24", max_positions)
    check.that(rotary_dim % 2 == 0, "rotary_dim", "be even", rotary_dim)
    angles, scale = frequencies(max_positions, rotary_dim, theta, scaling)
    return references.rope_cache(max_positions, angles, scale)


def _queries_and_keys(check: Check, q: ArrayLike, k: ArrayLike) -> tuple[Array, Array]:
    q, k = check.floats("q", q, min_rank=2), check.floats("k", k, min_rank=2)
    tokens, dim = q.shape[:-2], q.shape[-1]
    needs = f"be [..., heads, {dim}] with the token axes of q, {tokens}"
    check.that((k.shape[:-2], k.shape[-1]) == (tokens, dim), "k", needs, f"shape {k.shape}")
    return q, k


def _angles(check: Check, q: Array, positions: ArrayLike, cache: ArrayLike) -> tuple[Array, Array]:
    tokens, dim = q.shape[:-2], q.shape[-1]
    cache = check.floats("cache", cache)
    fits = cache.ndim == 2 and cache.size > 0 and cache.shape[1] % 2 == 0 and cache.shape[1] <= dim
    needs = f"be [max_positions, rotary_dim], with rotary_dim even and at most the head size {dim}"
    check.that(fits, "cache", needs, f"shape {cache.shape}")
    positions = check.integers("positions", positions)
    return check.broadcast("positions", positions, "token", tokens), cache


_APPLY_ROPE = Op(
    references.apply_rope,
    (Kernel("pallas", kernels.apply_rope, refuses=kernels.unsupported),),
    axes="...Qd, ...Kd, ..., pr -> ...Qd, ...Kd",
    pad_with=(0, 1),
)


def apply_rope(
    q: ArrayLike,
    k: ArrayLike,
    positions: ArrayLike,
    cache: ArrayLike,
    *,
    interleaved: bool = False,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`(a, b) -> (a * cos - b * sin, b * cos + a * sin)`, for pairs of channels of `q` and `k`.

    Args:
      q: `[..., tokens, heads, dim]`, as is `k`, which may have fewer heads.
      positions: `[..., tokens]`, or anything that broadcasts to it. One outside the cache is
        clamped into it.
      cache: `[max_positions, R]`, from `rope_cache`. Channels from R on are left as they are.
      interleaved: Pair channel 2i with 2i + 1 (GPT-J), not i with i + R / 2 (NeoX, Llama).
      num_rows: The run-time count of real tokens. The others come back unchanged, or as in `out`.

    Returns:
      `q` and `k`, rotated.
    """
    check = Check("apply_rope")
    q, k = _queries_and_keys(check, q, k)
    return dispatch(
        _APPLY_ROPE,
        q,
        k,
        *_angles(check, q, positions, cache),
        interleaved=check.flag("interleaved", interleaved),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


_APPLY_ROPE_AND_CACHE = Op(
    references.apply_rope_and_cache,
    (
        Kernel(
            "pallas",
            kernels.apply_rope_and_cache,
            refuses=kernels.unsupported,
            card_refuses=kernels.lacks_fp8,
        ),
    ),
    axes="...tQd, ...tKd, ...tKe, ...t, pr, ...sKd!, ...sKe!, ...t, , "
    "-> ...tQd, ...tKd, ...sKd, ...sKe",
    pad_with=(0, 1),
)


def apply_rope_and_cache(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    positions: ArrayLike,
    cache: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    slots: ArrayLike,
    *,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    interleaved: bool = False,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array, Array]:
    """`q, k = apply_rope(...)`, then `k_cache[slots] = k` and `v_cache[slots] = v`, in one launch.

    The caches are updated in place when they are donated, or carried by a loop.

    Args:
      v: `[..., tokens, kv_heads, value_dim]`. The other inputs are as for `apply_rope`.
      k_cache: `[..., kv_heads, dim]`. Its leading axes, such as `[pages, page_size]`, number the
        slots in row-major order. Keys are rounded straight from f32 to its dtype, which may be
        `float8_e4m3fn` or `float8_e5m2`: those saturate.
      v_cache: `[..., kv_heads, value_dim]`, likewise.
      slots: `[..., tokens]`, distinct. A slot out of range, such as -1, writes nothing.
      k_scale: A run-time scalar that divides the keys that are stored. `v_scale` is the values'.
      layer: A run-time scalar. The caches' first axis is then of layers, and `slots` count within
        this one. A layer out of range writes nothing.
      num_rows: The run-time count of real tokens. The others write nothing, and their `q` and `k`
        come back unchanged, or as in `out`.

    Returns:
      `q` and `k`, rotated, and both caches.
    """
    check = Check("apply_rope_and_cache")
    q, k = _queries_and_keys(check, q, k)
    angles = _angles(check, q, positions, cache)
    v = check.floats("v", v, min_rank=2)
    check.that(v.shape[:-1] == k.shape[:-1], "v", f"match k in {k.shape[:-1]}", f"shape {v.shape}")
    q, k, k_cache, v_cache = _with_caches(
        _APPLY_ROPE_AND_CACHE,
        (q, k, v),
        angles,
        _caches(check, k_cache, v_cache, k.shape[-2:], v.shape[-2:]),
        slots,
        check.scalar("k_scale", k_scale),
        check.scalar("v_scale", v_scale),
        layer=layer,
        results=(q, k),
        interleaved=check.flag("interleaved", interleaved),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )
    return q, k, k_cache, v_cache


_SPLIT_ROPE_AND_CACHE = Op(
    references.split_rope_and_cache,
    (
        Kernel(
            "pallas",
            kernels.split_rope_and_cache,
            refuses=kernels.unsupported_split,
            card_refuses=kernels.lacks_fp8,
        ),
    ),
    axes="...tQd, ...tKd, ...tKd, ...t, pr, ...sKd!, ...sKd!, ...t, d, d, , "
    "-> ...tQd, ...tKd, ...tKd, ...sKd, ...sKd",
    pad_with=(None, None, None),
)


def split_rope_and_cache(
    qkv: ArrayLike | tuple[ArrayLike, ArrayLike, ArrayLike],
    positions: ArrayLike,
    cache: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    slots: ArrayLike,
    *,
    q_norm: ArrayLike | None = None,
    k_norm: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    num_rows: ArrayLike | None = None,
    out: tuple[ArrayLike | None, ArrayLike | None, ArrayLike | None] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, ...]:
    """`q, k, v = split(qkv)`, an `rms_norm` of each head if asked, then `apply_rope_and_cache`.

    It is one launch, where splitting the result of a joined projection first would copy each part.

    Args:
      qkv: `[..., tokens, heads + 2 * kv_heads, dim]`. The caches say what `kv_heads` is. Under
        tensor parallelism give a tuple `(q, k, v)`, whose heads are split as the caches' are.
      q_norm: `[dim]`, the weight of a norm of each query head, as in Qwen3. `k_norm` is the keys'.
      num_rows: The run-time count of real tokens. The others write nothing, and come back as zeros,
        or as in `out`.

    Returns:
      `q` and `k`, rotated, then `v` and both caches.
    """
    check = Check("split_rope_and_cache")
    kv_heads = check.floats("k_cache", k_cache, min_rank=3, dtypes=FLOATS + FP8).shape[-2]
    heads = _split_heads(check, qkv, kv_heads)
    dim = heads[0].shape[-1]
    return _with_caches(
        _SPLIT_ROPE_AND_CACHE,
        [heads],
        _angles(check, heads[0], positions, cache),
        _caches(check, k_cache, v_cache, (kv_heads, dim), (kv_heads, dim)),
        slots,
        None if q_norm is None else check.floats("q_norm", q_norm, shape=[dim]),
        None if k_norm is None else check.floats("k_norm", k_norm, shape=[dim]),
        check.scalar("k_scale", k_scale),
        check.scalar("v_scale", v_scale),
        layer=layer,
        results=heads,
        eps=check.number("eps", eps, at_least=0),
        interleaved=check.flag("interleaved", interleaved),
        num_rows=num_rows,
        out=out,
        implementation=implementation,
    )


def _split_heads(check: Check, qkv: Any, kv_heads: int) -> tuple[Array, ...]:
    if not isinstance(qkv, tuple):
        qkv = check.floats("qkv", qkv, min_rank=2)
        needs = (
            f"have query heads beside the {kv_heads} key and {kv_heads} value heads of the caches"
        )
        check.that(qkv.shape[-2] > 2 * kv_heads, "qkv", needs, f"shape {qkv.shape}")
        return references.split_heads(gathered(qkv, [-2]), kv_heads)
    check.that(len(qkv) == 3, "qkv", "be one array or (q, k, v)", f"{len(qkv)} arrays")
    q = check.floats("qkv[0]", qkv[0], min_rank=2)
    shape = *q.shape[:-2], kv_heads, q.shape[-1]
    return q, *(check.floats(f"qkv[{i}]", qkv[i], shape=shape, dtypes=[q.dtype]) for i in (1, 2))


def _write_axes(cache: Any, rows: Any, slots: Any, scale: Any) -> str:
    row = "ABCDEFGH"[: rows.ndim - slots.ndim]
    return f"...s{row}!, ...n{row}, ...n, -> ...s{row}"


_WRITE_CACHE = Op(references.write_cache, (), axes=_write_axes)


def write_cache(
    cache: ArrayLike,
    rows: ArrayLike,
    slots: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`cache[slots] = rows / scale`, for a cache that takes no rope, such as MLA's.

    It is in place when the cache is donated, or carried by a loop. XLA fuses it with whatever
    computes the rows, so it has no kernel.

    Args:
      cache: Its last axes are those of a row. The others, such as `[pages, page_size]`, number the
        slots in row-major order. It may be FP8, which saturates.
      rows: A row for each of `slots`, such as `[tokens, dim]` or `[tokens, heads, dim]`.
      slots: `[..., tokens]`, distinct. A slot out of range, such as -1, writes nothing.
      scale: A run-time scalar.
      layer: As for `apply_rope_and_cache`.
    """
    check = Check("write_cache")
    cache = check.floats("cache", cache, dtypes=FLOATS + FP8)
    rows, slots = check.floats("rows", rows, dtypes=FLOATS + FP8), check.integers("slots", slots)
    row, needs = rows.shape[slots.ndim :], f"have a row for each of the {slots.shape} slots"
    check.that(rows.shape[: slots.ndim] == slots.shape, "rows", needs, f"shape {rows.shape}")
    places, needs = cache.shape[: cache.ndim - len(row)], f"end in the shape of a row, {row}"
    fits = cache.ndim > len(row) and cache.shape == places + row
    check.that(fits, "cache", needs, f"shape {cache.shape}")
    written = dispatch(
        _WRITE_CACHE,
        merge_leading(cache, len(row)),
        merge_leading(rows, len(row)),
        merge_leading(_in_layer(check, slots, layer, places), 0),
        check.scalar("scale", scale),
        implementation=implementation,
    )
    return written.reshape(cache.shape)


def _in_layer(check: Check, slots: Array, layer: Any, places: tuple[int, ...]) -> Array:
    """Numbers one layer's `slots` among those of a whole cache, whose leading axes are `places`."""
    if layer is None:
        return slots
    check.that(len(places) > 1, "layer", "go with caches that have an axis of layers", places)
    layer, each = check.integers("layer", layer, shape=()), math.prod(places[1:])
    is_inside = (slots >= 0) & (slots < each) & (layer >= 0) & (layer < places[0])
    return jnp.where(is_inside, layer * each + slots, -1)


def _caches(
    check: Check, k_cache: Any, v_cache: Any, key: tuple[int, ...], value: tuple[int, ...]
) -> tuple[Array, Array]:
    stored = functools.partial(check.floats, dtypes=FLOATS + FP8)
    slots = stored("k_cache", k_cache, min_rank=3).shape[:-2]
    return stored("k_cache", k_cache, shape=slots + key), stored(
        "v_cache", v_cache, shape=slots + value
    )


def _with_caches(
    op: Op,
    heads: Sequence[Any],
    angles: tuple[Array, Array],
    caches: tuple[Array, Array],
    slots: ArrayLike,
    *weights: Array | None,
    layer: ArrayLike | None,
    results: Sequence[Any],
    num_rows: ArrayLike | None,
    out: Any,
    **options: Any,
) -> tuple[Array, ...]:
    """Every token may write to any slot, so each of the two becomes one axis of the op."""
    check, (positions, table) = Check(op.name), angles
    tokens, merged = positions.shape, functools.partial(merge_leading, kept=2)
    slots = check.integers("slots", slots)
    check.that(slots.shape == tokens, "slots", f"have shape {tokens}", slots.shape)
    slots = _in_layer(check, slots, layer, caches[0].shape[:-2])
    fills = check.out(out, len(results), has_num_rows=num_rows is not None)
    check.out_matches(fills, results)
    if num_rows is not None and (counts := check.integers("num_rows", num_rows)).ndim:
        check.counts("num_rows", counts, tokens)
        num_rows = merge_leading(real_rows(counts, tokens), 0).astype(jnp.int32)
    flat = dispatch(
        op,
        *jax.tree.map(merged, heads),
        merge_leading(positions, 0),
        table,
        *map(merged, caches),
        merge_leading(slots, 0),
        *weights,
        num_rows=num_rows,
        out=None if out is None else [None if x is None else merged(x) for x in fills],
        **options,
    )
    return tuple(y.reshape(x.shape) for y, x in zip(flat, (*results, *caches), strict=True))
