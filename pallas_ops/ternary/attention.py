"""Attention to ternary keys, on Hopper.

A block takes 64 rows: queries, times the heads that share a key head. While the tensor cores apply
one step's weights to the values, it unpacks the next step's keys into shared memory. Trits are
exact in halves, and their sums in f32. Blocks share a multiprocessor, and fill each other's gaps.

The steps are laid out back from the last key that the block sees. The first may then start before
key 0, where the copy engine gives zeros, and none reads what lies past a sequence's length.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops.mosaic import hopper, indexed, threads
from pallas_ops.mosaic.hopper import MATRIX, ROWS, RUN, Sum, filled, spread, with_sum
from pallas_ops.mosaic.launch import WITH_GIVEN_LAYOUTS, ceil_div, split_index
from pallas_ops.mosaic.softmax import Softmax, combined, mask_before, mask_from, parts_for
from pallas_ops.references.ternary import QUERY_THRESHOLD
from pallas_ops.runtime import gpu
from pallas_ops.ternary.planes import KEYS, UNIT, Planes, own_part, own_words, unpack

_TERMS = 3  # The bf16 numbers that add up to any f32.
_RUN_WORDS = 4  # The copy engine moves whole runs of 16 bytes.
_SLOTS = {True: 3, False: 2}


def refuses(
    q: Array, plus: Array, minus: Array, scales: Array, v: Array, *_: Any, **__: Any
) -> str | None:
    widest = 128 if jnp.float32 in (q.dtype, v.dtype) else 256
    if max(q.shape[-1], v.shape[-1]) > widest:
        return "the kernel takes head sizes up to 256, or 128 in f32"
    return gpu.needs_hopper("the kernel")


def ternary_attention(
    q: Array,
    plus: Array,
    minus: Array,
    scales: Array,
    v: Array,
    offset: Array | None,
    lengths: Array | None,
    *,
    scale: float,
    float_queries: bool,
) -> Array:
    (*batch, queries, heads, _), (keys, key_heads, value_dim) = q.shape, v.shape[-3:]
    items, group, dtype = math.prod(batch), heads // key_heads, v.dtype
    if not keys:
        return jnp.zeros((*q.shape[:-1], value_dim), dtype)
    row_tiles, rows = pl.cdiv(queries * group, ROWS), items * queries * heads
    parts = parts_for(items * key_heads * row_tiles, keys) if row_tiles < 8 else 1
    q, v = _padded(q, RUN).reshape(rows, -1), _padded(v, 8).reshape(items, keys, key_heads, -1)
    v = jnp.concatenate(_terms(v, _exactly_rounded))
    lead = KEYS * gpu.is_simulated.value  # The interpreter cannot copy from before an array.
    v, words = jnp.pad(v, [(0, 0), (lead, 0), (0, 0), (0, 0)]), plus.shape[-1]

    def by_key(x: Array, words: int) -> Array:
        x = _padded(x.reshape(-1, keys, key_heads * words), _RUN_WORDS)
        return jnp.pad(x, [(0, 0), (lead, 0), (0, 0)])

    def kernel(q: Any, planes: Planes, v: Any, limits: Any, *results: Any, shared: _Shared) -> None:
        index, key_head = split_index(lax.axis_index("block"), key_heads)
        index, from_last = split_index(index, row_tiles)  # Those that see most keys go first.
        (item, part), top = split_index(index, parts), (row_tiles - 1 - from_last) * ROWS
        offset, length = (
            keys if ref is None else jnp.clip(ref[lax.rem(item, ref.size)], -queries, keys)
            for ref in limits
        )
        last_query = jnp.minimum(lax.div(top + ROWS - 1, group), queries - 1)
        stop = jnp.maximum(jnp.minimum(last_query + offset + 1, length), 0)
        all_steps = ceil_div(stop, KEYS)
        most = ceil_div(all_steps, parts)
        steps = jnp.clip(all_steps - part * most, 0, most)
        first = stop - (all_steps - part * most) * KEYS
        block = _Block(shared, planes, v, item, key_head, first, steps, lead, scale, words)

        query, in_group = split_index(top + hopper.row_index(), group)
        row = (item * queries + query) * heads + key_head * group + in_group
        block.start(q, jnp.where(query < queries, row, -1), float_queries)
        stops = (
            None if limits[0] is None else (lax.div(top, group) + offset + 1, query + offset + 1)
        )
        state = Softmax.empty(), filled((ROWS, shared.values[-1].shape[2] * RUN), 0)
        softmax, values = lax.fori_loop(0, steps, partial(block.attend, stops), state)
        row = jnp.where(query < queries, part * rows + row, -1)
        indexed.store_rows(results[0], row, softmax.normalised(values))
        if parts > 1:
            indexed.store_rows(results[1], row, softmax.log_sum_exp())

    types = [jax.ShapeDtypeStruct((parts * rows, v.shape[-1]), jnp.float32 if parts > 1 else dtype)]
    types += [jax.ShapeDtypeStruct((parts * rows,), jnp.float32)] * (parts > 1)
    limits = [None if x is None else x.reshape(-1) for x in (offset, lengths)]
    out, *lse = plgpu.kernel(
        kernel,
        out_type=types,
        scratch_types={"shared": _Shared.types(q, v, items, words, float_queries, row_tiles == 1)},
        grid=(items * parts * row_tiles * key_heads,),
        grid_names=("block",),
        kernel_name="ternary_attention",
        compiler_params=WITH_GIVEN_LAYOUTS,
    )(q, Planes(by_key(plus, words), by_key(minus, words), by_key(scales, 1)), v, limits)
    if parts > 1:
        out = combined(out.reshape(parts, rows, -1), lse[0].reshape(parts, rows, 1))
    return out[:, :value_dim].astype(dtype).reshape(*batch, queries, heads, value_dim)


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])


def _exactly_rounded(x: Array) -> Array:
    """XLA may skip a conversion to bf16 and back, but not this."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _rounded(x: Array) -> Array:
    return x.astype(jnp.bfloat16).astype(jnp.float32)


