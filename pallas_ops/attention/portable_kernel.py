"""The Triton kernel of `portable`. It is apart so that nothing else needs Triton to import."""

import triton
import triton.language as tl


@triton.jit
def _head(
    array: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    is_real: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    POSITIONS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """`array[rows]`, with zeros for padding, and its first `2 * HALF` channels rotated."""
    channel, starts = tl.arange(0, PADDED)[None, :], array + rows[:, None] * DIM
    x = tl.load(starts + channel, is_real[:, None] & (channel < DIM), 0.0)
    if HALF > 0:
        turns, is_first = is_real[:, None] & (channel < 2 * HALF), channel < HALF
        partner = tl.load(starts + tl.where(is_first, channel + HALF, channel - HALF), turns, 0.0)
        angle = (
            table + positions[:, None] * (2 * HALF) + tl.where(is_first, channel, channel - HALF)
        )
        in_table = turns & (positions[:, None] < POSITIONS)
        cos = tl.load(angle, in_table, float("nan")).to(tl.float32)
        sin = tl.load(angle + HALF, in_table, 0.0).to(tl.float32)
        x = tl.where(turns, x * cos + partner * tl.where(is_first, -sin, sin), x).to(x.dtype)
    return x


@triton.jit
def attend(
    tiles: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    SCALE: tl.constexpr,
    POSITIONS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """One head of one tile. An f32 product is three of TF32, which together are as exact."""
    tile, head = tiles + tl.program_id(0) // HEADS * 3, tl.program_id(0) % HEADS
    row, start, stop = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    token = row + tl.arange(0, QUERIES)
    rows, is_real = token.to(tl.int64) * HEADS + head, token < stop
    has_keys = is_real & (token >= start)
    queries = _head(q, table, rows, token - start, has_keys, DIM, PADDED, POSITIONS, HALF)

    peak, total = tl.full([QUERIES], -1e38, tl.float32), tl.zeros([QUERIES], tl.float32)
    values = tl.zeros([QUERIES, VALUE_PADDED], tl.float32)
    for first in range(max(start, row - LEFT), min(stop, row + QUERIES + RIGHT), KEYS):
        key = first + tl.arange(0, KEYS)
        key_rows, is_key = key.to(tl.int64) * KEY_HEADS + head // (HEADS // KEY_HEADS), key < stop
        keys = _head(k, table, key_rows, key - start, is_key, DIM, PADDED, POSITIONS, HALF)
        scores = tl.dot(queries, keys.T, input_precision="tf32x3") * SCALE
        ahead = key[None, :] - token[:, None]
        is_seen = is_key[None, :] & (ahead >= -LEFT) & (ahead <= RIGHT)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        block = _head(v, table, key_rows, key, is_key, VALUE_DIM, VALUE_PADDED, 0, 0)
        added = tl.dot(weights.to(block.dtype), block, input_precision="tf32x3")
        peak, total = new_peak, total * fade + tl.sum(weights, 1)
        values = values * fade[:, None] + added

    channel = tl.arange(0, VALUE_PADDED)[None, :]
    result = values * tl.where(total == 0, 0.0, 1 / total)[:, None]
    is_written = is_real[:, None] & (channel < VALUE_DIM)
    tl.store(out + rows[:, None] * VALUE_DIM + channel, result, is_written)
    tl.store(lse + rows, (peak + tl.log2(total)) * 0.6931471805599453, is_real)
