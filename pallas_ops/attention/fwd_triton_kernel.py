"""The Triton mainloop of `fwd_triton`, kept apart so that nothing else needs Triton to import.

Triton cannot call the Pallas parts, so it has a mask, an online softmax and an epilogue of its own.
"""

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
    """Loads `array[rows]`, with zeros for padding, and its first `2 * HALF` channels rotated."""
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
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the usual form loses its digits, which a large soft-cap would magnify."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def forward(
    tiles: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    SCALE: tl.constexpr,
    SCALE_IN_CAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    POSITIONS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Attends with one head of one `QueryTile`. A `LEFT` or `RIGHT` of -1 is no limit.

    An f32 product is three in TF32, which together are as exact.
    """
    tile, head = tiles + tl.program_id(0) // HEADS * 8, tl.program_id(0) % HEADS
    row, row_stop, shift = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    start, stop, sequence = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    token = row + tl.arange(0, TILE_M)
    rows, is_real = token.to(tl.int64) * HEADS + head, token < row_stop
    has_keys = token < tl.where(start < stop, row_stop, 0)
    queries = _head(q, table, rows, token - start, has_keys, DIM, PADDED, POSITIONS, HALF)

    row_max, row_sum = tl.full([TILE_M], -1e38, tl.float32), tl.zeros([TILE_M], tl.float32)
    acc = tl.zeros([TILE_M, VALUE_PADDED], tl.float32)
    begin = start if LEFT < 0 else max(start, row + shift - LEFT)
    end = stop if RIGHT < 0 else min(stop, row + shift + TILE_M + RIGHT)
    for first in range(begin, end, TILE_N):
        key = first + tl.arange(0, TILE_N)
        key_rows, is_key = key.to(tl.int64) * KV_HEADS + head // (HEADS // KV_HEADS), key < stop
        keys = _head(k, table, key_rows, key - start, is_key, DIM, PADDED, POSITIONS, HALF)
        scores = tl.dot(queries, keys.T, input_precision="tf32x3")
        if SCALE_IN_CAP > 0:
            scores = _tanh(scores * SCALE_IN_CAP)
        ahead, is_seen = key[None, :] - (token + shift)[:, None], is_key[None, :]
        if LEFT >= 0:
            is_seen &= ahead >= -LEFT
        if RIGHT >= 0:
            is_seen &= ahead <= RIGHT
        scores = tl.where(is_seen, scores * SCALE, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        values = _head(v, table, key_rows, key, is_key, VALUE_DIM, VALUE_PADDED, 0, 0)
        added = tl.dot(probs.to(values.dtype), values, input_precision="tf32x3")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        acc = acc * rescale[:, None] + added

    if HAS_SINKS:
        sink = tl.where(sequence >= 0, tl.load(sinks + head) * 1.4426950408889634, float("-inf"))
        new_max = tl.maximum(row_max, sink)
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.exp2(sink - new_max)
        acc *= rescale[:, None]

    channel = tl.arange(0, VALUE_PADDED)[None, :]
    result = acc * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    is_written = is_real[:, None] & (channel < VALUE_DIM)
    tl.store(out + rows[:, None] * VALUE_DIM + channel, result, is_written)
    tl.store(lse + rows, (row_max + tl.log2(row_sum)) * 0.6931471805599453, is_real)
