"""The schedule of a few packed sequences in one launch, where XLA takes up to six.

A block places one tile, and each of its threads has one run: a sequence, or some padding. Each
tile of a run sees about `tile_m` more keys than the last, so a thread can count those of its own
that go before the block's.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.mask import Mask
from pallas_ops.attention.query_tiles import Offsets, QueryTile
from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import ceil_div, launch, split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import THREADS, Register, thread_index

_MOST_LEVELS = 2**23


def takes(offsets: Offsets) -> bool:
    return offsets.runs <= THREADS


def list_tiles(offsets: Offsets, mask: Mask, tile_m: int) -> Array:
    """Returns the rows of `query_tiles`, longest first unless a window makes them alike."""
    rows = len(offsets.queries) * offsets.tokens

    def kernel(block: Array, offsets: Any, tiles: Ref, scratch: Ref) -> None:
        run, thread = _own_run(offsets, scratch), thread_index()
        count = ceil_div(run.row_stop - run.row, tile_m)
        index = block - threads.running_sums([count], scratch.at[2])[0]
        is_own = (index >= 0) & (index < count)

        lowest, highest = (
            jnp.minimum(run.keys_seen(mask, 1, n).tiles(tile_m), _MOST_LEVELS * (mask.left is None))
            for n in (tile_m, rows)
        )
        tie = THREADS - 1 - thread
        priority = jnp.where(is_own, jnp.minimum(lowest + index, highest) * THREADS + tie, -1)
        priority = threads.across_warpgroup("max", priority, scratch.at[3])
        level = priority - tie >> 7  # The run's tiles above this one go first.
        ahead = jnp.where(highest > level, (lowest + count - 1 - level).clip(0, count), 0)
        ahead = jnp.where(is_own, count - 1 - index, ahead)
        place = threads.across_warpgroup("add", ahead, scratch.at[4])

        fields = [threads.each(x) for x in run._replace(row=run.row + index * tile_m)]
        threads.write_run(tiles, [place, 0], fields, is_own)
        spare = [threads.each(0)] * len(fields)
        threads.write_run(tiles, [block, 0], spare, (priority < 0) & (thread == 0))

    most = min(rows, rows // tile_m + offsets.runs)
    return launch(
        "list_tiles",
        kernel,
        blocks=most,
        inputs=offsets,
        result_types=jax.ShapeDtypeStruct((most, len(QueryTile._fields)), jnp.int32),
        shared=[plgpu.SMEM((5, threads.WARPS), jnp.int32)],
        by_thread=True,
    )


def _own_run(offsets: Offsets, scratch: Ref) -> QueryTile:
    """The threads after the last run get empty ones."""
    count = offsets.queries.shape[1]
    bucket, own = split_index(jnp.minimum(thread_index(), offsets.runs - 1), count + 1)

    def edges(ref: Ref, size: int, scratch: Ref) -> list[Register]:
        given = threads.read(ref, [bucket, jnp.minimum(own, count - 1)]).clip(0, size)
        end = bucket * size + jnp.where(own < count, given, size)
        return threads.running_sums([end], scratch, jnp.maximum)

    return QueryTile.aligned_at_ends(
        *edges(offsets.queries, offsets.tokens, scratch.at[0]),
        *edges(offsets.keys, offsets.key_tokens, scratch.at[1]),
        sequence=jnp.where((own > 0) & (own < count), bucket * (count - 1) + own - 1, -1),
    )
