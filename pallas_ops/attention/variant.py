"""What an attention variant does to its scores before the softmax."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """The options of an op that only its softmax reads. A mainloop passes them on unopened."""

    scale: float

    @property
    def scale_log2(self) -> float:
        """The factor from a score to its base-2 logit, which the hardware exponentiates."""
        return self.scale * math.log2(math.e)


IN_BASE_2 = Variant(math.log(2))
"""The variant for scores that a loader has already turned into base-2 logits."""
