"""A mixture of experts: choosing experts for each token, and applying them."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .batching import over_leading_axes
from .linear import biased, einsum_in_f32, finished, parts, product
from .norm import rms_norm

LARGEST = float(jnp.finfo(jnp.float32).max)
EPSILON = 1e-20  # SGLang's 1e-10 would swamp the weights of unlikely experts that a bias chose.
"""Added to the sum that weights are divided by."""

_TILE_ROWS = 256


def router_gemm(x: Array, weight: Array, bias: Array | None = None) -> Array:
    if x.dtype != weight.dtype:
        x, weight = x.astype(jnp.float32), weight.astype(jnp.float32)
    logits = jnp.matmul(x, weight.T, precision="highest", preferred_element_type=jnp.float32)
    return (
        logits
        if bias is None
        else logits + jnp.broadcast_to(bias.astype(jnp.float32), logits.shape)
    )


def topk_softmax(
    logits: Array,
    bias: Array | None,
    *,
    k: int,
    renormalize: bool,
    scale: float,
    num_real_experts: int,
) -> tuple[Array, Array]:
    logits = _cleaned(logits)
    has_choice = (logits > -jnp.inf).any(-1, keepdims=True)
    p = jnp.where(has_choice, jax.nn.softmax(jnp.where(has_choice, logits, 0)), 0)
    # Without a bias the logits rank experts whose probabilities round to the same value.
    ids = _best(logits if bias is None else _biased(p, bias, has_choice), k)
    weights = jnp.take_along_axis(p, ids, -1)
    if renormalize:
        weights /= weights.sum(-1, keepdims=True) + EPSILON
    return weights * scale, jnp.where(ids < num_real_experts, ids, -1)


def norm_and_route(
    x: Array,
    norm: Array,
    weight: Array,
    bias: Array | None,
    *,
    eps: float,
    norm_offset: float,
    **choice: Any,
) -> tuple[Array, Array, Array]:
    x = rms_norm(x, norm, eps=eps, weight_offset=norm_offset)
    return x, *topk_softmax(router_gemm(x, weight, bias), None, **choice)


def grouped_topk(
    logits: Array,
    bias: Array,
    *,
    k: int,
    num_groups: int,
    top_groups: int,
    scale: float,
    renormalize: bool = True,
) -> tuple[Array, Array]:
    logits, size = _cleaned(logits), logits.shape[-1] // num_groups
    p = jax.nn.sigmoid(logits)
    keys = _biased(p, bias, (logits > -jnp.inf).any(-1, keepdims=True))
    scores = lax.top_k(keys.reshape(*keys.shape[:-1], num_groups, size), 2)[0].sum(-1)
    group = jnp.arange(logits.shape[-1]) // size
    is_kept = jnp.equal(*jnp.broadcast_arrays(_best(scores, top_groups)[..., None], group)).any(-2)
    ids = _best(jnp.where(is_kept, keys, -jnp.inf), k)
    weights = jnp.take_along_axis(p, ids, -1)
    if renormalize:
        weights /= weights.sum(-1, keepdims=True) + EPSILON
    return weights * scale, ids


def sort_by_expert(ids: Array, *, num_experts: int) -> tuple[Array, ...]:
    *batch, tokens, k = ids.shape
    is_valid = (ids >= 0) & (ids < num_experts)
    keys = jnp.where(is_valid, ids, num_experts).reshape(*batch, tokens * k)
    order = jnp.argsort(keys, stable=True, dtype=jnp.int32)
    experts = jnp.take_along_axis(keys, order, -1)
    counts = jnp.vectorize(partial(jnp.bincount, length=num_experts), signature="(n)->(e)")(keys)
    offsets = jnp.cumulative_sum(counts, axis=-1, dtype=jnp.int32, include_initial=True)
    lists = (jnp.where(experts < num_experts, x, -1) for x in (order // k, order % k, experts))
    return counts.astype(jnp.int32), offsets, *lists


def shared_expert_gate(shared: Array, x: Array, weight: Array) -> Array:
    logit = jnp.dot(x.astype(jnp.float32), weight.astype(jnp.float32), precision="highest")
    return (shared.astype(jnp.float32) * jax.nn.sigmoid(logit)[..., None]).astype(shared.dtype)


def grouped_matmul(
    x: Array, weights: Any, group_sizes: Array, *, quantize_input: bool = False
) -> Array:
    def of_one_item(x: Array, sizes: Array) -> Array:
        return _grouped_product(x, weights, sizes, quantize_input).astype(x.dtype)

    return jnp.vectorize(of_one_item, signature="(m,k),(e)->(m,n)")(x, group_sizes)


def grouped_matmul_transposed(
    dy: Array, weights: Array, group_sizes: Array, rows: Array | None
) -> Array:
    """The cotangent of `x`. With `rows`, that of the result is those rows of `dy`."""
    return grouped_matmul(_taken(dy, rows), weights.mT, group_sizes)


def grouped_matmul_backward(
    x: Array, dy: Array, group_sizes: Array, x_rows: Array | None, dy_rows: Array | None
) -> Array:
    """The cotangent of the weights for each item, `[..., E, N, K]`."""

    def of_one_item(x: Array, dy: Array, sizes: Array) -> Array:
        def add(total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
            product = einsum_in_f32("mn,mk->nk", tile[1], tile[0])
            return total.at[tile[2]].add(product, mode="drop"), None

        tiling = _Tiling.of(len(x), sizes)
        zeros = jnp.zeros_like(x, jnp.float32, shape=(len(sizes), dy.shape[1], x.shape[1]))
        tiles = tiling.padded(x), tiling.padded(dy), tiling.owners
        return lax.scan(add, zeros, tiles)[0].astype(x.dtype)

    return over_leading_axes(of_one_item, x.ndim - 2)(
        _taken(x, x_rows), _taken(dy, dy_rows), group_sizes
    )


def _taken(x: Array, rows: Array | None) -> Array:
    return x if rows is None else jnp.take_along_axis(x, rows[..., None], -2, mode="clip")


def group_ends(group_sizes: Array, rows: int) -> Array:
    """Where each group ends, along the last axis. No sum overflows, or passes `rows`."""
    sizes = group_sizes.clip(0, rows)
    return lax.associative_scan(lambda a, b: a + b.clip(max=rows - a), sizes, axis=sizes.ndim - 1)


def fused_moe(
    x: Array,
    weights: Array,
    ids: Array,
    gate_up: Any,
    down: Any,
    experts: Array,
    gate_up_bias: Any = None,
    down_bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "silu",
    limit: float | None = None,
    quantize_input: bool = False,
    return_products: bool = False,
) -> Any:
    """`experts` has the consecutive ids of the experts in `gate_up` and `down`.

    `gate_up` may be a pair `(gate, up)`, and `gate_up_bias` is then one too. With
    `return_products`, each slot's gate and up follow the result if they are of one matrix.
    """
    multiply = partial(_grouped_product, quantize_input=quantize_input)
    k, tokens = ids.shape[-1], x.reshape(-1, x.shape[-1])
    local = ids.reshape(-1, k) - experts.ravel()[0]
    counts, _, token, slot, expert = sort_by_expert(local, num_experts=len(experts))

    def project(rows: Array, matrices: Any, bias: Any) -> list[Array]:
        products = [multiply(rows, part, counts) for part in parts(matrices)]
        return biased(products, jax.tree.map(lambda stack: stack[expert], bias))

    products = project(tokens[token], gate_up, gate_up_bias)
    hidden = finished(products, activation != "relu2", None, x.dtype, activation, limit)
    [y] = project(hidden, down, down_bias)
    place = jnp.where(expert < 0, y.shape[0], token * k + slot)

    def by_slot(rows: Array) -> Array:
        in_order = jnp.zeros_like(rows).at[place].set(rows, mode="drop")
        return in_order.reshape(*ids.shape, rows.shape[-1])

    is_here = ((local >= 0) & (local < len(experts))).reshape(ids.shape)
    weights = jnp.where(is_here, weights.astype(jnp.float32), 0)
    y = (weights[..., None] * by_slot(y)).sum(-2)
    y = (y if residual is None else y + residual.astype(jnp.float32)).astype(x.dtype)
    if not (return_products and is_joined(gate_up, activation)):
        return y
    return y, *jnp.split(by_slot(products[0].astype(x.dtype)), 2, -1)


def is_joined(gate_up: Any, activation: str) -> bool:
    return len(parts(gate_up)) == 1 and activation != "relu2"


def _grouped_product(x: Array, weights: Any, group_sizes: Array, quantize_input: bool) -> Array:
    """Each group is padded to whole tiles, and a loop multiplies each tile by its group's matrix.

    `lax.ragged_dot` would take memory for every row in every group, and read every matrix.
    """

    @jax.checkpoint
    def multiply(tile: tuple[Array, Any]) -> Array:
        matrix = jax.tree.map(lambda stack: stack[tile[1]], weights)
        return product(tile[0], matrix, quantize_input=quantize_input)

    if x.shape[0] == 0:
        return multiply((jnp.zeros((1, x.shape[1]), x.dtype), 0))[:0]
    tiling = _Tiling.of(x.shape[0], group_sizes)
    y = lax.map(multiply, (tiling.padded(x), tiling.owners))
    return lax.collapse(y, 0, 2).at[tiling.place].get(mode="fill", fill_value=0)


class _Tiling(NamedTuple):
    """Each row's place among tiles of `height` rows, and each tile's group."""

    place: Array
    owners: Array
    height: int

    @classmethod
    def of(cls, rows: int, group_sizes: Array) -> Self:
        groups = len(group_sizes)
        height = min(math.ceil(rows / groups), _TILE_ROWS) if isinstance(rows, int) else 16
        tiles = 1 + (rows - 1 + (jax.core.min_dim(groups, rows) - 1) * (height - 1)) // height
        ends = group_ends(group_sizes, rows)
        sizes = jnp.diff(ends, prepend=0)
        padded_sizes = sizes + -sizes % height
        group = jnp.searchsorted(ends, jnp.arange(rows), side="right", method="compare_all")
        shift = (padded_sizes.cumsum() - padded_sizes) - (ends - sizes)
        place = jnp.where(group < groups, jnp.arange(rows) + shift[group], tiles * height)
        owners = jnp.full(tiles, group[0]).at[place // height].set(group, mode="drop")
        return cls(place, owners, height)

    def padded(self, x: Array) -> Array:
        tiles = self.owners.shape[0]
        zeros = jnp.zeros_like(x, shape=(tiles * self.height, x.shape[1]))
        return zeros.at[self.place].set(x, mode="drop").reshape(tiles, self.height, -1)


def _cleaned(logits: Array) -> Array:
    """Widens to f32, with -inf for NaN and the largest finite value for +inf."""
    logits = logits.astype(jnp.float32)
    return jnp.where(logits > -jnp.inf, jnp.minimum(logits, LARGEST), -jnp.inf)


def _biased(p: Array, bias: Array, has_choice: Array) -> Array:
    """Keys that are finite even when two are added, so that -inf is free to mask experts."""
    bias = _cleaned(bias).clip(-LARGEST / 4, LARGEST / 4)
    return jnp.where(has_choice, p + jnp.broadcast_to(bias, p.shape), 0)


def _best(keys: Array, k: int) -> Array:
    """`lax.top_k` gives a tie to the lower index, but ranks 0 above -0."""
    return lax.top_k(jnp.where(keys == 0, 0, keys), k)[1]
