"""The gated delta rule of flash-linear-attention."""

from typing import Any

import jax
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

from benchmarks.ops import Rival
from benchmarks.peers.pytorch import finished, tensors
from benchmarks.runner import Calls


def gated_delta_rule(cu_seqlens: jax.Array, state: jax.Array, slots: Any, **arrays: Any) -> Calls:
    """It has no pool, so its states are gathered beforehand. It too normalises q and k."""
    sequences, tokens = len(slots), len(arrays["q"])
    batch = sequences if tokens == sequences else 1
    inputs = {name: x.reshape(batch, -1, *x.shape[1:]) for name, x in arrays.items()}
    inputs |= {
        "initial_state": state[slots],
        "cu_seqlens": cu_seqlens if batch < sequences else None,
    }
    rule = fused_recurrent_gated_delta_rule if tokens == sequences else chunk_gated_delta_rule
    call = finished(rule, **tensors(inputs), output_final_state=True, use_qk_l2norm_in_kernel=True)
    return {"FLA": Rival(call, lambda results: results[0])}
