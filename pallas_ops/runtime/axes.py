"""Which axes of an op are independent, written like an einsum: `"...d, d -> ...d"`.

- `...` stands for any number of row axes. `vmap` folds into them, and they may be sharded.
- An upper-case letter is another independent axis, such as heads. It may be sharded. Its
  length may differ between arrays, as when one packs it. If no result has it, it is summed over.
- A lower-case letter is an axis that a kernel needs whole, and `_` one that no other array has.
- `t` or `T`, after `...`, is the last row axis, for ops that have to name it.
- `...?` is one value for each row, or a scalar that stands for all of them.
- `!` after an array marks a weight or a cache. Gathering it gives a warning.
- `+` after an array marks a term of the result, which only one shard of a sum may add.

An argument that is a pytree has an entry for each of its leaves, None included.
"""

import itertools
from collections.abc import Sequence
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
    scalars: tuple[bool, ...]
    """For each array, whether it is a scalar given for `...?`."""
    resident: tuple[bool, ...]
    """For each array, whether it has `!`."""
    added: tuple[bool, ...]
    """For each array, whether it has `+`."""

    @classmethod
    def parse(cls, signature: str, ranks: Sequence[int]) -> Self:
        """The rank of the first array says how many axes `...` stands for."""
        marked, results = (side.split(",") for side in signature.replace(" ", "").split("->"))
        arrays, unnamed = [term.rstrip("!+") for term in marked], itertools.count()
        batch = tuple(map(str, range(ranks[0] - len(arrays[0].removeprefix("...")))))
        scalars = [term == "...?" and rank == 0 for term, rank in zip(arrays, ranks, strict=True)]

        def labels(term: str, is_scalar: bool = False) -> Labels:
            if is_scalar:
                return ()
            own = (*batch, *term[3:].rstrip("?")) if term.startswith("...") else term
            return tuple(f"whole{next(unnamed)}" if label == "_" else label for label in own)

        return cls(
            arrays=tuple(map(labels, arrays, scalars)),
            results=tuple(map(labels, results)),
            rows=tuple(label for label in labels(arrays[0]) if label in (*batch, "t", "T")),
            batchable=tuple(term.startswith("...") for term in arrays),
            scalars=tuple(scalars),
            resident=tuple(term.endswith("!") for term in marked),
            added=tuple(term.endswith("+") for term in marked),
        )

    @property
    def summed(self) -> Labels:
        """The axes whose shards each give a part of the results."""
        kept = {label for result in self.results for label in result} | set(self.rows)
        given = dict.fromkeys(label for array in self.arrays for label in array)
        return tuple(label for label in given if label.isupper() and label not in kept)

    def has_rows(self, labels: Labels) -> bool:
        return set(self.rows) <= set(labels)
