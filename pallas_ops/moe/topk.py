"""Choosing each token's experts. A warp holds a token's keys, and takes out the best k times.

Keys are compared as integers, of which a warp finds the largest in one instruction.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_ops.gemm import grouped
from pallas_ops.mosaic import threads
from pallas_ops.mosaic.launch import launch
from pallas_ops.mosaic.registers import Register
from pallas_ops.mosaic.threads import LANES, WARPS, across_warp, dealt, total, warp_sums
from pallas_ops.references.moe import EPSILON, LARGEST

MOST_EXPERTS, _MOST_GROUPS = grouped.MAX_GROUPS, 64
_OUT = -(2**31)  # Below the key of any float.

type _Chosen = tuple[list[Register], list[Register]]
"""A token's weights and ids, dealt to the lanes of a warp."""


def refuses(logits: Array, *_: Any, num_groups: int = 1, **options: Any) -> str | None:
    if num_groups > _MOST_GROUPS:
        return f"the kernel takes up to {_MOST_GROUPS} groups"
    return too_many(logits.shape[-1])


def too_many(experts: int) -> str | None:
    return f"the kernel takes up to {MOST_EXPERTS:,} experts" if experts > MOST_EXPERTS else None


@dataclass(frozen=True)
class Token:
    """A warp's row of the logits. An expert past the last has -inf."""

    logits: Any
    bias: Any
    row: Register

    def logit(self, expert: Register) -> Register:
        last = self.logits.shape[1] - 1
        logit = threads.read(self.logits, [self.row, jnp.minimum(expert, last)])
        return jnp.where(expert <= last, _cleaned(logit), -jnp.inf)

    def biased(self, expert: Register, p: Register, peak: Register) -> Register:
        bias = threads.read(self.bias, [jnp.minimum(expert, self.bias.size - 1)])
        bias = jnp.clip(_cleaned(bias), -LARGEST / 4, LARGEST / 4)
        return jnp.where(peak > -jnp.inf, p + bias, 0)


def topk_softmax(logits: Array, bias: Array | None, **options: Any) -> list[Array]:
    choose = functools.partial(by_softmax, **options)
    return _for_each_token("topk_softmax", choose, logits, bias, options["k"])


def by_softmax(
    token: Token, *, k: int, renormalize: bool, scale: float, num_real_experts: int
) -> _Chosen:
    count = token.logits.shape[1]
    experts = dealt(count)
    values = list(map(token.logit, experts))
    peak = _peak(values)

    def odds(logit: Register) -> Register:
        return jnp.exp(logit - jnp.maximum(peak, -LARGEST))

    share: Any = 1  # The chosen odds hold the best one, 1, so they can be normalised alone.
    if token.bias is not None or not renormalize:
        share = 1 / jnp.maximum(warp_sums(total(map(odds, values))), 1)
    if token.bias is not None:
        p = (odds(value) * share for value in values)
        values = [token.biased(*pair, peak) for pair in zip(experts, p, strict=True)]
    ids = _best(_keys(values, experts, count), experts, k, filler=count)
    weights = [odds(token.logit(expert)) * share for expert in ids]
    factor = scale / (warp_sums(total(weights)) + EPSILON) if renormalize else scale
    return [w * factor for w in weights], [jnp.where(i < num_real_experts, i, -1) for i in ids]


