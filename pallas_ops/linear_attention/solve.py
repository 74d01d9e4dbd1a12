"""The work on a chunk of the delta rule that does not depend on the state, for all chunks at once.

A block is one warpgroup, and takes one head of one chunk. It multiplies q and k as they are stored,
and applies their norms and the decays to the f32 products.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.linear_attention.tokens import Tokens
from pallas_ops.mosaic import gather, indexed, sm90, threads, tma
from pallas_ops.mosaic.cores import Cores, Start, Terms
from pallas_ops.mosaic.launch import launch, split_index
from pallas_ops.mosaic.refs import Ref
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.references.linear_attention import CHUNK
from pallas_ops.runtime import compat

_SQUARE = CHUNK, CHUNK
_LEAST_G = -100.0  # Its decay is already 0, and differences of sums of it stay accurate.


class Solved(NamedTuple):
    """Each array has rows for one head of one chunk after another.

    Attributes:
      weights: Times what the tokens miss in the old state, these give their updates.
      scores: Times the updates, these give what they add to the output.
      factors: For each token, those of its key and of its query on the old state, that of its key
        in the new state, and the whole chunk's decay.
    """

    weights: Ref
    scores: Ref
    factors: Ref


def chunk_rows(first: Array, count: Array) -> list[Register]:
    """Returns the thread's row in each pass of a gather over a chunk that has `count` tokens."""
    return [jnp.where(token < count, first + token, -1) for token in gather.token_index(CHUNK)]


def with_keys(left: Sequence[Any], right: Ref) -> tuple[Start, Terms]:
    """The product of a left operand's chunks and the transposed `[chunks, tokens, ATOM]`."""
    return _SQUARE, [(own, right.at[i].transpose((1, 0))) for i, own in enumerate(left)]


def solve(cores: Cores, tokens: Tokens, firsts: Array, counts: Array) -> Solved:
    """Takes the chunks whose `counts` tokens start at the rows `firsts`."""
    heads, dtype, position = tokens.heads, tokens.q.dtype, jnp.arange(CHUNK)
    rows = jnp.where(position < counts[:, None], firsts[:, None] + position, len(tokens.g))
    g, beta = (
        x.at[rows].get(mode="fill", fill_value=0).astype(jnp.float32).mT.reshape(-1, CHUNK)
        for x in (tokens.g, tokens.beta)
    )

    def kernel(block: Array, inputs: Any, solved: Solved, shared: Any) -> None:
        (tokens, firsts, counts, sums, beta), (q, k, norms, *buffers) = inputs, shared
        number, head = split_index(block, heads)

        @pl.when(counts[number] > 0)
        def _() -> None:
            rows = chunk_rows(firsts[number], counts[number])
            for ref, target in (tokens.q, q), (tokens.k, k):
                gather.start_head_gather(ref, rows, tokens.key_column(head), tokens.dim, target)
            gather.finish_gathers(0)
            cores.publish()
            q_scale, k_scale = tokens.scales(_squares(q), _squares(k))
            compat.store(norms, k_scale)
            threads.synchronize()

            so_far, own_beta = (
                indexed.load_values(x.at[block], sm90.row_index()) for x in (sums, beta)
            )
            lefts = ([x.at[i] for i in range(x.shape[0])] for x in (k, q))
            kk, qk = cores.sums(*(with_keys(left, k) for left in lefts))
            i, j = sm90.spread(sm90.row_index(), kk), sm90.column_index(kk)
            between = sm90.spread(so_far, kk) - sm90.load_per_column(sums.at[block])
            decays = jnp.exp(jnp.where(i >= j, between, -jnp.inf)) * sm90.load_per_column(norms)
            own, last = block * CHUNK + sm90.row_index(), sums[block, CHUNK - 1]
            indexed.store_rows(solved.scores, own, qk * decays * sm90.spread(q_scale, qk))
            lower = kk * decays * sm90.spread(own_beta * k_scale, kk)
            inverse = _inverse(cores, lower, buffers)
            indexed.store_rows(solved.weights, own, inverse * sm90.load_per_column(beta.at[block]))
            on_old, on_new = jnp.exp(so_far), k_scale * jnp.exp(last - so_far)
            factors = (
                k_scale * on_old,
                q_scale * on_old,
                on_new,
                jnp.exp(sm90.filled((CHUNK,), 0) + last),
            )
            for index, factor in enumerate(factors):
                indexed.store_rows(solved.factors.at[4 * block + index], sm90.row_index(), factor)

    square = jax.ShapeDtypeStruct((len(g) * CHUNK, CHUNK), dtype)
    heads_smem = tma.swizzled_smem((tokens.dim // ATOM, CHUNK, ATOM), dtype)
    buffer = tma.swizzled_smem(_SQUARE, jnp.float16)
    return launch(
        "delta_rule_solve",
        kernel,
        blocks=len(g),
        inputs=(tokens, firsts, counts, jnp.maximum(g, _LEAST_G).cumsum(1), beta),
        result_types=Solved(square, square, jax.ShapeDtypeStruct((4 * len(g), CHUNK), jnp.float32)),
        shared=[(heads_smem, heads_smem, plgpu.SMEM((CHUNK,), jnp.float32), buffer, buffer)],
        gives_layouts=True,
    )


def _squares(ref: Ref) -> Array:
    chunks = (plgpu.load(ref.at[i], layout=sm90.MATRIX) for i in range(ref.shape[0]))
    return threads.total(jnp.square(x.astype(jnp.float32)) for x in chunks).sum(1)


def _inverse(cores: Cores, lower: Array, buffers: Sequence[Ref]) -> Array:
    """Inverts the identity plus what is below `lower`'s diagonal, by blocks that double.

    The entries are small, so the products are in f16, which has three more bits than bf16.
    """

    negated, j = (-lower).astype(jnp.float16), sm90.column_index(lower)

    def corners(level: int) -> Array:
        """Minus the lower left quarter of each block on the diagonal that is `2 << level` wide."""
        down = sm90.row_index() >> level
        across = sm90.spread(jnp.where(down & 1 == 1, down - 1, -1), lower)
        return jnp.where(j >> level == across, negated, 0)

    def product(start: Start, left: Array, right: Array, buffer: Ref) -> Array:
        buffer[...] = right.astype(jnp.float16)
        cores.publish()
        return cores.sums((start, [(left.astype(jnp.float16), buffer)]))[0]

    is_diagonal = sm90.spread(sm90.row_index(), lower) == j
    inverse = jnp.where(is_diagonal, sm90.filled(_SQUARE, 1), corners(0).astype(jnp.float32))
    for level in range(1, CHUNK.bit_length() - 1):
        half = product(_SQUARE, corners(level), inverse, buffers[0])
        inverse = product(inverse, inverse, half, buffers[1])
    return inverse
