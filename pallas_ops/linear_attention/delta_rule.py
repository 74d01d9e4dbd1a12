"""The gated delta rule on its kernels: recurrent for short sequences, and chunked for long ones."""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from pallas_ops.linear_attention import chunked, recurrent
from pallas_ops.linear_attention.scheduler import Sequences
from pallas_ops.linear_attention.tokens import Tokens
from pallas_ops.mosaic.cores import Cores
from pallas_ops.mosaic.sm90 import refuses_f32
from pallas_ops.mosaic.tma import ATOM

_SHORT = 4  # A sequence of up to this many tokens is not worth a chunk.


def refuses(q: Array, k: Array, v: Array, *others: Any) -> str | None:
    if q.shape[-1] not in (ATOM, 2 * ATOM) or v.shape[-1] % ATOM:
        return f"the kernel takes keys of {ATOM} or {2 * ATOM}, and values of a multiple of {ATOM}"
    if not q.dtype == k.dtype == v.dtype:
        return "the kernel takes q, k and v of one dtype"
    return refuses_f32(q)


def gated_delta_rule(
    has_wgmma: bool,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    cu_seqlens: Array,
    state: Array,
    slots: Array | None,
    fresh: Array | None,
) -> tuple[Array, Array]:
    """A call with few tokens for each sequence, such as a decoding step, takes one launch."""
    tokens, count = Tokens.of(q, k, v, g, beta), q.shape[-3]
    sequences = Sequences.of(cu_seqlens, count, state.shape[-4], slots, fresh)
    pools = state.reshape(-1, *state.shape[-3:])
    results: Sequence[Array] = lax.empty(tokens.v.shape, v.dtype), pools
    has_long = count > _SHORT * (cu_seqlens.shape[-1] - 1)
    if has_long:
        runs = sequences.listed()
        long_runs = runs.only(runs.is_longer(_SHORT))
        results = chunked.update(Cores(has_wgmma), tokens, long_runs, results)
    out, pools = recurrent.update(tokens, sequences, _SHORT if has_long else count, results)
    return out.reshape(v.shape), pools.reshape(state.shape)
