"""The pages of the cache: who holds each, and which can be shared for a prefix of a prompt."""

import hashlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Sequence

from examples.blocks.common import PAGE_SIZE


def prefix_keys(tokens: Sequence[int]) -> list[bytes]:
    """A name for each whole page of `tokens`, which stands for all the tokens up to its end."""
    digest, keys = hashlib.sha256(), []
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        digest.update(repr(tokens[end - PAGE_SIZE : end]).encode())
        keys.append(digest.digest())
    return keys


class Pages:
    """A page that nobody holds keeps its prefix until it is needed, the longest unused first."""

    def __init__(self, count: int) -> None:
        self._free = OrderedDict.fromkeys(range(count))
        self._holders: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def take(self, count: int, keys: Sequence[bytes]) -> tuple[list[int], int] | None:
        """`count` pages and how many of the first are filled, or None if too few are free."""
        shared = [
            self._page_of[key] for key in itertools.takewhile(self._page_of.__contains__, keys)
        ]
        if count - sum(page not in self._free for page in shared) > len(self._free):
            return None
        for page in shared:
            self._free.pop(page, None)
        new = [self._free.popitem(last=False)[0] for _ in range(count - len(shared))]
        for page in new:
            self._page_of.pop(self._key_of.pop(page, b""), None)
        self._holders.update(shared + new)
        return shared + new, len(shared)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a filled page to later requests."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        """The end of a prefix is reused before its start, which more requests can share."""
        self._holders.subtract(pages)
        for page in reversed(pages):
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._key_of)
