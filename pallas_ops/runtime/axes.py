"""Which axes of an op are independent, written like an einsum: `"...d, d -> ...d"`.

- `...` stands for any number of row axes. `vmap` folds into them, and they may be sharded.
- An upper-case letter is another independent axis, such as heads. It may be sharded.
- A lower-case letter is an axis that a kernel needs whole.
- `t` or `T`, after `...`, is the last row axis, for ops that have to name it.
"""

from dataclasses import dataclass
from typing import Self

Labels = tuple[str, ...]
"""A name for each axis of one array. The axes under `...` are named "0", "1" and so on."""


def is_independent(label: str) -> bool:
    return not label.islower()


@dataclass(frozen=True)
class Axes:
    """A signature, spelled out for the ranks of one call."""

    arrays: tuple[Labels, ...]
    results: tuple[Labels, ...]
    rows: Labels
    """The axes that `num_rows` counts over. They lead the first array."""
    batchable: tuple[bool, ...]
    """For each array, whether it has `...`."""

    @classmethod
    def parse(cls, signature: str, first_rank: int) -> Self:
        """`first_rank`, the rank of the first array, says how many axes `...` stands for."""
        arrays, results = (side.split(",") for side in signature.replace(" ", "").split("->"))
        batch = tuple(map(str, range(first_rank - len(arrays[0].removeprefix("...")))))

        def labels(term: str) -> Labels:
            return (*batch, *term[3:]) if term.startswith("...") else tuple(term)

        return cls(
            arrays=tuple(map(labels, arrays)),
            results=tuple(map(labels, results)),
            rows=tuple(label for label in labels(arrays[0]) if label in (*batch, "t", "T")),
            batchable=tuple(term.startswith("...") for term in arrays),
        )

    def has_rows(self, labels: Labels) -> bool:
        return set(self.rows) <= set(labels)