def grouped_topk(
    logits: Array,
    bias: Array,
    *,
    k: int,
    num_groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
) -> list[Array]:
    count = logits.shape[-1]
    size = count // num_groups

    def choose(token: Token) -> _Chosen:
        members, numbers = dealt(size), dealt(num_groups)
        groups = [[start + member for member in members] for start in range(0, count, size)]
        peak = _peak([token.logit(expert) for group in groups for expert in group])

        def p(expert: Register) -> Register:
            return 1 / (1 + jnp.exp(-token.logit(expert)))

        keys = [_keys([token.biased(e, p(e), peak) for e in g], members, size) for g in groups]
        scores = [threads.each(_OUT)] * len(numbers)
        for i, group_keys in enumerate(keys):
            first, _, others = _take_best(group_keys, members)
            second = across_warp("max", functools.reduce(jnp.maximum, others))
            scores = _placed(_as_key(_as_float(first) + _as_float(second)), i, scores)
        kept = _best(scores, numbers, top_groups, filler=num_groups)

        for i, group_keys in enumerate(keys):
            is_kept = across_warp("max", total((j == i).astype(jnp.int32) for j in kept)) > 0
            keys[i] = [jnp.where(is_kept, key, _OUT) for key in group_keys]
        ids = _best([*itertools.chain(*keys)], [*itertools.chain(*groups)], k, filler=count)
        weights = list(map(p, ids))
        factor = scale / (warp_sums(total(weights)) + EPSILON) if renormalize else scale
        return [weight * factor for weight in weights], ids

    return _for_each_token("grouped_topk", choose, logits, bias, k)


def result_types(tokens: int, k: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((tokens, k), dtype) for dtype in (jnp.float32, jnp.int32)]


def store(results: Sequence[Any], row: Register, chosen: _Chosen, where: Register) -> None:
    for ref, values in zip(results, chosen, strict=True):
        for slot, value in zip(dealt(ref.shape[1]), values, strict=True):
            threads.write(ref, [row, slot], value, where=where & (slot < ref.shape[1]))


def _for_each_token(
    name: str, choose: Callable[[Token], _Chosen], logits: Array, bias: Array | None, k: int
) -> list[Array]:
    tokens = math.prod(logits.shape[:-1])

    def body(block: Array, inputs: Any, results: Any) -> None:
        (logits, bias), row = inputs, block * WARPS + threads.warp_index()
        store(results, row, choose(Token(logits, bias, jnp.minimum(row, tokens - 1))), row < tokens)

    results = launch(
        name,
        body,
        blocks=pl.cdiv(tokens, WARPS),
        inputs=(logits.reshape(tokens, -1), bias),
        result_types=result_types(tokens, k),
        by_thread=True,
    )
    return [x.reshape(*logits.shape[:-1], k) for x in results]


def _best(keys: list[Register], names: Sequence[Register], k: int, filler: int) -> list[Register]:
    """The names of the k best keys, dealt in order, and then `filler`."""

    def step(i: Array, state: Any) -> Any:
        _, name, keys = _take_best(state[0], names)
        return keys, _placed(name, i, state[1])

    return lax.fori_loop(0, k, step, (keys, [threads.each(filler)] * pl.cdiv(k, LANES)))[1]


def _take_best(keys: Sequence[Register], names: Sequence[Register]) -> tuple[Any, ...]:
    """The warp's best key, the lowest name that has it, and the keys without that one."""
    pairs = list(zip(keys, names, strict=True))
    best = across_warp("max", functools.reduce(jnp.maximum, keys))
    own = threads.each(2**31 - 1)
    for key, name in reversed(pairs):
        own = jnp.where(key == best, name, own)
    first = across_warp("min", own)
    # A lane with no expert may share a name with one that has, but it is out already.
    return best, first, [jnp.where(name != first, key, _OUT) for key, name in pairs]


def _placed(value: Register, place: Array | int, old: Sequence[Register]) -> list[Register]:
    places = dealt(len(old) * LANES)
    return [jnp.where(i == place, value, x) for i, x in zip(places, old, strict=True)]


def _keys(values: Sequence[Register], places: Sequence[Register], count: int) -> list[Register]:
    return [jnp.where(i < count, _as_key(x), _OUT) for x, i in zip(values, places, strict=True)]


def _peak(values: Sequence[Register]) -> Register:
    return _as_float(across_warp("max", _as_key(functools.reduce(jnp.maximum, values))))


def _as_key(x: Register) -> Register:
    """An integer that is ordered as the floats are, with -0 equal to 0."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, _OUT - bits, bits)


def _as_float(key: Register) -> Register:
    return lax.bitcast_convert_type(_as_key(key), jnp.float32)


def _cleaned(x: Register) -> Register:
    return jnp.where(x > -jnp.inf, jnp.minimum(x, LARGEST), -jnp.inf)
