"""What lets a block, which needs static fields, also be used as a named tuple."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar


class Record:
    """A dataclass that unpacks as its `_fields`, which are those that Llama and Qwen3 have."""

    _fields: ClassVar[tuple[str, ...]]

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self: Any, **changes: Any) -> Any:
        return replace(self, **changes)
