"""Routing, which takes a token's hidden state to its experts."""

from typing import Any, NamedTuple

from jax import Array
from jax.typing import ArrayLike

from pallas_ops.moe import route, sort, topk
from pallas_ops.moe import router_gemm as gemm
from pallas_ops.references import moe as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch, exportable

_ROUTER_GEMM = Op(
    references.router_gemm,
    (Kernel("pallas", gemm.router_gemm, loses=gemm.loses),),
    axes="...H, EH!, E -> ...E",
)


def router_gemm(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x @ weight.T + bias` in f32. Neither side is narrowed, to bf16 or to TF32.

    Args:
      x: `[..., H]`.
      weight: `[E, H]`. The result is `[..., E]`.
      bias: `[E]`. Unlike that of `topk_softmax`, it changes the weights as well as the choice.
    """
    check = Check("router_gemm")
    return dispatch(_ROUTER_GEMM, *_product(check, x, weight, bias), implementation=implementation)


def _product(check: Check, x: Any, weight: Any, bias: Any) -> tuple[Array, Array, Array | None]:
    x, weight = check.floats("x", x), check.floats("weight", weight)
    fits = weight.shape[1:] == x.shape[-1:] and len(weight) > 0
    needs = f"be [experts, {x.shape[-1]}], with at least one expert"
    check.that(fits, "weight", needs, f"shape {weight.shape}")
    return x, weight, None if bias is None else check.floats("bias", bias, shape=[len(weight)])


def _count(check: Check, name: str, value: int, most: int, of: str) -> int:
    count = check.size(name, value)
    check.that(count <= most, name, f"be at most the {most} {of}", count)
    return count


_TOPK_AXES = "...e, e -> ...k, ...k"
_TOPK_SOFTMAX = Op(
    references.topk_softmax, (Kernel("pallas", topk.topk_softmax, topk.refuses),), _TOPK_AXES
)


def topk_softmax(
    logits: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    num_real_experts: int | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`(scale * p[ids] / sum(p[ids]), ids)` for the k best experts, where `p = softmax(logits)`.

    They come best first, and a tie goes to the lower id. NaN counts as -inf. A row with nothing
    above that gives ids 0 to k - 1 and weights of 0.

    Args:
      logits: `[..., E]`. The results are f32 and int32 `[..., k]`.
      bias: `[E]`. Experts are ranked by `p + bias`, but weighted by `p`.
      renormalize: If False, the weights are `scale * p[ids]`.
      num_real_experts: Experts from this one on are the identity. They come back as -1, and keep
        their weights.
    """
    check = Check("topk_softmax")
    logits = check.floats("logits", logits)
    experts = logits.shape[-1]
    real = experts if num_real_experts is None else num_real_experts
    return dispatch(
        _TOPK_SOFTMAX,
        logits,
        None if bias is None else check.floats("bias", bias, shape=[experts]),
        k=_count(check, "k", k, experts, "experts"),
        renormalize=check.flag("renormalize", renormalize),
        scale=check.number("scale", scale),
        num_real_experts=_count(check, "num_real_experts", real, experts, "experts"),
        implementation=implementation,
    )


_NORM_AND_ROUTE = Op(
    references.norm_and_route,
    (Kernel("pallas", route.norm_and_route, route.refuses),),
    axes="...h, h, eh!, e -> ...h, ...k, ...k",
)


def norm_and_route(
    x: ArrayLike,
    norm: ArrayLike,
    weight: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    norm_offset: float = 0.0,
    eps: float = 1e-6,
    renormalize: bool = True,
    scale: float = 1.0,
    implementation: Implementation | None = None,
) -> tuple[Array, Array, Array]:
    """`(y, *topk_softmax(router_gemm(y, weight, bias=bias), k))`, where `y = rms_norm(x, norm)`.

    These are the first three arguments of `fused_moe`. On Hopper, a few tokens take one launch.

    Args:
      x: `[..., H]`, like `y`.
      norm: `[H]`.
      weight: `[E, H]`.
      bias: `[E]`, which is added to the logits.
      norm_offset: The norm's `weight_offset`.
      renormalize: As for `topk_softmax`, as is `scale`.
    """
    check = Check("norm_and_route")
    x, weight, bias = _product(check, x, weight, bias)
    return dispatch(
        _NORM_AND_ROUTE,
        x,
        check.floats("norm", norm, shape=x.shape[-1:]),
        weight,
        bias,
        eps=check.number("eps", eps, at_least=0),
        norm_offset=check.number("norm_offset", norm_offset),
        k=_count(check, "k", k, len(weight), "experts"),
        renormalize=check.flag("renormalize", renormalize),
        scale=check.number("scale", scale),
        num_real_experts=len(weight),
        implementation=implementation,
    )


_GROUPED_TOPK = Op(
    references.grouped_topk, (Kernel("pallas", topk.grouped_topk, topk.refuses),), _TOPK_AXES
)


def grouped_topk(
    logits: ArrayLike,
    k: int,
    *,
    bias: ArrayLike,
    num_groups: int,
    top_groups: int,
    renormalize: bool = True,
    scale: float = 1.0,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`(scale * p[ids] / sum(p[ids]), ids)` as in DeepSeek-V3, where `p = sigmoid(logits)`.

    Experts are ranked by `p + bias`, and groups by the sum of their best two. The k best experts
    of the `top_groups` best groups are chosen. Order, ties and NaN are as in `topk_softmax`.

    Args:
      logits: `[..., E]`, in `num_groups` equal runs. The results are f32 and int32 `[..., k]`.
      bias: `[E]`.
      renormalize: If False, the weights are `scale * p[ids]`.
    """
    check = Check("grouped_topk")
    logits, num_groups = check.floats("logits", logits), check.size("num_groups", num_groups)
    size, rest = divmod(logits.shape[-1], num_groups)
    needs = f"divide the {logits.shape[-1]} experts into groups of two or more"
    check.that(size >= 2 and not rest, "num_groups", needs, num_groups)
    top_groups = _count(check, "top_groups", top_groups, num_groups, "groups")
    return dispatch(
        _GROUPED_TOPK,
        logits,
        check.floats("bias", bias, shape=logits.shape[-1:]),
        k=_count(check, "k", k, top_groups * size, "experts in top_groups"),
        num_groups=num_groups,
        top_groups=top_groups,
        renormalize=check.flag("renormalize", renormalize),
        scale=check.number("scale", scale),
        implementation=implementation,
    )


@exportable
class ExpertSort(NamedTuple):
    """The choices `ids[token, slot]`, by expert, then token, then slot. All are int32.

    Attributes:
      counts: `[..., E]`.
      offsets: `[..., E + 1]`. Expert `e` has the entries from `offsets[e]` up to `offsets[e + 1]`.
      tokens, slots, experts: `[..., T * k]`, with -1 from `offsets[E]` on.
    """

    counts: Array
    offsets: Array
    tokens: Array
    slots: Array
    experts: Array


_SORT = Op(
    references.sort_by_expert,
    (Kernel("pallas", sort.sort_by_expert, sort.refuses),),
    axes="...nk -> ...e, ...o, ...m, ...m, ...m",
)


def sort_by_expert(
    ids: ArrayLike, num_experts: int, *, implementation: Implementation | None = None
) -> ExpertSort:
    """A stable sort of `ids`, without those that are out of range, such as -1.

    Args:
      ids: `[..., T, k]`. Each of the leading axes' entries is sorted apart.
    """
    check = Check("sort_by_expert")
    ids, count = check.integers("ids", ids), check.size("num_experts", num_experts)
    check.that(ids.ndim >= 2, "ids", "be [..., tokens, k]", f"shape {ids.shape}")
    return ExpertSort(*dispatch(_SORT, ids, num_experts=count, implementation=implementation))
