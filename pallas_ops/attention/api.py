"""Attention within packed sequences, and the merging of its results."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops.attention import arguments, backward, fwd_sm80, fwd_sm90, fwd_triton, packed
from pallas_ops.references import attention as references
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch
from pallas_ops.runtime.gpu import HOPPER_ONLY


def packed_kernels(op: Callable[..., Any], refuses: Callable[..., Any]) -> tuple[Kernel, ...]:
    """The kernels of an op on contiguous keys. Its two functions take the kernel's own first."""
    return (
        Kernel(
            "pallas",
            partial(op, fwd_sm90.attend_packed),
            partial(refuses, fwd_sm90.refuses_packed),
            architectures=HOPPER_ONLY,
        ),
        Kernel(
            "pallas",
            partial(op, fwd_sm80.attend_packed),
            partial(refuses, packed.refuses_halves),
        ),
        Kernel(
            "triton",
            partial(op, fwd_triton.attend),
            partial(refuses, packed.refuses_shapes),
            load=lambda: None,
            missing=fwd_triton.missing,
        ),
    )


def _varlen_axes(q: Any, k: Any, *others: Any, return_lse: bool, **options: Any) -> str:
    heads = arguments.kv_head_axis(k)
    arrays = f"...nHd, ...m{heads}d, ...m{heads}e, ...s, pr, ...s, H"
    return arrays + " -> ...nHe" + ", ...nH" * return_lse


def _varlen_refusal(refuses: Callable[..., Any], *arrays: Any, **options: Any) -> str | None:
    q, k, v, _, rope_cache, *_ = arrays
    return refuses(q, k, v, rope_cache)


_VARLEN = Op(
    references.varlen_attention,
    packed_kernels(packed.varlen_attention, _varlen_refusal),
    axes=_varlen_axes,
    backward=backward.VARLEN,
)


def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens: ArrayLike,
    *,
    cu_seqlens_k: ArrayLike | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    rope_cache: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` within each of several packed sequences.

    Rows outside every sequence are padding. They may hold anything, and come back as zeros.

    Args:
      q: `[..., T, Hq, D]`.
      k: `[..., T, Hk, D]` in the same dtype. Query head `h` uses key head `h // (Hq / Hk)`.
      v: `[..., T, Hk, Dv]` in the same dtype.
      cu_seqlens: `[..., S + 1]`: sequence `i` is the rows from entry `i` up to entry `i + 1`. An
        entry below an earlier one counts as that one, so 0 or -1 pads it. One past T counts as T.
      cu_seqlens_k: Offsets of their own for k and v, which may then have other than T rows. A
        sequence's last query is level with its last key. A query with no keys gives zeros.
      causal: Whether a query sees no later key.
      window: How many keys a query sees before and after its own, as one number or a pair. None or
        a negative number is no limit.
      scale: By default `1 / sqrt(D)`.
      softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`. 0 is no cap.
      sinks: `[Hq]`: the logit of one more key, which has no value and is neither scaled nor capped.
      rope_cache: A table from `rope_cache`, to rotate q and k as `apply_rope` does, by their
        positions in their sequence. A position past its end gives NaN.
      return_lse: Also return the f32 log of each softmax's sum, `[..., T, Hq]`: -inf for padding.
    """
    check = Check("varlen_attention")
    q = check.floats("q", q, min_rank=3)
    k, v = (check.floats(name, x, min_rank=3, dtypes=[q.dtype]) for name, x in (("k", k), ("v", v)))
    cu_seqlens, longest = check.offsets("cu_seqlens", cu_seqlens, q.shape[:-3]), q.shape[-3]
    if cu_seqlens_k is None:
        needs = f"have the leading axes and the tokens of q, {q.shape[:-2]}"
        check.that(k.shape[:-2] == q.shape[:-2], "k", needs, f"shape {k.shape}")
    else:
        needs = f"have the leading axes of q, {q.shape[:-3]}"
        check.that(k.shape[:-3] == q.shape[:-3], "k", needs, f"shape {k.shape}")
        check.that(rope_cache is None, "rope_cache", "be None with cu_seqlens_k", "a table")
        cu_seqlens_k = check.integers("cu_seqlens_k", cu_seqlens_k, shape=cu_seqlens.shape)
        longest += k.shape[-3]
    arguments.heads(check, q, k, v, "k", "v")
    if rope_cache is not None:
        rope_cache = check.floats("rope_cache", rope_cache)
        *rows, rotary = rope_cache.shape
        fits = len(rows) == 1 and rope_cache.size > 0 and rotary % 2 == 0 and rotary <= q.shape[-1]
        needs = f"be [positions, an even width of at most {q.shape[-1]}]"
        check.that(fits, "rope_cache", needs, f"shape {rope_cache.shape}")
    return dispatch(
        _VARLEN,
        q,
        k,
        v,
        cu_seqlens,
        rope_cache,
        cu_seqlens_k,
        arguments.sinks(check, sinks, q),
        window=arguments.window(check, window, longest, causal=check.flag("causal", causal)),
        scale=arguments.scale(check, scale, q),
        softcap=arguments.softcap(check, softcap),
        out_dtype=q.dtype if out_dtype is None else check.dtype("out_dtype", out_dtype),
        return_lse=check.flag("return_lse", return_lse),
        implementation=implementation,
    )


_MERGE = Op(references.merge_attention, (), axes="...D, ..., ...D, ... -> ...D, ...")


def merge_attention(
    out_a: ArrayLike,
    lse_a: ArrayLike,
    out_b: ArrayLike,
    lse_b: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """`lse = logaddexp(lse_a, lse_b)`, and `exp(lse_a - lse) * out_a + exp(lse_b - lse) * out_b`.

    Given attention to two disjoint sets of keys, such as a shared prefix and the rest, this is
    attention to both. A part whose log-sum-exp is -inf adds nothing, whatever its output holds. A
    sink belongs in exactly one part. XLA fuses the op with its neighbours, so it has no kernel.

    Args:
      out_a: `[..., Dv]`, as is `out_b`. The result has the dtype of `out_a`.
      lse_a: `[...]`, as `return_lse=True` gives it, and likewise `lse_b`.

    Returns:
      The output, and its f32 log-sum-exp.
    """
    check = Check("merge_attention")
    out_a = check.floats("out_a", out_a)
    return dispatch(
        _MERGE,
        out_a,
        check.floats("lse_a", lse_a, shape=out_a.shape[:-1], min_rank=0),
        check.floats("out_b", out_b, shape=out_a.shape),
        check.floats("lse_b", lse_b, shape=out_a.shape[:-1], min_rank=0),
        implementation=implementation,
    )
