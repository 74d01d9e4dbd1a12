"""The delta rule 64 tokens at a time, on the tensor cores.

After `solve`, a block carries 64 columns of one head's state through a sequence. Its producer
warpgroup fills a pipeline with chunks, and its consumer runs the mainloop. The state stays in f32
registers, transposed, where it is the left operand of every product that reads it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.linear_attention.scheduler import Chunks, Runs
from pallas_ops.linear_attention.solve import Solved, chunk_rows, solve, with_keys
from pallas_ops.linear_attention.tokens import Tokens
from pallas_ops.mosaic import copies, gather, indexed, offsets, sm90, tma
from pallas_ops.mosaic.cores import Cores
from pallas_ops.mosaic.launch import ceil_div, launch_in_place, split_index, warpgroup_index
from pallas_ops.mosaic.pipeline import Pipeline
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.linear_attention import CHUNK
from pallas_ops.runtime import gpu

_SQUARE_BYTES = 2 * CHUNK * ATOM


class _Stage(NamedTuple):
    """q, k and the block's columns of v are `[chunks, tokens, ATOM]`."""

    q: Ref
    k: Ref
    v: Ref
    solved: Solved


def update(cores: Cores, tokens: Tokens, runs: Runs, results: Sequence[Array]) -> Sequence[Array]:
    """Writes the runs' rows of the output, and their states."""
    heads, parts, counts = tokens.heads, tokens.value_dim // ATOM, ceil_div(runs.length, CHUNK)
    chunks = Chunks.of(counts, CHUNK, len(tokens.q) // CHUNK + len(counts))
    own = runs.at(chunks.run)
    solved = solve(
        cores, tokens, own.start + chunks.position, (own.length - chunks.position).clip(0, CHUNK)
    )

    def kernel(
        block: Array, inputs: Any, out: Ref, pools: Ref, pipeline: Pipeline, staged: Ref
    ) -> None:
        (tokens, solved, runs, first_chunks), (index, part) = inputs, split_index(block, parts)
        number, head = split_index(index, heads)
        run, column = Runs.read(runs, number), head * tokens.value_dim + part * ATOM
        steps = ceil_div(run.length, CHUNK)

        def rows(step: Array) -> list[Array]:
            return chunk_rows(run.start + step * CHUNK, run.length - step * CHUNK)

        def produce(step: Array) -> None:
            stage = _at(pipeline.smem, pipeline.producer_acquire(step)[0])
            for ref, target in (tokens.q, stage.q), (tokens.k, stage.k):
                gather.start_head_gather(
                    ref, rows(step), tokens.key_column(head), tokens.dim, target
                )
            gather.start_head_gather(tokens.v, rows(step), column, ATOM, stage.v)
            tile = (first_chunks[number] + step) * heads + head
            for ref, target in zip(solved, stage.solved, strict=True):
                window = pl.ds(tile * target.shape[0], target.shape[0]), pl.ds(0, CHUNK)
                copies.start_copy(ref, window, target, is_swizzled=ref is not solved.factors)
            pipeline.producer_commit_gathers(step)

        def consume(step: Array, state: list[Array]) -> list[Array]:
            state, result = _mainloop(
                cores, _at(pipeline.smem, pipeline.consumer_wait(step)), state
            )
            pipeline.consumer_release(step)
            gather.scatter(out, rows(step), column, result, staged)
            return state

        @pl.when((warpgroup_index() == 1) & (steps > 0))
        def _() -> None:
            pl.loop(0, steps)(produce)
            gather.finish_gathers(0)  # A thread must outlive its copies.
            pipeline.producer_tail(steps)

        @pl.when((warpgroup_index() == 0) & (steps > 0))
        def _() -> None:
            own, zeros = pools.at[run.slot, head], sm90.filled((ATOM, ATOM), 0)
            squares = [
                own.at[pl.ds(i, ATOM), pl.ds(part * ATOM, ATOM)] for i in range(0, tokens.dim, ATOM)
            ]
            transposed = sm90.column_index(zeros), sm90.spread(sm90.row_index(), zeros)
            is_fresh = lax.broadcast(run.is_fresh != 0, zeros.shape)
            state = [
                jnp.where(is_fresh, zeros, indexed.load_elements(x, transposed)) for x in squares
            ]
            for square, value in zip(squares, lax.fori_loop(0, steps, consume, state), strict=True):
                indexed.store_elements(square, transposed, value)

    return launch_in_place(
        "delta_rule_chunked",
        kernel,
        blocks=len(counts) * heads * parts,
        inputs=(tokens, solved, runs.as_table(), offsets.running_sums(counts)),
        updated=results,
        shared=[_pipeline(tokens), plgpu.SMEM((CHUNK, ATOM), tokens.v.dtype)],
        gives_layouts=True,
        warpgroups=2,
    )


def _mainloop(cores: Cores, stage: _Stage, state: list[Array]) -> tuple[list[Array], Array]:
    """Takes one chunk. It returns the new state and the output, both transposed."""
    (weights, scores, factors), dtype = stage.solved, stage.v.dtype
    on_k, on_q, on_new = (sm90.load_per_column(factors.at[i]) for i in range(3))
    rounded = [x.astype(dtype) for x in state]
    by_k, by_q = cores.sums(with_keys(rounded, stage.k), with_keys(rounded, stage.q))
    values = plgpu.load(stage.v.at[0].transpose((1, 0)), layout=sm90.MATRIX).astype(jnp.float32)
    missing = (values - by_k * on_k).astype(dtype)
    [deltas] = cores.sums((values.shape, [(missing, weights.transpose((1, 0)))]))
    written, decay = (deltas * on_new).astype(dtype), factors[3, 0]
    *state, result = cores.sums(
        *((x * decay, [(written, stage.k.at[i])]) for i, x in enumerate(state)),
        (by_q * on_q, [(deltas.astype(dtype), scores.transpose((1, 0)))]),
    )
    return state, result


def _pipeline(tokens: Tokens) -> Pipeline:
    chunks, swizzled = tokens.dim // ATOM, partial(tma.swizzled_smem, dtype=tokens.v.dtype)
    stage_bytes = (2 * chunks + 3) * _SQUARE_BYTES + 1024
    stages = min((gpu.smem_bytes() - 2 * _SQUARE_BYTES) // stage_bytes, 3)
    heads, square = swizzled((stages, chunks, CHUNK, ATOM)), swizzled((stages, CHUNK, CHUNK))
    solved = Solved(square, square, plgpu.SMEM((stages, 4, CHUNK), jnp.float32))
    smem = _Stage(heads, heads, swizzled((stages, 1, CHUNK, ATOM)), solved)
    return Pipeline.scratch(smem, stages, arrivals=1, consumers=1)


def _at(stages: _Stage, index: Array) -> _Stage:
    q, k, v = (ref.at[index] for ref in stages[:3])
    return _Stage(q, k, v, Solved(*(ref.at[index] for ref in stages.solved)))
