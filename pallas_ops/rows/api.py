"""Row look-ups, and what a packed encoder does for each sequence."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_ops.mosaic.rowwise import too_few_elements
from pallas_ops.references import rows as references
from pallas_ops.rows import kernels
from pallas_ops.runtime import Check, Implementation, Kernel, Op, dispatch


def _table(check: Check, table: ArrayLike) -> Array:
    table = check.floats("table", table)
    is_matrix = table.ndim == 2 and table.size > 0
    check.that(is_matrix, "table", "be a matrix, and not empty", f"shape {table.shape}")
    return table


def _too_few_gathered(ids: Any, table: Any) -> str | None:
    return too_few_elements(ids.size * table.shape[1])


_GATHER = Op(
    references.gather_rows,
    (Kernel("pallas", kernels.gather_rows, loses=_too_few_gathered),),
    axes="..., vD! -> ...D",
    pad_with=(None,),
)


def gather_rows(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`table[ids]`, with zeros for an id out of range, such as -1.

    Args:
      table: `[rows, D]`: embeddings, or the hidden states to pick markers from.
      ids: `[...]`. The result is `[..., D]`.
      num_rows: The run-time count of real ids. The other rows come back as zeros, or as in `out`.
    """
    check = Check("gather_rows")
    arrays = check.integers("ids", ids), _table(check, table)
    return dispatch(_GATHER, *arrays, num_rows=num_rows, out=out, implementation=implementation)


_ADD_TYPE = Op(
    references.add_type_rows,
    (Kernel("pallas", kernels.add_type_rows, loses=lambda x, *_: too_few_elements(x.size)),),
    axes="...tD, kD, ...s, ...c -> ...tD",
    pad_with=(0,),
)


def add_type_rows(
    x: ArrayLike,
    table: ArrayLike,
    types: ArrayLike,
    cu_seqlens: ArrayLike,
    *,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x[row] + table[types[sequence of row]]`.

    A row outside every sequence, or whose type is out of range, comes back as it is.

    Args:
      x: `[..., T, D]`.
      table: `[types, D]`.
      types: `[..., S]`.
      cu_seqlens: `[..., S + 1]`, as `varlen_attention` takes it.
      num_rows: The run-time count of real rows. The others come back unchanged, or as in `out`.
    """
    check = Check("add_type_rows")
    x, table = check.floats("x", x, min_rank=2), _table(check, table)
    needs = f"have the width of x, {x.shape[-1]}"
    check.that(table.shape[1] == x.shape[-1], "table", needs, f"shape {table.shape}")
    cu_seqlens = check.offsets("cu_seqlens", cu_seqlens, x.shape[:-2])
    types = check.integers("types", types, shape=(*x.shape[:-2], cu_seqlens.shape[-1] - 1))
    arrays = x, table, types, cu_seqlens
    return dispatch(_ADD_TYPE, *arrays, num_rows=num_rows, out=out, implementation=implementation)


_FEATURES = Op(
    references.decision_features,
    (Kernel("pallas", kernels.decision_features, kernels.decision_refuses),),
    axes="...nd, ...m, ...c, ...c, ...?, ...sf -> ...sf",
)


def decision_features(
    hidden: ArrayLike,
    logits: ArrayLike,
    cu_seqlens: ArrayLike,
    cu_markers: ArrayLike,
    *,
    num_sequences: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`[first hidden row | best p, its lead, entropy / ln(c), c / 255]` for each sequence, in f32.

    `p` is the softmax of the sequence's marker logits, and `c` their number, but at least 2. An
    empty sequence has a row of zeros, and one with no markers has 0 for the first three features.

    Args:
      hidden: `[..., T, D]`. The result is `[..., S, D + 4]`.
      logits: `[..., markers]`.
      cu_seqlens: `[..., S + 1]`: sequence `i` has the rows from entry `i` up to entry `i + 1`.
      cu_markers: The same for its markers.
      num_sequences: The run-time count of real ones. The others get zeros, or their rows of `out`.
    """
    check = Check("decision_features")
    hidden, logits = check.floats("hidden", hidden, min_rank=2), check.floats("logits", logits)
    batch, width = hidden.shape[:-2], hidden.shape[-1]
    needs = f"have one axis after the leading axes of hidden, {batch}"
    check.that(logits.shape[:-1] == batch, "logits", needs, f"shape {logits.shape}")
    cu_seqlens = check.offsets("cu_seqlens", cu_seqlens, batch)
    cu_markers = check.integers("cu_markers", cu_markers, shape=cu_seqlens.shape)
    if num_sequences is not None:
        num_sequences = check.per_row(
            "num_sequences", num_sequences, batch, jnp.int32, at_least=-math.inf, at_most=math.inf
        )
    if out is not None:
        check.that(num_sequences is not None, "out", "come with num_sequences", "it alone")
        shape = (*batch, cu_seqlens.shape[-1] - 1, width + references.FEATURES)
        out = check.floats("out", out, shape=shape, dtypes=[jnp.float32])
    arrays = hidden, logits, cu_seqlens, cu_markers, num_sequences, out
    return dispatch(_FEATURES, *arrays, implementation=implementation)


_TO_FLOAT16 = Op(
    references.to_float16,
    (Kernel("pallas", kernels.to_float16, loses=lambda x: too_few_elements(x.size)),),
    axes="...D -> ...D",
    pad_with=(None,),
)


def to_float16(
    x: ArrayLike,
    *,
    num_rows: ArrayLike | None = None,
    out: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """`x` rounded to f16, ties to even. It keeps subnormals and -0, and overflows to infinity.

    Args:
      x: `[..., D]`.
      num_rows: The run-time count of real rows. The others come back as zeros, or as in `out`.
    """
    x = Check("to_float16").floats("x", x)
    return dispatch(_TO_FLOAT16, x, num_rows=num_rows, out=out, implementation=implementation)
