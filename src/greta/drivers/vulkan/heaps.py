"""Where an allocation goes: which memory type, and which part of a chunk. No Vulkan calls."""

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from greta.drivers.commands import Allocation
from greta.drivers.protocol import ALIGNMENT, MemoryKind
from greta.errors import OutOfMemory

# Drivers allow as few as 4,096 allocations, and each is slow, so small ones share a chunk.
_CHUNK = 64 << 20
_SHARED_UP_TO = _CHUNK // 8


@dataclass(frozen=True)
class MemoryType:
    index: int
    heap: int
    local: bool
    mapped: bool  # The host can address it, coherently.
    cached: bool


def candidates(
    types: Iterable[MemoryType], heap_sizes: Sequence[int], kind: MemoryKind, discrete: bool
) -> list[MemoryType]:
    """The memory types that can serve a kind, the best first."""
    if kind != "device":
        return sorted((t for t in types if t.mapped), key=lambda t: (not t.cached, t.local))
    if not discrete:
        # An APU's heaps are all the same RAM. Any will do, and mapped ones need no staging.
        return sorted(types, key=lambda t: (not t.mapped, not t.local, t.cached))
    # Host memory is too slow for weights, and the small BAR heap is only a window on the same VRAM.
    local = [t for t in types if t.local]
    main = max((t.heap for t in local), key=heap_sizes.__getitem__)
    return sorted((t for t in local if t.heap == main), key=lambda t: t.mapped)


class Buffers(Protocol):
    """Whole device allocations, each with one buffer over it."""

    def create(self, size: int, memory_type: MemoryType) -> Allocation: ...

    def destroy(self, buffer: Allocation) -> None: ...


class Chunk:
    """One buffer and its unused gaps, as (start, stop) offsets in ascending order."""

    def __init__(self, buffer: Allocation, memory_type: MemoryType) -> None:
        self.buffer = buffer
        self.memory_type = memory_type
        self.gaps = [(0, buffer.size)]

    def take(self, size: int) -> Allocation | None:
        for i, (start, stop) in enumerate(self.gaps):
            if stop - start >= size:
                self.gaps[i : i + 1] = [(start + size, stop)] if start + size < stop else []
                host = self.buffer.host and self.buffer.host + start
                return Allocation(self.buffer.address + start, size, host, handle=self)
        return None

    def give_back(self, allocation: Allocation) -> None:
        start = allocation.address - self.buffer.address
        stop = start + allocation.size
        first = last = bisect(self.gaps, (start, stop))
        if first > 0 and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == stop:
            stop = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, stop)]


class SubAllocator:
    def __init__(
        self,
        buffers: Buffers,
        types: Callable[[MemoryKind], Sequence[MemoryType]],
        budgets: Callable[[], Sequence[int]],
        max_allocation: int,
    ) -> None:
        self._buffers = buffers
        self._types = types
        self._budgets = budgets
        self._chunk_size = min(_CHUNK, max_allocation)
        self._chunks: list[Chunk] = []

    def allocate(self, size: int, kind: MemoryKind) -> Allocation:
        size, types = size + -size % ALIGNMENT, self._types(kind)
        for memory_type in types:
            for chunk in self._chunks:
                if chunk.memory_type == memory_type and (allocation := chunk.take(size)):
                    return allocation
            if grown := self._grow(size, memory_type):
                allocation = grown.take(size)
                assert allocation is not None
                return allocation
        raise OutOfMemory(f"the heaps for {kind} memory have {self.left(kind):,} bytes left")

    def left(self, kind: MemoryKind) -> int:
        return sum(self._left(heap) for heap in {t.heap for t in self._types(kind)})

    def _grow(self, size: int, memory_type: MemoryType) -> Chunk | None:
        left = self._left(memory_type.heap)
        roomy = [self._chunk_size] if size <= min(_SHARED_UP_TO, self._chunk_size) else []
        for attempt in [*roomy, size]:
            if attempt <= left:
                try:
                    chunk = Chunk(self._buffers.create(attempt, memory_type), memory_type)
                except OutOfMemory:
                    continue
                self._chunks.append(chunk)
                return chunk
        return None

    def _left(self, heap: int) -> int:
        used = sum(chunk.buffer.size for chunk in self._chunks if chunk.memory_type.heap == heap)
        return max(0, self._budgets()[heap] - used)

    def free(self, allocation: Allocation) -> None:
        chunk: Chunk = allocation.handle
        chunk.give_back(allocation)
        if chunk.gaps == [(0, chunk.buffer.size)]:
            self._chunks.remove(chunk)
            self._buffers.destroy(chunk.buffer)

    def close(self) -> None:
        while self._chunks:
            self._buffers.destroy(self._chunks.pop().buffer)