def _terms(x: Array, rounded: Any = _rounded) -> list[Array]:
    """Halves that add up to `x`, the largest first."""
    if x.dtype != jnp.float32:
        return [x]
    terms = []
    for _ in range(_TERMS):
        terms.append(rounded(x))
        x -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in terms]


class _Shared(NamedTuple):
    """`queries` is `[terms, ROWS, dim]`, and a slot of `values` `[terms, chunks, KEYS, RUN]`."""

    queries: Any
    keys: Any
    scales: Any
    values: Any
    planes: Planes
    is_full: Any
    has_first_keys: Any

    @classmethod
    def types(
        cls, q: Array, v: Array, items: int, words: int, float_queries: bool, streams: bool
    ) -> Self:
        def tiled(dtype: Any, *shape: int) -> Any:
            return plgpu.SMEM(shape, dtype, transforms=hopper.swizzled(RUN, dtype))

        is_wide, slot = q.dtype == jnp.float32, (len(v) // items, pl.cdiv(v.shape[-1], RUN))
        dtype, slots = jnp.bfloat16 if is_wide else q.dtype, _SLOTS[streams]

        def landing(words: int, dtype: Any) -> Any:
            width = words + _RUN_WORDS - math.gcd(words, _RUN_WORDS)
            return plgpu.SMEM((slots + 1, KEYS, width + -width % _RUN_WORDS), dtype)

        return cls(
            tiled(dtype, _TERMS if is_wide and float_queries else 1, ROWS, q.shape[1]),
            tiled(dtype, KEYS, q.shape[1]),
            plgpu.SMEM((KEYS,), jnp.float32),
            hopper.landing_for(tiled(v.dtype, slots, *slot, KEYS, RUN)),
            Planes(landing(words, jnp.uint32), landing(words, jnp.uint32), landing(1, jnp.float32)),
            plgpu.Barrier(num_arrivals=math.prod(slot) + len(Planes._fields), num_barriers=slots),
            plgpu.Barrier(num_arrivals=len(Planes._fields)),
        )


@dataclass(frozen=True)
class _Block:
    """It takes `steps` blocks of one head's keys, from key `first` on.

    Attributes:
      lead: The rows of `v` before key 0.
      words: Of a key, in each plane.
    """

    shared: _Shared
    planes: Planes
    v: Any
    item: Array
    head: Array
    first: Array
    steps: Array
    lead: int
    scale: float
    words: int

    def start(self, q: Any, rows: Array, float_queries: bool) -> None:
        slots = self.shared.is_full.shape[0]
        self._fetch_keys(0, slots, self.shared.has_first_keys)
        pl.loop(0, jnp.minimum(self.steps, slots))(self._fetch)
        queries = indexed.load_rows(q, rows)
        if not float_queries:
            wide = queries.astype(jnp.float32)
            trits = jnp.where(jnp.abs(wide) > QUERY_THRESHOLD, jnp.where(wide > 0, 1.0, -1.0), 0)
            queries = trits.astype(self.shared.queries.dtype)
        for i, term in enumerate(_terms(queries)):
            self.shared.queries[i] = term
        plgpu.barrier_wait(self.shared.has_first_keys)
        self._unpack_keys(slots)
        plgpu.commit_smem()

    def attend(self, stops: Any, step: Array, state: tuple[Softmax, Array]) -> Any:
        """`stops` has the first key that the block's top row does not see, and that of each row."""
        (softmax, values), slots = state, self.shared.is_full.shape[0]
        scores = self._masked(self._scores(), self.first + step * KEYS, stops)
        softmax, weights, fade = softmax.add(scores, math.log(2))
        values *= spread(fade, values)
        slot = lax.rem(step, slots)
        block = self.shared.values[-1].at[slot]
        is_exact = block.shape[0] > 1
        terms = _terms(weights if is_exact else weights.astype(block.dtype))

        def apply(total: Sum) -> Array:
            plgpu.barrier_wait(self.shared.is_full.at[slot])
            for i, j, chunk in reversed(list(np.ndindex(len(terms), *block.shape[:2]))):
                if i + j < len(terms):
                    total.add(terms[i], block.at[j, chunk], slice(chunk * RUN, (chunk + 1) * RUN))
            threads.synchronize()  # Every warp is done with this step's keys.
            self._unpack_keys(slot)
            return total.read()

        # The tensor cores truncate as they add, which a long sum in f32 would show.
        values = values + with_sum(values.shape, apply) if is_exact else with_sum(values, apply)
        plgpu.commit_smem()
        pl.when(step + slots < self.steps)(partial(self._fetch, step + slots))
        return softmax, values

    def _scores(self) -> Array:
        """In base 2."""
        queries, keys, scales, *_ = self.shared

        def multiply(total: Sum) -> Array:
            for i in reversed(range(queries.shape[0])):
                total.add(queries.at[i], keys.transpose((1, 0)))
            factors = plgpu.load(scales, layout=MATRIX.reduce(0), optimized=False)
            factors = plgpu.layout_cast(lax.broadcast_in_dim(factors, (ROWS, KEYS), [1]), MATRIX)
            return total.read() * factors

        return with_sum((ROWS, KEYS), multiply)

    def _masked(self, scores: Array, key: Array, stops: Any) -> Array:
        def from_key_0(scores: Array) -> Array:
            return mask_before(scores, hopper.row_index() * 0 - key)

        scores = lax.cond(key < 0, from_key_0, lambda x: x, scores)
        if stops is None:
            return scores
        cuts = stops[0] < key + KEYS
        return lax.cond(cuts, lambda x: mask_from(x, stops[1] - key), lambda x: x, scores)

    def _unpack_keys(self, slot: Array | int) -> None:
        (plus, minus, scales), (key, half) = self.shared.planes, own_part()
        first, count = self.head * self.words & _RUN_WORDS - 1, self.shared.keys.shape[1] // RUN
        own = [own_words(ref.at[slot], first, self.words, count) for ref in (plus, minus)]
        scale = threads.read(scales.at[slot], [key, self.head & _RUN_WORDS - 1])
        unpack(own[0], own[1], self.shared.keys)
        factor = self.scale * math.log2(math.e) / UNIT
        threads.write(self.shared.scales, [key], scale * factor, where=half == 0)

    def _fetch(self, step: Array) -> None:
        """A slot takes a step's values, and the next step's keys."""
        landing, slot = self.shared.values[0], lax.rem(step, self.shared.is_full.shape[0])
        (terms, chunks), barrier = landing.shape[1:3], self.shared.is_full.at[slot]
        for term, chunk in np.ndindex(terms, chunks):
            item = term * (self.v.shape[0] // terms) + self.item
            window = self.v.at[item, self._rows(step), self.head, hopper.chunk(chunk, step)]
            plgpu.copy_gmem_to_smem(window, landing.at[slot, term, chunk], barrier)
        self._fetch_keys(step + 1, slot, barrier)

    def _fetch_keys(self, step: Array | int, slot: Array | int, barrier: Any) -> None:
        sizes = self.words, self.words, 1
        for ref, landing, words in zip(self.planes, self.shared.planes, sizes, strict=True):
            columns = pl.ds(self.head * words & -_RUN_WORDS, landing.shape[2])
            window = ref.at[lax.rem(self.item, ref.shape[0]), self._rows(step), columns]
            plgpu.copy_gmem_to_smem(window, landing.at[slot], barrier)

    def _rows(self, step: Array | int) -> Any:
        return pl.ds(self.lead + self.first + step * KEYS, KEYS)
