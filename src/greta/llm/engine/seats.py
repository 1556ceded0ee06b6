"""What each running request holds of the cache, and from where a new one can go on."""

import math
from array import array
from itertools import takewhile

from greta.llm.engine.pages import Pages
from greta.llm.engine.request import Request, Seat
from greta.llm.layers.state import GRID, PAGE_SIZE, Capacity, pages_for

_TAIL = 16  # The next turn of a chat may differ in the last few tokens of this one's prompt.


class Seats:
    """A prefix is reused only as far as every kind of layer can go on from it.

    A full layer needs all of its pages, a layer with a window those of the last window, and a
    recurrent layer a snapshot: the slot into which a step wrote its state at just that length.
    """

    def __init__(self, capacity: Capacity, window: int, recurrent: bool, chunk: int) -> None:
        self._capacity, self._window, self._recurrent = capacity, window, recurrent
        self._chunk = chunk
        self.reset()

    def reset(self) -> None:
        self.pages, self._windows, self._slots = self.pools = tuple(map(Pages, self._capacity))
        self._snapshots: dict[bytes, int] = {}  # that the step being planned writes
        self._read: list[int] = []  # the snapshots that it reads

    def admit(self, request: Request, spare: int) -> bool:
        """Seat it, if `spare` pages stay idle."""
        # A token whose logits or state are wanted has to run, as the prompt's last always does.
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
        seat = Seat(array("i", pages), array("i", windows), first)
        if self._recurrent:
            seat.slot, seat.source = slots[-1], slots[0] if hit else -1
            seat.stops = self._stops(request, cached, len(known) * PAGE_SIZE)
        request.seat, request.cached = seat, cached
        return True

    def grow(self, request: Request, stop: int) -> bool:
        """Make room for its tokens up to `stop`, and let go of what its window has left."""
        seat = request.seated
        if not _extend(self.pages, seat.pages, pages_for(stop)):
            return False
        if not self._window:
            return True
        for _ in range(self._first_page(request.cached - len(seat.trail)) - seat.first):
            self._windows.release([seat.window.pop(0)])
            seat.first += 1
        return _extend(self._windows, seat.window, pages_for(stop) - seat.first)

    def cut(self, request: Request, room: int) -> int:
        """Up to where its prompt can run in a step that has room for that many tokens."""
        stop = min(request.prompt_length, request.cached + room)
        if self._recurrent and stop < request.prompt_length:
            stop -= stop % GRID
        return min([stop, *(at for at in request.seated.stops if at > request.cached)])

    def offer(self, request: Request, start: int, stop: int) -> None:
        """Let later prompts have the pages that a prefill of these tokens completes."""
        seat, low, high = request.seated, start // PAGE_SIZE, stop // PAGE_SIZE
        self.pages.remember(seat.pages[low:high], request.keys[low:high])
        if self._window:
            pages = seat.window[low - seat.first : high - seat.first]
            self._windows.remember(pages, request.keys[low:high])

    def advance(self, request: Request, stop: int) -> tuple[int, int]:
        """The slots from which and into which a step takes its state up to `stop`."""
        seat = request.seated
        source, seat.source = seat.source, seat.slot
        if source not in (-1, seat.slot):
            self._read.append(source)
        if stop in seat.stops and self._slots.has_room(1):
            key = request.keys[stop // PAGE_SIZE - 1]
            if key not in self._snapshots and not self._slots.knows(key):
                seat.source = self._snapshots[key] = self._slots.acquire(1)[0]
        return source, seat.source

    def advance_tentatively(self, request: Request) -> tuple[int, int]:
        """As `advance`, for one token that `rewind` may undo. The old state keeps its slot."""
        seat = request.seated
        seat.trail.append(seat.slot)
        if self._recurrent:
            seat.slot = seat.source = self._slots.acquire(1)[0]
        return seat.trail[-1], seat.slot

    def spare_slots(self, running: int) -> float:
        """How many more tokens can be tentative. The latest snapshots are not evicted for them."""
        return self._slots.idle - running - 1 if self._recurrent else math.inf

    def rewind(self, request: Request, length: int) -> None:
        """Keep that many of its tokens for good. Later ones will overwrite the keys of the rest."""
        seat = request.seated
        slots, seat.trail = [*seat.trail, seat.slot], []
        seat.slot = seat.source = slots.pop(length - request.cached - 1)
        self._slots.release([slot for slot in slots if slot >= 0])
        request.cached = length

    def end_step(self) -> None:
        """Within a step, no sequence may read a slot that another writes."""
        self._slots.remember(list(self._snapshots.values()), list(self._snapshots))
        self._slots.release(self._read)
        self._snapshots, self._read = {}, []

    def forget(self, request: Request) -> None:
        for pool in self.pools:
            pool.forget(request.keys)

    def release(self, request: Request) -> None:
        seat, request.seat, request.cached = request.seated, None, 0
        self.pages.release(seat.pages)
        self._windows.release(seat.window)
        self._slots.release(sorted({seat.slot, seat.source, *seat.trail} - {-1}))

    def _first_page(self, position: int) -> int:
        """That a query at this position reads in a layer with a window."""
        return max(0, position - self._window + 1) // PAGE_SIZE if self._window else 0

    def _resumable(self, keys: list[bytes], pages: int) -> bool:
        if self._recurrent and not self._slots.knows(keys[pages - 1]):
            return False
        behind = range(pages - 1, self._first_page(pages * PAGE_SIZE) - 1, -1)
        return not self._window or all(self._windows.knows(keys[page]) for page in behind)

    def _stops(self, request: Request, cached: int, shared: int) -> set[int]:
        """Where snapshots are worth a step of their own.

        One is where the prompt parts from an earlier one, as after a system prompt. The other is
        near the end of a prompt that takes several steps, for the next turn of its chat.
        """
        tail = request.prompt_length - _TAIL if request.prompt_length > self._chunk else 0
        return {stop for at in (shared, tail) if (stop := at - at % GRID) > cached}


def _extend(pool: Pages, pages: "array[int]", count: int) -> bool:
    if (missing := count - len(pages)) > 0:
        if not pool.has_room(missing):
            return False
        pages.extend(pool.acquire(missing))
    return True
