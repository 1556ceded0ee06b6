"""The allocator of KV cache pages, with prefix caching and LRU eviction."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

from greta.llm.layers.state import PAGE_SIZE


def prefix_keys(tokens: Sequence[int]) -> list[bytes]:
    """The prefix cache's keys: for each full page, a hash of every token up to its end."""
    digest, keys = hashlib.sha256(), []
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        digest.update(array("i", tokens[end - PAGE_SIZE : end]))
        keys.append(digest.digest())
    return keys


class PagePool:
    """A reference-counted pool of pages (vLLM's blocks), or of a recurrent layer's slots."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._users: Counter[int] = Counter()
        self._idle = OrderedDict.fromkeys(range(count))  # the free list, in eviction order
        self._page_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def idle(self) -> int:
        return len(self._idle)

    def knows(self, key: bytes) -> bool:
        return key in self._page_of

    def has_room(self, count: int, keys: Sequence[bytes] = ()) -> bool:
        """Whether `acquire` would succeed with these arguments."""
        held = sum(self._page_of[key] not in self._idle for key in keys)
        return count - held <= len(self._idle)

    def acquire(self, count: int, keys: Sequence[bytes] = ()) -> list[int]:
        """Take `count` pages. The first are the cached pages for `keys`, which must be known."""
        known = [self._page_of[key] for key in keys]
        for page in known:
            self._idle.pop(page, None)
        pages = known + [self._evict() for _ in range(count - len(known))]
        self._users.update(pages)
        return pages

    def remember(self, pages: Sequence[int], keys: Sequence[bytes]) -> None:
        """Add pages to the prefix cache. The prefill that fills them must be done or queued."""
        for page, key in zip(pages, keys, strict=True):
            if key not in self._page_of:
                self._page_of[key], self._prefix_of[page] = page, key

    def forget(self, keys: Sequence[bytes]) -> None:
        """Remove these keys from the prefix cache."""
        for key in filter(self.knows, keys):
            del self._prefix_of[self._page_of.pop(key)]

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix's end is evicted before its start.
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._prefix_of)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        if page in self._prefix_of:
            self.forget([self._prefix_of[page]])
        return page
