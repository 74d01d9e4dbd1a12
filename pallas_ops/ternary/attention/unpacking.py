"""Unpacking a block of keys from their bit planes, for the tensor cores."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper, threads
from pallas_ops.mosaic.hopper import RUN
from pallas_ops.mosaic.registers import LAYOUT, Register, thread_index, value_of
from pallas_ops.references.ternary import QUERY_THRESHOLD
from pallas_ops.runtime import gpu

KEYS = 64
"""In a step."""

UNIT = 2
"""What a trit of 1 unpacks to. It has a single bit set, the same one in bf16 and f16."""


def as_trits(queries: Array) -> Array:
    """For f32."""
    return jnp.where(jnp.abs(queries) > QUERY_THRESHOLD, jnp.where(queries > 0, 1.0, -1.0), 0)


def own_part() -> tuple[Register, Register]:
    """For `unpack`: the thread's key in a step, and which half of its words it takes."""
    thread = thread_index()
    return (thread >> 5) * 16 + (thread & 15), thread >> 4 & 1


def unpack(plus: Sequence[Register], minus: Sequence[Register], target: Any) -> None:
    """Writes `UNIT` times the trits to `[KEYS, channels]` of swizzled shared memory."""
    pairs = [pair for words in zip(plus, minus, strict=True) for pair in as_pairs(*words)]
    if gpu.is_simulated.value:
        halves = lax.bitcast_convert_type(jnp.stack(pairs, 1), target.dtype)
        target[...] = halves.reshape(4, 2, 16, -1).swapaxes(1, 2).reshape(target.shape)
        return

    pieces, (key, half) = len(pairs) // 4, own_part()
    tiles = plgpu.RefType(hopper.swizzled(RUN, target.dtype))

    @plgpu.inline_mgpu(arg_types=(tiles, [LAYOUT] * pieces, [LAYOUT] * len(pairs)))
    def store(_: Any, memref: Any, offsets: Sequence[Any], pairs: Sequence[Any]) -> None:
        for i, offset in enumerate(offsets):
            place = threads.shared_address(memref, value_of(offset))
            values = map(value_of, pairs[4 * i : 4 * i + 4])
            threads.run_ptx("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", "r,r,r,r,r", place, *values)

    def offset(piece: Register) -> Register:
        """Of 16 bytes of the key. A tile has eight keys, and eight pieces of each."""
        tile = (key >> 3) * (target.shape[1] // RUN) + (piece >> 3)
        return 16 * (tile * 64 + (key & 7) * 8 + ((piece ^ key) & 7))

    store(target, [offset(half * pieces + i) for i in range(pieces)], pairs)


def as_pairs(plus: Register, minus: Register) -> list[Register]:
    """A word's 32 trits in pairs of halves, for a shift and a mask each.

    A half is its sign, then whether it is nonzero, then 14 zeros. So the planes are first woven
    into such two-bit fields, with the even trits in the low half of a word and the odd in the high.
    """
    nonzero, evens, low = plus ^ minus, 0x55555555, 0xFFFF
    even, odd = nonzero & evens | minus << 1 & ~evens, nonzero >> 1 & evens | minus & ~evens
    woven = even & low | odd << 16, even >> 16 & low | odd & ~low
    return [word << 14 - 2 * i & ~0x3FFF3FFF for word in woven for i in range(8)]
