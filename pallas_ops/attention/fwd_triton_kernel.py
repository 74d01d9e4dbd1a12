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
def forward(
    tiles: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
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
    POSITIONS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Attends with one head of one tile. An f32 product is three in TF32, together as exact."""
    tile, head = tiles + tl.program_id(0) // HEADS * 3, tl.program_id(0) % HEADS
    row, start, stop = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    token = row + tl.arange(0, TILE_M)
    rows, is_real = token.to(tl.int64) * HEADS + head, token < stop
    has_keys = is_real & (token >= start)
    queries = _head(q, table, rows, token - start, has_keys, DIM, PADDED, POSITIONS, HALF)

    row_max, row_sum = tl.full([TILE_M], -1e38, tl.float32), tl.zeros([TILE_M], tl.float32)
    acc = tl.zeros([TILE_M, VALUE_PADDED], tl.float32)
    for first in range(max(start, row - LEFT), min(stop, row + TILE_M + RIGHT), TILE_N):
        key = first + tl.arange(0, TILE_N)
        key_rows, is_key = key.to(tl.int64) * KV_HEADS + head // (HEADS // KV_HEADS), key < stop
        keys = _head(k, table, key_rows, key - start, is_key, DIM, PADDED, POSITIONS, HALF)
        scores = tl.dot(queries, keys.T, input_precision="tf32x3") * SCALE
        ahead = key[None, :] - token[:, None]
        is_seen = is_key[None, :] & (ahead >= -LEFT) & (ahead <= RIGHT)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        values = _head(v, table, key_rows, key, is_key, VALUE_DIM, VALUE_PADDED, 0, 0)
        added = tl.dot(probs.to(values.dtype), values, input_precision="tf32x3")
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        acc = acc * rescale[:, None] + added

    channel = tl.arange(0, VALUE_PADDED)[None, :]
    result = acc * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    is_written = is_real[:, None] & (channel < VALUE_DIM)
    tl.store(out + rows[:, None] * VALUE_DIM + channel, result, is_written)
    tl.store(lse + rows, (row_max + tl.log2(row_sum)) * 0.6931471805599453, is_real)
