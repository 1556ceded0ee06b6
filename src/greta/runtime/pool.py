"""The caching allocator, for every kind of memory on every back end."""

import gc
from bisect import bisect_left, insort_left
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from greta import telemetry
from greta.drivers.commands import Allocation
from greta.drivers.protocol import ALIGNMENT, MemoryKind
from greta.errors import OutOfMemory
from greta.runtime.block import Block
from greta.runtime.dispatcher import Dispatcher

_size = attrgetter("size")
_MOST_RESTING = 64


@dataclass(frozen=True)
class MemoryStats:
    """A device's memory of all kinds, in bytes unless the name says otherwise."""

    allocated: int  # held by live objects and unfinished work
    cached: int  # kept for reuse
    peak: int  # the most that `allocated` has been
    total: int  # what the device has
    allocations: int  # how many blocks make up `allocated`


def fits(allocation: Allocation, size: int) -> bool:
    """Whether a cached block can serve a request without wasting much."""
    return size <= allocation.size <= size + size // 4 + ALIGNMENT


class Pool:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._info = dispatcher.driver.info
        self._cache: defaultdict[MemoryKind, list[Allocation]] = defaultdict(list)  # by size
        self._cache_limit = self._info.memory_bytes // 8
        self._allocated = self._cached = self._peak = self._count = 0
        self._lent: set[Allocation] = set()
        self._resting: list[tuple[Allocation, MemoryKind]] = []

    def lend(self, block: Block) -> None:
        """Mark a block as exported: another library may drop it with work still queued on it.

        When such a block is freed it is quarantined in `_resting`, until one device-wide
        synchronisation makes many of them reusable.
        """
        if block.owner is None:
            self._lent.add(block.allocation)

    def allocate(self, nbytes: int, kind: MemoryKind) -> Block:
        size = nbytes + -nbytes % ALIGNMENT or ALIGNMENT
        if self._info.max_allocation < size <= self._info.memory_bytes:
            raise self._refusal(
                nbytes,
                kind,
                f"its driver limits one allocation to {self._info.max_allocation:,} bytes "
                "(maxMemoryAllocationSize); split the tensor",
            )
        try:
            return self._take(size, kind)
        except OutOfMemory:
            telemetry.count("memory.retries")
        gc.collect()
        self._dispatcher.synchronize()
        self.empty_cache()
        try:
            return self._take(size, kind)
        except OutOfMemory as error:
            raise self._refusal(
                nbytes,
                kind,
                f"out of memory ({error}; greta holds {self._allocated:,}); "
                "free some tensors or ask for less",
            ) from None

    def _refusal(self, nbytes: int, kind: MemoryKind, why: str) -> OutOfMemory:
        where = self._dispatcher.name
        return OutOfMemory(f"cannot allocate {nbytes:,} bytes of {kind} memory on {where}: {why}")

    def _take(self, size: int, kind: MemoryKind) -> Block:
        dispatcher = self._dispatcher
        with dispatcher.lock:
            dispatcher.collect_locked()
            if len(self._resting) >= _MOST_RESTING or self._cached > self._cache_limit:
                self._wake()
            cache = self._cache[kind]
            best = bisect_left(cache, size, key=_size)
            if best < len(cache) and fits(cache[best], size):
                allocation = cache.pop(best)
                self._cached -= allocation.size
                telemetry.count("memory.cache_hits")
            else:
                allocation = dispatcher.driver.allocate(size, kind)
                telemetry.count("memory.cache_misses")
            block = Block(allocation)
            self._allocated += allocation.size
            self._count += 1
            if self._allocated > self._peak:
                self._peak = self._allocated
            dispatcher.reaper.watch(block, partial(self._give_back, allocation, kind))
            return block

    def _give_back(self, allocation: Allocation, kind: MemoryKind) -> None:
        self._allocated -= allocation.size
        self._count -= 1
        if allocation in self._lent:
            self._lent.remove(allocation)
            self._cached += allocation.size
            self._resting.append((allocation, kind))
        else:
            self._keep(allocation, kind)

    def _wake(self) -> None:
        if self._resting:
            self._dispatcher.sharing.drain()
        while self._resting:
            allocation, kind = self._resting.pop()
            self._cached -= allocation.size
            self._keep(allocation, kind)

    def _keep(self, allocation: Allocation, kind: MemoryKind) -> None:
        if self._cached + allocation.size > self._cache_limit:
            self._dispatcher.driver.free(allocation)
        else:
            self._cached += allocation.size
            insort_left(self._cache[kind], allocation, key=_size)  # LIFO among equal sizes

    def empty_cache(self) -> None:
        with self._dispatcher.lock:
            self._dispatcher.collect()
            self._wake()
            for cache in self._cache.values():
                while cache:
                    self._dispatcher.driver.free(cache.pop())
            self._cached = 0

    def stats(self) -> MemoryStats:
        with self._dispatcher.lock:
            self._dispatcher.collect()
            total = self._info.memory_bytes
            return MemoryStats(self._allocated, self._cached, self._peak, total, self._count)
