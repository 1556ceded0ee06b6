"""The KV cache manager: each running request's pages and slots, and prefix cache look-up."""

import math
from array import array
from itertools import takewhile

from greta.llm.engine.pages import PagePool
from greta.llm.engine.request import CacheAllocation, Request
from greta.llm.layers.state import GRID, PAGE_SIZE, Capacity, pages_for

_TAIL = 16  # The next turn of a chat may differ in the last few tokens of this one's prompt.


class CacheManager:
    """Allocates a `CacheAllocation` for each running request, reusing a cached prefix where it can.

    A prefix is reused only as far as every kind of layer can resume from it. Full attention needs
    all of its pages, and sliding-window attention those of the last window. A recurrent layer needs
    a snapshot: a slot with its state at exactly that length.
    """

    def __init__(self, capacity: Capacity, window: int, recurrent: bool, chunk: int) -> None:
        self._capacity, self._window, self._recurrent = capacity, window, recurrent
        self._chunk = chunk
        self.reset()

    def reset(self) -> None:
        self.pages, self._windows, self._slots = self.pools = tuple(map(PagePool, self._capacity))
        self._snapshots: dict[bytes, int] = {}  # those that the step being planned writes
        self._read: list[int] = []  # the snapshots that the same step reads

    def admit(self, request: Request, spare: int) -> bool:
        """Allocate the request's pages and slots, if that leaves `spare` pages free."""
        # A token runs again if its logits or hidden state are needed. The last one always does.
        reusable = min(request.read, request.prompt_length - 1) // PAGE_SIZE * request.trusts_cache
        known = list(takewhile(self.pages.knows, request.keys[:reusable]))
        hit = next(n for n in range(len(known), -1, -1) if not n or self._resumable(known, n))
        keys, cached = known[:hit], hit * PAGE_SIZE
        first = self._first_page(cached)
        reach = pages_for(min(request.length, cached + self._chunk))
        claims = [
            (pages_for(request.length), keys),
            (reach - first, keys[first:]) if self._window else (0, []),
            (1 + bool(hit), keys[-1:]) if self._recurrent else (0, []),
        ]
        for pool, (count, held), more in zip(self.pools, claims, (spare, spare, 0), strict=True):
            if count and not pool.has_room(count + more, held):
                return False
        pages, windows, slots = (
            pool.acquire(*claim) for pool, claim in zip(self.pools, claims, strict=True)
        )
        own = CacheAllocation(array("i", pages), array("i", windows), first)
        if self._recurrent:
            own.slot, own.source = slots[-1], slots[0] if hit else -1
            own.stops = self._stops(request, cached, len(known) * PAGE_SIZE)
        request.allocation, request.cached = own, cached
        return True

    def grow(self, request: Request, stop: int) -> bool:
        """Allocate pages for the tokens up to `stop`, and free those behind the sliding window."""
        own = request.allocated
        if not _extend(self.pages, own.pages, pages_for(stop)):
            return False
        if not self._window:
            return True
        for _ in range(self._first_page(request.cached - len(own.trail)) - own.first):
            self._windows.release([own.window.pop(0)])
            own.first += 1
        return _extend(self._windows, own.window, pages_for(stop) - own.first)

    def cut(self, request: Request, room: int) -> int:
        """Where the request's next prefill chunk ends, given a budget of `room` tokens."""
        stop = min(request.prompt_length, request.cached + room)
        if self._recurrent and stop < request.prompt_length:
            stop -= stop % GRID
        return min([stop, *(at for at in request.allocated.stops if at > request.cached)])

    def offer(self, request: Request, start: int, stop: int) -> None:
        """Add the pages that a prefill of these tokens fills to the prefix cache."""
        own, low, high = request.allocated, start // PAGE_SIZE, stop // PAGE_SIZE
        self.pages.remember(own.pages[low:high], request.keys[low:high])
        if self._window:
            pages = own.window[low - own.first : high - own.first]
            self._windows.remember(pages, request.keys[low:high])

    def advance(self, request: Request, stop: int) -> tuple[int, int]:
        """The slots that a step up to `stop` reads the recurrent state from and writes it to."""
        own = request.allocated
        source, own.source = own.source, own.slot
        if source not in (-1, own.slot):
            self._read.append(source)
        if stop in own.stops and self._slots.has_room(1):
            key = request.keys[stop // PAGE_SIZE - 1]
            if key not in self._snapshots and not self._slots.knows(key):
                own.source = self._snapshots[key] = self._slots.acquire(1)[0]
        return source, own.source

    def advance_tentatively(self, request: Request) -> tuple[int, int]:
        """As `advance`, for one token that `rewind` may undo. The old state keeps its slot."""
        own = request.allocated
        own.trail.append(own.slot)
        if self._recurrent:
            own.slot = own.source = self._slots.acquire(1)[0]
        return own.trail[-1], own.slot

    def spare_slots(self, running: int) -> float:
        """How many more tokens can be tentative. The latest snapshots are not evicted for them."""
        return self._slots.idle - running - 1 if self._recurrent else math.inf

    def rewind(self, request: Request, length: int) -> None:
        """Commit the first `length` tokens and undo the rest, whose keys will be overwritten."""
        own = request.allocated
        slots, own.trail = [*own.trail, own.slot], []
        own.slot = own.source = slots.pop(length - request.cached - 1)
        self._slots.release([slot for slot in slots if slot >= 0])
        request.cached = length

    def end_step(self) -> None:
        """Publish the step's new snapshots, and release those that it reads. This waits until the
        step is planned, since within a step no sequence may read a slot that another writes."""
        self._slots.remember(list(self._snapshots.values()), list(self._snapshots))
        self._slots.release(self._read)
        self._snapshots, self._read = {}, []

    def forget(self, request: Request) -> None:
        for pool in self.pools:
            pool.forget(request.keys)

    def release(self, request: Request) -> None:
        own, request.allocation, request.cached = request.allocated, None, 0
        self.pages.release(own.pages)
        self._windows.release(own.window)
        self._slots.release(sorted({own.slot, own.source, *own.trail} - {-1}))

    def _first_page(self, position: int) -> int:
        """The first page that a query at this position reads in a sliding-window layer."""
        return max(0, position - self._window + 1) // PAGE_SIZE if self._window else 0

    def _resumable(self, keys: list[bytes], pages: int) -> bool:
        if self._recurrent and not self._slots.knows(keys[pages - 1]):
            return False
        behind = range(pages - 1, self._first_page(pages * PAGE_SIZE) - 1, -1)
        return not self._window or all(self._windows.knows(keys[page]) for page in behind)

    def _stops(self, request: Request, cached: int, shared: int) -> set[int]:
        """The lengths at which a snapshot is worth ending a prefill chunk early.

        One is where the prompt diverges from a cached one, as after a system prompt. The other is
        near the end of a prompt that takes several steps, for the next turn of its chat.
        """
        tail = request.prompt_length - _TAIL if request.prompt_length > self._chunk else 0
        return {stop for at in (shared, tail) if (stop := at - at % GRID) > cached}


def _extend(pool: PagePool, pages: "array[int]", count: int) -> bool:
    if (missing := count - len(pages)) > 0:
        if not pool.has_room(missing):
            return False
        pages.extend(pool.acquire(missing))
    return True
