"""Which pages of the KV cache are whose, and which hold a prompt that may come again."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile


class Pages:
    def __init__(self, count: int, size: int) -> None:
        self.size = size
        self._users: Counter[int] = Counter()
        self._idle = OrderedDict.fromkeys(range(count))  # The first is the next to be overwritten.
        self._page_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def idle(self) -> int:
        return len(self._idle)

    def acquire(self, tokens: int, prefix: Sequence[int]) -> tuple[list[int], int] | None:
        """Pages for that many tokens, and how much of `prefix` they hold. None if too few."""
        known = [
            self._page_of[key] for key in takewhile(self._page_of.__contains__, self._keys(prefix))
        ]
        fresh = -(-tokens // self.size) - len(known)
        if fresh + sum(page in self._idle for page in known) > len(self._idle):
            return None
        for page in known:
            self._idle.pop(page, None)
        pages = known + [self._evict() for _ in range(fresh)]
        self._users.update(pages)
        return pages, len(known) * self.size

    def remember(self, pages: Sequence[int], prefix: Sequence[int]) -> None:
        """Offer the whole pages of a prefix to later prompts. Prefill must have written them."""
        for page, key in zip(pages, self._keys(prefix), strict=False):
            if key not in self._page_of:
                self._page_of[key], self._prefix_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix's end is overwritten before its start.
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._prefix_of)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        if key := self._prefix_of.pop(page, None):
            del self._page_of[key]
        return page

    def _keys(self, tokens: Sequence[int]) -> Iterator[bytes]:
        """For each whole page, a hash of every token up to its end."""
        digest = hashlib.sha256()
        for end in range(self.size, len(tokens) + 1, self.size):
            digest.update(array("i", tokens[end - self.size : end]))
            yield digest.digest()
