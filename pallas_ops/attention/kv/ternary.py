"""The loader for ternary keys: TMA brings their bit planes, and threads unpack those to floats.

Trits are exact in either, and so are their sums in f32. A key's scale multiplies its score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.attention.variant import Variant
from pallas_ops.mosaic import threads, tma
from pallas_ops.mosaic.refs import Barrier, Ref
from pallas_ops.mosaic.registers import LAYOUT, Register, thread_index, value_of
from pallas_ops.mosaic.tma import ATOM
from pallas_ops.runtime import gpu

TILE_N = 64

PIECE = 4
"""TMA moves whole pieces of this many words."""

_UNIT = 2  # What a trit of 1 unpacks to. It has a single bit set, the same one in bf16 and f16.


def _leading_rows() -> int:
    """The rows before key 0 in each array, since the interpreter cannot copy from before one."""
    return TILE_N * gpu.is_simulated.value


def padded_for_tma(x: Array, multiple: int) -> Array:
    """Pads the last axis of `[sequences, keys, ...]` to a multiple. Usual sizes need no padding."""
    between = [(0, 0)] * (x.ndim - 3)
    return jnp.pad(x, [(0, 0), (_leading_rows(), 0), *between, (0, -x.shape[-1] % multiple)])


@dataclass(frozen=True)
class TernaryLoader:
    """Loads the tiles of one KV head of one sequence, from key `first` on.

    Attributes:
      packed: The two planes and the scales, each `[sequences or 1, keys, all heads' words]`.
      v: `[terms, sequences, keys, kv_heads, D]` with its first two axes merged.
      words: How many words a key has in each plane.
    """

    packed: Sequence[Ref]
    v: Ref
    words: int
    sequence: Array
    kv_head: Array
    first: Array

    K_COPIES = 3

    @staticmethod
    def k_scratch(words: int, stages: int) -> list[Ref]:
        """The shared memory for both planes and the scales."""

        def scratch(words: int, dtype: Any) -> Ref:
            width = words + PIECE - math.gcd(words, PIECE)
            return plgpu.SMEM((stages, TILE_N, width + -width % PIECE), dtype)

        return [*[scratch(words, jnp.uint32)] * 2, scratch(1, jnp.float32)]

    @staticmethod
    def v_scratch(v: Array, terms: int, stages: int) -> Any:
        """A stage is `[terms, chunks, TILE_N, ATOM]`, and takes a copy for each term and chunk."""
        shape = stages, terms, pl.cdiv(v.shape[-1], ATOM), TILE_N, ATOM
        return tma.with_tma_view(tma.swizzled_smem(shape, v.dtype))

    def load_k(self, step: Array, smem: Sequence[Ref], stage: Array, barrier: Barrier) -> None:
        for ref, target, words in zip(self.packed, smem, (self.words, self.words, 1), strict=True):
            columns = pl.ds(self.kv_head * words & -PIECE, target.shape[2])
            source = ref.at[lax.rem(self.sequence, ref.shape[0]), self._rows(step), columns]
            plgpu.copy_gmem_to_smem(source, target.at[stage], barrier)

    def load_v(self, step: Array, smem: Any, stage: Array, barrier: Barrier) -> None:
        terms, chunks = smem[0].shape[1:3]
        for term, chunk in np.ndindex(terms, chunks):
            index = term * (self.v.shape[0] // terms) + self.sequence
            source = self.v.at[index, self._rows(step), self.kv_head, tma.chunk(chunk, step)]
            plgpu.copy_gmem_to_smem(source, smem[0].at[stage, term, chunk], barrier)

    def read_words(
        self, plane: Ref, key: Register, part: Register, parts: int, count: int
    ) -> list[Register]:
        """Reads one of `parts` runs of a loaded key. Past the key's last word, that one repeats."""
        first = self.kv_head * self.words & PIECE - 1
        if self.words == parts * count:
            return threads.read_run(plane, [key, first + part * count], count)
        places = (jnp.minimum(part * count + i, self.words - 1) for i in range(count))
        return [threads.read(plane, [key, first + place]) for place in places]

    def logit_scale(self, scales: Ref, key: Register, variant: Variant) -> Register:
        """The factor from a product with the unpacked key to its base-2 logit."""
        own = threads.read(scales, [key, self.kv_head & PIECE - 1])
        return own * (variant.scale_log2 / _UNIT)

    def _rows(self, step: Array) -> Any:
        return pl.ds(_leading_rows() + self.first + step * TILE_N, TILE_N)


def unpack_word(plus: Register, minus: Register) -> list[Register]:
    """Turns a word's 32 trits into pairs of 16-bit floats, for a shift and a mask each.

    Such a float is its sign, then whether it is nonzero, then 14 zeros. So the planes are first
    woven into two-bit fields, with the even trits in a word's low half and the odd in its high.
    """
    nonzero, evens, low = plus ^ minus, 0x55555555, 0xFFFF
    even, odd = nonzero & evens | minus << 1 & ~evens, nonzero >> 1 & evens | minus & ~evens
    woven = even & low | odd << 16, even >> 16 & low | odd & ~low
    return [word << 14 - 2 * i & ~0x3FFF3FFF for word in woven for i in range(8)]


def unpacking_coordinates() -> tuple[Register, Register]:
    """The key of a tile that the thread gives `unpack_tile`, and which half of its words."""
    thread = thread_index()
    return (thread >> 5) * 16 + (thread & 15), thread >> 4 & 1


def unpack_tile(plus: Sequence[Register], minus: Sequence[Register], target: Ref) -> None:
    """Unpacks a warpgroup's words to `[TILE_N, D]` of swizzled shared memory."""
    pairs = [pair for words in zip(plus, minus, strict=True) for pair in unpack_word(*words)]
    if gpu.is_simulated.value:
        values = lax.bitcast_convert_type(jnp.stack(pairs, 1), target.dtype)
        target[...] = values.reshape(4, 2, 16, -1).swapaxes(1, 2).reshape(target.shape)
        return

    pieces, (key, half) = len(pairs) // 4, unpacking_coordinates()
    atoms = plgpu.RefType(tma.swizzled(ATOM, target.dtype))

    @plgpu.inline_mgpu(arg_types=(atoms, [LAYOUT] * pieces, [LAYOUT] * len(pairs)))
    def store(_: Any, memref: Any, offsets: Sequence[Any], pairs: Sequence[Any]) -> None:
        for i, offset in enumerate(offsets):
            place = threads.shared_address(memref, value_of(offset))
            values = map(value_of, pairs[4 * i : 4 * i + 4])
            threads.run_ptx("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", "r,r,r,r,r", place, *values)

    def offset(piece: Register) -> Register:
        """Where 16 bytes of the key go. An atom has eight keys, and eight pieces of each."""
        atom = (key >> 3) * (target.shape[1] // ATOM) + (piece >> 3)
        return 16 * (atom * 64 + (key & 7) * 8 + ((piece ^ key) & 7))

    store(target, [offset(half * pieces + i) for i in range(pieces)], pairs)
