"""What an attention variant does around its softmax: scales, a soft-cap and sinks."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

LOG2_E = math.log2(math.e)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Variant:
    """The options of an op that only its softmax reads. A mainloop passes them on unopened.

    It is one of a kernel's inputs. There its arrays are refs, and `loaded` reads the scalars.

    Attributes:
      sinks: For each query head, the logit of one more key, which has no value.
      k_scale, v_scale: What the stored keys and values are to be multiplied by.
    """

    scale: float = field(metadata={"static": True})
    softcap: float | None = field(default=None, metadata={"static": True})
    sinks: Any = None
    k_scale: Any = None
    v_scale: Any = None

    def as_input(self) -> Self:
        return jax.tree.map(lambda x: x.astype(jnp.float32).ravel(), self)

    def loaded(self) -> Self:
        k_scale, v_scale = jax.tree.map(lambda ref: ref[0], (self.k_scale, self.v_scale))
        return replace(self, k_scale=k_scale, v_scale=v_scale)

    def scores(self, products: Array) -> Array:
        """Turns `q @ k.T` into the scores to mask, which `scale_log2` has yet to multiply."""
        if self.softcap is None:
            return products if self.k_scale is None else products * self.k_scale
        scale = self.scale / self.softcap
        return jnp.tanh(products * (scale if self.k_scale is None else scale * self.k_scale))

    def pull_back(self, d_logits: Array, scores: Array) -> Array:
        """The cotangent of `q @ k.T`, which `scale` has yet to multiply."""
        return d_logits if self.softcap is None else d_logits * (1 - scores * scores)

    @property
    def scale_log2(self) -> float:
        """The factor from a score to its base-2 logit, which the hardware exponentiates."""
        return (self.softcap or self.scale) * LOG2_E


IN_BASE_2 = Variant(math.log(2))
"""The variant for scores that a loader has already turned into base-2 logits."""
